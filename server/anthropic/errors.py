"""Writes errors in the format of Anthropic's API, and makes the request ids that they carry."""

import json
from uuid import uuid4

from fastapi import Response

from ferrule.server.errors import ApiError
from ferrule.server.json_encoding import Json

REQUEST_ID_HEADER = "request-id"

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def new_request_id() -> str:
    return f"req_{uuid4().hex}"


def encode_error(error: ApiError, request_id: str) -> bytes:
    kind = _TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    fields: Json = {"type": kind, "message": error.message}
    if error.param == "thread":  # on this code, the SDK's tool runner sends its history instead
        fields["details"] = {"error_code": "thread_unsupported_request"}
    # Escaped to ASCII: the message may quote a lone surrogate, which UTF-8 cannot carry.
    return json.dumps({"type": "error", "error": fields, "request_id": request_id}).encode()


def error_response(error: ApiError) -> Response:
    request_id = new_request_id()
    headers = {**(error.headers or {}), REQUEST_ID_HEADER: request_id}
    return Response(encode_error(error, request_id), error.status, headers, "application/json")

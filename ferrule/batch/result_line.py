"""Writes and reads one line of a batch's output file.

The output file is all that a run leaves behind. What a later run needs is in each line's `id`: the
version of this scheme, the model's fingerprint and the request's digest.
"""

import json
import re
from dataclasses import dataclass
from uuid import uuid4

from ferrule.batch.request_line import CustomId, LineError, RequestLine
from ferrule.server.json_encoding import escape_line_breaks

VERSION = 1
"""Raise it with any change to `RequestLine.digest` or `model_fingerprint`."""
ID_PREFIX = "batch_req_ferrule"
LINE_START = b'{"id":"' + ID_PREFIX.encode()
_ID = re.compile(ID_PREFIX + r"(\d{1,9})_([^_]*)_?(.*)", re.ASCII)


@dataclass(frozen=True, slots=True)
class Outcome:
    """What a line got: a route's HTTP status and JSON body if it reached one, and any error."""

    status: int | None = None
    body: bytes = b""
    error: LineError | None = None


@dataclass(frozen=True, slots=True)
class ResultLine:
    """What a line of the output file says about the request that it answers."""

    version: int
    fingerprint: str
    digest: str
    custom_id: CustomId | None
    succeeded: bool


def encode_result(line: RequestLine, fingerprint: str, outcome: Outcome) -> bytes:
    """Encodes a line in OpenAI's format. The response's body goes in byte for byte."""
    result_id = f"{ID_PREFIX}{VERSION}_{fingerprint}_{line.digest()}"
    encoded_response = encoded_error = b"null"
    if outcome.status is not None:
        encoded_response = b'{"status_code":%d,"request_id":"req_%b","body":%b}' % (
            outcome.status,
            uuid4().hex.encode(),
            escape_line_breaks(outcome.body),
        )
    if (error := outcome.error) is not None:
        message = f"line {line.number}: {error.message}"
        encoded_error = _encode({"code": error.code, "message": message, "line": line.number})
    return b'{"id":%b,"custom_id":%b,"response":%b,"error":%b}\n' % (
        _encode(result_id),
        _encode(line.custom_id),
        encoded_response,
        encoded_error,
    )


def decode_result(content: bytes) -> ResultLine | None:
    """Returns None unless this is a whole line that some version of `encode_result` wrote."""
    try:
        fields = json.loads(content)
        match = _ID.fullmatch(fields["id"])
        custom_id, succeeded = fields["custom_id"], fields["error"] is None
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    return ResultLine(int(match[1]), match[2], match[3], custom_id, succeeded) if match else None


def _encode(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()

"""Reads and parses a request's JSON body within limits on size, depth and number of values.

FastAPI's own body parser has no limits, and runs on the event loop.
"""

import asyncio
import json
import math
from collections.abc import Iterable
from typing import Any

from fastapi import HTTPException, Request
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from ferrule.core.errors import InvalidRequestError
from ferrule.server.options import HttpOptions

MAX_OBJECT_KEYS = 2**16
MAX_VALUES = 2**18
"""The most JSON values in a body. Parsing, validating and freeing them all hold the GIL."""

_TOO_MANY = f"holds more than {MAX_VALUES} JSON keys and values other than token ids"
_TOKEN_ID_FIELDS = ("prompt", "input", "tokens")
_JSON_TEXT_KEYS = ("arguments", "json")
"""Keys whose strings are parsed as JSON later: a tool call's arguments, and a schema."""
# The lambdas let the C parser release the GIL, which a body of millions of numbers would hold.
_DECODER = json.JSONDecoder(parse_int=lambda text: int(text), parse_float=lambda text: float(text))


async def read_body(request: Request, options: HttpOptions) -> bytearray:
    # A page of another origin can post a form or plain text without asking first, but not JSON.
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != "application/json":
        raise InvalidRequestError("the body must be sent as Content-Type: application/json")
    _check_size(int(request.headers.get("content-length", 0)), options)
    body = bytearray()
    try:
        async with asyncio.timeout(options.client_timeout):
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), options)
    except TimeoutError:
        reason = f"the body took more than {options.client_timeout:g} s (--client-timeout)"
        raise HTTPException(408, reason, {"Connection": "close"}) from None
    except ClientDisconnect:
        raise InvalidRequestError("the client left before its body was complete") from None
    return body


def parse_object(body: bytes | bytearray, max_depth: int) -> dict[str, Any]:
    """Parses a body into a dict that is safe to recurse over and write as JSON or MessagePack."""
    try:
        text = body.decode(json.detect_encoding(body))
    except UnicodeDecodeError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error!s:.200}") from None
    num_strings, rest = _strip_strings(text)
    if num_strings + rest.count("[") + rest.count("{") > MAX_VALUES:
        raise InvalidRequestError(f"the body {_TOO_MANY}")
    try:
        fields = _DECODER.decode(text)
    except RecursionError:
        raise InvalidRequestError(f"the body {_too_deep(max_depth)}") from None
    except ValueError as error:
        raise InvalidRequestError(f"the body is not valid JSON: {error!s:.200}") from None
    if not isinstance(fields, dict) or len(fields) > MAX_OBJECT_KEYS:
        raise InvalidRequestError(f"the body must be an object of up to {MAX_OBJECT_KEYS} keys")
    num_values = 1
    for name, value in fields.items():
        field = name[:80]
        num_values += check_values([name, value], field, max_depth, depth=1)
        if num_values > MAX_VALUES:
            raise InvalidRequestError(f"{field}: with it, the body {_TOO_MANY}", field)
    return fields


def check_values(values: Iterable[object], field: str, max_depth: int, depth: int = 0) -> int:
    """Validates JSON values recursively and returns their count, which leaves out token ids.

    `depth` is the number of containers around `values`.
    """
    count = 0
    for value in values:
        if type(value) is int and field in _TOKEN_ID_FIELDS:
            continue
        count, problem = count + 1, None
        if isinstance(value, str):
            if not value.isascii() and not _is_encodable(value):
                problem = "holds a lone surrogate"
        elif isinstance(value, float):
            problem = None if math.isfinite(value) else "holds a number that is not finite"
        elif isinstance(value, list | dict):
            if depth >= max_depth:
                problem = _too_deep(max_depth)
            elif isinstance(value, list):
                count += check_values(value, field, max_depth, depth + 1)
            elif len(value) > MAX_OBJECT_KEYS:
                problem = f"holds an object of more than {MAX_OBJECT_KEYS} keys"
            else:
                count += check_values([*value, *value.values()], field, max_depth, depth + 1)
                texts = (value.get(key) for key in _JSON_TEXT_KEYS)
                count += sum(_estimate_values(text) for text in texts if isinstance(text, str))
        if problem:
            raise InvalidRequestError(f"{field}: it {problem}", field)
    return count


def openapi_body(body_type: type[BaseModel]) -> dict[str, Any]:
    """Returns the `openapi_extra` that describes a route's body, which FastAPI never sees."""
    schema = body_type.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inline_refs(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(inline_refs, node))
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return inline_refs(definitions[node["$ref"].rpartition("/")[2]])
        return {key: inline_refs(value) for key, value in node.items()}

    content = {"application/json": {"schema": inline_refs(schema)}}
    return {"requestBody": {"required": True, "content": content}}


def _check_size(size: int, options: HttpOptions) -> None:
    if size > (most := options.max_body_bytes):
        raise HTTPException(413, f"the body is larger than {most} bytes (--max-body-bytes)")


def _strip_strings(text: str) -> tuple[int, str]:
    """Returns the number of strings in JSON text and the text outside them, without parsing it."""
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    pieces = unescaped.split('"', 2 * MAX_VALUES + 1)
    return len(pieces) // 2, "".join(pieces[::2])


def _estimate_values(text: str) -> int:
    """Estimates the number of keys and values in JSON text from its punctuation."""
    num_strings, rest = _strip_strings(text)
    return max(num_strings, sum(map(rest.count, "[{,:")))


def _too_deep(max_depth: int) -> str:
    return f"is nested more than {max_depth} levels deep (--max-json-depth)"


def _is_encodable(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True

"""Parses one line of a batch's input file. The body is left for the server's routes to check."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

CustomId = str | int

_MAX_DEPTH = 256
"""Above any --max-json-depth. Python's own limit moves with the stack, and a line is read twice."""


@dataclass(frozen=True, slots=True)
class LineError:
    """The reason why a line got no answer."""

    code: str
    message: str


@dataclass(frozen=True, slots=True)
class RequestLine:
    """A line of the input file: a request, or with `error` one that cannot be sent."""

    number: int
    custom_id: CustomId | None = None
    path: str = ""
    body: bytes = b""
    error: LineError | None = None

    def digest(self) -> str:
        """Identifies the request, wherever it stands in the file and however its JSON is spaced."""
        identity = [self.custom_id, self.path] if self.error is None else [self.number]
        return hashlib.sha256(json.dumps(identity).encode() + self.body).hexdigest()[:24]


def parse_line(number: int, content: bytes) -> RequestLine:
    """Parses a line without raising. A bad line keeps its `custom_id`, if that could be read."""
    try:
        fields = json.loads(content.decode().rstrip())
        if content.count(b"[") + content.count(b"{") > _MAX_DEPTH:
            _check_depth(fields, _MAX_DEPTH)
    except UnicodeDecodeError as error:
        return bad_line(number, "invalid_encoding", f"byte {error.start + 1} is not valid UTF-8")
    except json.JSONDecodeError as error:
        reason = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
        return bad_line(number, "invalid_json_line", f"it is not valid JSON: {reason}")
    except (ValueError, RecursionError):
        return bad_line(number, "invalid_json_line", "it has too long a number or too deep a value")
    if not isinstance(fields, dict):
        return bad_line(number, "invalid_json_line", "it must be a JSON object")
    custom_id = fields.get("custom_id")
    if type(custom_id) not in (str, int) or custom_id == "":
        reason = "custom_id: each line needs one, which is a string or an integer"
        return bad_line(number, "invalid_custom_id", reason)
    if problem := _check_request(fields):
        return RequestLine(number, custom_id, error=problem)
    try:
        path = urlsplit(fields["url"].strip()).path
    except ValueError as error:
        return RequestLine(
            number, custom_id, error=LineError("invalid_url", f"url: {error!s:.200}")
        )
    # Only the top level is sorted: the order of a schema's properties changes the reply.
    body = json.dumps(
        dict(sorted(fields["body"].items())), ensure_ascii=False, separators=(",", ":")
    )
    # A lone surrogate goes back to being an escape, for the route to refuse by its field.
    encoded = body.encode(errors="backslashreplace")
    return RequestLine(number, custom_id, "/" + path.strip("/").lower(), encoded)


def bad_line(number: int, code: str, message: str) -> RequestLine:
    """Makes a line that has an error and no `custom_id`."""
    return RequestLine(number, error=LineError(code, message))


def _check_depth(value: object, most: int) -> None:
    if isinstance(value, dict | list):
        if not most:
            raise RecursionError
        for each in value.values() if isinstance(value, dict) else value:
            _check_depth(each, most - 1)


def _check_request(fields: dict[str, Any]) -> LineError | None:
    if str(fields.get("method") or "POST").strip().upper() != "POST":
        return LineError("invalid_method", "method: it must be POST")
    if not isinstance(fields.get("url"), str):
        return LineError("invalid_url", "url: each line needs one, such as /v1/chat/completions")
    if not isinstance(body := fields.get("body"), dict):
        return LineError("invalid_body", "body: each line needs one, which is a JSON object")
    # The routes also read "true" and 1 as true.
    if (stream := body.get("stream")) and str(stream).lower() not in ("false", "0"):
        return LineError("invalid_body", "stream: a batch cannot stream; leave it out")
    return None

"""Writes replies as JSON and as server-sent events, without holding the GIL for long."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, cast

import msgspec

Json = dict[str, Any]
ServerEvent = Json | bytes
"""A server-sent event: its data, whose `type`, if it has one, names it; or its exact bytes."""

_SLICE_ITEMS = 512


def encode_in_pieces(value: Json) -> list[bytes]:
    """Encodes `value` as JSON a slice at a time, and returns the pieces of the text.

    Encoding or freeing millions of values in one call would stall every stream. They are freed by
    slices too if the caller keeps no reference to `value`.
    """
    parts, pieces = deque(_parts(value)), []
    del value
    while parts:
        part = parts.popleft()
        pieces.append(part if isinstance(part, bytes) else msgspec.json.encode(part)[1:-1])
    return pieces


def encode_token_strings(convert: Callable[[list[int]], list[str]], ids: list[int]) -> msgspec.Raw:
    """Encodes `convert(ids)` as JSON a slice at a time, so its strings never all exist at once."""
    slices = (ids[start : start + _SLICE_ITEMS] for start in range(0, len(ids), _SLICE_ITEMS))
    items = b",".join(msgspec.json.encode(convert(each))[1:-1] for each in slices)
    return msgspec.Raw(b"[%b]" % items)


def encode_event(event: ServerEvent) -> bytes:
    if isinstance(event, bytes):
        return event
    return b"%b%b\n\n" % (_event_head(event), escape_line_breaks(msgspec.json.encode(event)))


def encode_large_events(events: Iterable[ServerEvent]) -> list[bytes]:
    """Encodes and frees events a slice at a time, and returns the pieces of their text."""
    unsent, pieces = deque(events), list[bytes]()
    del events
    while unsent:
        if isinstance(unsent[0], bytes):
            pieces.append(encode_event(unsent.popleft()))
        else:
            pieces.append(_event_head(unsent[0]))
            pieces += map(escape_line_breaks, encode_in_pieces(cast(Json, unsent.popleft())))
            pieces.append(b"\n\n")
    return pieces


def _event_head(event: Json) -> bytes:
    return b"event: %b\ndata: " % event["type"].encode() if "type" in event else b"data: "


def escape_line_breaks(data: bytes) -> bytes:
    """Escapes the line breaks that JSON allows raw: `str.splitlines` would cut an event there."""
    if not data.isascii():
        for separator in "\x85\u2028\u2029":
            data = data.replace(separator.encode(), b"\\u%04x" % ord(separator))
    return data


def _parts(value: object, *, has_large_items: bool = False) -> Iterator[bytes | list[Any]]:
    """Splits a value into JSON text and slices of lists that are still to be encoded."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield (b"," if index else b"{") + msgspec.json.encode(str(key)) + b":"
            yield from _parts(item, has_large_items=key == "choices")
        yield b"}"
    elif isinstance(value, list) and value:
        for start in range(0, len(value), 1 if has_large_items else _SLICE_ITEMS):
            yield b"," if start else b"["
            if has_large_items:
                yield from _parts(value[start])
            else:
                yield value[start : start + _SLICE_ITEMS]
        yield b"]"
    else:
        yield msgspec.json.encode(value)

"""Sample requests, and strict checks against the `anthropic` package's own types."""

import json

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import BaseModel, TypeAdapter

from tests.support.scripted_server import server_events

MESSAGES = "/v1/messages"
HELLO = {"role": "user", "content": "Hello"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
TOOLS = [{"name": name, "description": "A tool.", "input_schema": SCHEMA} for name in "fg"]
REQUEST = {"model": "scripted", "max_tokens": 500, "messages": [HELLO]}

_EVENT = TypeAdapter(RawMessageStreamEvent)


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def post(server, path=MESSAGES, **fields):
    return server.http.post(path, json=REQUEST | fields)


def validated(kind, data):
    """Validates with no conversions, and checks that the type knows every field."""
    adapter = kind if isinstance(kind, TypeAdapter) else TypeAdapter(kind)
    _refuse_extra(value := adapter.validate_json(json.dumps(data), strict=True))
    return value


def _refuse_extra(value):
    if isinstance(value, BaseModel):
        assert not value.model_extra
        value = [field for _, field in value]
    for item in value if isinstance(value, list) else ():
        _refuse_extra(item)


def message_of(response):
    assert response.status_code == 200, response.text
    return validated(Message, response.json())


def events_of(response):
    """Returns a stream's events without pings, once their names, types and order are checked."""
    assert response.status_code == 200, response.text
    events, index, is_open = [], -1, False
    for name, data in server_events(response.text.splitlines()):
        assert name == data["type"]
        if name != "ping":
            events.append(validated(_EVENT, data))
    kinds = [event.type for event in events]
    assert [kinds[0], *kinds[-2:]] == ["message_start", "message_delta", "message_stop"]
    for event in events[1:-2]:
        assert is_open == (event.type != "content_block_start")
        index, is_open = index + (not is_open), event.type != "content_block_stop"
        assert event.index == index
    assert not is_open
    return events


def error_of(response, status=400):
    assert response.status_code == status, response.text[:300]
    body = validated(ErrorResponse, response.json())
    assert body.request_id == response.headers["request-id"]
    return body.error

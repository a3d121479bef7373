"""Sample requests, a scripted model's replies, and strict checks against `openai`'s own types."""

import json

import msgspec
from openai import omit
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter, ValidationError

from ferrule.core.errors import InvalidRequestError
from ferrule.server.errors import to_request_error
from ferrule.server.json_encoding import encode_in_pieces
from ferrule.server.options import HttpOptions
from ferrule.server.responses.protocol import ResponsesRequest
from ferrule.server.responses.reply import ResponsesReply
from tests.support.scripted_chat import joined

RESPONSES = "/v1/responses"
SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
THOUGHT = "<think>\nOne.\n\nTwo.\n</think>\n\n"
LOGPROBS = ["message.output_text.logprobs"]
ENCRYPTED = ["reasoning.encrypted_content"]

_EVENT = TypeAdapter(ResponseStreamEvent)
_RANDOM = {"id", "call_id", "created_at", "completed_at"}


def function(name, **fields):
    return {"type": "function", "name": name, "parameters": SCHEMA, **fields}


def custom(name, syntax=None, definition=None):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    return {"type": "custom", "name": name, "format": form if syntax else {"type": "text"}}


def namespace(name, *tools, description=""):
    return {"type": "namespace", "name": name, "description": description, "tools": list(tools)}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def called(name, call_id="c1", **fields):
    return {"type": "function_call", "name": name, "call_id": call_id, "arguments": "{}", **fields}


def result(output, call_id="c1"):
    return {"type": "function_call_output", "call_id": call_id, "output": output}


def written_call(name, arguments='{"a": "b"}'):
    """Returns a call as the scripted model writes it."""
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def parsed(**fields):
    """Parses a body as the server does."""
    try:
        body = ResponsesRequest.model_validate({"model": "scripted", "input": "Hello"} | fields)
    except ValidationError as error:
        raise to_request_error(error, ResponsesRequest.accepted_types) from None
    body.refuse_unsupported()
    return body


def prepared(model, options=None, /, **fields):
    """Returns a request's `ResponsesReply` before any token."""
    body = parsed(**fields)
    try:
        return ResponsesReply(body, body.prepare(model.input_processor, options or HttpOptions()))
    except InvalidRequestError as error:
        raise body.rename_error_field(error) from None


def chat_of(model, **fields):
    return parsed(**fields).chat_request(model.input_processor)


def prompt_of(model, **fields):
    return prepared(model, **fields).request_state.prompts[0].text


def response_to(model, script, ending="stop", /, **fields):
    """Returns the whole response as JSON, after checking that a stream ends with the same."""
    reply = prepared(model, **fields)
    (deltas,) = model.run_script(reply.request_state, script, (), ending)
    whole = json.loads(b"".join(encode_in_pieces(reply.whole([joined(deltas)]))))
    Response.model_validate_json(json.dumps(whole), strict=True)
    events = events_for(model, script, ending, **fields)
    assert without_ids(events[-1]["response"]) == without_ids(whole)
    assert events[-1]["type"] == f"response.{whole['status']}"
    return whole


def events_for(model, script, ending="stop", /, **fields):
    """Returns the checked events of a stream that gets one token at a time."""
    reply = prepared(model, stream=True, **fields)
    events = received(reply.opening())
    for delta in model.run_script(reply.request_state, script, None, ending)[0]:
        events += received(reply.events(delta))
    return checked(events + received(reply.ending()))


def received(events):
    return [json.loads(msgspec.json.encode(event)) for event in events]


def typed(event):
    return _EVENT.validate_json(json.dumps(event), strict=True)


def checked(events):
    """Checks a stream's types and order, and that its pieces add up to its last response."""
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    helper = ResponseStreamState(input_tools=omit, text_format=omit)
    done, item, pieces = [], None, {}
    for event in events:
        helper.handle_event(typed(event))
        kind, _, stage = event["type"].rpartition(".")
        if event["type"] == "response.output_item.added":
            assert item is None
            item, pieces = event["item"], {}
            assert item["status"] == "in_progress"
        if event["type"] == "response.in_progress":  # some clients start again from it
            assert (item, event["response"]["output"]) == (None, done)
        if "output_index" in event:
            assert event["output_index"] == len(done)
            assert (event.get("item_id") or event["item"]["id"]) == item["id"]
        if stage == "delta":
            pieces[kind] = pieces.get(kind, "") + event["delta"]
        elif event["type"] == "response.output_item.done":
            assert set(pieces.values()) <= {text_of(event["item"])}
            assert pieces or not text_of(event["item"])
            done, item = [*done, event["item"]], None
        elif stage == "done" and "part" not in event:
            whole = event.get("text") or event.get("arguments") or event.get("input") or ""
            assert whole == pieces.get(kind, "")
    assert item is None
    assert events[-1]["response"]["output"] == done
    return events


def text_of(item):
    return (
        item["content"][0]["text"]
        if "content" in item
        else item.get("arguments", item.get("input"))
    )


def outline(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


def without_ids(value):
    if isinstance(value, dict):
        return {key: without_ids(each) for key, each in value.items() if key not in _RANDOM}
    return list(map(without_ids, value)) if isinstance(value, list) else value

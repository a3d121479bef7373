"""The routes over HTTP, through the `openai` package, on a scripted model and on a real engine."""

import json

import openai
import pytest
from openai.types.responses import InputTokenCountResponse, Response
from pydantic import BaseModel

from ferrule.core.request import RequestUpdate
from ferrule.distributed import engine_messages as messages
from tests.server.responses.helpers import (
    ENCRYPTED,
    LOGPROBS,
    RESPONSES,
    THOUGHT,
    checked,
    custom,
    function,
    namespace,
    outline,
    result,
    said,
    without_ids,
    written_call,
)
from tests.support.scripted_chat import ID_OF, WEATHER
from tests.support.scripted_engine import STATS
from tests.support.scripted_server import server_events
from tests.support.servers import error_of, wait_until

pytestmark = pytest.mark.slow

REQUEST = {"model": "scripted", "input": "Hello"}


class Answer(BaseModel):
    a: str


def events_in(lines):
    for name, data in server_events(lines):
        assert name == data["type"]
        yield data


def whole_and_streamed(server, **fields):
    """Returns the whole response, after checking that a stream ends with the same output."""
    response = server.http.post(RESPONSES, json=fields)
    assert response.status_code == 200, response.text
    Response.model_validate_json(response.content, strict=True)
    stream = server.http.post(RESPONSES, json=fields | {"stream": True})
    last = checked(list(events_in(stream.text.splitlines())))[-1]["response"]
    assert outline(last) == outline(response.json())
    return response.json()


def test_the_stream_helpers_final_response_is_the_whole_reply(scripted):
    scripted.engine.script = f"{THOUGHT}So\u2028\n{written_call('crm__f')}\n{written_call('run')}"
    request = REQUEST | {"tools": [namespace("crm", function("f")), custom("run")]}
    request |= {"reasoning": {"summary": "auto"}, "include": ENCRYPTED}
    whole = scripted.client.responses.parse(**request)
    with scripted.client.responses.stream(**request) as stream:
        final = stream.get_final_response()
    assert len(whole.output) == 4
    assert without_ids(final.to_dict(warnings=False)) == without_ids(whole.to_dict(warnings=False))
    whole_and_streamed(scripted, **request)


def test_parsed_output_and_parsed_calls_can_be_sent_back(scripted):
    request = REQUEST | {"tools": [openai.pydantic_function_tool(Answer)], "text_format": Answer}
    scripted.engine.script = THOUGHT + written_call("Answer")
    first = scripted.client.responses.parse(**request)
    assert first.output[1].parsed_arguments == Answer(a="b")
    first_prompt = scripted.last_request.prompt_token_ids

    scripted.engine.script = '{"a": "c"}'
    items = [said("user", "Hello"), *first.output, result("x", first.output[1].call_id)]
    assert scripted.client.responses.parse(**request | {"input": items}).output_parsed.a == "c"
    assert scripted.last_request.prompt_token_ids[: len(first_prompt)] == first_prompt


def test_a_waiting_stream_shows_life_in_real_events(scripted):
    scripted.engine.script = None
    with scripted.http.stream("POST", RESPONSES, json=REQUEST | {"stream": True}) as response:
        stream = events_in(response.iter_lines())
        events = [next(stream) for _ in range(4)]
        scripted.report(*scripted.engine.steps(scripted.last_request, "Hi"))
        events = checked(events + list(stream))
    assert [event["type"] for event in events[1:4]] == ["response.in_progress"] * 3
    assert outline(events[-1]["response"]) == [("message", "Hi")]


def test_the_openai_package_raises_when_a_stream_fails(scripted):
    scripted.engine.script = None
    stream = scripted.client.responses.create(
        **REQUEST, text={"format": {"type": "json_object"}}, stream=True
    )
    update = RequestUpdate(scripted.last_request.request_id, [], grammar_error="a dead end")
    scripted.report(messages.Progress([update], STATS))
    with pytest.raises(openai.APIError, match=r"^text.format: .*a dead end"):
        list(stream)


def test_a_client_that_leaves_aborts_its_request(scripted):
    scripted.engine.script = None
    scripted.client.responses.create(**REQUEST, stream=True).close()
    wait_until(lambda: scripted.last_request.request_id in scripted.engine.aborted)


@pytest.mark.parametrize("stream", [False, True])
def test_an_overflow_has_the_code_that_codex_looks_for(scripted, stream):
    response = scripted.http.post(RESPONSES, json={"input": "a" * 5000, "stream": stream})
    error = error_of(response)
    assert (error["code"], error["param"]) == ("context_length_exceeded", "input")
    assert error["message"].startswith("This model's maximum context length is 4096 tokens")


def test_input_tokens_counts_the_prompt_even_past_the_context(scripted):
    request = REQUEST | {"instructions": "Be brief.", "tools": [function("f")]}
    responses = scripted.client.responses
    counted = responses.input_tokens.count(**request)
    InputTokenCountResponse.model_validate(counted.to_dict(), strict=True)
    assert counted.input_tokens == responses.create(**request).usage.input_tokens
    longer = responses.input_tokens.count(**request | {"input": "Hello" + "a" * 5000})
    assert longer.input_tokens == counted.input_tokens + 5000


def test_what_needs_stored_state_says_what_to_do(scripted):
    client, responses = scripted.client, scripted.client.responses
    stored = responses.create(**REQUEST, store=True).id
    with pytest.raises(openai.BadRequestError, match="send the whole history"):
        responses.create(**REQUEST, previous_response_id=stored)
    for call in (
        responses.retrieve,
        responses.delete,
        responses.cancel,
        responses.input_items.list,
    ):
        with pytest.raises(openai.NotFoundError, match="send the whole history"):
            call(stored)
    with pytest.raises(openai.NotFoundError, match="send the whole history"):
        client.conversations.create()
    with pytest.raises(openai.NotFoundError, match="ask the model for a summary"):
        responses.compact(**REQUEST)


def test_the_routes_need_the_key(guarded):
    for path in (RESPONSES, f"{RESPONSES}/input_tokens"):
        error_of(guarded.http.post(path, json={"input": "Hi"}, headers={"Authorization": ""}), 401)


def test_a_real_engine_gives_the_text_and_logprobs_of_chat_and_shares_its_cache(guarded):
    turns = [said("user", "A question that is long enough to fill a few blocks. " * 3)]
    chat = guarded.client.chat.completions.create(
        model="guarded", messages=turns, max_tokens=8, logprobs=True, top_logprobs=2
    )
    fields = {"input": turns, "max_output_tokens": 8, "top_logprobs": 2, "include": LOGPROBS}
    response = whole_and_streamed(guarded, **fields)
    assert response["status"] == "incomplete"
    assert response["usage"]["input_tokens_details"]["cached_tokens"] > 100
    (part,), (choice,) = response["output"][0]["content"], chat.choices
    assert part["text"] == choice.message.content
    for ours, theirs in zip(part["logprobs"], choice.logprobs.content, strict=True):
        assert (ours["token"], len(ours["top_logprobs"])) == (theirs.token, 2)
        assert ours["logprob"] == pytest.approx(theirs.logprob, abs=0.01)


@pytest.mark.parametrize(("bias", "kind"), [(100, "function_call"), (-100, "message")])
def test_a_format_beside_tools_allows_a_call_or_the_answer(guarded, bias, kind):
    schema = {"enum": [{"a": 1}]}
    response = whole_and_streamed(
        guarded,
        input="Hi",
        tools=[function("weather", parameters=WEATHER), {"type": "web_search"}],
        parallel_tool_calls=False,
        text={"format": {"type": "json_schema", "name": "answer", "schema": schema}},
        reasoning={"effort": "none"},
        logit_bias={ID_OF["<tool_call>"]: bias},
    )
    ((found, text),) = outline(response)
    assert found == kind
    assert json.loads(text).keys() == ({"a"} if kind == "message" else {"city", "days"})


def test_a_forced_custom_tool_fits_its_regex(guarded):
    response = whole_and_streamed(
        guarded,
        input="Hi",
        tools=[function("f"), namespace("shell", custom("run", "regex", "ls -[al]"))],
        tool_choice={"type": "custom", "name": "run"},
        reasoning={"effort": "none"},
    )
    (call,) = response["output"]
    assert (call["namespace"], call["name"], call["input"][:-1]) == ("shell", "run", "ls -")

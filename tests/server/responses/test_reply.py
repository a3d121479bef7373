"""The responses and events that a scripted model's exact tokens become."""

import pytest

from ferrule.core.errors import InvalidRequestError
from ferrule.server.errors import ApiError
from ferrule.server.options import HttpOptions
from tests.server.responses.helpers import (
    ENCRYPTED,
    LOGPROBS,
    SCHEMA,
    THOUGHT,
    checked,
    custom,
    events_for,
    function,
    namespace,
    outline,
    prepared,
    prompt_of,
    received,
    response_to,
    result,
    said,
    typed,
    written_call,
)
from tests.support import chat_templates

pytestmark = pytest.mark.slow

TOOLS = [function("f"), function("g")]
ARGUMENTS = '{"a": "b"}'
BUSY = f"{THOUGHT}First.\n{written_call('f')}\n{written_call('g', '{}')}\nThen é."


def test_a_message_has_the_events_of_openais_own(model):
    kinds = [event["type"].removeprefix("response.") for event in events_for(model, "Hi")]
    assert kinds == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "completed"),
    ]


def test_items_keep_the_order_in_which_they_were_written(model):
    response = response_to(model, BUSY, tools=TOOLS)
    assert [(kind, text.strip()) for kind, text in outline(response)] == [
        ("reasoning", "One.\n\nTwo."),
        ("message", "First."),
        ("function_call", ARGUMENTS),
        ("function_call", "{}"),
        ("message", "Then é."),
    ]
    assert {item["status"] for item in response["output"]} == {"completed"}
    assert len({item["id"] for item in response["output"]}) == 5


def test_usage_counts_reasoning(model):
    usage = response_to(model, "<think>abc</think>Hi")["usage"]
    assert usage["output_tokens"] == 8
    assert 3 <= usage["output_tokens_details"]["reasoning_tokens"] <= 5
    assert usage["total_tokens"] == usage["input_tokens"] + 8


@pytest.mark.parametrize(
    ("script", "statuses"),
    [
        ("<think>Hm", ["incomplete"]),
        (f"{THOUGHT}Hel", ["completed", "incomplete"]),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "b', ["incomplete"]),
        (written_call("f"), ["completed"]),
    ],
)
def test_a_reply_that_is_cut_short_is_incomplete(model, script, statuses):
    response = response_to(model, script, "length", tools=TOOLS)
    assert response["status"] == "incomplete"
    assert response["incomplete_details"] == {"reason": "max_output_tokens"}
    assert [item["status"] for item in response["output"]] == statuses


@pytest.mark.parametrize("ending", ["stop", "length"])
def test_the_start_of_a_custom_tools_input_cannot_pass_for_all_of_it(model, ending):
    arguments = '{"input": "rm -r /tmp'
    script = f'<tool_call>{{"name": "run", "arguments": {arguments}'
    (call,) = response_to(model, script, ending, tools=[custom("run")])["output"]
    assert (call["status"], call["input"]) == ("incomplete", arguments)


def test_a_custom_tools_input_may_have_a_raw_newline(model):
    response = response_to(model, written_call("run", '{"input": "a\nb"}'), tools=[custom("run")])
    assert outline(response) == [("custom_tool_call", "a\nb")]


def test_an_empty_reply_is_an_empty_message(model):
    assert outline(response_to(model, "")) == [("message", "")]


def test_reasoning_has_a_summary_and_encrypted_content_only_on_request(model):
    plain = response_to(model, THOUGHT)["output"][0]
    assert (plain["summary"], "encrypted_content" in plain) == ([], False)
    fields = {"reasoning": {"summary": "auto"}, "include": ENCRYPTED}
    full = response_to(model, THOUGHT, **fields)["output"][0]
    assert full["summary"][0]["text"] == full["content"][0]["text"]
    assert full["encrypted_content"].startswith("ferrule.v1.")
    kinds = {event["type"] for event in events_for(model, THOUGHT, **fields)}
    assert {"response.reasoning_text.delta", "response.reasoning_summary_text.delta"} <= kinds
    assert outline(response_to(model, f"{THOUGHT}Hi", include_reasoning=False)) == [
        ("message", "Hi")
    ]


def test_calls_come_back_with_their_namespace_and_their_kind(model):
    tools = [
        function("find"),
        namespace("crm", function("find"), custom("run")),
        namespace("mcp__web__", function("find")),
    ]
    names = ["find", "crm__find", "mcp__web__find", "crm.find", "made_up"]
    script = "\n".join([*map(written_call, names), written_call("run", '{"input": "a\\n\\"é"}')])
    *calls, last = response_to(model, script, tools=tools)["output"]
    assert [(call.get("namespace"), call["name"]) for call in calls] == [
        (None, "find"),
        ("crm", "find"),
        ("mcp__web__", "find"),
        ("crm", "find"),
        (None, "made_up"),
    ]
    assert (last["type"], last["namespace"], last["input"]) == ("custom_tool_call", "crm", 'a\n"é')


def test_each_message_has_the_logprobs_of_its_own_text(model):
    output = response_to(model, BUSY, tools=TOOLS, include=LOGPROBS)["output"]
    for part in [item["content"][0] for item in output if item["type"] == "message"]:
        assert b"".join(bytes(each["bytes"]) for each in part["logprobs"]).decode() == part["text"]
    events = events_for(model, "Hi", top_logprobs=2)
    deltas = [event for event in events if event["type"] == "response.output_text.delta"]
    assert [[each["token"] for each in event["logprobs"]] for event in deltas] == [["H"], ["i"]]
    assert response_to(model, "Hi")["output"][0]["content"][0]["logprobs"] == []


def test_a_stream_is_held_to_the_limit_on_a_whole_reply(model):
    options = HttpOptions(max_reply_logprobs=100)
    with pytest.raises(InvalidRequestError, match=r"set max_output_tokens to at most 20$"):
        prepared(model, options, stream=True, top_logprobs=4, max_output_tokens=21)


def test_the_response_lists_the_settings_that_were_in_effect(model):
    hosted = {"type": "mcp", "server_label": "a", "authorization": "secret"}
    group = namespace("crm", function("find", strict=False), custom("run", "regex", "a+"))
    choice = {"type": "function", "name": "find", "namespace": "crm"}
    form = {"type": "json_schema", "name": "answer", "schema": SCHEMA}
    fields = {"instructions": "Be brief.", "temperature": 0.5, "metadata": {"a": "b"}}
    fields |= {"tool_choice": choice, "max_output_tokens": 300}
    response = response_to(
        model, "Hi", tools=[hosted, function("f"), group], text={"format": form}, **fields
    )
    assert response["tools"] == [function("f", strict=True), group]
    assert response["text"] == {"format": form | {"strict": True}}
    assert {name: response[name] for name in fields} == fields
    assert response["store"] is False


def test_a_stream_can_show_life_after_any_token(model):
    tools = [function("f"), custom("g")]
    reply = prepared(model, stream=True, tools=tools, top_logprobs=1, reasoning={"summary": "auto"})
    events = received(reply.opening())
    for delta in model.run_script(reply.request_state, BUSY)[0]:
        life = received(reply.keep_alive())
        assert life
        events += life + received(reply.events(delta))
    response = checked(events + received(reply.ending()))[-1]["response"]
    assert outline(response) == outline(response_to(model, BUSY, tools=tools))


def test_a_failure_ends_the_stream_without_finishing_half_a_call(model):
    reply = prepared(model, stream=True, tools=TOOLS)
    events = received(reply.opening()) + received(reply.keep_alive())
    for delta in model.run_script(reply.request_state, written_call("f"))[0][:-8]:
        events += received(reply.events(delta))
    events += received(reply.failure(ApiError(503, "It died of \ud800.")))
    *before, error, failed = map(typed, events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert not [event for event in before if event.type.endswith(".done")]
    assert (error.type, error.message) == ("error", "It died of ?.")
    assert (failed.response.status, failed.response.error.code) == ("failed", "server_error")
    assert [item.status for item in failed.response.output] == ["incomplete"]


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
@pytest.mark.parametrize(
    ("script", "ending"),
    [
        (BUSY, "stop"),
        ("", "stop"),
        ("<think>Cut", "length"),
        ('<tool_call>\n{"name": "f", "arguments": {"a": "b', "length"),
        (written_call("f", '{"a": "raw\nnewline"}'), "stop"),
    ],
)
def test_a_reply_sent_back_gives_the_prompt_of_chat_completions(model, script, ending, kept):
    fields = {"tools": TOOLS, "reasoning": {"summary": "auto"}, "include": ENCRYPTED}
    output = response_to(model, script, ending, **fields)["output"]
    for item in [item for item in output if item["type"] == "reasoning"]:
        for key in {"content", "summary", "encrypted_content"} - {kept}:
            del item[key]
    call_ids = [item["call_id"] for item in output if "call_id" in item]
    items = [said("user", "Hello"), *output, *(result("ok", each) for each in call_ids)]

    tools = [{"function": {"name": name, "parameters": SCHEMA}} for name in "fg"]
    reply = chat_templates.answered(model, script, ending, tools=tools).message.model_dump()
    for call, call_id in zip(reply["tool_calls"] or (), call_ids, strict=True):
        call["id"] = call_id
    results = [said("tool", "ok", tool_call_id=each) for each in call_ids]
    messages = [said("user", "Hello"), reply, *results]
    expected = chat_templates.prompt_of(model, messages=messages, tools=tools)
    assert prompt_of(model, input=items, tools=TOOLS) == expected

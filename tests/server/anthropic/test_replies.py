"""The messages and events that the `anthropic` package gets for a scripted model's exact tokens."""

import json

import pytest
from anthropic import BadRequestError, beta_tool
from anthropic.types import ModelInfo
from pydantic import BaseModel

from tests.server.anthropic.helpers import (
    HELLO,
    REQUEST,
    TOOLS,
    events_of,
    message_of,
    post,
    text,
    validated,
)

pytestmark = pytest.mark.slow

THOUGHT = "<think>\nOne.\n\nTwo.\n</think>\n\n"


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def reply(server, script, **fields):
    """Returns the whole message, after checking that the stream and its helper agree with it."""
    server.engine.script, fields = script, {"tools": TOOLS} | fields
    whole = message_of(post(server, **fields))
    events_of(post(server, stream=True, **fields))
    with server.anthropic.messages.stream(**REQUEST | fields) as stream:
        assert _without_ids(stream.get_final_message()) == _without_ids(whole)
    return whole


def _without_ids(message):
    return message.model_dump(
        exclude={"id": True, "content": {"__all__": {"id"}}}, exclude_none=True
    )


def blocks(message):
    keys = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, keys[block.type])) for block in message.content]


def send_back(server, message):
    """Sends a reply back as the SDK's users do, and returns the prompt that it becomes."""
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "ok"} for call in calls]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": results or "Go on"},
    ]
    server.anthropic.messages.create(**REQUEST | {"messages": [HELLO, *turns]}, tools=TOOLS)
    return server.last_request.prompt_token_ids


def test_blocks_come_in_the_order_they_were_written(scripted):
    first, second = call('{"a": "é\\u2028"}'), call("{}", "g")
    message = reply(scripted, f"{THOUGHT}Let me see.\n{first}\n{second}\nDone.")
    assert blocks(message) == [
        ("thinking", "One.\n\nTwo."),
        ("text", "Let me see."),
        ("tool_use", {"a": "é\u2028"}),
        ("tool_use", {}),
        ("text", "Done."),
    ]
    assert [block.name for block in message.content[2:4]] == ["f", "g"]
    assert message.content[0].signature
    assert message.stop_reason == "tool_use"


@pytest.mark.parametrize(
    ("script", "fields", "content", "stop"),
    [
        ("Yes", {}, [("text", "Yes")], ("end_turn", None)),
        ("", {}, [], ("end_turn", None)),
        ("Yes", {"max_tokens": 2}, [("text", "Ye")], ("max_tokens", None)),
        (THOUGHT, {"max_tokens": 5}, [("thinking", "One")], ("max_tokens", None)),
        (
            f"{THOUGHT}Yes\n\nNo",
            {"stop_sequences": ["x", "\n\n"]},
            [("thinking", "One.\n\nTwo."), ("text", "Yes")],
            ("stop_sequence", "\n\n"),
        ),
        (call("{}"), {"stop_sequences": ["</tool_call>"]}, [("tool_use", {})], ("tool_use", None)),
        (
            f"<think>So {call('{}')}</think>",
            {},
            [("thinking", "So"), ("tool_use", {})],
            ("tool_use", None),
        ),
        (
            call("{}") + call("{}", "g"),
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            [("tool_use", {})],
            ("tool_use", None),
        ),
    ],
)
def test_each_way_to_end_has_its_reason_and_can_be_sent_back(
    scripted, script, fields, content, stop
):
    message = reply(scripted, script, **fields)
    assert blocks(message) == content
    assert (message.stop_reason, message.stop_sequence) == stop
    send_back(scripted, message)


def test_max_tokens_is_clamped_to_the_context(scripted):
    long = [{"role": "user", "content": "x" * 2000}]
    message = reply(scripted, "y" * 99, messages=long, tools=[], max_tokens=32_000)
    room = 2048 - message.usage.input_tokens
    assert blocks(message) == [("text", "y" * room)]
    assert message.stop_reason == "model_context_window_exceeded"
    exact = reply(scripted, "y" * 99, messages=long, tools=[], max_tokens=room)
    assert exact.stop_reason == "max_tokens"


_DEEP = '{"a": ' + "[" * 59 + "]" * 59 + "}"


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (call('{"a": "x\ny"}'), {"a": "x\ny"}),
        ('<tool_call>{"name": "f", "arguments": {"a": 12', {"arguments": '{"a": 12'}),
        (call('{"a": 18446744073709551616}'), {"a": 2**64}),
        (call(_DEEP.replace("[]", "")), json.loads(_DEEP.replace("[]", ""))),
        *(
            (call(bad), {"arguments": bad})
            for bad in ("{'a': 1}", '{"a": NaN}', '{"a": 1e999}', '{"a": "\\ud800"}', "[1]", _DEEP)
        ),
    ],
)
def test_bad_arguments_are_repaired_or_kept_whole(scripted, script, expected):
    message = reply(scripted, script)
    assert (blocks(message), message.stop_reason) == ([("tool_use", expected)], "tool_use")
    send_back(scripted, message)


def test_a_call_that_was_cut_short_cannot_pass_for_a_whole_one(scripted, model):
    start = call("{}", "g") + '<tool_call>{"name": "f", "arguments": {"a": 12'
    message = reply(scripted, start + "3}}", max_tokens=len(model.ids(start)))
    assert blocks(message) == [("tool_use", {}), ("tool_use", {"arguments": '{"a": 12'})]
    assert message.stop_reason == "max_tokens"
    send_back(scripted, message)


@pytest.mark.parametrize("is_eager", [False, True])
def test_arguments_stream_unchecked_only_if_the_tool_asks(scripted, is_eager):
    tools = [TOOLS[0] | {"eager_input_streaming": is_eager}]
    assert blocks(reply(scripted, call('{"a":"x"}'), tools=tools)) == [("tool_use", {"a": "x"})]
    events = events_of(post(scripted, tools=tools, stream=True))
    pieces = [event.delta.partial_json for event in events if event.type == "content_block_delta"]
    assert pieces == ([*'{"a":"x"}'] if is_eager else ['{"a":"x"}'])


def test_omitted_thinking_still_reaches_the_next_prompt(scripted, model):
    script = THOUGHT.replace("Two", "Zwölf") + call("{}")
    omitted = reply(scripted, script, thinking={"type": "adaptive", "display": "omitted"})
    assert blocks(omitted) == [("thinking", ""), ("tool_use", {})]
    prompt = send_back(scripted, omitted)
    assert prompt == send_back(scripted, reply(scripted, script))
    assert "Zwölf" in model.tokenizer.decode(list(prompt))


def test_usage_splits_the_prompt_and_counts_thinking(scripted, model):
    scripted.engine.num_cached_tokens = 16
    usage = reply(scripted, f"{THOUGHT}Yes").usage
    size = len(scripted.last_request.prompt_token_ids)
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (size - 16, 16)
    assert usage.output_tokens == len(model.ids(f"{THOUGHT}Yes")) + 1
    assert usage.output_tokens_details.thinking_tokens == len(model.ids("<think>\nOne.\n\nTwo."))
    start = events_of(post(scripted, tools=TOOLS, stream=True))[0].message.usage
    assert (start.input_tokens, start.cache_read_input_tokens) == (size - 16, 16)


def test_a_prefill_is_continued_and_not_repeated(scripted):
    messages = [HELLO, {"role": "assistant", "content": [text("One,")]}]
    assert blocks(reply(scripted, " two", messages=messages)) == [("text", " two")]


def test_the_sdk_parses_structured_output_on_both_of_its_routes(scripted):
    class Place(BaseModel):
        city: str

    scripted.engine.script = '{"city": "Oslo"}'
    for messages in (scripted.anthropic.messages, scripted.anthropic.beta.messages):
        assert messages.parse(**REQUEST, output_format=Place).parsed_output == Place(city="Oslo")
        assert "city" in scripted.engine.commands[-1].grammar.source


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_sdks_tool_runner_finishes_a_loop_at_its_defaults(scripted, model, is_stream):
    @beta_tool
    def f(a: str) -> str:
        """Doubles a text."""
        scripted.engine.script = "Done"
        return a * 2

    scripted.engine.script = call('{"a": "Oslo"}')
    runner = scripted.anthropic.beta.messages.tool_runner(**REQUEST, tools=[f], stream=is_stream)
    assert blocks(runner.until_done()) == [("text", "Done")]
    prompt = model.tokenizer.decode(list(scripted.last_request.prompt_token_ids))
    assert "Hello" in prompt
    assert "OsloOslo" in prompt


def test_a_thread_is_refused_with_the_sdks_own_error(scripted):
    with pytest.raises(BadRequestError, match="thread: this field is not supported") as caught:
        scripted.anthropic.beta.messages.create(**REQUEST, thread={"type": "create"})
    assert caught.value.error_code == "thread_unsupported_request"


def test_each_reply_has_its_own_request_id(scripted):
    client = scripted.anthropic
    with client.messages.stream(**REQUEST) as stream:
        stream.until_done()
    count = client.messages.count_tokens(model="scripted", messages=[HELLO])
    ids = {stream.request_id, client.messages.create(**REQUEST)._request_id, count._request_id}
    assert [each[:4] for each in ids] == ["req_"] * 3


def test_the_sdk_lists_the_models(scripted):
    (listed,) = scripted.anthropic.models.list(limit=5)
    assert (listed.id, listed.max_input_tokens) == ("scripted", 2048)
    assert scripted.anthropic.models.retrieve("scripted") == listed
    card = scripted.http.get("/v1/models/scripted").json()
    validated(ModelInfo, {key: card[key] for key in card.keys() & ModelInfo.model_fields})

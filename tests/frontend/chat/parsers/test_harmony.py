"""gpt-oss's messages: channels, preambles, recipients and end tokens."""

import pytest

from ferrule.frontend.delta import Answer, Reasoning, ToolCall, ToolCallEnd
from ferrule.frontend.tool_formats import HARMONY
from tests.support.scripted_chat import calls_of
from tests.support.tool_formats import QUESTION, TOOLS, model_for

NEXT = "<|end|><|start|>assistant"
ANALYSIS = f"<|channel|>analysis<|message|>Hm.{NEXT}"
FINAL = "<|channel|>final<|message|>"


@pytest.fixture(scope="module")
def model():
    return model_for(HARMONY)


@pytest.mark.parametrize(
    ("script", "ending", "events"),
    [
        (f"{ANALYSIS}{FINAL} Yes\n<|return|>More", "length", [Reasoning("Hm."), Answer(" Yes\n")]),
        (f"{ANALYSIS}{ANALYSIS}{FINAL}Yes", "stop", [Reasoning("Hm.\nHm."), Answer("Yes")]),
        (f"{FINAL}A{NEXT}{ANALYSIS}{FINAL}B", "stop", [Answer("A"), Reasoning("Hm."), Answer("B")]),
        (f"{FINAL}Write <¦|end|>.", "stop", [Answer("Write <|end|>.")]),
        (f"{ANALYSIS}<|channel|>fin", "length", [Reasoning("Hm.")]),
        ("<|channel|>final Yes", "stop", [Answer("Yes")]),
        (" No header", "stop", [Answer(" No header")]),
        ("<|channel|>analysis to=python<|message|>1 + 1<|call|>", "stop", [Reasoning("1 + 1")]),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS])
def test_channels(model, script, ending, events, tools):
    assert model.reply(script, ending, tools=tools).events == events


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.now <|constrain|>json",
        "<|channel|>analysis to=functions.now code",
        " to=functions.now<|channel|>commentary json",
        "<|channel|>commentary to=now",
    ],
)
def test_a_call_after_a_preamble_ends_the_reply(model, header):
    script = (
        f"{ANALYSIS}<|channel|>commentary<|message|>Wait.{NEXT}{header}<|message|>{{}}<|call|>x"
    )
    reply = model.reply(script, "length", tools=TOOLS)
    assert reply.events[:2] == [Reasoning("Hm."), Answer("Wait.")]
    assert list(map(type, reply.events[2:])) == [ToolCall, ToolCallEnd]
    assert (calls_of(reply), reply.finish_reason) == ([("now", "{}")], "tool_calls")


@pytest.mark.parametrize(
    ("body", "arguments", "text", "reason"),
    [
        ('{"a": "b', '{"a": "b', "", "stop"),
        ('{"a": 1', '{"a": 1', "", "stop"),
        ('{"a": 1} Done.', '{"a": 1}', "Done.", "tool_calls"),
        ("", "{}", "", "tool_calls"),
    ],
)
def test_a_call_is_complete_only_if_its_json_is(model, body, arguments, text, reason):
    reply = model.reply(f" to=functions.now<|message|>{body}<|call|>", tools=TOOLS)
    assert (calls_of(reply), reply.text) == ([("now", arguments)], text)
    assert reply.finish_reason == reason


def test_a_call_is_text_if_none_may_be_made(model):
    script = " to=functions.now<|channel|>commentary json<|message|>{}<|call|>"
    assert model.reply(script, tools=TOOLS, tool_choice="none").events == [Answer("{}")]


def test_a_continued_message_has_no_header(model):
    messages = [QUESTION, {"role": "assistant", "content": "Up"}]
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    assert model.reply(" to=5<|return|>", messages=messages, **fields).events == [Answer(" to=5")]


def test_logprobs_are_those_of_the_final_channel(model):
    reply = model.reply(f"{ANALYSIS}{FINAL}Yes<|return|>", logprobs=0)
    assert [entry.token_id for entry in reply.text_logprobs] == model.ids("Yes")


@pytest.mark.parametrize(("tools", "channel"), [(None, "final<|message|>"), (TOOLS, "")])
def test_a_spent_thinking_budget_opens_the_next_message(model, tools, channel):
    budget = model.chat(thinking_token_budget=5, tools=tools).prompts[0].thinking_budget
    assert list(budget.ending) == model.ids(f"{NEXT}<|channel|>{channel}")


def test_a_call_that_is_cut_before_its_arguments_cannot_pass_for_one_with_none(model):
    reply = model.reply("<|channel|>commentary to=functions.now<|message|>", "length", tools=TOOLS)
    call, end = reply.events
    assert (call.arguments, end) == ("{", ToolCallEnd(is_complete=False))

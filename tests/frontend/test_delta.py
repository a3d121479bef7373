"""The order of a choice's events, the ends of its calls, and its count of reasoning tokens."""

import pytest
import transformers

from ferrule.frontend.delta import Answer, Reasoning, ToolCall, ToolCallEnd
from tests.support.scripted_chat import ScriptedModel, add_markers, named

START = '<tool_call>{"name": "f", "arguments": {"a": 1'
CALL = START + "}}</tool_call>"
WHOLE = ['{"a": 1}', ToolCallEnd(is_complete=True)]


@pytest.fixture(scope="module")
def model(tiny_llama):
    return ScriptedModel(add_markers(transformers.AutoTokenizer.from_pretrained(tiny_llama)))


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (f"<think>a</think>b{CALL}c", [Reasoning("a"), Answer("b"), *WHOLE, Answer("c")]),
        (f"{CALL}\n{CALL}\n", WHOLE * 2),
        (CALL + START, [*WHOLE, '{"a": 1', ToolCallEnd(is_complete=False)]),
        (f"<think>{CALL}</think>b", [Answer("b"), *WHOLE]),
        (f"<think>{CALL}</think>b{CALL}", [Answer("b"), Reasoning(CALL), *WHOLE]),
    ],
)
def test_events_keep_their_order_and_each_call_has_an_end(model, script, expected):
    events = model.reply(script, "length", tools=[named("f")]).events
    assert [e.arguments if isinstance(e, ToolCall) else e for e in events] == expected


@pytest.mark.parametrize(
    ("script", "reasoning"), [("ab", ""), ("<think>\né b\n</think>\n\nc", "<think>\né b")]
)
def test_the_tokens_up_to_the_last_of_the_reasoning_are_counted(model, script, reasoning):
    assert model.reply(script).num_reasoning_tokens == len(model.ids(reasoning))

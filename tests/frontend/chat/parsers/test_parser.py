"""Parsing reasoning and tool calls from a response, however its text is split into tokens."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.core.request import RequestUpdate
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.chat.response_structure import ResponseStructure
from ferrule.frontend.choice_processor import ChoiceProcessor
from ferrule.frontend.delta import Delta
from ferrule.frontend.stops import Stops
from ferrule.frontend.structured_output.argument_types import ArgumentTypes
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tool_formats import (
    HERMES,
    LLAMA3,
    MISTRAL,
    NEWER_MISTRAL,
)

F = '{"name": "f", "arguments": {"a": 1}}'
G = '{"name": "g", "arguments": {}}'
CALL_F, CALL_G = ("f", '{"a": 1}'), ("g", "{}")
TRICKY = '{"a": "\\"}</tool_call>\\\\", "b": [{}]}'


def deltas_of(pieces, ending="stop", **structure):
    """Streams the pieces, each as one ordinary token, and returns the deltas."""
    tokenizer = Tokenizer(None)
    tokenizer.token_bytes = lambda token_id: [*pieces, ""][token_id].encode()
    structure, params = (
        ResponseStructure(**{"functions": dict.fromkeys("fg", ArgumentTypes({}))} | structure),
        SamplingParams(),
    )
    output = ChoiceProcessor(tokenizer, [], params, Stops(params, tokenizer), structure)
    deltas = [output.feed(RequestUpdate(0, [token_id])) for token_id in range(len(pieces))]
    deltas[-1].extend(output.feed(RequestUpdate(0, [len(pieces)], ending)))
    return deltas


def joined(deltas):
    whole = Delta(0)
    for delta in deltas:
        whole.extend(delta)
    calls = [(call.name, call.arguments) for call in whole.tool_calls]
    return whole.reasoning, whole.text, calls, whole.finish_reason


def parse(text, **structure):
    whole = joined(deltas_of([text], **structure))
    assert joined(deltas_of([*text, ""], **structure)) == whole
    return whole


@pytest.mark.parametrize(
    ("tool_format", "text", "content", "expected"),
    [
        (HERMES, f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", "fg"),
        (HERMES, f"Let me see.\n\n<tool_call>{F}</tool_call>", "Let me see.", "f"),
        (HERMES, f"<tool_call>{F}</tool_call> Done.", "Done.", "f"),
        (HERMES, f"<tool_call>{F}", "", "f"),
        (HERMES, '<tool_call>{"arguments": {"a": 1}, "id": [3], "name": "f"}', "", "f"),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}</tool_call>', "", "f"),
        (HERMES, '<tool_call>{"name": "f", "arguments": {"a": 1}\n</tool_call>', "", "f"),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", "g"),
        (HERMES, '<tool_call>{"name": "g", "arguments": null}</tool_call>', "", "g"),
        (LLAMA3, F.replace("arguments", "parameters"), "", "f"),
        (LLAMA3, f"<|python_tag|>{F}; {G}", "", "fg"),
        (LLAMA3, '\n{"type": "function", "name": "g", "parameters": {}}', "", "g"),
        (MISTRAL, f"[TOOL_CALLS] [{F}, {G}]", "", "fg"),
        (MISTRAL, f"Sure.[TOOL_CALLS][{F}]", "Sure.", "f"),
        (NEWER_MISTRAL, '[TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]g[ARGS]{}', "", "fg"),
        (NEWER_MISTRAL, f"[TOOL_CALLS][{F}]", "", "f"),
    ],
)
def test_calls_in_each_format(tool_format, text, content, expected):
    wanted = [{"f": CALL_F, "g": CALL_G}[name] for name in expected]
    assert parse(text, tool_format=tool_format) == ("", content, wanted, "tool_calls")


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (HERMES, " a < b <tool_cal \n"),
        (HERMES, F),
        (HERMES, "Use <tool_call> tags </tool_call>."),
        (HERMES, '<tool_call>{"name": 5}</tool_call>'),
        (HERMES, '<tool_call>{"name": "\\ud800", "arguments": {}}'),
        (HERMES, '<tool_call>{"name": "f'),
        (LLAMA3, '{"name": "Ada", "parameters": {}}'),
        (LLAMA3, '{"name": "f", "age": 3}'),
        (LLAMA3, f"For example {F}"),
        (MISTRAL, "[1, 2] [TOOL_CALLS] none"),
        (NEWER_MISTRAL, "[TOOL_CALLS] none"),
    ],
)
def test_what_is_no_call_stays_text(tool_format, text):
    assert parse(text, tool_format=tool_format) == ("", text, [], "stop")


def test_markers_and_braces_inside_a_string_do_not_end_a_call():
    text = f'<tool_call>{{"name": "f", "arguments": {TRICKY}}}</tool_call>'
    assert parse(text, tool_format=HERMES)[1:3] == ("", [("f", TRICKY)])


def test_arguments_stream_and_only_the_first_piece_names_the_call():
    pieces = ['<tool_call>{"name": "f", "arguments": {"a', '": 1', "}}</tool_call>"]
    first, *rest = (delta.tool_calls[0] for delta in deltas_of(pieces, tool_format=HERMES))
    assert (first.name, first.arguments, first.id[:5]) == ("f", '{"a', "call_")
    assert [(c.id, c.name, c.arguments) for c in rest] == [(None, None, '": 1'), (None, None, "}")]


def test_mistrals_ids_are_nine_letters_and_digits():
    (delta,) = deltas_of([f"[TOOL_CALLS][{F}, {G}]"], tool_format=MISTRAL)
    ids = {call.id for call in delta.tool_calls}
    assert [len(call_id) for call_id in ids if call_id.isalnum()] == [9, 9]


@pytest.mark.parametrize("ending", ["stop", "length"])
def test_a_call_that_is_cut_short_is_not_reported_as_complete(ending):
    text = '<tool_call>{"name": "f", "arguments": {"a'
    assert parse(text, tool_format=HERMES, ending=ending) == ("", "", [("f", '{"a')], ending)


def test_only_the_first_call_is_kept_if_one_was_asked_for():
    assert parse(f"[TOOL_CALLS][{F}, {G}]", tool_format=MISTRAL, may_call_several=False)[2] == [
        CALL_F
    ]


def test_a_structured_answer_may_quote_a_call():
    text = f'"<tool_call>{F}"'
    assert parse(text, tool_format=HERMES, may_call_after_text=False) == ("", text, [], "stop")


@pytest.mark.parametrize(
    ("reasoning", "text", "expected"),
    [
        ("optional", "\n<think>\nHm.\n\nSo.\n</think>\n\nYes \n", ("Hm.\n\nSo.", "Yes \n")),
        ("optional", "<think>\n\n</think>\n\nYes", ("", "Yes")),
        ("optional", " Yes <think>no</think>", ("", " Yes <think>no</think>")),
        ("optional", "<think>Hm </thi", ("Hm </thi", "")),
        ("optional", "<thi", ("", "<thi")),
        ("begun", "Hm.</think>Yes</think>", ("Hm.", "Yes</think>")),
        ("begun", "<think>Hm.</think>Yes", ("Hm.", "Yes")),
    ],
)
def test_reasoning_is_split_from_the_answer(reasoning, text, expected):
    assert parse(text, reasoning=reasoning)[:2] == expected


def test_a_call_inside_reasoning_yields_to_one_after_it():
    text = f"<think><tool_call>{G}</think>\n<tool_call>{F}</tool_call>"
    assert parse(text, reasoning="optional", tool_format=HERMES)[:3] == (
        f"<tool_call>{G}",
        "",
        [CALL_F],
    )


FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]"),
    *("[ARGS]", "[CALL_ID]", F, G, TRICKY, '{"name": "f"', '"arguments": ', *'{}[]",:;<\\ \nf'),
]


@settings(derandomize=True, deadline=None, database=None, max_examples=200)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS)).map("".join),
    cuts=st.sets(st.integers(0, 120)),
    tool_format=st.sampled_from([None, HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL]),
    reasoning=st.sampled_from(["never", "optional", "begun"]),
)
def test_no_cut_changes_the_result_and_no_plain_text_is_lost(text, cuts, tool_format, reasoning):
    structure = {"tool_format": tool_format, "reasoning": reasoning}
    pieces = [text[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    _, content, found, _ = whole = parse(text, **structure)
    assert joined(deltas_of(pieces, **structure)) == whole
    if reasoning == "never" and not found:
        assert content == text

"""Response grammars: whatever they allow parses as valid reasoning, text and tool calls."""

import json

import jsonschema
import pytest
import transformers

from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.tool_formats import (
    HERMES,
    LLAMA3,
    MISTRAL,
    MISTRAL_THINK_TAGS,
    NEWER_MISTRAL,
)
from tests.support.random_model import RandomModel
from tests.support.scripted_chat import TOOLS, WEATHER, add_markers, named


@pytest.fixture(scope="module")
def model_for(tiny_llama):
    def make(tool_format=None, *, has_marker_tokens=True):
        source = transformers.AutoTokenizer.from_pretrained(tiny_llama)
        return RandomModel(
            add_markers(source) if has_marker_tokens else source, ParserConfig(tool_format, True)
        )

    return make


def check_calls(reply):
    for call in reply.tool_calls:
        schema = {"weather": WEATHER, "time": {"const": {}}}[call.name]
        jsonschema.validate(json.loads(call.arguments), schema)
    return [call.name for call in reply.tool_calls]


@pytest.mark.parametrize("has_marker_tokens", [False, True])
@pytest.mark.parametrize("tool_format", [HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL])
def test_whatever_the_grammar_allows_parses_as_valid_calls(
    model_for, tool_format, has_marker_tokens
):
    model = model_for(tool_format, has_marker_tokens=has_marker_tokens)

    def names(seeds, wanted="", **chat):
        replies = [model.reply(s, wanted, tools=TOOLS, effort="none", **chat) for s in seeds]
        assert {(reply.text, reply.finish_reason) for reply in replies} == {("", "tool_calls")}
        return [check_calls(reply) for reply in replies]

    required = names(range(8), tool_choice="required")
    assert {name for each in required for name in each} == {"weather", "time"}
    assert names(range(3), tool_choice=named("time")) == [["time"]] * 3
    assert all(
        len(n) == 1 for n in names(range(8), tool_choice="required", parallel_tool_calls=False)
    )
    assert all(names(range(3), tool_format.start))  # strict tools hold a call that the model chose
    free = model.reply(0, "No.<end>", tools=TOOLS, effort="none")
    assert (free.text, free.tool_calls) == ("No.", [])


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (HERMES, "\n".join(['<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'] * 2)),
        (LLAMA3, "; ".join(['{"name": "time", "parameters": {}}'] * 2)),
        (MISTRAL, "[TOOL_CALLS] " + json.dumps([{"name": "time", "arguments": {}}] * 2)),
        (NEWER_MISTRAL, "[TOOL_CALLS]time[ARGS]{}" * 2),
    ],
)
def test_a_model_may_write_required_calls_as_it_was_trained_to(model_for, tool_format, text):
    model = model_for(tool_format)
    reply = model.reply(0, f"{text}<end>", tools=TOOLS, tool_choice="required")
    assert reply.token_ids == model.tokenizer.encode(f"{text}<end>").token_ids
    assert check_calls(reply) == ["time", "time"]


@pytest.mark.parametrize("has_marker_tokens", [False, True])
@pytest.mark.parametrize(("effort", "opening"), [("high", ""), (None, "<think>")])
def test_reasoning_is_free_and_the_answer_is_not(model_for, has_marker_tokens, effort, opening):
    model = model_for(has_marker_tokens=has_marker_tokens)
    wanted = f"{opening}Any <thing>.\n</think>\n\nmaybe"
    reply = model.reply(0, wanted, params={"choice": ["yes", "no"]}, effort=effort)
    assert (reply.reasoning, reply.text in ("yes", "no")) == ("Any <thing>.", True)


def test_reasoning_cannot_be_ended_by_spelling_its_marker_out(model_for):
    wanted = [*"a</think>no", "</think>", "yes"]
    reply = model_for().reply(0, wanted, params={"choice": ["yes"]}, effort="high")
    assert (reply.reasoning, reply.text) == ("a</think>no", "yes")


def test_a_call_whose_marker_is_spelled_out_does_not_escape_its_schema(model_for):
    text = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
    reply = model_for(HERMES).reply(0, [*text, "<end>"], tools=TOOLS, effort="none")
    assert (reply.text, reply.tool_calls) == (text, [])


def test_mistrals_thought_and_call_id_are_allowed(tiny_llama):
    source = add_markers(transformers.AutoTokenizer.from_pretrained(tiny_llama))
    model = RandomModel(source, ParserConfig(NEWER_MISTRAL, True, MISTRAL_THINK_TAGS))
    wanted = "[THINK]Hm[/THINK][TOOL_CALLS]time[CALL_ID]abcDEF123[ARGS]{}<end>"
    reply = model.reply(0, wanted, tools=TOOLS, tool_choice="required")
    assert reply.token_ids == model.tokenizer.encode(wanted).token_ids
    assert (reply.reasoning, check_calls(reply)) == ("Hm", ["time"])


def test_only_allowed_tools_can_be_called(model_for):
    tools = [{"function": {"name": name}} for name in ("drop", "time")]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("time")]}}
    wanted = '<tool_call>\n{"name": "drop", "arguments": {}}\n</tool_call><end>'
    reply = model_for(HERMES).reply(0, wanted, tools=tools, tool_choice=choice, effort="none")
    assert {call.name for call in reply.tool_calls} == {"time"}


def test_with_tools_and_a_format_the_reply_is_one_or_the_other(model_for):
    model, request = model_for(HERMES), {"params": {"choice": ["yes"]}, "tools": TOOLS}
    replies = [model.reply(0, wanted, effort="none", **request) for wanted in ("y", "<tool_call>")]
    assert [(r.text, bool(check_calls(r))) for r in replies] == [("yes", False), ("", True)]


@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        (None, "{}"),
        ({"type": "object", "title": "F", "properties": {}, "required": []}, "{}"),
        ({"properties": {}, "additionalProperties": {}}, '{ "a": 1}'),
        ({"type": "object"}, '{ "a": 1}'),
    ],
)
def test_only_a_tool_with_no_parameters_is_held_to_none(model_for, parameters, arguments):
    tools = [{"function": {"name": "f", "parameters": parameters}}]
    wanted = '{"name": "f", "parameters": { "a": 1}}'
    reply = model_for(LLAMA3).reply(0, wanted, tools=tools, tool_choice=named("f"))
    assert reply.tool_calls[0].arguments == arguments


def test_json_whitespace_is_bounded(model_for):
    reply = model_for().reply(0, "{" + " " * 100, params={"json": WEATHER}, effort="none")
    assert " " * 40 in reply.text
    assert " " * 41 not in reply.text

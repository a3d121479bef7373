"""Replies that a checkpoint's `response_template` describes, with transformers as the judge."""

import pytest

from ferrule.core.errors import ConfigError
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.delta import Answer
from ferrule.frontend.options import TextOptions
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tool_formats import GEMMA4, HERMES
from tests.support.scripted_chat import ScriptedModel, named
from tests.support.tool_formats import TEMPLATES, TOOLS, parsed, source_for, template, values_of

TEMPLATE = template("<|run|>{{ f.name }}: {{ f.arguments }}<|done|>")
SPEC = {
    "start_anchor": "<start>assistant\n",
    "fields": {
        "thinking": {"open": "<|plan|>", "close": ["<|done|>", "<|done|>!"]},
        "tool_calls": {
            "open_pattern": r"\s*<\|run\|>(?P<name>\w+):",
            "close_pattern": r"\.(?:<\|done\|>|<end>)\s*",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {"close": "<end>"},
    },
}
NOTE = '<|run|>save_note:\ncode: 007\nline: 5\ntags: ["a"]\ndone: true.'


def described(spec=SPEC, text=TEMPLATE, *, has_tokens=True):
    source = source_for(text, has_tokens=has_tokens, extra="<|plan|>")
    source.response_template = spec
    return source


@pytest.mark.parametrize(
    ("prefill", "script"),
    [
        ("", " Just text, with a < in it. \n"),
        ("", f"<|plan|>\nHm.\n\nSo.\n<|done|>!\nWait.\n\n{NOTE}<|done|>\n<|run|>now:.<|done|>"),
        ("", NOTE),
        ("<|plan|>\n", "Hm.<|done|>Yes"),
        ("<|plan|><|done|>\n", "Yes"),
    ],
)
def test_a_reply_parses_as_in_transformers(prefill, script):
    source = described()
    model = ScriptedModel(source, TEMPLATE + f"{{{{ {prefill!r} }}}}")
    prompt = model.chat(tools=TOOLS).prompts[0].text
    expected = source.parse_response(script + "<end>", prefix=prompt, tools=TOOLS)
    functions = [call["function"] for call in expected.get("tool_calls", ())]
    calls = [(function["name"], function["arguments"]) for function in functions]

    reply = model.reply(script, tools=TOOLS)
    assert (reply.reasoning, reply.text) == (
        expected.get("thinking", ""),
        expected.get("content", ""),
    )
    assert values_of(reply) == calls
    structure = model.chat(tools=TOOLS).structure
    for place in range(len(script)):
        found = parsed(structure, [script[:place], script[place:]])
        assert found == (reply.reasoning + reply.text, calls)


@pytest.mark.parametrize(
    ("script", "ending"),
    [(NOTE, "length"), ("<|run|>other:.<|done|>", "stop"), ("<¦|run|>now:.<|done|>", "stop")],
)
def test_a_call_that_is_cut_off_unknown_or_spelled_out_stays_text(script, ending):
    reply = ScriptedModel(described(), TEMPLATE).reply(script, ending, tools=TOOLS)
    assert reply.events == [Answer(script.replace("¦", ""))]


def test_text_streams_and_little_of_it_is_kept():
    model = ScriptedModel(described(), TEMPLATE, 2**16)
    request_state = model.chat()
    (deltas,) = model.run_script(request_state, "ab" + " " * 3000 + "c")
    assert [delta.text for delta in deltas[:2]] == ["a", "b"]
    assert "".join(delta.text for delta in deltas) == "ab" + " " * 3000 + "c"


def test_a_forced_call_is_hermess():
    model = ScriptedModel(described(), TEMPLATE)
    request_state = model.chat(tools=TOOLS, tool_choice=named("now"))
    assert request_state.grammar is not None
    assert request_state.structure.tool_format == HERMES


@pytest.mark.parametrize(
    ("opening", "parser", "expected"),
    [
        (r"<\|tool_call>call:(?P<name>\w+)", "auto", "gemma4"),
        (r"<\|tool_call>call:(?P<name>\w+)", "hf", "hf"),
        (r"<\|tool_call>run (?P<name>\w+)", "auto", "hf"),
        (r"<\|tool_call>run (?P<name>\w+)", "hermes", "hermes"),
    ],
)
def test_a_known_format_is_used_where_the_template_agrees_with_it(opening, parser, expected):
    calls = SPEC["fields"]["tool_calls"] | {"open_pattern": opening}
    source = described(SPEC | {"fields": {"tool_calls": calls}})
    tokenizer = Tokenizer(source, TEMPLATES[GEMMA4])
    config = ParserConfig.of(tokenizer, TextOptions(tool_call_parser=parser))
    assert config.tool_parser_name == expected


@pytest.mark.parametrize(("spec", "problem"), [(None, "is missing"), ({"version": 9}, "version")])
def test_a_template_that_cannot_be_used_is_an_error_only_if_asked_for(spec, problem):
    tokenizer = Tokenizer(described(spec), TEMPLATES[HERMES])
    assert ParserConfig.of(tokenizer, TextOptions()).tool_format == HERMES
    with pytest.raises(ConfigError, match=problem):
        ParserConfig.of(tokenizer, TextOptions(tool_call_parser="hf"))

"""Each family's calls: the round trip through its template, types, streaming and mistakes."""

import json
import re
from functools import cache
from random import Random

import pytest

from ferrule.core.tool_format import syntax_of, words_of
from ferrule.frontend import tool_formats as formats
from ferrule.frontend.delta import Answer, Reasoning, ToolCall, ToolCallEnd
from tests.support import tool_formats as samples
from tests.support.scripted_chat import calls_of
from tests.support.tool_formats import (
    CALLS,
    ESCAPES,
    QUESTION,
    TEMPLATES,
    TOOLS,
    check_round_trip,
    values_of,
    written,
)

model_for = cache(samples.model_for)
QWEN, GLM, GEMMA, LFM2 = formats.QWEN_XML, formats.GLM47, formats.GEMMA4, formats.LFM2
KIMI, DSML = formats.KIMI_K2, "\uff5cDSML\uff5c"


def each_format(tool_formats=TEMPLATES):
    return pytest.mark.parametrize("tool_format", tool_formats, ids=lambda each: each.name)


def reply(tool_format, script, ending="stop", **fields):
    return model_for(tool_format).reply(script, ending, **{"tools": TOOLS} | fields)


def kinds_of(delta):
    return [type(event) for event in delta.events]


@pytest.mark.slow
@each_format()
def test_calls_that_the_template_writes_parse_back_at_every_split(tool_format):
    model = model_for(tool_format)
    for calls in CALLS[: 1 if tool_format == formats.HARMONY else None], ESCAPES:
        check_round_trip(model, written(model, calls), calls)


@each_format()
def test_a_long_string_streams(tool_format):
    model, calls = model_for(tool_format), [("save_note", {"owner": "word " * 20})]
    (deltas,) = model.run_script(model.chat(tools=TOOLS), written(model, calls))
    pieces = [call.arguments for delta in deltas for call in delta.tool_calls]
    assert json.loads("".join(pieces)) == calls[0][1]
    assert max(map(len, pieces)) < 15


@pytest.mark.slow
@each_format()
def test_a_call_that_is_cut_off_is_never_complete_with_less_in_it(tool_format):
    model, calls = model_for(tool_format), [("save_note", {"code": "wxyz", "line": 123})]
    token_ids = model.ids(written(model, calls))
    for length in range(1, len(token_ids)):
        cut = model.reply(token_ids[:length], "length", tools=TOOLS)
        if ToolCallEnd(is_complete=True) in cut.events:
            assert values_of(cut) == calls
        kept = cut.text + "".join(call.arguments for call in cut.tool_calls)
        for value in "wx", "wxyz", "12":
            assert value in kept or value not in model.tokenizer.decode(token_ids[:length])


@pytest.mark.slow
@each_format()
def test_scrambled_markers_parse_alike_at_any_split(tool_format):
    model, random = model_for(tool_format, has_tokens=False), Random(0)
    structure = model.chat(tools=TOOLS).structure
    whole = list(words_of(written(model, [("save_note", {"code": "a", "tags": ["b"]})])))
    words = [*words_of(syntax_of(tool_format)), *structure.think_tags, *"\n ,'\"\\[]{}()1x"]
    for _ in range(100):
        pieces = list(whole)
        for _ in range(random.randint(1, 4)):
            place = random.randrange(len(pieces))
            pieces[place : place + random.randint(0, 1)] = random.choices(words, k=2)
        text = "".join(pieces)
        outcomes = [samples.events_of(structure, each) for each in ([text], pieces, text)]
        assert outcomes[0] == outcomes[1] == outcomes[2], text


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"type": "string"}, '"a"', '"a"'),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a</parameter>b\n</function>", "a</parameter>b\n</function>"),
        ({"type": "string", "nullable": True}, "None", None),
        ({"type": ["string", "null"]}, "null ", "null "),
        ({"type": ["string", "integer"]}, "12", 12),
        ({"type": ["string", "integer"]}, "1.10", "1.10"),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[1, 2]", [1, 2]),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "[link]", "[link]"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"const": "true"}, "true", "true"),
        ({"$ref": "#/$defs/text"}, "12", "12"),
        ({"allOf": [{"$ref": "#/$defs/text"}], "title": "A"}, "12", "12"),
        ({"$ref": "#/properties/a"}, "12", 12),
        ({"$ref": "https://example.invalid/a"}, "12", 12),
        ({"type": "integer"}, " 12\n", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "TRUE", True),
        (
            {"type": "object"},
            "{'a': (True, None), 'b': 'x\\ud83d\\ude00'}",
            {"a": [True, None], "b": "x😀"},
        ),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, "{a: 1}", "{a: 1}"),
        ({"type": 5, "anyOf": "x", "enum": {}}, "true", True),
    ],
    ids=lambda value: str(value)[:30],
)
def test_values_take_their_types_from_the_schema(schema, text, expected):
    parameters = {"properties": {"a": schema}, "$defs": {"text": {"type": "string"}}}
    structure = model_for(QWEN).chat(tools=[{"function": {"name": "f", "parameters": parameters}}])
    call = (
        f"<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function></tool_call>"
    )
    for pieces in [call], call:
        found = samples.parsed(structure.structure, pieces)
        assert json.dumps(found) == json.dumps(("", [("f", {"a": expected})]))


@pytest.mark.parametrize(
    ("tool_format", "script", "text", "arguments"),
    [
        (
            QWEN,
            "So.\n<function=save_note><parameter=line>1</parameter></function>",
            "So.",
            {"line": 1},
        ),
        (
            QWEN,
            "<tool_call><function=save_note><parameter=code>\n1\n</function></tool_call>",
            "",
            {"code": "1"},
        ),
        (
            QWEN,
            '<tool_call>{"name": "save_note", "arguments": {"line": 1}}</tool_call>',
            "",
            {"line": 1},
        ),
        (
            GLM,
            "<tool_call>save_note\n<arg_key> line </arg_key>\n<arg_value>1</arg_value>",
            "",
            {"line": 1},
        ),
        (GLM, "<tool_call>save_note</tool_call>\nDone.", "Done.", {}),
        (
            GEMMA,
            '<|tool_call>call:save_note{text:Oslo, (Norway) <|"|>,owner:null,code:a<|"|>}',
            "",
            {"text": "Oslo, (Norway) ", "owner": None, "code": "a"},
        ),
        (GEMMA, "<|tool_call>call:save_note{tags:['a','b']}", "", {"tags": ["a", "b"]}),
        (GEMMA, "<channel|>So.<|tool_call>call:save_note{}", "So.", {}),
        (
            LFM2,
            '<|tool_call_start|>[save_note(text="""a\n"b" c""", code="")]',
            "",
            {"text": 'a\n"b" c', "code": ""},
        ),
        (
            KIMI,
            "So.<|tool_call_begin|>functions.save_note:0<|tool_call_argument_begin|>{}",
            "So.",
            {},
        ),
        (
            formats.DEEPSEEK_V4,
            '<@invoke name="save_note">\n</@invoke>\n</@tool_calls>'.replace("@", DSML),
            "",
            {},
        ),
        (
            GEMMA,
            '<|tool_call>call:save_note{ line: <|"|>1<|"|>, code: 2, x: "\\n" }',
            "",
            {"line": 1, "code": "2", "x": "\n"},
        ),
        (
            LFM2,
            "<|tool_call_start|>[save_note(code='f('a', 'b')',)]<|tool_call_end|>Wait.",
            "Wait.",
            {"code": "f('a', 'b')"},
        ),
        (
            LFM2,
            "<|tool_call_start|>[save_note(code=None, text='\\d\\ud800')]",
            "",
            {"code": None, "text": "\\d\ufffd"},
        ),
    ],
)
def test_calls_that_are_a_little_off(tool_format, script, text, arguments):
    found = reply(tool_format, script)
    assert (found.text, values_of(found)) == (text, [("save_note", arguments)])
    assert found.finish_reason == "tool_calls"


@pytest.mark.parametrize(
    ("tool_format", "script"),
    [
        (QWEN, "Write <function=other></function> or <function="),
        (QWEN, "<tool_call>\n<function=now>\nsoon</function>"),
        (GLM, "A <tool_call> opens a call, and </tool_call> ends it."),
        (GEMMA, "<|tool_call>call:{}<tool_call|>"),
        (LFM2, "<|tool_call_start|>[]<|tool_call_end|>"),
        (formats.MINIMAX_M2, '<minimax:tool_call><invoke name="' + "a" * 300 + '"></invoke>'),
    ],
)
def test_what_is_no_call_stays_text(tool_format, script):
    assert reply(tool_format, script).events == [Answer(script)]


@pytest.mark.parametrize(
    ("tool_format", "script", "arguments", "text"),
    [
        (LFM2, "<|tool_call_start|>[now(a=1, 'b')]", '{"a": 1', "'b')]"),
        (
            GLM,
            "<tool_call>now<arg_key>a</arg_key>1</tool_call>",
            "{",
            "<arg_key>a</arg_key>1</tool_call>",
        ),
    ],
)
def test_malformed_arguments_stay_unclosed_and_the_rest_is_text(
    tool_format, script, arguments, text
):
    found = reply(tool_format, script)
    assert (calls_of(found), found.text, found.finish_reason) == (
        [("now", arguments)],
        text,
        "stop",
    )
    assert ToolCallEnd(is_complete=False) in found.events


@each_format([QWEN, GLM, formats.MINIMAX_M2, formats.DEEPSEEK_V4])
def test_a_missing_closing_tag_does_not_swallow_the_next_argument_or_call(tool_format):
    calls = [("save_note", {"text": "a", "line": 1}), ("save_note", {"code": "b"})]
    text = written(model_for(tool_format), calls)
    closing = words_of(tool_format.arguments.pattern)[-1]
    if DSML in text:
        closing = f"</{DSML}parameter>"
    script = re.sub(re.escape(closing) + r"\n?", "", text)
    assert values_of(reply(tool_format, script)) == calls


def test_a_call_may_lack_its_end_before_the_next():
    script = "<tool_call>save_note<arg_key>code</arg_key><arg_value>a</arg_value><tool_call>now"
    found = reply(GLM, script + "</tool_call>")
    assert values_of(found) == [("save_note", {"code": "a"}), ("now", {})]


@pytest.mark.parametrize(
    ("key", "choice"), [("other", "auto"), ("text", "auto"), ("code", "required")]
)
def test_an_opening_tag_in_a_value_is_text_unless_its_argument_is_still_to_come(key, choice):
    calls = [("save_note", {"text": f"a\n<parameter={key}>\nb"})]
    assert values_of(reply(QWEN, written(model_for(QWEN), calls), tool_choice=choice)) == calls


def test_kimis_names_may_have_colons():
    tools, calls = [{"function": {"name": name}} for name in ("a", "a:b")], [("a:b", {})]
    assert values_of(reply(KIMI, written(model_for(KIMI), calls, tools), tools=tools)) == calls


def test_a_marker_with_a_token_inside_counts_only_with_that_token():
    text = written(model_for(formats.DEEPSEEK_V32), CALLS[1:])
    assert reply(formats.DEEPSEEK_V32, text.replace("SML", "S¦ML")).events == [Answer(text)]


def test_kimis_ids_go_on_counting_from_the_conversation():
    earlier = {"id": "other", "type": "function", "function": {"name": "now", "arguments": "{}"}}
    messages = [
        QUESTION,
        {"role": "assistant", "tool_calls": [earlier]},
        {"role": "tool", "tool_call_id": "other", "content": "Noon"},
    ]
    found = reply(formats.KIMI_K2, written(model_for(formats.KIMI_K2), CALLS), messages=messages)
    assert [call.id for call in found.tool_calls] == ["functions.save_note:1", "functions.now:2"]


def test_gemmas_reasoning_may_resume_and_its_turn_ends_at_a_tools_response():
    script = (
        "<|channel>thought\nHm.\n<channel|>First.<|channel>thought\nSo.<channel|>"
        "<|tool_call>call:now{}<tool_call|><|tool_response>response:now{}"
    )
    found = reply(GEMMA, script)
    assert found.events[:3] == [Reasoning("Hm."), Answer("First."), Reasoning("So.")]
    assert kinds_of(found)[3:] == [ToolCall, ToolCallEnd]
    assert (found.finish_reason, found.stop_reason) == ("tool_calls", None)


def test_a_call_inside_reasoning_that_resumes_after_a_call_stays_reasoning():
    call = "<|tool_call>call:now{}<tool_call|>"
    found = reply(GEMMA, f"{call}<|channel>thought{call}<channel|>" * 2)
    assert (found.reasoning, values_of(found)) == (call * 2, [("now", {})] * 2)

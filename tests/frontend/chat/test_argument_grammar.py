"""Each format's grammar allows calls as its template writes them, and only valid arguments."""

import json
from functools import cache

import jsonschema
import pytest

from ferrule.core.errors import InvalidRequestError
from ferrule.core.tool_format import markers_of
from ferrule.frontend import tool_formats as formats
from ferrule.frontend.chat.parser_config import ParserConfig
from ferrule.frontend.options import TextOptions
from ferrule.frontend.structured_output.matcher import GrammarError
from tests.support.random_model import RandomModel
from tests.support.scripted_chat import named
from tests.support.tool_formats import CALLS, TEMPLATES, TOOLS, model_for, values_of, written

SYNTAXES = [formats.QWEN_XML, formats.GLM47, formats.DEEPSEEK_V32, formats.GEMMA4, formats.LFM2]
LOOKALIKES = ["null", "None", "true", "12", "1.50", "[]", "{}", "\n", " ", "\\", "2024-02-2"]


def closed(required=None, **properties):
    required = list(properties) if required is None else required
    return {"properties": properties, "required": required, "additionalProperties": False}


TEXT = {"type": "string"}
TREE = {"type": "object"} | closed([], children={"type": "array", "items": {"$ref": "#/$defs/t"}})
SCHEMAS = {
    "scalars": closed(
        ["a", "d"], a=TEXT, b={"type": "number"}, c={"type": "boolean"}, d={"type": "null"}
    ),
    "unions": closed(
        a={"anyOf": [TEXT | {"maxLength": 4}, {"type": "integer", "minimum": 200}]},
        b={"type": ["string", "null"], "minLength": 5},
        c={"anyOf": [TEXT, {"type": "array", "items": {"const": 1}, "minItems": 1}]},
        d={"enum": ["1", 2, "null", True, "", " x\n", [1, {"a b": "c"}]]},
    ),
    "strings": closed(
        a=TEXT | {"pattern": r"^\d{2}$|x[yz]$"},
        b=TEXT | {"format": "date-time"},
        c=TEXT | {"enum": ["a", "bb", "it's"], "minLength": 2},
    ),
    "nesting": closed(a={"$ref": "#/$defs/t"}, b={"type": "integer", "minimum": 2**60})
    | {"$defs": {"t": TREE}},
    "open": {"properties": {"a": {}, "b c": TEXT}, "additionalProperties": {"type": "integer"}},
    "alternatives": {"anyOf": [closed(a=TEXT | {"minLength": 3}), closed(a={"const": 1}, b=TEXT)]},
    "merged": {
        "allOf": [{"$ref": "#/$defs/base"}, {"properties": {"a": {"maximum": 3}}}],
        "$defs": {"base": closed(a={"type": "integer", "minimum": 1, "maximum": 99})},
    },
    "named": {"propertyNames": {"pattern": "^k[0-9]$"}, "additionalProperties": {"enum": [1]}},
}


def each_format(tool_formats=TEMPLATES):
    return pytest.mark.parametrize("tool_format", tool_formats, ids=lambda each: each.name)


@cache
def models_for(tool_format, has_tokens=True):
    scripted = model_for(tool_format, has_tokens=has_tokens)
    config = ParserConfig.of(scripted.tokenizer, TextOptions())
    tail = getattr(tool_format.arguments, "pattern", "").partition("{value}")[2]
    tail = tail or getattr(tool_format.arguments, "quote", "") or '"'
    words = [
        *LOOKALIKES,
        config.think_tags.end,
        *markers_of(tool_format),
        *"'\")]},:=>",
        "xy" + tail,
        *[tail] * 8,
    ]
    return scripted, RandomModel(scripted.tokenizer.source, config, words)


def tool(schema, name="f"):
    return {"function": {"name": name, "parameters": schema, "strict": True}}


def check_random_calls(tool_format, has_tokens, schema, seeds):
    _, model = models_for(tool_format, has_tokens)
    judge = jsonschema.Draft202012Validator
    validator = judge(schema, format_checker=judge.FORMAT_CHECKER)
    for seed in seeds:
        reply = model.reply(seed, tools=[tool(schema)], tool_choice=named("f"))
        text = model.tokenizer.decode(reply.token_ids)
        assert (reply.text, reply.finish_reason) == ("", "tool_calls"), text
        ((_, arguments),) = values_of(reply)
        assert validator.is_valid(arguments), (text, arguments)


@pytest.mark.slow
@each_format()
@pytest.mark.parametrize("has_tokens", [False, True])
@pytest.mark.parametrize("choice", ["required", "auto"])
def test_a_model_may_write_calls_as_its_template_does(tool_format, has_tokens, choice):
    scripted, model = models_for(tool_format, has_tokens)
    calls = CALLS[:1] if tool_format in (formats.LLAMA3, formats.HARMONY) else CALLS
    if tool_format == formats.LFM2:  # a grammar has nested values as JSON, and not as Python's
        calls = [(name, values | {"tags": [], "place": {}}) for name, values in calls[:1]]
    tools = [{"function": each["function"] | {"strict": True}} for each in TOOLS]
    text = written(scripted, calls) + "<end>"
    reply = model.reply(0, text, tools=tools, tool_choice=choice)
    assert model.tokenizer.decode(reply.token_ids) == text
    assert values_of(reply) == calls


@pytest.mark.slow
@each_format()
@pytest.mark.parametrize("has_tokens", [False, True])
def test_a_forced_call_parses_in_each_format(tool_format, has_tokens):
    check_random_calls(tool_format, has_tokens, SCHEMAS["scalars"], range(3))


@pytest.mark.slow
@each_format(SYNTAXES)
@pytest.mark.parametrize("name", SCHEMAS)
def test_whatever_the_grammar_allows_fits_the_schema(tool_format, name):
    check_random_calls(tool_format, True, SCHEMAS[name], range(8))


@pytest.mark.slow
@pytest.mark.extended
@each_format([each for each in TEMPLATES if each.arguments])
@pytest.mark.parametrize("has_tokens", [False, True])
def test_many_more_random_calls(tool_format, has_tokens):
    for schema in SCHEMAS.values():
        check_random_calls(tool_format, has_tokens, schema, range(60))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "value"),
    {
        "date": "2024-02-29",
        "time": "23:59:01.5+02:00",
        "date-time": "2024-12-31T00:00:00Z",
        "duration": "P1Y2M3DT4H",
        "email": "a.b+c@example.org",
        "hostname": "a-1.example.org",
        "ipv4": "10.0.255.1",
        "ipv6": "2001:db8::1",
        "uri": "https://example.org:80/a%20b?c=d#e",
        "uuid": "123e4567-e89b-12d3-a456-426614174000",
    }.items(),
)
def test_the_formats_of_raw_strings(name, value):
    schema, (scripted, model) = closed(a=TEXT | {"format": name}), models_for(formats.GLM47)
    text = written(scripted, [("f", {"a": value})], [tool(schema)])
    reply = model.reply(0, text, tools=[tool(schema)], tool_choice=named("f"))
    assert values_of(reply) == [("f", {"a": value})]
    check_random_calls(formats.GLM47, True, schema, range(5))


@each_format([formats.QWEN_XML, formats.GEMMA4])
@pytest.mark.parametrize("value", [None, 250, "12a", "nullable", [1]])
def test_each_alternative_of_a_union_can_be_written(tool_format, value):
    (scripted, model), calls = models_for(tool_format), [("f", {"a": value})]
    tools = [tool(closed(a={"type": ["string", "integer", "null", "array"]}))]
    text = written(scripted, calls, tools)
    assert values_of(model.reply(0, text, tools=tools, tool_choice=named("f"))) == calls


@each_format([formats.QWEN_XML, formats.HARMONY])
def test_beside_a_format_the_reply_is_a_call_or_the_schema(tool_format):
    scripted, model = models_for(tool_format)
    request = {"params": {"json": closed(a={"const": 1}) | {"type": "object"}}, "tools": TOOLS}
    call = model.reply(0, written(scripted, CALLS[1:]) + "<end>", **request)
    assert (call.text, values_of(call)) == ("", CALLS[1:])
    opening = "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"
    answer = model.reply(0, opening * (tool_format == formats.HARMONY) + '{"b', **request)
    assert (json.loads(answer.text), answer.tool_calls) == ({"a": 1}, [])


@pytest.mark.parametrize(
    ("tool_format", "has_tokens"),
    [(formats.QWEN_XML, True), (formats.QWEN_XML, False), (formats.DEEPSEEK_V41, True)],
    ids=["qwen", "qwen without tokens", "deepseek"],
)
def test_a_strict_call_without_its_start_marker_is_constrained_too(tool_format, has_tokens):
    (scripted, model), tools = models_for(tool_format, has_tokens), [tool(closed(a={"const": 1}))]
    text = written(scripted, [("f", {"a": 2})], tools).replace(tool_format.start, "So.")
    reply = model.reply(0, text, tools=tools, parallel_tool_calls=False)
    assert (reply.text, values_of(reply)) == ("So.", [("f", {"a": 1})])
    assert tool_format.start not in model.tokenizer.decode(reply.token_ids)


def test_a_message_that_is_continued_inside_harmonys_analysis_goes_on_reasoning():
    _, model = models_for(formats.HARMONY)
    reply = {"role": "assistant", "content": "<|channel|>analysis<|message|>H"}
    fields = {"continue_final_message": True, "add_generation_prompt": False}
    wanted = "m<|end|><|start|>assistant<|channel|>final<|message|>yes<end>"
    found = model.reply(0, wanted, params={"choice": ["yes"]}, messages=[reply], **fields)
    assert (found.reasoning, found.text) == ("m", "yes")


def test_what_a_format_cannot_hold_is_refused_only_in_a_forced_call():
    _, model = models_for(formats.QWEN_XML)
    tools = [tool(closed(a={"const": "</parameter>"}))]
    with pytest.raises(GrammarError, match=r"of 'f': required cannot be enforced.*'a'"):
        model.start(tools=tools, tool_choice="required")
    text = "<tool_call>\n<function=f>\n<parameter=b>\nx\n</parameter>\n</function>\n</tool_call>"
    assert values_of(model.reply(0, text + "<end>", tools=tools)) == [("f", {"b": "x"})]
    with pytest.raises(InvalidRequestError, match="cannot hold the name 'a>b'"):
        model.start(tools=[tool({}, "a>b")], tool_choice="required")


def test_a_string_late_in_a_long_enum_is_not_written_as_another_type():
    (scripted, model), listed = models_for(formats.GLM47), [*map(str, range(1000)), -1]
    tools = [tool(closed(a={"enum": listed}))]
    text = written(scripted, [("f", {"a": "999"})], tools)
    ((_, arguments),) = values_of(model.reply(0, text, tools=tools, tool_choice=named("f")))
    assert arguments["a"] in listed

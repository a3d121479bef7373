"""A small chat template for each format of tool calls, and the round trip of a call through one."""
# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

import json
import re
from dataclasses import replace

from ferrule.frontend import tool_formats as formats
from ferrule.frontend.choice_processor import response_parser
from ferrule.frontend.delta import Answer, Delta, Reasoning, ToolCall, ToolCallEnd
from tests.support.checkpoints import byte_tokenizer
from tests.support.scripted_chat import ScriptedModel

QUESTION = {"role": "user", "content": "Which note?"}
NOTE = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "code": {"type": "string"},
        "line": {"type": "integer"},
        "ratio": {"type": "number"},
        "done": {"type": "boolean"},
        "owner": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "size": {"enum": ["1", "2"]},
        "tags": {"type": "array", "items": {"type": "string"}},
        "place": {"$ref": "#/$defs/place"},
    },
    "$defs": {"place": {"type": "object"}},
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": schema}}
    for name, schema in [("save_note", NOTE), ("now", {"type": "object", "properties": {}})]
]
ARGUMENTS = {
    "text": '\n  if a < b: print("it\'s {é}", [1])\t \n\n',
    "code": "007",
    "line": -(2**60),
    "ratio": 0.5,
    "done": False,
    "owner": None,
    "size": "1",
    "tags": ["a, b", "c"],
    "place": {"at": [1.5, True, None], "full name": "Zürich"},
}
CALLS = [("save_note", ARGUMENTS), ("now", {})]
ESCAPES = [("save_note", {"text": "C:\\new\\u0041\\"})]

_TURNS = """
{%- macro raw(v) %}{{ v if v is string else v | tojson }}{% endmacro %}
{%- macro python(v) %}{{ v if v is not string else "%r" % v }}{% endmacro %}
{%- macro gemma(v) %}
{%- if v is string %}<|"|>{{ v }}<|"|>
{%- elif v is mapping %}{ {#- #}
{%- for k, x in v | dictsort %}{{ k }}:{{ gemma(x) }}{{ "," * (not loop.last) }}{% endfor %}}
{%- elif v is sequence %}[{% for x in v %}{{ gemma(x) }}{{ "," * (not loop.last) }}{% endfor %}]
{%- else %}{{ v | tojson }}{% endif %}
{%- endmacro %}
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<start>{{ m.role + "\\n" + m.content }}
{%- if m.tool_calls %}OPENING
{%- for c in m.tool_calls %}{% set f = c.function %}{{ SEPARATOR * (not loop.first) }}CALL
{%- endfor %}CLOSING{% endif %}<end>
{%- endfor %}{{ "<start>assistant\\n" * add_generation_prompt }}"""


def template(call, opening="", separator="", closing=""):
    """Makes a template from the Jinja of one call `c`, whose function is `f`."""
    parts = {"CALL": call, "OPENING": opening, "CLOSING": closing}
    parts = {name: text.replace("\n", '{{ "\\n" }}') for name, text in parts.items()}
    parts["SEPARATOR"] = json.dumps(separator)
    return re.sub("|".join(parts), lambda match: parts[match[0]], _TURNS)


def _each(argument):
    return "{% for k, v in f.arguments.items() %}" + argument + "{% endfor %}"


def _dsml(block, space=""):
    head = '<@parameter name="{{ k }}" string="{{ v is string | tojson }}">'
    arguments = _each(head + "{{ raw(v) }}</@parameter>\n")
    call = '\n<@invoke name="{{ f.name }}">\n' + arguments + "</@invoke>"
    return template(call, f"<@{block}>", "", f"\n</@{block}>").replace("@", f"｜DSML｜{space}")


_JSON = "{{ f.arguments | tojson }}"
_OBJECT = "{{ f | tojson }}"
_DEEPSEEK = {"opening": "<｜tool▁calls▁begin｜>", "closing": "<｜tool▁calls▁end｜>"}
TEMPLATES = {
    formats.HERMES: template(f"<tool_call>\n{_OBJECT}\n</tool_call>", separator="\n"),
    formats.LLAMA3: template('{"name": "{{ f.name }}", "parameters": ' + _JSON + "}", "", "; "),
    formats.MISTRAL: template(_OBJECT, "[TOOL_CALLS] [", ", ", "]"),
    formats.NEWER_MISTRAL: template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + _JSON),
    formats.GRANITE: template(_OBJECT, "<|tool_call|>[", ", ", "]"),
    formats.NEMOTRON: template(_OBJECT, "<TOOLCALL>[", ", ", "]</TOOLCALL>"),
    formats.QWEN_XML: template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each("<parameter={{ k }}>\n{{ raw(v) if v is iterable else v }}\n</parameter>\n")
        + "</function>\n</tool_call>\n"
    ),
    formats.GLM45: template(
        "<tool_call>{{ f.name }}\n"
        + _each("<arg_key>{{ k }}</arg_key>\n<arg_value>{{ raw(v) }}</arg_value>\n")
        + "</tool_call>",
        separator="\n",
    ),
    formats.GLM47: template(
        "<tool_call>{{ f.name }}"
        + _each("<arg_key>{{ k }}</arg_key><arg_value>{{ raw(v) }}</arg_value>")
        + "</tool_call>"
    ),
    formats.GEMMA4: template("<|tool_call>call:{{ f.name }}{{ gemma(f.arguments) }}<tool_call|>"),
    formats.KIMI_K2: template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + _JSON + "<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
    ),
    formats.DEEPSEEK_V3: template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n"
        + _JSON
        + "\n```<｜tool▁call▁end｜>",
        separator="\n",
        **_DEEPSEEK,
    ),
    formats.DEEPSEEK_V31: template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + _JSON + "<｜tool▁call▁end｜>",
        **_DEEPSEEK,
    ),
    formats.DEEPSEEK_V32: _dsml("function_calls"),
    formats.DEEPSEEK_V4: _dsml("tool_calls"),
    formats.DEEPSEEK_V41: _dsml("calls", " "),
    formats.MINIMAX_M2: template(
        '\n<invoke name="{{ f.name }}">\n'
        + _each('<parameter name="{{ k }}">{{ raw(v) }}</parameter>\n')
        + "</invoke>",
        opening="<minimax:tool_call>",
        closing="\n</minimax:tool_call>",
    ),
    formats.LFM2: template(
        "{{ f.name }}(" + _each('{{ k }}={{ python(v) }}{{ ", " * (not loop.last) }}') + ")",
        "<|tool_call_start|>[",
        ", ",
        "]<|tool_call_end|>",
    ),
    formats.HARMONY: template(
        "<|start|>assistant to=functions.{{ f.name }}<|channel|>commentary json<|message|>"
        + _JSON
        + "<|call|>"
    ),
}
# The markers that real vocabularies have as tokens. Qwen's and MiniMax's inner tags are text.
_TOKEN = re.compile(
    r'<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]'
    r"|</?(?:think|(?:minimax:)?tool_call|arg_key|arg_value)>"
)


def source_for(template_text, *, has_tokens=True, extra=""):
    """Returns a tokenizer of bytes, with special tokens for the markers in a template."""
    source = byte_tokenizer()
    if has_tokens:
        source.add_tokens(sorted(set(_TOKEN.findall(template_text + extra))), special_tokens=True)
    return source


def model_for(tool_format, *, has_tokens=True):
    text = TEMPLATES[tool_format]
    extra = " ".join([*tool_format.calls, *tool_format.end_tokens, *(tool_format.think_tags or ())])
    return ScriptedModel(source_for(text, has_tokens=has_tokens, extra=extra), text, 2**16)


def written(model, calls, tools=TOOLS):
    """Returns the calls as the model's template writes them, or None if they are not there."""
    tool_calls = [
        {"id": f"call0000{n}", "type": "function", "function": {"name": name, "arguments": values}}
        for n, (name, values) in enumerate(calls)
    ]
    messages = [QUESTION, {"role": "assistant", "content": "", "tool_calls": tool_calls}]
    state = model.chat(messages=messages, tools=tools, add_generation_prompt=False)
    tool_format = state.structure.tool_format
    turn = state.prompts[0].text.rpartition(QUESTION["content"])[2]
    start = '{"name"' if tool_format == formats.LLAMA3 else tool_format.start
    ends = [tool_format.end.strip()] if tool_format.end else "}]"
    if start not in turn:
        return None
    text = turn[turn.index(start) : max(turn.rfind(end) + len(end) for end in ends)]
    return text.removeprefix(start) if tool_format == formats.HARMONY else text


def events_of(structure, pieces):
    """Parses a reply that comes in these pieces. Returns its events joined, without call ids."""
    parser, whole = response_parser(structure, ()), Delta(0)
    for event in [e for piece in pieces for e in parser.add(piece)] + parser.end(is_cut=False):
        if isinstance(event, ToolCall):
            whole.add(replace(event, id=None))
        elif isinstance(event, ToolCallEnd):
            whole.add(event)
        else:
            whole.add((Reasoning if event.is_reasoning else Answer)(event.text))
    return whole.events


def parsed(structure, pieces):
    """Returns a reply's reasoning and text as one string, and its calls as values."""
    whole = Delta(0, events=events_of(structure, pieces))
    return whole.reasoning + whole.text, values_of(whole)


def values_of(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.tool_calls]


def check_round_trip(model, text, calls, *, step=1):
    """Checks that `text` parses as `calls`: token by token, and split at every `step`th place."""
    structure = model.chat(tools=TOOLS).structure
    text = structure.think_tags.end * (structure.reasoning == "begun") + text
    reply = model.reply(text, tools=TOOLS)
    expected = json.dumps(["", calls], sort_keys=True)  # as text, since False == 0
    assert json.dumps([reply.text, values_of(reply)], sort_keys=True) == expected, text
    assert reply.finish_reason == "tool_calls"
    for place in range(0, len(text), step):
        found = parsed(structure, [text[:place], text[place:]])
        assert json.dumps(found, sort_keys=True) == expected, (text, place)

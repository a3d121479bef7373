"""The built-in formats of tool calls and reasoning, under vLLM's names for their parsers."""
# ruff: noqa: RUF001  (DeepSeek's markers have full-width bars)

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ferrule.core.tool_format import LiteralArguments, TaggedArguments, ToolCallFormat


class ThinkTags(NamedTuple):
    """The markers around a model's reasoning."""

    start: str
    end: str

    def is_open_in(self, text: str) -> bool:
        """Whether the text ends inside reasoning."""
        return text.rfind(self.start) > text.rfind(self.end)


THINK_TAGS = ThinkTags("<think>", "</think>")
MISTRAL_THINK_TAGS = ThinkTags("[THINK]", "[/THINK]")
GEMMA4_THINK_TAGS = ThinkTags("<|channel>thought", "<channel|>")
HARMONY_THINK_TAGS = ThinkTags("<|channel|>analysis<|message|>", "<|end|>")

REASONING_PARSERS = {
    **dict.fromkeys(("qwen3", "deepseek_r1", "deepseek_v3", "deepseek_v4"), THINK_TAGS),
    **dict.fromkeys(("deepseek_v41", "glm45", "glm47", "kimi_k2", "minimax_m2"), THINK_TAGS),
    **dict.fromkeys(("nemotron_v3", "granite_thinking_parser"), THINK_TAGS),
    "mistral": MISTRAL_THINK_TAGS,
    "gemma4": GEMMA4_THINK_TAGS,
    "openai_gptoss": HARMONY_THINK_TAGS,
}

_OBJECT = '{"name": "{name}", "arguments": {arguments}}'

HERMES = ToolCallFormat("hermes", "<tool_call>", (f"\n{_OBJECT}\n",), "</tool_call>")
LLAMA3 = ToolCallFormat(
    "llama3_json",
    "<|python_tag|>",
    ('{"name": "{name}", "parameters": {arguments}}',),
    separator="; ",
    is_start_optional=True,
    end_tokens=("<|eom_id|>",),
)
MISTRAL = ToolCallFormat(
    "mistral", "[TOOL_CALLS]", (_OBJECT,), separator=", ", is_list=True, ids="short"
)
NEWER_MISTRAL = ToolCallFormat(
    "mistral",
    "[TOOL_CALLS]",
    ("{name}[ARGS]{arguments}", "{name}[CALL_ID]{id}[ARGS]{arguments}", "{name}{arguments}"),
    ids="short",
)
GRANITE = ToolCallFormat("granite", "<|tool_call|>", (_OBJECT,), separator=", ", is_list=True)
NEMOTRON = replace(GRANITE, name="nemotron_json", start="<TOOLCALL>", end="</TOOLCALL>")
HUNYUAN = replace(GRANITE, name="hunyuan_a13b", start="<tool_calls>", end="</tool_calls>")
QWEN_XML = ToolCallFormat(
    "qwen3_coder",
    "<tool_call>",
    ("\n<function={name}>\n{arguments}</function>\n",),
    "</tool_call>",
    TaggedArguments("<parameter={key}>\n{value}\n</parameter>\n"),
    is_start_optional=True,  # Qwen3-Coder often leaves it out after text
)
GLM45 = ToolCallFormat(
    "glm45",
    "<tool_call>",
    ("{name}\n{arguments}",),
    "</tool_call>",
    TaggedArguments("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"),
    end_tokens=("<|observation|>",),
)
GLM47 = replace(
    GLM45,
    name="glm47",
    calls=("{name}{arguments}",),
    arguments=TaggedArguments("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>"),
)
GEMMA4 = ToolCallFormat(
    "gemma4",
    "<|tool_call>",
    ("call:{name}{arguments}",),
    "<tool_call|>",
    LiteralArguments("{", ":", ",", "}", quote='<|"|>', sorts_keys=True),
    end_tokens=("<|tool_response>",),
    think_tags=GEMMA4_THINK_TAGS,
)
KIMI_K2 = ToolCallFormat(
    "kimi_k2",
    "<|tool_calls_section_begin|>",
    tuple(
        "<|tool_call_begin|>" + head + "<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        for head in ("functions.{name}:{id}", "{name}:{id}")
    ),
    "<|tool_calls_section_end|>",
    separator="",
    is_start_optional=True,
    ids="numbered",
)
DEEPSEEK_V3 = ToolCallFormat(
    "deepseek_v3",
    "<｜tool▁calls▁begin｜>",
    (
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>",
    ),
    "<｜tool▁calls▁end｜>",
    separator="\n",
)
DEEPSEEK_V31 = replace(
    DEEPSEEK_V3,
    name="deepseek_v31",
    calls=("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>",),
    separator="",
)
LFM2 = ToolCallFormat(
    "lfm2",
    "<|tool_call_start|>",
    ("{name}{arguments}",),
    "<|tool_call_end|>",
    LiteralArguments(),
    separator=", ",
    is_list=True,
)
# Its calls are messages among others, which `chat/parsers/harmony.py` reads.
HARMONY = ToolCallFormat(
    "openai",
    "<|start|>assistant",
    (
        " to=functions.{name}<|channel|>commentary json<|message|>{arguments}",
        " to=functions.{name}<|channel|>commentary <|constrain|>json<|message|>{arguments}",
        "<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{arguments}",
        "<|channel|>commentary to=functions.{name} json<|message|>{arguments}",
    ),
    end_tokens=("<|call|>", "<|return|>"),
    think_tags=HARMONY_THINK_TAGS,
)


def _invoke_format(name: str, block: str, prefix: str = "", attribute: str = "") -> ToolCallFormat:
    """Makes a format of `invoke` and `parameter` elements, inside one element named `block`."""
    invoke, parameter = f"{prefix}invoke", f"{prefix}parameter"
    return ToolCallFormat(
        name,
        f"<{prefix}{block}>",
        (f'\n<{invoke} name="{{name}}">\n{{arguments}}</{invoke}>',),
        f"\n</{prefix}{block}>",
        TaggedArguments(f'<{parameter} name="{{key}}"{attribute}>{{value}}</{parameter}>\n'),
        separator="",
        is_start_optional=True,
    )


_IS_STRING = ' string="{is_string}"'
MINIMAX_M2 = _invoke_format("minimax_m2", "minimax:tool_call")
DEEPSEEK_V32 = _invoke_format("deepseek_v32", "function_calls", "｜DSML｜", _IS_STRING)
DEEPSEEK_V4 = _invoke_format("deepseek_v4", "tool_calls", "｜DSML｜", _IS_STRING)
DEEPSEEK_V41 = _invoke_format("deepseek_v41", "calls", "｜DSML｜ ", _IS_STRING)

TOOL_FORMATS = (
    *(HERMES, LLAMA3, MISTRAL, NEWER_MISTRAL, QWEN_XML, GLM45, GLM47, GEMMA4, KIMI_K2, LFM2),
    *(DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32, DEEPSEEK_V4, DEEPSEEK_V41, MINIMAX_M2, HARMONY),
    *(NEMOTRON, HUNYUAN, GRANITE, replace(GRANITE, start="<tool_call>")),
)
RESPONSE_TEMPLATE = "hf"
"""The name of both parsers that follow the checkpoint's `response_template`."""

# vLLM has one parser under both of GLM's names, so either must find the other's whitespace.
_ALSO_MEANS = {
    **dict.fromkeys(("qwen3_json", "granite4"), "hermes"),
    "qwen3_xml": "qwen3_coder",
    "glm45": "glm47",
    "glm47": "glm45",
}


def formats_named(name: str, formats: Sequence[ToolCallFormat]) -> list[ToolCallFormat]:
    """Returns the formats that a value of `--tool-call-parser` stands for, the likeliest first."""
    return [f for wanted in (name, _ALSO_MEANS.get(name)) for f in formats if f.name == wanted]


def parser_names(formats: Sequence[ToolCallFormat]) -> list[str]:
    """Returns the values that `--tool-call-parser` takes."""
    return ["auto", *sorted({RESPONSE_TEMPLATE, *_ALSO_MEANS, *(each.name for each in formats)})]

"""The formats in which models mark reasoning and tool calls, and their detection."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ferrule.frontend.options import TextOptions
from ferrule.frontend.tokenizer import Tokenizer


class ThinkTags(NamedTuple):
    """The markers around a model's reasoning."""

    start: str
    end: str


THINK_TAGS = ThinkTags("<think>", "</think>")
MISTRAL_THINK_TAGS = ThinkTags("[THINK]", "[/THINK]")

SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


@dataclass(frozen=True, slots=True)
class ToolCallFormat:
    """How a model family writes tool calls. The tool parser and the grammar both follow it.

    By default, a call is a `{"name": ..., "arguments": {...}}` object between `start` and `end`.
    """

    name: str
    start: str
    end: str | None = None
    arguments_key: str = "arguments"
    is_start_optional: bool = False
    """Whether a response that starts with a bare JSON object is a call too."""
    is_array: bool = False
    """Whether all calls are in one JSON array."""
    arguments_marker: str | None = None
    """The marker between the name and the arguments, for calls like `name[ARGS]{...}`."""
    id_marker: str | None = None
    """The marker before a call's id, which may come between the name and `arguments_marker`."""
    has_short_ids: bool = False
    """Whether the chat template requires call ids of nine letters and digits."""


HERMES = ToolCallFormat("hermes", "<tool_call>", "</tool_call>")
LLAMA3 = ToolCallFormat(
    "llama3_json", "<|python_tag|>", arguments_key="parameters", is_start_optional=True
)
MISTRAL = ToolCallFormat("mistral", "[TOOL_CALLS]", is_array=True, has_short_ids=True)
NEWER_MISTRAL = replace(MISTRAL, is_array=False, arguments_marker="[ARGS]", id_marker="[CALL_ID]")

_BY_NAME = {tool_format.name: tool_format for tool_format in (HERMES, LLAMA3, MISTRAL)}
_XML_ARGUMENTS = re.compile(r"<function=|<arg_key>")  # other formats with Hermes's tags


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """The tool parser and the reasoning parser that a model uses."""

    tool_format: ToolCallFormat | None
    """The format of the model's tool calls, or None if it makes them only under a grammar."""
    has_reasoning: bool
    think_tags: ThinkTags = THINK_TAGS

    @classmethod
    def of(cls, tokenizer: Tokenizer, options: TextOptions) -> Self:
        """Takes the parsers from `options`, or else detects them from the chat template."""
        template = tokenizer.template_text()
        tool_format = _BY_NAME.get(options.tool_call_parser) or _detect_tool_format(template)
        has_args_marker = "[ARGS]" in template or tokenizer.added_id("[ARGS]") is not None
        if tool_format is MISTRAL and has_args_marker:
            tool_format = NEWER_MISTRAL
        parser: str = options.reasoning_parser
        if parser == "auto":
            parser = _detect_reasoning_parser(template, tokenizer)
        return cls(
            tool_format, parser != "none", MISTRAL_THINK_TAGS if parser == "mistral" else THINK_TAGS
        )


def _detect_reasoning_parser(template: str, tokenizer: Tokenizer) -> str:
    if THINK_TAGS.end in template:
        return "qwen3"
    # A system prompt can make Mistral's models think, so the template need not show it.
    end = MISTRAL_THINK_TAGS.end
    return "mistral" if end in template or tokenizer.added_id(end) is not None else "none"


def _detect_tool_format(template: str) -> ToolCallFormat | None:
    if not re.search(r"\btools\b", template):
        return None
    if HERMES.start in template:
        return None if _XML_ARGUMENTS.search(template) else HERMES
    if MISTRAL.start in template:
        return MISTRAL
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None

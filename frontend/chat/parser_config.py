"""Chooses the parsers of a model's reasoning and tool calls, from flags or from its templates."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from transformers.utils.chat_parsing.response_templates import (
    ResponseTemplate,
    load_response_template,
)

from ferrule.core.errors import ConfigError
from ferrule.core.tool_format import ToolCallFormat
from ferrule.frontend.chat.format_detection import detect_tool_format, written_call
from ferrule.frontend.checkpoint.files import one_line
from ferrule.frontend.options import TextOptions
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tool_formats import (
    GEMMA4_THINK_TAGS,
    HARMONY,
    HARMONY_THINK_TAGS,
    MISTRAL,
    MISTRAL_THINK_TAGS,
    NEWER_MISTRAL,
    REASONING_PARSERS,
    RESPONSE_TEMPLATE,
    THINK_TAGS,
    TOOL_FORMATS,
    ThinkTags,
    formats_named,
)

logger = logging.getLogger(__name__)

# The fields of a `response_template`.
CALLS_FIELD = "tool_calls"
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")

ReasoningMarkers = Literal["known", "unknown", "none"]

_SIGNS_OF_REASONING = re.compile(r"reasoning_content|enable_thinking|think(ing)?\|?>")


@dataclass(frozen=True, slots=True)
class ParserConfig:
    """The tool parser and the reasoning parser that a model uses."""

    tool_format: ToolCallFormat | None
    """The format of the model's tool calls, or None if it is not known."""
    has_reasoning: bool
    """Whether the reasoning is split from the answer."""
    think_tags: ThinkTags = THINK_TAGS
    response_template: ResponseTemplate | None = None
    """The checkpoint's description of its replies, if it takes the place of `tool_format`."""
    reasoning_markers: ReasoningMarkers = "known"
    """Whether reasoning, split or not, is between `think_tags` or other markers, or never comes."""

    @classmethod
    def of(
        cls,
        tokenizer: Tokenizer,
        options: TextOptions,
        plugin_formats: Sequence[ToolCallFormat] = (),
    ) -> Self:
        """Takes the parsers from `options`, or else detects them. A plugin's format goes first."""
        tool_parser, reasoning_parser = options.tool_call_parser, options.reasoning_parser
        if reasoning_parser == "openai_gptoss":
            tool_parser = HARMONY.name
        is_asked_for = RESPONSE_TEMPLATE in (tool_parser, reasoning_parser)
        described = _response_template(tokenizer, is_required=is_asked_for)
        tool_format = _tool_format(tokenizer, tool_parser, [*plugin_formats, *TOOL_FORMATS])

        is_open = described is not None and tool_parser in ("auto", RESPONSE_TEMPLATE)
        if is_open and (is_asked_for or _describes_other_calls(described, tool_format, tokenizer)):
            tool_format = None
        followed = None if tool_format else described

        tags = REASONING_PARSERS.get(reasoning_parser) or _described_think_tags(described)
        tags = tags or _detect_think_tags(tokenizer, tool_format)
        if tool_format == HARMONY or tags == HARMONY_THINK_TAGS:  # they are one syntax
            tags = HARMONY_THINK_TAGS if tool_format == HARMONY else None
        has_reasoning = bool(followed.fields.keys() & REASONING_FIELDS if followed else tags)
        return cls(
            tool_format=tool_format,
            has_reasoning=has_reasoning and reasoning_parser != "none",
            think_tags=tags or THINK_TAGS,
            response_template=followed,
            reasoning_markers="known" if tags else _markers_without_tags(tokenizer, described),
        )

    @property
    def tool_parser_name(self) -> str | None:
        if self.response_template is not None and CALLS_FIELD in self.response_template.fields:
            return RESPONSE_TEMPLATE
        return self.tool_format.name if self.tool_format else None


def _tool_format(
    tokenizer: Tokenizer, parser: str, formats: list[ToolCallFormat]
) -> ToolCallFormat | None:
    if named := formats_named(parser, formats):
        found: ToolCallFormat | None = named[0]
        if len(named) > 1:
            found = detect_tool_format(tokenizer, named) or found
    elif HARMONY_THINK_TAGS.start in tokenizer.template_text():
        found = HARMONY
    else:
        found = detect_tool_format(tokenizer, formats)
    # The vocabulary tells how Mistral's model was trained, whatever template it is given.
    has_args_marker = "[ARGS]" in tokenizer.template_text() or tokenizer.added_id("[ARGS]")
    return NEWER_MISTRAL if found == MISTRAL and has_args_marker else found


def _detect_think_tags(
    tokenizer: Tokenizer, tool_format: ToolCallFormat | None
) -> ThinkTags | None:
    if tool_format is not None and tool_format.think_tags is not None:
        return ThinkTags(*tool_format.think_tags)
    template = tokenizer.template_text()
    for tags in (THINK_TAGS, GEMMA4_THINK_TAGS, MISTRAL_THINK_TAGS):
        if tags.start in template or tags.end in template:
            return tags
    # A system prompt can make Mistral's models think, so the template need not show it.
    return MISTRAL_THINK_TAGS if tokenizer.added_id(MISTRAL_THINK_TAGS.end) else None


def _markers_without_tags(
    tokenizer: Tokenizer, described: ResponseTemplate | None
) -> ReasoningMarkers:
    """Finds whether a model may reason although its templates show no known tags."""
    has_field = described is not None and bool(described.fields.keys() & REASONING_FIELDS)
    if has_field or _SIGNS_OF_REASONING.search(tokenizer.template_text()):
        return "unknown"
    return "known" if tokenizer.added_id(THINK_TAGS.end) else "none"


def _response_template(tokenizer: Tokenizer, *, is_required: bool) -> ResponseTemplate | None:
    spec = getattr(tokenizer.source, "response_template", None)
    if spec is None and not is_required:
        return None
    try:
        return load_response_template(spec or {})
    except (ValueError, TypeError) as error:
        problem = "is missing" if spec is None else f"cannot be read ({one_line(error)})"
        if is_required:
            raise ConfigError(
                f"the parser {RESPONSE_TEMPLATE!r} needs the tokenizer's response_template, "
                f"which {problem}"
            ) from None
        logger.warning("the tokenizer's response_template %s, and is not used", problem)
        return None


def _described_think_tags(described: ResponseTemplate | None) -> ThinkTags | None:
    """Returns the markers of the template's reasoning field, if they are plain text."""
    for name in REASONING_FIELDS:
        field = described.fields.get(name) if described else None
        if field and field.open_literals and field.close_literals:
            tags = ThinkTags(field.open_literals[0].strip(), field.close_literals[0].strip())
            return tags if all(tags) else None
    return None


def _describes_other_calls(
    described: ResponseTemplate | None, tool_format: ToolCallFormat | None, tokenizer: Tokenizer
) -> bool:
    """Whether a `response_template` finds no call where the chat template writes one.

    Where they agree the format is better, since its arguments stream and it has a grammar.
    """
    calls = described.fields.get(CALLS_FIELD) if described else None
    if calls is None or calls.open_re is None or tool_format == HARMONY:
        return False
    written = written_call(tokenizer)
    return written is not None and calls.open_re.search(written) is None

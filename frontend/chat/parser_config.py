"""How a model marks its reasoning and its tool calls. The parser and the grammar both read this."""

import re
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from ferrule.frontend.options import TextOptions
from ferrule.frontend.tokenizer import Tokenizer


class ThinkTags(NamedTuple):
    """The markers around a model's reasoning."""

    opener: str
    closer: str


THINK_TAGS = ThinkTags("<think>", "</think>")
MISTRAL_THINK_TAGS = ThinkTags("[THINK]", "[/THINK]")

SHORT_ID = re.compile("[a-zA-Z0-9]{9}")


@dataclass(frozen=True, slots=True)
class CallFormat:
    """Calls are `{"name": ..., "arguments": {...}}` objects that follow `opener`."""

    name: str
    opener: str
    closer: str | None = None
    arguments_key: str = "arguments"
    is_opener_optional: bool = False
    """A reply that starts with the object itself is a call too."""
    is_listed: bool = False
    """All calls are in one JSON array."""
    arguments_marker: str | None = None
    """If set, a call is the bare name, this marker and the arguments."""
    id_marker: str | None = None
    """If set, this marker and the call's id may come between the name and `arguments_marker`."""
    has_short_ids: bool = False
    """The template refuses a call's id unless it is nine letters and digits."""


HERMES = CallFormat("hermes", "<tool_call>", "</tool_call>")
LLAMA3 = CallFormat(
    "llama3_json", "<|python_tag|>", arguments_key="parameters", is_opener_optional=True
)
MISTRAL = CallFormat("mistral", "[TOOL_CALLS]", is_listed=True, has_short_ids=True)
NEWER_MISTRAL = replace(MISTRAL, is_listed=False, arguments_marker="[ARGS]", id_marker="[CALL_ID]")

_BY_NAME = {call_format.name: call_format for call_format in (HERMES, LLAMA3, MISTRAL)}
_XML_ARGUMENTS = re.compile(r"<function=|<arg_key>")  # other formats with Hermes's tags


@dataclass(frozen=True, slots=True)
class ParserConfig:
    calls: CallFormat | None
    """None if the model is not known to make calls unless a grammar makes it."""
    thinks: bool
    think_tags: ThinkTags = THINK_TAGS

    @classmethod
    def of(cls, tokenizer: Tokenizer, options: TextOptions) -> Self:
        template = tokenizer.template_text()
        calls = _BY_NAME.get(options.tool_call_parser) or _calls_in(template)
        if calls is MISTRAL and ("[ARGS]" in template or tokenizer.added_id("[ARGS]") is not None):
            calls = NEWER_MISTRAL
        parser: str = options.reasoning_parser
        if parser == "auto":
            parser = _reasoning_parser_for(template, tokenizer)
        return cls(
            calls, parser != "none", MISTRAL_THINK_TAGS if parser == "mistral" else THINK_TAGS
        )


def _reasoning_parser_for(template: str, tokenizer: Tokenizer) -> str:
    if THINK_TAGS.closer in template:
        return "qwen3"
    # A system prompt can make Mistral's models think, so the template need not show it.
    closer = MISTRAL_THINK_TAGS.closer
    return "mistral" if closer in template or tokenizer.added_id(closer) is not None else "none"


def _calls_in(template: str) -> CallFormat | None:
    if not re.search(r"\btools\b", template):
        return None
    if HERMES.opener in template:
        return None if _XML_ARGUMENTS.search(template) else HERMES
    if MISTRAL.opener in template:
        return MISTRAL
    return LLAMA3 if "ipython" in template and '"parameters"' in template else None

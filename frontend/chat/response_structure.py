"""Describes the parts that one chat response may have, for its parser and its grammar."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.parser_config import (
    HERMES,
    SHORT_ID,
    THINK_TAGS,
    ParserConfig,
    ThinkTags,
    ToolCallFormat,
)
from ferrule.frontend.chat.request import ChatRequest

ReasoningState = Literal["never", "optional", "begun"]


@dataclass(frozen=True, slots=True)
class ResponseStructure:
    """The parts that a response may have: first any reasoning, then text and tool calls."""

    reasoning: ReasoningState = "never"
    """Whether the model may start to reason, or the prompt has already opened the reasoning."""
    tool_format: ToolCallFormat | None = None
    """The format of tool calls, or None if the response may make none."""
    function_names: frozenset[str] = frozenset()
    may_call_several: bool = True
    may_call_after_text: bool = True
    think_tags: ThinkTags = THINK_TAGS
    may_call_in_reasoning: bool = True
    is_continued: bool = False
    """Whether the response continues the text of the last message."""
    starts_text: bool = False
    """Whether to drop the space that the tokenizer puts before a text's first word."""
    earlier_call_ids: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, chat: ChatRequest, prompt: str, parser_config: ParserConfig, *, is_structured: bool
    ) -> Self:
        """Derives the structure from a request and its rendered `prompt`."""
        functions = chat.callable_functions
        if functions and not chat.must_call and parser_config.tool_format is None:
            raise InvalidRequestError(
                "tools: the chat template shows no tool-call format that Ferrule knows. Set "
                'tool_choice to "required" or to a function, or start with --tool-call-parser',
                "tools",
            )
        tool_format = (parser_config.tool_format or HERMES) if functions else None
        last = chat.messages[-1]
        continued = str(last.get("content") or "") if chat.continue_final_message else ""
        return cls(
            _reasoning_state(prompt, continued, parser_config.think_tags)
            if parser_config.has_reasoning
            else "never",
            tool_format,
            frozenset(function.name for function in functions),
            chat.may_call_several,
            may_call_after_text=not is_structured,
            think_tags=parser_config.think_tags,
            is_continued=bool(continued),
            starts_text=not continued and not is_structured,  # a grammar has counted the space
            earlier_call_ids=_call_ids_in(prompt, tool_format),
        )

    @property
    def markers(self) -> list[str]:
        """The markers that the parser must see, even if they are special tokens."""
        markers = [] if self.reasoning == "never" else list(self.think_tags)
        if tool_format := self.tool_format:
            inner = [tool_format.id_marker, tool_format.arguments_marker]
            markers += filter(None, [tool_format.start, *inner, tool_format.end])
        return markers


def _reasoning_state(prompt: str, continued: str, tags: ThinkTags) -> ReasoningState:
    """Finds whether the prompt ends inside reasoning. `continued` is the message to continue."""
    if continued:
        return "begun" if continued.rfind(tags.start) > continued.rfind(tags.end) else "never"
    ending = prompt.rstrip()
    if ending.endswith(tags.start):
        return "begun"
    return "never" if ending.endswith(tags.end) else "optional"  # how templates turn it off


def _call_ids_in(prompt: str, tool_format: ToolCallFormat | None) -> frozenset[str]:
    if tool_format is None or tool_format.id_marker is None:
        return frozenset()
    pattern = rf"{re.escape(tool_format.id_marker)}\s*({SHORT_ID.pattern})"
    return frozenset(re.findall(pattern, prompt))

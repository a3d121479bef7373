"""What one reply may consist of."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.parser_config import (
    HERMES,
    SHORT_ID,
    THINK_TAGS,
    CallFormat,
    ParserConfig,
    ThinkTags,
)
from ferrule.frontend.chat.request import ChatRequest

Reasoning = Literal["never", "optional", "begun"]


@dataclass(frozen=True, slots=True)
class ResponseStructure:
    """Reasoning, if any, comes first. Then come text and calls."""

    reasoning: Reasoning = "never"
    calls: CallFormat | None = None
    function_names: frozenset[str] = frozenset()
    may_call_several: bool = True
    may_call_after_text: bool = True
    think_tags: ThinkTags = THINK_TAGS
    may_call_in_reasoning: bool = True
    is_continued: bool = False
    """It goes on from the words that the last message ends with."""
    starts_a_text: bool = False
    """The space that a tokenizer puts before a text's first word is no part of it."""
    earlier_call_ids: frozenset[str] = frozenset()

    @classmethod
    def of(
        cls, chat: ChatRequest, prompt: str, parser_config: ParserConfig, *, is_structured: bool
    ) -> Self:
        functions = chat.callable_functions
        if functions and not chat.must_call and parser_config.calls is None:
            raise InvalidRequestError(
                "tools: the chat template shows no tool-call format that Ferrule knows. Set "
                'tool_choice to "required" or to a function, or start with --tool-call-parser',
                "tools",
            )
        calls = (parser_config.calls or HERMES) if functions else None
        begun = str(chat.messages[-1].get("content") or "") if chat.continue_final_message else ""
        return cls(
            _reasoning(prompt, begun, parser_config.think_tags)
            if parser_config.thinks
            else "never",
            calls,
            frozenset(function.name for function in functions),
            chat.may_call_several,
            may_call_after_text=not is_structured,
            think_tags=parser_config.think_tags,
            is_continued=bool(begun),
            starts_a_text=not begun and not is_structured,  # a grammar has counted the space
            earlier_call_ids=_call_ids_in(prompt, calls),
        )

    @property
    def markers(self) -> list[str]:
        """Tokens that the parser must see, even if they are special."""
        markers = [] if self.reasoning == "never" else list(self.think_tags)
        if calls := self.calls:
            inner = [calls.id_marker, calls.arguments_marker]
            markers += filter(None, [calls.opener, *inner, calls.closer])
        return markers


def _reasoning(prompt: str, begun: str, tags: ThinkTags) -> Reasoning:
    """`begun` is the message that the reply continues, if any."""
    if begun:
        return "begun" if begun.rfind(tags.opener) > begun.rfind(tags.closer) else "never"
    ending = prompt.rstrip()
    if ending.endswith(tags.opener):
        return "begun"
    return "never" if ending.endswith(tags.closer) else "optional"  # how templates turn it off


def _call_ids_in(prompt: str, calls: CallFormat | None) -> frozenset[str]:
    if calls is None or calls.id_marker is None:
        return frozenset()
    return frozenset(re.findall(rf"{re.escape(calls.id_marker)}\s*({SHORT_ID.pattern})", prompt))

"""What one reply may consist of."""

from dataclasses import dataclass
from typing import Literal, Self

from ferrule.core.errors import InvalidRequestError
from ferrule.server.chat.dialect import HERMES, THINK_TAGS, CallFormat, Dialect, ThinkTags
from ferrule.server.chat.request import Chat

Reasoning = Literal["never", "optional", "begun"]


@dataclass(frozen=True, slots=True)
class ReplyShape:
    """Reasoning, if any, comes first. Then come text and calls."""

    reasoning: Reasoning = "never"
    calls: CallFormat | None = None
    function_names: frozenset[str] = frozenset()
    may_call_several: bool = True
    may_call_after_text: bool = True
    think_tags: ThinkTags = THINK_TAGS

    @classmethod
    def of(cls, chat: Chat, prompt: str, dialect: Dialect, *, is_structured: bool) -> Self:
        functions = chat.callable_functions
        if functions and not chat.must_call and dialect.calls is None:
            raise InvalidRequestError(
                "tools: the chat template shows no tool-call format that Ferrule knows. Set "
                'tool_choice to "required" or to a function, or start with --tool-call-parser',
                "tools",
            )
        return cls(
            _reasoning(chat, prompt, dialect.think_tags) if dialect.thinks else "never",
            (dialect.calls or HERMES) if functions else None,
            frozenset(function.name for function in functions),
            chat.may_call_several,
            may_call_after_text=not is_structured,
            think_tags=dialect.think_tags,
        )

    @property
    def markers(self) -> list[str]:
        """Tokens that the parser must see, even if they are special."""
        markers = [] if self.reasoning == "never" else list(self.think_tags)
        if calls := self.calls:
            markers += filter(None, [calls.opener, calls.closer, calls.arguments_marker])
        return markers


def _reasoning(chat: Chat, prompt: str, tags: ThinkTags) -> Reasoning:
    if chat.continue_final_message:
        begun = str(chat.messages[-1].get("content"))
        return "begun" if begun.rfind(tags.opener) > begun.rfind(tags.closer) else "never"
    ending = prompt.rstrip()
    if ending.endswith(tags.opener):
        return "begun"
    return "never" if ending.endswith(tags.closer) else "optional"  # how templates turn it off

"""The pieces in which a request's output is streamed."""

from dataclasses import dataclass, field
from typing import Literal

import msgspec

from ferrule.core.request import FinishReason, TokenLogprobs


class Reasoning(msgspec.Struct, frozen=True):
    """A piece of the model's reasoning. It is never empty."""

    text: str


class Answer(msgspec.Struct, frozen=True):
    """A piece of the text that is neither reasoning nor a tool call. It is never empty."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call, or a streamed piece of one. Only its first piece has the id and the name."""

    index: int
    id: str | None
    name: str | None
    arguments: str
    """The call's arguments, as JSON text."""


class ToolCallEnd(msgspec.Struct, frozen=True):
    """The end of a tool call. Every call has one, and no other event comes between its pieces."""

    is_complete: bool
    """False if the arguments were left unfinished. Complete ones may still be invalid JSON."""


Event = Reasoning | Answer | ToolCall | ToolCallEnd


@dataclass(slots=True)
class Delta:
    """The new output of one choice. A whole reply is its deltas joined, streamed or not."""

    index: int
    is_first: bool = True
    events: list[Event] = field(default_factory=list)
    """The output in the order it was written. Adjacent pieces of one thing are joined."""
    token_ids: list[int] = field(default_factory=list)
    num_reasoning_tokens: int = 0
    """The tokens newly found to be reasoning, which may include those of earlier deltas."""
    text_offsets: list[int] = field(default_factory=list)
    """The offset of each token in the choice's whole text."""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    """The logprobs of each of `token_ids`."""
    text_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """The logprobs of the tokens of `text`, without those of reasoning, tool calls and EOS."""
    prompt_logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None
    """The stop string or stop token id that ended the choice; None for the model's own EOS."""

    @property
    def text(self) -> str:
        return "".join([event.text for event in self.events if type(event) is Answer])

    @property
    def reasoning(self) -> str:
        return "".join([event.text for event in self.events if type(event) is Reasoning])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [event for event in self.events if type(event) is ToolCall]

    def add(self, event: Event) -> None:
        """Appends an event, or joins it to the last one if it continues that."""
        events = self.events
        last = events[-1] if events else None
        if type(event) is Answer and type(last) is Answer:
            events[-1] = Answer(last.text + event.text)
        elif type(event) is Reasoning and type(last) is Reasoning:
            events[-1] = Reasoning(last.text + event.text)
        elif type(event) is ToolCall and type(last) is ToolCall and event.index == last.index:
            events[-1] = ToolCall(last.index, last.id, last.name, last.arguments + event.arguments)
        else:
            events.append(event)

    def extend(self, later: "Delta") -> None:
        """Appends a later delta of the same choice."""
        for event in later.events:
            self.add(event)
        self.token_ids += later.token_ids
        self.num_reasoning_tokens += later.num_reasoning_tokens
        self.text_offsets += later.text_offsets
        self.logprobs += later.logprobs
        self.text_logprobs += later.text_logprobs
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = later.prompt_logprobs
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason

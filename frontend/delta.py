"""The pieces in which a request's output is streamed."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ferrule.core.request import FinishReason, TokenLogprobs


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A tool call, or a streamed piece of one. Only its first piece has the id and the name."""

    index: int
    id: str | None
    name: str | None
    arguments: str
    """The call's arguments, as JSON text."""


@dataclass(slots=True)
class Delta:
    """The new output of one choice. A whole reply is its deltas joined, streamed or not."""

    index: int
    is_first: bool = True
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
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

    def extend(self, later: "Delta") -> None:
        """Appends a later delta of the same choice."""
        self.text += later.text
        self.reasoning += later.reasoning
        for piece in later.tool_calls:
            self.add_to_call(piece)
        self.token_ids += later.token_ids
        self.text_offsets += later.text_offsets
        self.logprobs += later.logprobs
        self.text_logprobs += later.text_logprobs
        if later.prompt_logprobs is not None:
            self.prompt_logprobs = later.prompt_logprobs
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason

    def add_to_call(self, piece: ToolCall) -> None:
        """Appends a piece to the last tool call, or starts a new call with it."""
        calls = self.tool_calls
        if calls and calls[-1].index == piece.index:
            calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + piece.arguments)
        else:
            calls.append(piece)

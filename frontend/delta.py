"""The pieces in which a request's output is streamed."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ferrule.core.request import FinishReason, TokenLogprobs


@dataclass(frozen=True, slots=True)
class ToolCall:
    """A call, or a piece of one. Only its first piece has the id and the name."""

    index: int
    id: str | None
    name: str | None
    arguments: str
    """JSON text."""


@dataclass(slots=True)
class Delta:
    """What is new in one choice. A whole answer is its deltas joined, streamed or not."""

    index: int
    is_first: bool = True
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)
    """Where each token starts in the choice's whole text."""
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    """An entry for each of `token_ids`."""
    text_logprobs: list[TokenLogprobs] = field(default_factory=list)
    """The entries of the tokens that spell `text`: none for reasoning, calls or the end token."""
    prompt_logprobs: list[TokenLogprobs] | None = None
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    stop_reason: str | int | None = None
    """The request's stop string or stop token that ended it; None for the model's own end."""
    pooled: bytes | None = None
    """A pooling model's row, as little-endian float32."""

    def extend(self, later: "Delta") -> None:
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
        calls = self.tool_calls
        if calls and calls[-1].index == piece.index:
            calls[-1] = replace(calls[-1], arguments=calls[-1].arguments + piece.arguments)
        else:
            calls.append(piece)

"""What goes into the engine and what comes out, in token ids. Text is the front's business."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from ferrule.core.config import Task
from ferrule.core.errors import ContextLengthError, InvalidRequestError
from ferrule.core.extra_inputs import NO_EXTRA_INPUTS, ExtraInputs
from ferrule.core.sampling import SamplingParams

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Request:
    """One sequence to generate. For `n` samples the front sends `n`, numbered by `sample_index`."""

    request_id: int
    """Chosen by the front and never reused."""
    prompt_token_ids: list[int]
    params: SamplingParams | None
    """None for a pooling request, which runs its prompt and samples nothing."""
    priority: int = 0
    """Lower goes first, and preempts higher ones for a slot, for blocks and for tokens."""
    sample_index: int = 0
    cache_salt: str | None = None
    """Only requests with the same salt share cached prefixes."""
    extra_inputs: ExtraInputs = NO_EXTRA_INPUTS
    group_id: int | None = None
    """The same for all sequences of one client request, which share its part of the engine.

    By default it is `request_id - sample_index`, which groups samples that have consecutive ids.
    """


class TokenLogprobs(NamedTuple):
    """One position: its token's logprob and rank (1 is likeliest), and the top tokens in order."""

    token_id: int
    logprob: float
    rank: int
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class RequestUpdate:
    """What one step added to a request. The last update has a `finish_reason`."""

    request_id: int
    token_ids: list[int]
    """When `finish_reason` is "stop", the last of these is the stop token."""
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    """Prompt tokens that came from the prefix cache."""
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    """In the first update only: an entry for each prompt token but the first."""
    error: str | None = None
    """When `finish_reason` is "error": why the request's constraint failed."""
    pooled: bytes | None = None
    """A pooling model's one update has no tokens, and its row as little-endian float32."""
    failure: str | None = None
    """When `finish_reason` is "error" through no fault of the request: what went wrong."""
    is_mid_grammar: bool = False
    """The request's constraint could not have ended before this update's first token."""


class Constraint(Protocol):
    """Restricts a request's next token, as a grammar does. An exception ends that request alone."""

    def allowed_tokens(self) -> bytes:
        """A bit for each token id, least significant bit first. At least one is set.

        The output may end, by any stop token, only where one of the model's end tokens is allowed.
        """

    def advance(self, token_id: int) -> None:
        """Take note of the token that was sampled."""


@dataclass(frozen=True, slots=True)
class RequestLimits:
    """What a started engine accepts. Plain data, so a front can refuse before it streams."""

    vocab_size: int
    max_model_len: int
    max_logprobs: int
    task: Task = "generate"

    def check(self, prompt_token_ids: Collection[int], params: SamplingParams | None) -> None:
        """Raise `InvalidRequestError` unless the engine can run this request to its end."""
        params = params or SamplingParams(max_tokens=0)
        if self.task != "generate" and params.max_tokens != 0:
            raise InvalidRequestError(f"model: it cannot generate; it can {self.task}", "model")
        length = len(prompt_token_ids)
        if length == 0:
            raise InvalidRequestError("prompt: it has no tokens", "prompt")
        if length + (params.max_tokens != 0) > self.max_model_len:
            raise ContextLengthError(
                self.max_model_len,
                f"However, your prompt resulted in {length} tokens, which leaves no room for "
                "output.",
                "prompt",
            )
        self._check_token_ids("prompt", prompt_token_ids)
        self._check_token_ids("logit_bias", params.logit_bias or ())
        self._check_token_ids("stop_token_ids", params.stop_token_ids)
        for field, count in (
            ("logprobs", params.logprobs),
            ("prompt_logprobs", params.prompt_logprobs),
        ):
            if count is not None and count > self.max_logprobs:
                raise InvalidRequestError(
                    f"{field}: {count} is more than the limit of {self.max_logprobs} "
                    "(--max-logprobs)",
                    field,
                )

    def _check_token_ids(self, field: str, token_ids: Collection[int]) -> None:
        for token_id in token_ids:
            if type(token_id) is not int or not 0 <= token_id < self.vocab_size:
                raise InvalidRequestError(
                    f"{field}: {token_id!r:.40} is not a token id from 0 to {self.vocab_size - 1}",
                    field,
                )

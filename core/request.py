"""The engine's requests and updates. They hold token ids; the frontend deals with text."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from ferrule.core.config import Task
from ferrule.core.errors import ContextLengthError, InvalidRequestError
from ferrule.core.extra_inputs import NO_EXTRA_INPUTS, ExtraInputs
from ferrule.core.sampling import SamplingParams
from ferrule.core.thinking_budget import ThinkingBudget

FinishReason = Literal["stop", "length", "error"]


@dataclass(frozen=True, slots=True)
class Request:
    """One prompt for the engine to generate from or pool. `n` samples are `n` requests."""

    request_id: int
    """The request's id, which the frontend chooses and never reuses."""
    prompt_token_ids: list[int]
    params: SamplingParams | None
    """The sampling settings, or None for a pooling request."""
    priority: int = 0
    """The request's urgency. A lower value runs first, and may preempt higher ones."""
    sample_index: int = 0
    cache_salt: str | None = None
    """A key that isolates the prefix cache: only requests with equal salts share prefixes."""
    extra_inputs: ExtraInputs = NO_EXTRA_INPUTS
    group_id: int | None = None
    """The id of the client request that this belongs to. A group shares one fairness quota.

    By default it is `request_id - sample_index`, which groups samples that have consecutive ids.
    """
    may_call_tools: bool = False
    """Whether the reply may call tools, so that a request with all of this prompt may follow."""
    thinking_budget: ThinkingBudget | None = None


class TokenLogprobs(NamedTuple):
    """The logprobs at one position: its token's, with rank 1 the likeliest, and the top ones."""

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
    """The new tokens. When `finish_reason` is "stop", the last is the stop token."""
    finish_reason: FinishReason | None = None
    num_cached_tokens: int = 0
    """The number of prompt tokens that came from the prefix cache."""
    logprobs: list[TokenLogprobs] | None = None
    prompt_logprobs: list[TokenLogprobs] | None = None
    """The logprobs of each prompt token but the first. Only the first update has them."""
    grammar_error: str | None = None
    """Why the request's grammar could not be followed. `finish_reason` is then "error"."""
    pooled: bytes | None = None
    """A pooling request's result as little-endian float32, in its one update."""
    internal_error: str | None = None
    """Why the request failed through no fault of its own. `finish_reason` is then "error"."""
    is_mid_grammar: bool = False
    """Whether the request's grammar could not have ended before this update's first token."""


class Constraint(Protocol):
    """Restricts a request's next token, as a grammar does. An exception ends that request alone."""

    def allowed_tokens(self) -> bytes:
        """Returns the allowed next tokens as a bitmask, least significant bit first.

        At least one bit is set. The output may end, by any stop token, only where one of the
        model's EOS tokens is allowed.
        """

    def advance(self, token_id: int) -> None:
        """Moves past the token that was sampled."""


@dataclass(frozen=True, slots=True)
class RequestLimits:
    """An engine's limits as plain data, so the frontend can refuse a request before it streams."""

    vocab_size: int
    max_model_len: int
    max_logprobs: int
    task: Task = "generate"

    def check(self, prompt_token_ids: Collection[int], params: SamplingParams | None) -> None:
        """Raises `InvalidRequestError` unless the engine can run this request to its end."""
        if (params is None) == (self.task == "generate"):
            asked = "pool" if params is None else "generate"
            raise InvalidRequestError(f"model: it cannot {asked}; it can {self.task}", "model")
        length = len(prompt_token_ids)
        if length == 0:
            raise InvalidRequestError("prompt: it has no tokens", "prompt")
        if length + (params is not None and params.max_tokens != 0) > self.max_model_len:
            raise ContextLengthError(
                self.max_model_len,
                f"However, your prompt resulted in {length} tokens, which leaves no room for "
                "output.",
                "prompt",
                length,
            )
        self._check_token_ids("prompt", prompt_token_ids)
        if params is not None:
            self._check_sampling_params(params)

    def _check_sampling_params(self, params: SamplingParams) -> None:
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

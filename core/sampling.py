"""How one request wants its tokens chosen, and when it ends."""

from typing import Annotated

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.core.validated import Validated

GREEDY_BELOW = 1e-5
"""A lower temperature means greedy: dividing logits by it would overflow float32."""
_LEAST_TOP_P = 1e-9
"""A lower top-p keeps one token of any vocabulary, and might be 0 in float32."""


class SamplingParams(Validated):
    """Sampling settings, named as in vLLM. An invalid value raises `InvalidRequestError`.

    Logits get the bias, the penalties, the temperature, top-k, top-p and min-p, in that order.
    Logprobs are the model's own, taken before all of these.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    n: int = Field(default=1, ge=1, le=1024)
    temperature: float = Field(default=1.0, ge=0, le=1e6)
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    """0 and -1 turn it off."""
    top_p: float = Field(default=1.0, ge=0, le=1)
    """The likeliest token is always kept, so 0 is greedy."""
    min_p: float = Field(default=0.0, ge=0, le=1)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    """Counts the prompt too, unlike the other two penalties."""
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    """-1 is None, as in vLLM and llama.cpp."""
    max_tokens: int | None = Field(default=16, ge=0, lt=2**31)
    """None runs to the model's length limit; 0 only scores the prompt."""
    min_tokens: int = Field(default=0, ge=0, lt=2**31)
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = Field(default=None, ge=0)
    """How many of the likeliest tokens to report beside each sampled one."""
    prompt_logprobs: int | None = Field(default=None, ge=0)

    @classmethod
    def _refusal(cls, message: str, field: str | None) -> InvalidRequestError:
        return InvalidRequestError(message, field)

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _accept_one_or_none(cls, stops: object) -> object:
        if stops is None:
            return ()
        return (stops,) if isinstance(stops, str) else stops

    @field_validator("seed")
    @classmethod
    def _leave_to_chance(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed

    @field_validator("min_tokens")
    @classmethod
    def _fit_under_max_tokens(cls, min_tokens: int, info: ValidationInfo) -> int:
        max_tokens = info.data.get("max_tokens")
        if max_tokens is not None and min_tokens > max_tokens:
            raise ValueError(f"{min_tokens} is more than max_tokens ({max_tokens})")
        return min_tokens

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW or self.top_k == 1 or self.top_p < _LEAST_TOP_P

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

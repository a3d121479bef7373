"""The sampling settings of a request.

A field that is added to `SamplingParams` also becomes a keyword of `ferrule.SamplingParams`, a
field of the completions and chat request bodies, and an entry in the OpenAPI schema.
"""

from typing import Annotated

from pydantic import ConfigDict, Field, ValidationInfo, field_validator

from ferrule.core.validated import RequestParams

_MIN_TEMPERATURE = 1e-5
"""The lowest temperature that is not greedy. Dividing logits by less would overflow float32."""
_MIN_TOP_P = 1e-9
"""The lowest top-p that is not greedy. A lower one keeps one token, and may be 0 in float32."""


class SamplingParams(RequestParams):
    """Sampling settings, named as in vLLM. An invalid value raises `InvalidRequestError`.

    Logits get the bias, the penalties, the temperature, top-k, top-p and min-p, in that order.
    Logprobs are the model's own, taken before all of these. `max_tokens=None` runs to the end of
    the context.
    """

    model_config = ConfigDict(allow_inf_nan=False)

    n: int = Field(default=1, ge=1, le=1024, description="The number of samples for each prompt.")
    temperature: float = Field(
        default=1.0, ge=0, le=1e6, description="Divides the logits. Below 1e-5 is greedy."
    )
    top_k: int = Field(
        default=0, ge=-1, lt=2**31, description="Keeps the k likeliest tokens. 0 and -1 keep all."
    )
    top_p: float = Field(
        default=1.0,
        ge=0,
        le=1,
        description="Keeps the likeliest tokens up to this total probability. 0 is greedy.",
    )
    min_p: float = Field(
        default=0.0,
        ge=0,
        le=1,
        description="Drops tokens whose probability is below this fraction of the highest.",
    )
    presence_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="Lowers the logit of each token in the output, once."
    )
    frequency_penalty: float = Field(
        default=0.0, ge=-2, le=2, description="Lowers a token's logit for each use in the output."
    )
    repetition_penalty: float = Field(
        default=1.0,
        ge=1e-6,
        le=1e6,
        description="Above 1, makes the tokens of the prompt and the output less likely.",
    )
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        default=None, description="Maps token ids to a bias from -100 to 100 on their logits."
    )
    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="Fixes the sampling noise. -1 is random."
    )
    max_tokens: int | None = Field(
        default=16, ge=0, lt=2**31, description="The most output tokens. 0 only scores the prompt."
    )
    min_tokens: int = Field(
        default=0, ge=0, lt=2**31, description="The output tokens before which no stop counts."
    )
    stop: tuple[Annotated[str, Field(min_length=1)], ...] = Field(
        default=(), description="Strings that end the output."
    )
    stop_token_ids: tuple[int, ...] = Field(
        default=(), description="Tokens that end the output, beside the model's end tokens."
    )
    ignore_eos: bool = Field(default=False, description="Generates past the model's end tokens.")
    include_stop_str_in_output: bool = Field(
        default=False, description="Keeps the stop string or stop token in the text."
    )
    skip_special_tokens: bool = Field(
        default=True, description="Leaves special tokens out of the text."
    )
    logprobs: int | None = Field(
        default=None, ge=0, description="The number of top logprobs for each output token."
    )
    prompt_logprobs: int | None = Field(
        default=None, ge=0, description="The number of top logprobs for each prompt token."
    )

    @field_validator("stop", "stop_token_ids", mode="before")
    @classmethod
    def _accept_string_or_none(cls, stops: object) -> object:
        if stops is None:
            return ()
        return (stops,) if isinstance(stops, str) else stops

    @field_validator("seed")
    @classmethod
    def _normalize_seed(cls, seed: int | None) -> int | None:
        return None if seed == -1 else seed  # as in vLLM and llama.cpp

    @field_validator("min_tokens")
    @classmethod
    def _check_min_tokens(cls, min_tokens: int, info: ValidationInfo) -> int:
        max_tokens = info.data.get("max_tokens")
        if max_tokens is not None and min_tokens > max_tokens:
            raise ValueError(f"{min_tokens} is more than max_tokens ({max_tokens})")
        return min_tokens

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE or self.top_k == 1 or self.top_p < _MIN_TOP_P

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

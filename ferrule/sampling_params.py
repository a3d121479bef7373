"""The public `SamplingParams`: a mutable subclass of the engine's that takes vLLM's keywords."""

from collections.abc import Mapping
from copy import deepcopy
from enum import Enum
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field

from ferrule.core import sampling
from ferrule.core.errors import InvalidRequestError
from ferrule.frontend import params
from ferrule.frontend.params import StructuredOutputsParams, TruncatePromptTokens

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

Unsupported = Mapping[str, tuple[tuple[object, ...], str]]
"""Maps each unsupported keyword to its accepted values, beside None, and the error for others."""

_NO_BEAMS = "beam search is not supported"
_UNSUPPORTED: Unsupported = {
    "skip_clone": ((True, False), "it must be true or false"),
    "spaces_between_special_tokens": ((True, False), "it must be true or false"),
    "best_of": ((), "ask for that many with n, and choose by cumulative_logprob"),
    "use_beam_search": ((False,), _NO_BEAMS),
    "length_penalty": ((1,), _NO_BEAMS),
    "early_stopping": ((False,), _NO_BEAMS),
    "bad_words": (([],), "it is not supported; logit_bias can keep single tokens out"),
    "allowed_token_ids": ((), "it is not supported; structured_outputs can hold a choice"),
    "logits_processors": (([],), "it is not supported; use logit_bias or structured_outputs"),
    "guided_decoding": ((), "use structured_outputs"),
    "extra_args": (({},), "it is not supported"),
    "logprob_token_ids": (([],), "it is not supported; logprobs gives the likeliest tokens"),
    "repetition_detection": ((), "it is not supported"),
    "flat_logprobs": ((False,), "logprobs are always a list of dicts"),
    "skip_reading_prefix_cache": ((False,), "give the prompt a cache_salt of its own"),
}


class RequestOutputKind(Enum):
    """Selects whether a stream yields all output so far, only the new part, or only the end."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


class SamplingParams(params.SamplingParams):
    """Sampling settings, named as in vLLM. An invalid value raises `InvalidRequestError`.

    A field can be assigned to. A request keeps the values that it was submitted with.
    """

    model_config = ConfigDict(frozen=False)

    # Lists in place of the engine's tuples, because programs written for vLLM append to them.
    stop: list[Annotated[str, Field(min_length=1)]] = []  # type: ignore[assignment]  # noqa: RUF012
    stop_token_ids: list[int] = []  # type: ignore[assignment]  # noqa: RUF012
    truncate_prompt_tokens: TruncatePromptTokens = None
    detokenize: bool = True
    """Whether outputs have text as well as token ids."""
    output_kind: RequestOutputKind | None = None

    def __init__(self, /, **fields: Any) -> None:
        if fields.get("best_of") == fields.get("n", 1):
            fields.pop("best_of", None)
        # Copies take only the fields that were set, and a list can grow without being set.
        lists: dict[str, Any] = {"stop": [], "stop_token_ids": []}
        super().__init__(**lists | without_unsupported(fields, _UNSUPPORTED))

    def __setattr__(self, name: str, value: Any) -> None:
        # Validated alone, so that min_tokens can be raised before max_tokens is.
        checked = SamplingParams(**{"max_tokens": None, name: value})
        if name in SamplingParams.model_fields:
            super().__setattr__(name, getattr(checked, name))

    def clone(self) -> Self:
        return deepcopy(self)


def snapshot(given: sampling.SamplingParams) -> SamplingParams:
    """Returns a deep copy of `given`, and validates its fields against each other."""
    return SamplingParams(**deepcopy({n: getattr(given, n) for n in given.model_fields_set}))


def without_unsupported(keywords: Mapping[str, Any], table: Unsupported) -> dict[str, Any]:
    """Drops the keywords that `table` lists, and raises if one has a value that would matter."""
    for name, (neutral_values, reason) in table.items():
        value = keywords.get(name)
        is_plain = isinstance(value, int | float | str | list | dict)  # an array has no plain ==
        if value is not None and not (is_plain and value in neutral_values):
            raise InvalidRequestError(f"{name}: {reason}", name)
    return {name: value for name, value in keywords.items() if name not in table}

"""The settings of a request that only the frontend acts on.

Each field of `SamplingParams` and `RequestOptions` is also a field of the HTTP request bodies.
"""

from typing import Annotated, Any, Self

from pydantic import Field, field_validator, model_validator

from ferrule.core import sampling
from ferrule.core.validated import RequestParams

TruncatePromptTokens = Annotated[
    int | None, Field(ge=-1, description="Cuts the prompt to this many tokens, or with -1 to fit.")
]


class StructuredOutputsParams(RequestParams):
    """The structure that the output must have. Give exactly one field."""

    # `json`, vLLM's name for this field, is also a deprecated method of pydantic's models.
    schema_: dict[str, Any] | str | None = Field(default=None, alias="json")
    """A JSON schema, as a dict or as text."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[tuple[str, ...], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None
    """A grammar in Lark or GBNF notation."""

    @model_validator(mode="after")
    def _require_one_field(self) -> Self:
        values = (self.schema_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(value is not None for value in values) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingParams(sampling.SamplingParams):
    """The engine's sampling settings, plus those that the frontend converts before it submits."""

    structured_outputs: StructuredOutputsParams | None = Field(
        default=None, description="A JSON schema, regex, choice or grammar that the output fits."
    )
    thinking_token_budget: int | None = Field(
        default=None,
        ge=-1,
        lt=2**31,
        description="The reasoning tokens after which the model must answer. -1 is no limit.",
    )

    @field_validator("thinking_token_budget")
    @classmethod
    def _normalize_budget(cls, budget: int | None) -> int | None:
        return None if budget == -1 else budget  # as in vLLM


def for_engine(params: sampling.SamplingParams) -> sampling.SamplingParams:
    """Returns a copy of `params` without the fields that subclasses add."""
    names = params.model_fields_set & sampling.SamplingParams.model_fields.keys()
    return sampling.SamplingParams(**{name: getattr(params, name) for name in names})


class RequestOptions(RequestParams):
    """The settings of a request that apply to its prompt and its place in the queue."""

    priority: int = Field(default=0, ge=-(2**63), lt=2**63, description="Lower values run first.")
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = Field(
        default=None, description="Only requests with the same salt share cached prefixes."
    )
    truncate_prompt_tokens: TruncatePromptTokens = None

"""A request's settings as users give them: the engine's, and those that only the front acts on."""

from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ferrule.core import sampling
from ferrule.core.errors import InvalidRequestError
from ferrule.core.validated import Validated


class RequestParams(Validated):
    """A bad value raises `InvalidRequestError`."""

    @classmethod
    def _refusal(cls, message: str, field: str | None) -> InvalidRequestError:
        return InvalidRequestError(message, field)


class StructuredOutputsParams(RequestParams):
    """The form that the output must have. Give exactly one field."""

    # vLLM's name for the field is that of a deprecated method of pydantic's.
    schema_: dict[str, Any] | str | None = Field(default=None, alias="json")
    """A JSON schema, or its text."""
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[tuple[str, ...], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None
    """In Lark or GBNF notation."""

    @model_validator(mode="after")
    def _have_one_form(self) -> Self:
        forms = (self.schema_, self.json_object or None, self.regex, self.choice, self.grammar)
        if sum(form is not None for form in forms) != 1:
            raise ValueError("give exactly one of json, json_object, regex, choice and grammar")
        return self


class SamplingParams(sampling.SamplingParams):
    """Sampling settings, named as in vLLM. An invalid value raises `InvalidRequestError`."""

    structured_outputs: StructuredOutputsParams | None = None


def for_engine(params: sampling.SamplingParams) -> sampling.SamplingParams:
    known = params.model_fields_set & sampling.SamplingParams.model_fields.keys()
    return sampling.SamplingParams(**{name: getattr(params, name) for name in known})


class RequestOptions(RequestParams):
    """What happens to a request before it is sampled."""

    priority: int = Field(default=0, ge=-(2**63), lt=2**63)
    cache_salt: Annotated[str, Field(min_length=1, max_length=1024)] | None = None
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    """Keep this many of the last tokens; -1 keeps as many as leave room for `max_tokens`."""

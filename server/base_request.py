"""The base classes of request bodies, and the way that a body takes its fields from settings."""

from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import or_
from types import UnionType
from typing import Annotated, Any, ClassVar, TypeVar, Union, cast, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    Strict,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.spelling import refuse_misspelt
from ferrule.frontend.tokenizer import TokenizedPrompt
from ferrule.server.unknown_fields import (
    UNSUPPORTED,
    UNSUPPORTED_FOR_POOLING,
    NeutralValues,
    check_unknown_fields,
)

_T = TypeVar("_T")
ListOf = Annotated[list[_T], Field(fail_fast=True)]  # or a million bad items make as many errors

Prompts = str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]]
"""Text, token ids, or a list of either."""
PROMPTS_IN_WORDS = "a string, a list of token ids, or a list of either"

MAX_SETTING_ITEMS = 1024
"""The most items in a setting that is a list or a map, such as `logit_bias`."""

_NUMBER = TypeAdapter[int | float](int | FiniteFloat)
_SCHEMA_KEYWORDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
}


class JsonObject(BaseModel):
    """An object in a request. Null means unset, and unknown keys are kept in `model_extra`.

    Validation is strict, because pydantic's lax mode would read `true` as 1 and `["1", 2]` as
    token ids. `_coercions` lists the conversions that are allowed.
    """

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    @field_validator("*", mode="wrap")
    @classmethod
    def _try_coercions(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            for coerced in _coercions(value):
                with suppress(ValidationError):
                    return validate(coerced)
            raise

    def values_for(self, settings: type[BaseModel]) -> dict[str, Any]:
        """Returns the values that the client sent for the fields of `settings`."""
        names = settings.model_fields.keys() & type(self).model_fields.keys()
        return {name: getattr(self, name) for name in names & self.model_fields_set}


class SpellCheckedObject(JsonObject):
    """An object inside a body, which refuses a key that looks like a misspelling of its own."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelt(cls, fields: object) -> object:
        if isinstance(fields, dict):
            refuse_misspelt(fields, [each.alias or name for name, each in cls.model_fields.items()])
        return fields


class BaseRequest(JsonObject):
    """The JSON body of a POST request."""

    model: str | None = None
    _unsupported: ClassVar[NeutralValues] = UNSUPPORTED | UNSUPPORTED_FOR_POOLING
    accepted_types: ClassVar[dict[str, str]] = {}
    """What each union field may be, in words. pydantic's first error would name only one type."""

    def refuse_unsupported(self) -> list[str]:
        """Raises for an unsupported or misspelt field. Returns the names of the ignored ones."""
        known = type(self).model_fields
        return check_unknown_fields(self.model_extra or {}, known, self._unsupported)

    def rename_error_field(self, error: InvalidRequestError) -> InvalidRequestError:
        """Returns the error with its field under the name that the client used."""
        if error.field is None or (field := self._client_names().get(error.field)) is None:
            return error
        return error.with_message(str(error).replace(error.field, field, 1), field)

    def _client_names(self) -> dict[str, str]:
        """Maps the frontend's field names to this request's, where they differ."""
        return {}


def list_prompts(prompts: Prompts) -> list[str | TokenizedPrompt]:
    """Returns one item for each prompt, whether the client sent one or a list."""
    is_single = isinstance(prompts, str) or (prompts and type(prompts[0]) is int)
    items = cast("list[str | list[int]]", [prompts] if is_single else prompts)
    return [item if isinstance(item, str) else TokenizedPrompt(item) for item in items]


def request_fields(*settings: type[BaseModel]) -> dict[str, Any]:
    """Converts the fields of settings classes to fields of a request body, for `create_model`.

    A body checks only each value's JSON type. The settings class checks the bounds when it is
    built from `values_for`, so here they only go into the OpenAPI schema. Every default is None,
    because the checkpoint may have its own.
    """
    fields = {}
    for name, field in (item for each in settings for item in each.model_fields.items()):
        bounds = {
            keyword: getattr(constraint, bound)
            for constraint in field.metadata
            for bound, keyword in _SCHEMA_KEYWORDS.items()
            if hasattr(constraint, bound)
        }
        fields[name] = (
            _json_type(field.annotation) | None,
            Field(default=None, description=field.description, json_schema_extra=bounds),
        )
    return fields


def _json_type(annotation: Any) -> Any:
    """Returns the type that a setting has in JSON: no bounds, lists for tuples, string keys."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _json_type(arguments[0])
    if origin in (Union, UnionType):
        return reduce(or_, map(_json_type, arguments))
    if origin in (tuple, dict):
        item: Any = Annotated[_json_type(arguments[1 if origin is dict else 0]), Strict(False)]
        container = dict[str, item] if origin is dict else ListOf[item]
        return Annotated[container, Field(max_length=MAX_SETTING_ITEMS)]
    return annotation


def _coercions(value: object) -> Iterator[object]:
    """Yields the values that a client may have meant by one of the wrong type.

    Forms and templates quote numbers, and some languages have only floats, or no booleans.
    """
    if isinstance(value, str) and len(value) <= 32:
        if value.lower() in ("true", "false"):
            yield value.lower() == "true"
        with suppress(ValidationError):
            value = _NUMBER.validate_python(value)
            yield value
    if isinstance(value, float | list):
        yield _whole_floats_to_int(value)
    if isinstance(value, int) and value in (0, 1):
        yield bool(value)


def _whole_floats_to_int(value: object) -> object:
    if isinstance(value, list):
        return list(map(_whole_floats_to_int, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value

"""The base classes of settings that users fill in, which are frozen and always validated."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ferrule.core.errors import ConfigError, FerruleError, InvalidRequestError, first_error


class Validated(BaseModel):
    """A frozen pydantic model that raises a one-line `ConfigError` for an invalid field."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    def __init__(self, /, **fields: Any) -> None:
        with self._convert_errors():
            super().__init__(**fields)

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        with cls._convert_errors():
            return super().model_validate(obj, **options)

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        with cls._convert_errors():
            return super().model_validate_json(json_data, **options)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Returns a copy, and unlike pydantic's own method validates `update`."""
        copy = super().model_copy(deep=deep)
        if not update:
            return copy
        given = {name: getattr(copy, name) for name in copy.model_fields_set}
        return type(self)(**{**given, **update})

    @classmethod
    def problems(cls, fields: Mapping[str, Any]) -> dict[str, str]:
        """Returns the reason for every invalid field. The constructor raises only the first."""
        found: dict[str, str] = {}
        try:
            BaseModel.__init__(cls.__new__(cls), **fields)
        except ValidationError as error:
            for problem in error.errors():
                field = str(problem["loc"][0]) if problem["loc"] else ""
                found.setdefault(field, problem["msg"].removeprefix("Value error, "))
        return found

    @classmethod
    def _refusal(cls, message: str, field: str | None) -> FerruleError:
        """Returns the exception to raise for an invalid field. Subclasses may choose another."""
        return ConfigError(message)

    @classmethod
    @contextmanager
    def _convert_errors(cls) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            # pydantic validates through `__init__`, and wraps the error that it raises.
            cause = error.errors()[0].get("ctx", {}).get("error")
            if isinstance(cause, FerruleError):
                raise cause from None
            field, reason = first_error(error)
            raise cls._refusal(f"{field}: {reason}" if field else reason, field or None) from None


class RequestParams(Validated):
    """The base of a request's settings, whose invalid values raise `InvalidRequestError`."""

    @classmethod
    def _refusal(cls, message: str, field: str | None) -> InvalidRequestError:
        return InvalidRequestError(message, field)

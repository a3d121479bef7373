"""The base of the settings that users fill in: frozen, and checked however they are made."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from ferrule.core.errors import ConfigError, FerruleError, first_problem


class Validated(BaseModel):
    """Refuses unknown keys and bad values with a one-line `FerruleError` that names the field."""

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")

    def __init__(self, /, **fields: Any) -> None:
        with self._plain_errors():
            super().__init__(**fields)

    @classmethod
    def model_validate(cls, obj: Any, **options: Any) -> Self:
        with cls._plain_errors():
            return super().model_validate(obj, **options)

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        with cls._plain_errors():
            return super().model_validate_json(json_data, **options)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Unlike pydantic's own, this checks `update`."""
        copy = super().model_copy(deep=deep)
        if not update:
            return copy
        chosen = {name: getattr(copy, name) for name in copy.model_fields_set}
        return type(self)(**{**chosen, **update})

    @classmethod
    def problems(cls, fields: Mapping[str, Any]) -> dict[str, str]:
        """The reason for each field that would be refused. Making one reports only the first."""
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
        return ConfigError(message)

    @classmethod
    @contextmanager
    def _plain_errors(cls) -> Iterator[None]:
        try:
            yield
        except ValidationError as error:
            # pydantic validates through `__init__`, and wraps the refusal that it raises.
            cause = error.errors()[0].get("ctx", {}).get("error")
            if isinstance(cause, FerruleError):
                raise cause from None
            field, reason = first_problem(error)
            raise cls._refusal(f"{field}: {reason}" if field else reason, field or None) from None

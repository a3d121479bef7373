"""Errors whose message is written for the user: programs print it without a traceback."""

from typing import Any, Self

from pydantic import ValidationError


class FerruleError(Exception):
    """A failure that the user can act on."""


class ConfigError(FerruleError, ValueError):
    """An engine option is invalid, or does not fit the model or the device."""


class ModelError(FerruleError):
    """A checkpoint is missing, damaged or not supported."""


class BackendError(FerruleError):
    """A device or a plugin cannot do what was asked."""


class InterfaceError(BackendError):
    """A plugin's class lacks a method or an attribute, or a hook returns the wrong thing."""


class InvalidRequestError(FerruleError, ValueError):
    """A request is invalid and is refused. The engine carries on."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field

    def with_message(self, message: str, field: str | None = None) -> Self:
        """Returns a copy of this error with another message and, if one is given, another field."""
        copy = type(self).__new__(type(self), message)
        copy.__dict__ |= self.__dict__ | {"field": field or self.field}
        return copy

    def __reduce__(self) -> tuple[Any, ...]:
        # pickle would pass the finished message to `__init__`, where subclasses take its parts.
        return type(self).__new__, (type(self), *self.args), self.__dict__


class ContextLengthError(InvalidRequestError):
    """An input is longer than the model's context. Clients match on its first sentence."""

    def __init__(
        self,
        max_model_len: int,
        detail: str,
        field: str | None = None,
        num_tokens: int | None = None,
    ) -> None:
        super().__init__(
            f"This model's maximum context length is {max_model_len} tokens. {detail}", field
        )
        self.max_model_len = max_model_len
        self.num_tokens = num_tokens
        """A prompt's length or, if it was refused without being tokenized, a lower bound."""


class RequestFailedError(FerruleError):
    """One request failed through no fault of its own. The engine carries on."""


def first_error(error: ValidationError) -> tuple[str, str]:
    """Returns the field and the reason of the first error that pydantic found."""
    problem = error.errors(include_url=False)[0]
    field = str(problem["loc"][0]) if problem["loc"] else ""
    if problem["type"] == "extra_forbidden":
        return field, "not a known option"
    return field, problem["msg"].removeprefix("Value error, ")

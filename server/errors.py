"""Converts exceptions to an HTTP status and the fields of an error."""

import json
from collections.abc import Mapping
from dataclasses import dataclass

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from starlette.exceptions import HTTPException

from ferrule.core.errors import (
    ContextLengthError,
    FerruleError,
    InvalidRequestError,
    RequestFailedError,
)
from ferrule.frontend.dispatcher import QueueFullError

INTERNAL_ERROR = "internal error; the server's log has the details"


class UnknownModelError(InvalidRequestError):
    """A request names a model that this server does not serve."""


@dataclass(frozen=True, slots=True)
class ApiError:
    """An HTTP status with the fields of an OpenAI error. `param` is the field at fault."""

    status: int
    message: str
    param: str | None = None
    code: str | None = None
    headers: Mapping[str, str] | None = None

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        """Chooses the status and the error code for an exception."""
        match error:
            case UnknownModelError():
                return cls(404, str(error), error.field, "model_not_found")
            case ContextLengthError():
                return cls(400, str(error), error.field, "context_length_exceeded")
            case InvalidRequestError():
                return cls(400, str(error), error.field)
            case QueueFullError():
                return cls(429, str(error), code="queue_full", headers={"Retry-After": "1"})
            case HTTPException():
                return cls(error.status_code, error.detail, headers=error.headers)
            case RequestFailedError():
                return cls(500, str(error))
            case FerruleError():
                return cls(503, str(error))
        return cls(500, INTERNAL_ERROR)

    def encode(self) -> bytes:
        """Returns the error's body in OpenAI's format, which all routes but Anthropic's use."""
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        # Escaped to ASCII: the message may quote a lone surrogate, which UTF-8 cannot carry.
        return json.dumps({"error": error}).encode()


def to_request_error(
    error: ValidationError, accepted_types: Mapping[str, str]
) -> InvalidRequestError:
    """Converts the first problem that pydantic found in a body to an error that names its field."""
    problem = error.errors(include_url=False, include_input=False)[0]
    field = str(problem["loc"][0])
    if field in accepted_types and problem["type"] != "missing":
        return InvalidRequestError(f"{field}: it must be {accepted_types[field]}", field)
    steps = list(problem["loc"])
    if field == "tools" and steps[2:3] in (["tool"], ["custom"]):
        del steps[2:3]  # pydantic's name for the kind of tool, which is no key of the request
    path = ".".join(map(str, steps))
    return InvalidRequestError(f"{path:.120}: {describe_problem(problem):.300}", field)


def describe_problem(problem: ErrorDetails) -> str:
    """Returns pydantic's message, without the names of Python's classes."""
    if problem["type"] == "model_type":
        return "it must be an object"
    return problem["msg"].removeprefix("Value error, ")

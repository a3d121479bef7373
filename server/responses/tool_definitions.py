"""The forms in which a request defines tools. An error names the path of the field at fault.

They are parsed apart from the body, because input items can hold tools too.
"""

from typing import Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, model_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.request import MAX_NAME_LENGTH
from ferrule.frontend.spelling import intended_name
from ferrule.server.base_request import JsonObject, ListOf, SpellCheckedObject
from ferrule.server.errors import describe_problem
from ferrule.server.json_encoding import Json

_Model = TypeVar("_Model", bound=JsonObject)


class _Definition(SpellCheckedObject):
    """The fields that every tool with a name has."""

    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    description: str | None = None

    def known_fields(self) -> Json:
        return self.model_dump(exclude_none=True, exclude=set(self.model_extra or ()))


class FunctionDefinition(_Definition):
    """A tool whose arguments are JSON."""

    parameters: dict[str, Any] | None = None
    strict: bool = True  # unlike in chat completions

    @model_validator(mode="after")
    def _refuse_misplaced_schema(self) -> Self:
        extra = self.model_extra or {}
        if self.parameters is None and extra.keys() & {"input_schema", "inputSchema"}:
            raise ValueError("a function's schema goes in parameters")
        return self


class _InputFormat(JsonObject):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _require_grammar(self) -> Self:
        if self.type == "grammar" and (self.syntax is None or self.definition is None):
            raise ValueError("a grammar needs a syntax and a definition")
        return self


class CustomDefinition(_Definition):
    """A tool whose input is free text, or text that fits a grammar."""

    format: _InputFormat | None = None


class NamespaceDefinition(_Definition):
    """A named group of functions and custom tools."""

    tools: ListOf[dict[str, Any]]


def type_of(entry: object, path: str) -> str:
    """Returns a tool's type. A misspelt one is refused, or the tool would be left out unseen."""
    kind = (entry.get("type") or "function") if isinstance(entry, dict) else None
    if not isinstance(kind, str):
        raise refusal(path, "a tool is an object with a type")
    if (meant := intended_name(kind, ("function", "custom", "namespace"))) not in (None, kind):
        raise refusal(path, f"the type {kind!r:.60} is not known; did you mean {meant}?")
    return kind


def parse(model: type[_Model], fields: Json, path: str) -> _Model:
    """Validates a tool or a choice. As in chat, its fields may be nested under its type's name."""
    nested = fields.get(type_of(fields, path))
    try:
        return model.model_validate(nested if isinstance(nested, dict) else fields)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        place = ".".join([path, *map(str, problem["loc"])])
        raise refusal(place, describe_problem(problem)) from None


def refusal(path: str, reason: str) -> InvalidRequestError:
    field = path.partition(".")[0].partition("[")[0]
    return InvalidRequestError(f"{path:.120}: {reason:.300}", field)

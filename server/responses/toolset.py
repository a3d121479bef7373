"""Converts a request's tools and `tool_choice` to the plain functions that the model sees.

A namespace's tool gets a name such as `crm__lookup`, and its calls get their namespace back. A
tool that OpenAI would host or define, such as `web_search`, is left out.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, Literal, Self, TypeVar

from pydantic import Field, ValidationError, model_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.request import (
    MAX_NAME_LENGTH,
    AllowedChoice,
    Function,
    FunctionName,
    NamedChoice,
    Tool,
    ToolChoice,
)
from ferrule.frontend.spelling import intended_name, refuse_misspelt
from ferrule.server.base_request import JsonObject, ListOf
from ferrule.server.custom_tools import CustomTool
from ferrule.server.json_encoding import Json

TOOL_CHOICES = (
    '"none", "auto", "required", {"type": "function", "name": ...} or '
    '{"type": "allowed_tools", "mode": ..., "tools": [...]}'
)

_CALLABLE = ("function", "custom")
_Model = TypeVar("_Model", bound=JsonObject)


class _Definition(JsonObject):
    """The fields that every tool with a name has."""

    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)
    description: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelt_keys(cls, fields: object) -> object:
        if isinstance(fields, dict):
            refuse_misspelt(fields, cls.model_fields)
        return fields

    def echo(self) -> Json:
        return self.model_dump(exclude_none=True, exclude=set(self.model_extra or ()))


class _Function(_Definition):
    parameters: dict[str, Any] | None = None
    strict: bool = True  # unlike in chat completions


class _InputFormat(JsonObject):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _require_grammar(self) -> Self:
        if self.type == "grammar" and (self.syntax is None or self.definition is None):
            raise ValueError("a grammar needs a syntax and a definition")
        return self


class _Custom(_Definition):
    format: _InputFormat | None = None


class _Namespace(_Definition):
    tools: ListOf[dict[str, Any]]


class _Reference(JsonObject):
    name: str
    namespace: str | None = None


class _Allowed(JsonObject):
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[dict[str, Any]]


@dataclass(frozen=True, slots=True)
class ClientTool:
    """A function or a custom tool, as the client knows it."""

    definition: _Function | _Custom
    namespace: str | None

    @property
    def is_custom(self) -> bool:
        return isinstance(self.definition, _Custom)

    def reference(self) -> Json:
        """Returns the fields that name this tool in a call or in a `tool_choice`."""
        namespace = {"namespace": self.namespace} if self.namespace else {}
        return {"name": self.definition.name} | namespace

    def echo(self) -> Json:
        return {"type": "custom" if self.is_custom else "function"} | self.definition.echo()


class Toolset:
    """The tools of one request, by the names that the model knows them under."""

    def __init__(self, lists: dict[str, object]) -> None:
        """Reads each list of tools, keyed by its path. A later list may define a tool anew."""
        self.left_out: list[str] = []
        """The types of the tools that the model is not shown."""
        self._descriptions: dict[str, str] = {}  # by namespace
        found: dict[tuple[str, str | None], ClientTool] = {}
        for path, entries in lists.items():
            tools = list(self._read(entries, path))
            by_key = {(tool.definition.name, tool.namespace): tool for tool in tools}
            if len(by_key) < len(tools):
                raise _refusal(path, "two have the same name")
            found |= by_key
        self._names = _unique_names(list(found))
        self._tools = {self._names[key]: tool for key, tool in found.items()}
        # A namespace's descriptions call its tools by their own names, so models do too.
        self._aliases: dict[str, str | None] = {}
        for (name, namespace), full_name in self._names.items():
            for alias in (name, f"{namespace}.{name}") if namespace else ():
                self._aliases[alias] = None if alias in self._aliases else full_name

    def find(self, function_name: str) -> ClientTool | None:
        """Returns the tool that the model means by a name, if there is just one."""
        tools = self._tools
        return tools.get(function_name) or tools.get(self._aliases.get(function_name) or "")

    def function_name(self, name: str, namespace: str | None) -> str:
        """Returns the model's name for a tool, which the request may no longer define."""
        if known := self._names.get((name, namespace)):
            return known
        return _qualified(name, namespace) if namespace else self._aliases.get(name) or name

    def functions(self) -> tuple[list[Tool], dict[str, CustomTool]]:
        """Returns every tool as a function, and the custom tools among them by name."""
        functions, custom_tools, unsaid = [], {}, dict(self._descriptions)
        for name, tool in self._tools.items():
            fields: Json = tool.definition.echo() | {"name": name}
            if about := unsaid.pop(tool.namespace or "", None):  # once, since it may be long
                about = f"About all tools named {_qualified('*', tool.namespace)}: {about}"
                fields["description"] = f"{fields.get('description', '')}\n\n{about}".lstrip()
            if tool.is_custom:
                if fields.get("format", {}).get("type") == "grammar":
                    fields["format"] = {"type": "grammar", "grammar": fields["format"]}
                custom_tools[name] = CustomTool.model_validate({"type": "custom", "custom": fields})
                functions.append(custom_tools[name].as_function())
            else:
                functions.append(Tool(function=Function(**fields)))
        return functions, custom_tools

    def choice(self, choice: str | Json) -> ToolChoice:
        """Converts a `tool_choice`, and refuses one that forces a tool that was left out."""
        match choice:
            case "none" | "auto" | "required" as mode:
                self._check_callable(mode, list(self._tools))
                return mode
            case dict({"type": "function" | "custom"}) as named:
                name = self._chosen(named, "tool_choice")
                return NamedChoice(function=FunctionName(name=name))
            case dict({"type": "allowed_tools"}) as fields:
                allowed = _parse(_Allowed, _flattened(fields), "tool_choice")
                names = self._allowed_names(allowed.tools)
                self._check_callable(allowed.mode, names)
                listed = {"mode": allowed.mode, "tools": [{"name": name} for name in names]}
                return AllowedChoice.model_validate(
                    {"type": "allowed_tools", "allowed_tools": listed}
                )
            case {"type": str(kind)}:
                raise _refusal(
                    "tool_choice",
                    f"{kind!r:.60} cannot be forced; Ferrule calls only function and custom tools",
                )
        raise _refusal("tool_choice", f"it must be {TOOL_CHOICES}")

    def echo(self) -> list[Json]:
        """Returns the tools that are in effect, as a response lists them."""
        listed: list[Json] = []
        members: dict[str, list[Json]] = {}
        for tool in self._tools.values():
            if (name := tool.namespace) and name not in members:
                members[name] = []
                about = {"name": name, "description": self._descriptions.get(name, "")}
                listed.append({"type": "namespace", **about, "tools": members[name]})
            (members[name] if name else listed).append(tool.echo())
        return listed

    def echo_choice(self, choice: ToolChoice) -> str | Json:
        def reference(function: FunctionName) -> Json:
            tool = self._tools[function.name]
            return {"type": "custom" if tool.is_custom else "function"} | tool.reference()

        if isinstance(choice, AllowedChoice):
            tools = [reference(tool.function) for tool in choice.allowed_tools.tools]
            return {"type": "allowed_tools", "mode": choice.allowed_tools.mode, "tools": tools}
        return reference(choice.function) if isinstance(choice, NamedChoice) else choice

    def _read(
        self, entries: object, path: str, namespace: str | None = None
    ) -> Iterator[ClientTool]:
        if not isinstance(entries, list):
            raise _refusal(path, "it must be a list")
        for index, entry in enumerate(entries):
            where = f"{path}[{index}]"
            if (kind := _kind(entry, where)) in _CALLABLE:
                model: type[_Function | _Custom] = _Custom if kind == "custom" else _Function
                tool = ClientTool(_parse(model, _flattened(entry), where), namespace)
                if len(_qualified(tool.definition.name, namespace)) > MAX_NAME_LENGTH:
                    raise _refusal(where, "with its namespace, its name is too long")
                yield tool
            elif kind != "namespace":
                self.left_out.append(kind)
            elif namespace is not None:
                raise _refusal(where, "a namespace cannot hold another")
            else:
                group = _parse(_Namespace, entry, where)
                self._descriptions[group.name] = group.description or ""
                yield from self._read(group.tools, f"{where}.tools", group.name)

    def _allowed_names(self, references: list[Json]) -> list[str]:
        members: dict[str | None, list[str]] = {}
        for name, tool in self._tools.items():
            members.setdefault(tool.namespace, []).append(name)
        names: list[str] = []
        for index, reference in enumerate(references):
            path = f"tool_choice.tools[{index}]"
            if (kind := _kind(reference, path)) in _CALLABLE:
                names.append(self._chosen(reference, path))
            elif kind == "namespace":
                names += members.pop(_parse(_Reference, reference, path).name, ())
        return names

    def _chosen(self, reference: Json, path: str) -> str:
        chosen = _parse(_Reference, _flattened(reference), path)
        if (name := self.function_name(chosen.name, chosen.namespace)) in self._tools:
            return name
        if name in self._aliases:
            raise _refusal(path, f"several namespaces have {name!r:.80}; add the namespace")
        raise _refusal(path, f"the request defines no {chosen.name!r:.80}")

    def _check_callable(self, mode: str, names: list[str]) -> None:
        if mode == "required" and not names and self.left_out:
            raise _refusal(
                "tool_choice",
                f"a call is required, but Ferrule has no {self.left_out[0]!r:.60}; it calls only "
                "function and custom tools",
            )


def _qualified(name: str, namespace: str | None) -> str:
    """Joins the two with underscores, since some formats of calls give a dot a meaning."""
    return name if namespace is None else f"{namespace.removesuffix('__')}__{name}"


def _unique_names(keys: list[tuple[str, str | None]]) -> dict[tuple[str, str | None], str]:
    """Names each tool for the model. One in a namespace gets a number if its name is taken."""
    names = {key: key[0] for key in keys if key[1] is None}
    taken, numbers = set(names.values()), count(2)
    for name, namespace in keys:
        if namespace is not None:
            full = _qualified(name, namespace)
            numbered = (f"{full[: MAX_NAME_LENGTH - 8]}_{number}" for number in numbers)
            free = next(each for each in chain([full], numbered) if each not in taken)
            names[name, namespace] = free
            taken.add(free)
    return names


def _kind(entry: object, path: str) -> str:
    """Returns a tool's type. A misspelt one is refused, or the tool would be left out unseen."""
    kind = entry.get("type") or "function" if isinstance(entry, dict) else None
    if not isinstance(kind, str):
        raise _refusal(path, "a tool is an object with a type")
    if (meant := intended_name(kind, (*_CALLABLE, "namespace"))) not in (None, kind):
        raise _refusal(path, f"the type {kind!r:.60} is not known; did you mean {meant}?")
    return kind


def _flattened(fields: Json) -> Json:
    """Accepts the form of chat completions, which nests the fields under the type's name."""
    nested = fields.get(fields.get("type") or "function")
    return nested if isinstance(nested, dict) else fields


def _parse(model: type[_Model], fields: Json, path: str) -> _Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        reason = problem["msg"].removeprefix("Value error, ")
        raise _refusal(".".join([path, *map(str, problem["loc"])]), reason) from None


def _refusal(path: str, reason: str) -> InvalidRequestError:
    field = path.partition(".")[0].partition("[")[0]
    return InvalidRequestError(f"{path:.120}: {reason:.300}", field)

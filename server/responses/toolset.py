"""Turns a request's tools into the plain functions that the model sees, and finds them again.

A namespace's tool gets a name such as `crm__lookup`, and its calls get their namespace back. A
tool that OpenAI would host or define, such as `web_search`, is left out.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, count
from typing import Literal

from ferrule.frontend.chat.request import MAX_NAME_LENGTH, Function, Tool
from ferrule.server.custom_tools import CustomTool
from ferrule.server.json_encoding import Json
from ferrule.server.responses.tool_definitions import (
    CustomDefinition,
    FunctionDefinition,
    NamespaceDefinition,
    parse,
    refusal,
    type_of,
)

_Key = tuple[str, str | None]
"""A tool's name and its namespace."""


@dataclass(frozen=True, slots=True)
class ClientTool:
    """A function or a custom tool, as the client knows it."""

    definition: FunctionDefinition | CustomDefinition
    namespace: str | None

    @property
    def type(self) -> Literal["function", "custom"]:
        return "custom" if isinstance(self.definition, CustomDefinition) else "function"

    def reference(self) -> Json:
        """Returns the fields that name this tool in a call or in a `tool_choice`."""
        namespace = {"namespace": self.namespace} if self.namespace else {}
        return {"name": self.definition.name} | namespace


class Toolset:
    """The tools of one request."""

    def __init__(self, lists: Mapping[str, object]) -> None:
        """Reads each list of tools, keyed by its path. A later list may define a tool anew."""
        self.left_out: list[str] = []
        """The types of the tools that the model is not shown."""
        self.namespaces: dict[str, str] = {}
        """The description of each namespace."""
        found: dict[_Key, ClientTool] = {}
        for path, entries in lists.items():
            tools = list(self._read(entries, path))
            by_key = {(tool.definition.name, tool.namespace): tool for tool in tools}
            if len(by_key) < len(tools):
                raise refusal(path, "two have the same name")
            found |= by_key
        self._names = _unique_names(list(found))
        self.tools = {self._names[key]: tool for key, tool in found.items()}
        """The tools, by the names that the model knows them under."""
        # Instructions call a namespace's tools by their own names, so models do too.
        self._aliases: dict[str, str | None] = {}  # None if several tools share it
        for (name, namespace), full_name in self._names.items():
            for alias in (name, f"{namespace}.{name}") if namespace else ():
                self._aliases[alias] = None if alias in self._aliases else full_name

    def find(self, function_name: str) -> ClientTool | None:
        """Returns the tool that the model means by a name, if there is just one."""
        return self.tools.get(function_name) or self.tools.get(self.function_name(function_name))

    def function_name(self, name: str, namespace: str | None = None) -> str:
        """Returns the model's name for a tool, which the request may no longer define."""
        if known := self._names.get((name, namespace)):
            return known
        return _qualified(name, namespace) if namespace else self._aliases.get(name) or name

    def is_ambiguous(self, name: str) -> bool:
        return self._aliases.get(name, name) is None

    def functions(self) -> tuple[list[Tool], dict[str, CustomTool]]:
        """Returns every tool as a function, and the custom tools among them by name."""
        functions, custom_tools, unsaid = [], {}, dict(self.namespaces)
        for name, tool in self.tools.items():
            fields: Json = tool.definition.known_fields() | {"name": name}
            if about := unsaid.pop(tool.namespace or "", None):  # once, since it may be long
                about = f"About all tools named {_qualified('*', tool.namespace)}: {about}"
                fields["description"] = f"{fields.get('description', '')}\n\n{about}".lstrip()
            if tool.type == "custom":
                if fields.get("format", {}).get("type") == "grammar":
                    fields["format"] = {"type": "grammar", "grammar": fields["format"]}
                custom_tools[name] = CustomTool.model_validate({"type": "custom", "custom": fields})
                functions.append(custom_tools[name].as_function())
            else:
                functions.append(Tool(function=Function(**fields)))
        return functions, custom_tools

    def echo(self) -> list[Json]:
        """Returns the tools that are in effect, as a response lists them."""
        listed: list[Json] = []
        members: dict[str, list[Json]] = {}
        for tool in self.tools.values():
            if (name := tool.namespace) and name not in members:
                members[name] = []
                about = {"name": name, "description": self.namespaces[name]}
                listed.append({"type": "namespace", **about, "tools": members[name]})
            fields = {"type": tool.type} | tool.definition.known_fields()
            (members[name] if name else listed).append(fields)
        return listed

    def _read(
        self, entries: object, path: str, namespace: str | None = None
    ) -> Iterator[ClientTool]:
        if not isinstance(entries, list):
            raise refusal(path, "it must be a list")
        for index, entry in enumerate(entries):
            where = f"{path}[{index}]"
            match type_of(entry, where):
                case "function":
                    yield ClientTool(parse(FunctionDefinition, entry, where), namespace)
                case "custom":
                    yield ClientTool(parse(CustomDefinition, entry, where), namespace)
                case "namespace" if namespace is None:
                    group = parse(NamespaceDefinition, entry, where)
                    self.namespaces[group.name] = group.description or ""
                    yield from self._read(group.tools, f"{where}.tools", group.name)
                case "namespace":
                    raise refusal(where, "a namespace cannot hold another")
                case kind:
                    self.left_out.append(kind)


def _qualified(name: str, namespace: str | None) -> str:
    """Joins the two with underscores, since some formats of calls give a dot a meaning."""
    return name if namespace is None else f"{namespace.removesuffix('__')}__{name}"


def _unique_names(keys: list[_Key]) -> dict[_Key, str]:
    """Names each tool for the model. One in a namespace gets a number if its name is taken."""
    names = {key: key[0] for key in keys if key[1] is None}
    taken, numbers = set(names.values()), count(2)
    for key in keys:
        if key not in names:
            full = _qualified(*key)[: MAX_NAME_LENGTH - 8]  # with room for a number
            numbered = (f"{full}_{number}" for number in numbers)
            names[key] = next(each for each in chain([full], numbered) if each not in taken)
            taken.add(names[key])
    return names

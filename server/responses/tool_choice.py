"""Converts a request's `tool_choice` for the frontend, and back for the response."""

from typing import Any, Literal

from ferrule.frontend.chat.request import AllowedChoice, FunctionName, NamedChoice, ToolChoice
from ferrule.server.base_request import JsonObject, ListOf
from ferrule.server.json_encoding import Json
from ferrule.server.responses.tool_definitions import parse, refusal, type_of
from ferrule.server.responses.toolset import Toolset

TOOL_CHOICES = (
    '"none", "auto", "required", {"type": "function", "name": ...} or '
    '{"type": "allowed_tools", "mode": ..., "tools": [...]}'
)

_FIELD = "tool_choice"
_WHAT_IS_CALLED = "Ferrule calls only function and custom tools"


class _Reference(JsonObject):
    name: str
    namespace: str | None = None


class _AllowedTools(JsonObject):
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[dict[str, Any]]


def convert_choice(choice: str | Json, toolset: Toolset) -> ToolChoice:
    """Converts a choice to the model's names, and refuses one that forces a hosted tool."""
    match choice:
        case "none" | "auto" | "required" as mode:
            _check_callable(mode, list(toolset.tools), toolset)
            return mode
        case dict({"type": "function" | "custom"}) as reference:
            return NamedChoice(function=FunctionName(name=_name(reference, _FIELD, toolset)))
        case dict({"type": "allowed_tools"}) as fields:
            allowed = parse(_AllowedTools, fields, _FIELD)
            names = _allowed_names(allowed.tools, toolset)
            _check_callable(allowed.mode, names, toolset)
            listed = {"mode": allowed.mode, "tools": [{"name": name} for name in names]}
            return AllowedChoice.model_validate({"type": "allowed_tools", "allowed_tools": listed})
        case {"type": str(kind)}:
            raise refusal(_FIELD, f"{kind!r:.60} cannot be forced; {_WHAT_IS_CALLED}")
    raise refusal(_FIELD, f"it must be {TOOL_CHOICES}")


def echo_choice(choice: str | Json, toolset: Toolset) -> str | Json:
    """Returns the choice that is in effect, as a response shows it."""

    def reference(function: FunctionName) -> Json:
        tool = toolset.tools[function.name]
        return {"type": tool.type} | tool.reference()

    if isinstance(converted := convert_choice(choice, toolset), AllowedChoice):
        tools = [reference(tool.function) for tool in converted.allowed_tools.tools]
        return {"type": "allowed_tools", "mode": converted.allowed_tools.mode, "tools": tools}
    return reference(converted.function) if isinstance(converted, NamedChoice) else converted


def _allowed_names(references: list[Json], toolset: Toolset) -> list[str]:
    names, namespaces = set[str](), set[str]()
    for index, reference in enumerate(references):
        path = f"{_FIELD}.tools[{index}]"
        if (kind := type_of(reference, path)) in ("function", "custom"):
            names.add(_name(reference, path, toolset))
        elif kind == "namespace":
            if (namespace := parse(_Reference, reference, path).name) not in toolset.namespaces:
                raise refusal(path, f"the request defines no {namespace!r:.80}")
            namespaces.add(namespace)
    tools = toolset.tools.items()
    return [name for name, tool in tools if name in names or tool.namespace in namespaces]


def _name(reference: Json, path: str, toolset: Toolset) -> str:
    chosen = parse(_Reference, reference, path)
    if (name := toolset.function_name(chosen.name, chosen.namespace)) in toolset.tools:
        return name
    if toolset.is_ambiguous(name):
        raise refusal(path, f"several namespaces have {name!r:.80}; add the namespace")
    raise refusal(path, f"the request defines no {chosen.name!r:.80}")


def _check_callable(mode: str, names: list[str], toolset: Toolset) -> None:
    if mode == "required" and not names and toolset.left_out:
        hosted = toolset.left_out[0]
        raise refusal(_FIELD, f"{hosted!r:.60} cannot be forced; {_WHAT_IS_CALLED}")

"""Converts OpenAI's custom tools to functions, and writes tool calls in the client's format.

The model sees only functions. A call goes back as a function call, a custom tool's call or the
deprecated `function_call`, according to what the request defined.
"""

from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Discriminator, Tag
from pydantic_core import from_json

from ferrule.frontend.chat.request import Function, FunctionName, NamedChoice, Tool
from ferrule.frontend.delta import Delta, ToolCall


class _InputGrammar(BaseModel):
    syntax: Literal["lark", "regex"]
    definition: str


class _InputFormat(BaseModel):
    type: Literal["text", "grammar"]
    grammar: _InputGrammar | None = None


class _Custom(FunctionName):
    description: str | None = None
    format: _InputFormat | None = None


class CustomTool(BaseModel):
    """A tool that takes free text, and not JSON."""

    type: Literal["custom"]
    custom: _Custom

    @property
    def has_lark_grammar(self) -> bool:
        return self._grammar is not None and self._grammar.syntax == "lark"

    @property
    def _grammar(self) -> _InputGrammar | None:
        return self.custom.format.grammar if self.custom.format else None

    def as_function(self) -> Tool:
        """Returns a function with one string argument, `input`.

        Its schema enforces a regex, but can only describe a Lark grammar.
        """
        text, grammar = {"type": "string", "description": "The tool's input."}, self._grammar
        if grammar and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition})$"
        elif grammar:
            text["description"] = f"A sentence of this Lark grammar:\n{grammar.definition}"
        schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(
            function=Function(
                name=self.custom.name,
                description=self.custom.description,
                parameters=schema | {"additionalProperties": False},
                strict=True,
            )
        )


def _tool_type(tool: object) -> str:
    return "custom" if isinstance(tool, dict) and tool.get("type") == "custom" else "tool"


# A tool with no type is a function, and errors are reported for that one member of the union.
AnyTool = Annotated[
    Annotated[Tool, Tag("tool")] | Annotated[CustomTool, Tag("custom")], Discriminator(_tool_type)
]


class CustomChoice(BaseModel):
    """A `tool_choice` that forces a custom tool."""

    type: Literal["custom"]
    custom: FunctionName

    def as_function(self) -> NamedChoice:
        return NamedChoice(function=self.custom)


class ToolCallWriter:
    """Writes the tool calls of one reply. Every delta must pass through `fields`, in order."""

    def __init__(self, custom_names: Collection[str], *, is_legacy: bool, is_stream: bool) -> None:
        self._custom_names = custom_names
        self._is_legacy = is_legacy
        self._is_stream = is_stream
        # By choice. A custom tool's input is a JSON string, which is decoded once it is whole.
        self._pending: dict[int, tuple[ToolCall, list[str]]] = {}

    def fields(self, delta: Delta) -> dict[str, Any]:
        """Returns the fields that the delta's tool calls add to the message."""
        calls = []
        for piece in delta.tool_calls:
            if piece.id is not None:
                calls += self._flush(delta.index)
                if piece.name in self._custom_names:
                    self._pending[delta.index] = piece, []
            if pending := self._pending.get(delta.index):
                pending[1].append(piece.arguments)
            else:
                calls.append(self._function_call(piece))
        if delta.finish_reason is not None:
            calls += self._flush(delta.index)
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self._is_legacy else {"tool_calls": calls}

    def finish_reason(self, delta: Delta) -> str | None:
        is_renamed = self._is_legacy and delta.finish_reason == "tool_calls"
        return "function_call" if is_renamed else delta.finish_reason

    def _function_call(self, call: ToolCall) -> dict[str, Any]:
        if call.id is None:
            return self._index_field(call) | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return self._index_field(call) | {"id": call.id, "type": "function", "function": function}

    def _flush(self, choice: int) -> list[dict[str, Any]]:
        if choice not in self._pending:
            return []
        call, pieces = self._pending.pop(choice)
        custom = {"name": call.name, "input": _parse_input("".join(pieces))}
        return [self._index_field(call) | {"id": call.id, "type": "custom", "custom": custom}]

    def _index_field(self, call: ToolCall) -> dict[str, Any]:
        return {"index": call.index} if self._is_stream else {}


def _parse_input(arguments: str) -> str:
    """Extracts `input` from a custom tool's arguments, even if they were cut short."""
    with suppress(ValueError):
        match from_json(arguments, allow_partial="trailing-strings"):
            case {"input": str(text)}:
                return text
    return arguments

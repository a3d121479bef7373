"""OpenAI's other two forms of tool calling: custom tools, and the deprecated `functions`.

The model sees both as ordinary functions. This file converts them on the way in, and writes each
call in the form that the client used on the way out.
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
        """It has one argument. A schema can hold that to a regex, but only describe a grammar."""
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


def _kind_of(tool: object) -> str:
    return "custom" if isinstance(tool, dict) and tool.get("type") == "custom" else "tool"


# A tool with no type is a function, and a mistake in one is reported for its own kind alone.
AnyTool = Annotated[
    Annotated[Tool, Tag("tool")] | Annotated[CustomTool, Tag("custom")], Discriminator(_kind_of)
]


class CustomChoice(BaseModel):
    type: Literal["custom"]
    custom: FunctionName

    def as_function(self) -> NamedChoice:
        return NamedChoice(function=self.custom)


class CallWriter:
    """Writes the calls of one reply. A stream's deltas must all pass through `fields`, in order."""

    def __init__(self, custom_names: Collection[str], *, is_legacy: bool, is_stream: bool) -> None:
        self._custom_names = custom_names
        self._is_legacy = is_legacy
        self._is_stream = is_stream
        # By choice. A custom tool's input is a JSON string, which is decoded once it is whole.
        self._held: dict[int, tuple[ToolCall, list[str]]] = {}

    def fields(self, delta: Delta) -> dict[str, Any]:
        """What the delta's calls add to the message."""
        calls = []
        for piece in delta.tool_calls:
            if piece.id is not None:
                calls += self._release(delta.index)
                if piece.name in self._custom_names:
                    self._held[delta.index] = piece, []
            if held := self._held.get(delta.index):
                held[1].append(piece.arguments)
            else:
                calls.append(self._function_call(piece))
        if delta.finish_reason is not None:
            calls += self._release(delta.index)
        if not calls:
            return {}
        return {"function_call": calls[0]["function"]} if self._is_legacy else {"tool_calls": calls}

    def finish_reason(self, delta: Delta) -> str | None:
        is_renamed = self._is_legacy and delta.finish_reason == "tool_calls"
        return "function_call" if is_renamed else delta.finish_reason

    def _function_call(self, call: ToolCall) -> dict[str, Any]:
        if call.id is None:
            return self._place(call) | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return self._place(call) | {"id": call.id, "type": "function", "function": function}

    def _release(self, choice: int) -> list[dict[str, Any]]:
        if choice not in self._held:
            return []
        call, pieces = self._held.pop(choice)
        custom = {"name": call.name, "input": _input_of("".join(pieces))}
        return [self._place(call) | {"id": call.id, "type": "custom", "custom": custom}]

    def _place(self, call: ToolCall) -> dict[str, Any]:
        return {"index": call.index} if self._is_stream else {}


def _input_of(arguments: str) -> str:
    """A call that was cut short gives as much of its input as was written."""
    with suppress(ValueError):
        match from_json(arguments, allow_partial="trailing-strings"):
            case {"input": str(text)}:
                return text
    return arguments

"""OpenAI's custom tools, which take free text. The model sees a function with one `input`."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BaseModel, Discriminator, Tag

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import parse_arguments
from ferrule.frontend.chat.request import ChatRequest, Function, FunctionName, NamedChoice, Tool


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


def refuse_forced_lark(chat: ChatRequest, custom_tools: Mapping[str, CustomTool]) -> None:
    """Raises if the request forces a call whose input has a grammar that cannot be enforced."""
    for function in chat.callable_functions if chat.must_call else ():
        if (tool := custom_tools.get(function.name)) and tool.has_lark_grammar:
            raise InvalidRequestError(
                f"tools: the Lark grammar of {function.name!r} cannot be enforced; a regex can",
                "tools",
            )


def parse_input(arguments: str) -> str:
    """Extracts `input` from a custom tool's arguments, or returns them as they were written.

    An input that was cut short keeps its unclosed JSON around it. Clients run a call whatever its
    status, and the start of a command may be a command too.
    """
    match parse_arguments(arguments):
        case {"input": str(text)}:
            return text
    return arguments

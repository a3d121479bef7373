"""The `tools` and `tool_choice` of a request, and their conversion for the frontend."""

import json
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ferrule.frontend.chat import request as chat
from ferrule.server.base_request import ListOf, SpellCheckedObject

_CLIENT_TOOL_TYPES = ("bash_", "browser_", "computer_", "memory_", "text_editor_", "wait_")
"""Tools that the client runs, but whose schemas only Anthropic's own models have learnt."""


class Tool(SpellCheckedObject):
    """A client's tool, or a server tool such as web search, which has a `type` and no schema."""

    type: str = "custom"
    name: str | None = Field(default=None, min_length=1, max_length=chat.MAX_NAME_LENGTH)
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: ListOf[dict[str, Any]] | None = None
    strict: bool | None = None
    eager_input_streaming: bool = False

    @property
    def is_server_tool(self) -> bool:
        return self.type != "custom" and self.input_schema is None

    def as_function(self) -> chat.Tool:
        assert self.name is not None
        description = self.description
        if self.input_examples:
            examples = (json.dumps(each, ensure_ascii=False) for each in self.input_examples)
            description = "\n".join([description or "", "Example inputs:", *examples]).lstrip()
        function = chat.Function(
            name=self.name,
            description=description,
            parameters=self.input_schema,
            strict=self.strict,
        )
        return chat.Tool(function=function)

    @model_validator(mode="after")
    def _check(self) -> Self:
        extra = self.model_extra or {}
        if self.input_schema is None and extra.keys() & {"function", "parameters"}:
            raise ValueError("this is OpenAI's form; give name, description and input_schema")
        if self.is_server_tool and self.type.startswith(_CLIENT_TOOL_TYPES):
            raise ValueError(
                f"the model does not know the built-in tool {self.type!r:.60}; give it a "
                "description and an input_schema"
            )
        if self.name is None and not self.is_server_tool:
            raise ValueError("it has no name")
        return self


class ToolChoice(SpellCheckedObject):
    """Says whether the model may or must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = Field(default=None, min_length=1, max_length=chat.MAX_NAME_LENGTH)
    disable_parallel_tool_use: bool = False

    def for_frontend(self) -> chat.ToolChoice:
        if self.type == "tool":
            assert self.name is not None
            return chat.NamedChoice(function=chat.FunctionName(name=self.name))
        return "required" if self.type == "any" else self.type

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError('the type "tool" and a name go together')
        return self

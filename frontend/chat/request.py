"""A conversation, its tools, and how it is to be rendered."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.params import RequestParams
from ferrule.frontend.spelling import refuse_misspelt

MAX_NAME_LENGTH = 256

_LABELS = ("type", "title", "description", "$schema")
_ENDINGS = ("add_generation_prompt", "continue_final_message")


class FunctionName(BaseModel):
    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)


class Function(FunctionName):
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(default=None, exclude=True)
    """Whether the arguments must fit `parameters` even when the model chose to make the call."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_slips(cls, fields: object) -> object:
        if isinstance(fields, dict):
            refuse_misspelt(fields, cls.model_fields)
        return fields

    @property
    def arguments_schema(self) -> dict[str, Any] | None:
        """None if it takes no arguments. Clients say so with an empty `properties`."""
        schema = self.parameters or {"properties": {}}
        says_more = any(
            value not in (False, []) and (key, value) != ("properties", {})
            for key, value in schema.items()
            if key not in _LABELS
        )
        return None if "properties" in schema and not says_more else {"type": "object"} | schema


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class NamedChoice(BaseModel):
    type: Literal["function"] = "function"
    function: FunctionName


class _AllowedTool(BaseModel):
    function: FunctionName = Field(validation_alias=AliasChoices("function", "custom"))

    @model_validator(mode="before")
    @classmethod
    def _take_a_bare_name(cls, fields: object) -> object:
        """The Responses API's form, which the types of chat allow too."""
        is_bare = isinstance(fields, dict) and fields.keys() <= {"type", "name"}
        return {"function": fields} if is_bare else fields


class _AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_AllowedTool], Field(fail_fast=True)]


class AllowedChoice(BaseModel):
    """The prompt shows every tool, and the reply may call only these."""

    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


Tools = Annotated[list[Tool], Field(fail_fast=True)]
ToolChoice = Literal["none", "auto", "required"] | NamedChoice | AllowedChoice
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatRequest(RequestParams):
    messages: list[Any]
    tools: Tools | None = None
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None

    @property
    def must_call(self) -> bool:
        if isinstance(choice := self.tool_choice, AllowedChoice):
            return choice.allowed_tools.mode == "required"
        return choice not in ("none", "auto")

    @property
    def may_call_several(self) -> bool:
        return self.parallel_tool_calls and not isinstance(self.tool_choice, NamedChoice)

    @property
    def callable_functions(self) -> list[Function]:
        names = self._chosen_names()
        return [tool.function for tool in self.tools or () if tool.function.name in names]

    @property
    def limits_names(self) -> bool:
        """Whether the reply may call some of the tools that the prompt shows, but not all."""
        return 0 < len(self.callable_functions) < len(self.tools or ())

    def _chosen_names(self) -> set[str]:
        match self.tool_choice:
            case "none":
                return set()
            case NamedChoice(function=function):
                return {function.name}
            case AllowedChoice(allowed_tools=allowed):
                return {tool.function.name for tool in allowed.tools}
        return {tool.function.name for tool in self.tools or ()}

    @model_validator(mode="before")
    @classmethod
    def _take_endings_from_variables(cls, fields: Any) -> object:
        """As in vLLM, they win there. The reply's parser needs them as much as the template."""
        variables = fields.get("chat_template_kwargs") if isinstance(fields, dict) else None
        if not isinstance(variables, dict):
            return fields
        endings = {name: variables[name] for name in _ENDINGS if name in variables}
        rest = {name: value for name, value in variables.items() if name not in endings}
        return fields | endings | {"chat_template_kwargs": rest}

    @model_validator(mode="after")
    def _check_tools(self) -> Self:
        names = [tool.function.name for tool in self.tools or ()]
        if len(set(names)) < len(names):
            raise InvalidRequestError("tools: two have the same name", "tools")
        if missing := self._chosen_names().difference(names):
            raise InvalidRequestError(
                f"tool_choice: the request defines no {min(missing)!r:.80}", "tool_choice"
            )
        if self.must_call and not self.callable_functions:
            raise InvalidRequestError("tool_choice: there is no function to call", "tool_choice")
        return self

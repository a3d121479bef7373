"""A chat request: its messages, its tools and its chat template options."""

from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, Field, model_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.core.validated import RequestParams
from ferrule.frontend.spelling import refuse_misspelt

MAX_NAME_LENGTH = 256

_ANNOTATION_KEYS = ("type", "title", "description", "$schema")
_PROMPT_END_FIELDS = ("add_generation_prompt", "continue_final_message")


class FunctionName(BaseModel):
    """A reference to a function by name."""

    name: str = Field(min_length=1, max_length=MAX_NAME_LENGTH)


class Function(FunctionName):
    """The definition of a function that the model may call."""

    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(default=None, exclude=True)
    """Whether the arguments must fit `parameters` even when the model chose to make the call."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelt_keys(cls, fields: object) -> object:
        if isinstance(fields, dict):
            refuse_misspelt(fields, cls.model_fields)
        return fields

    @property
    def arguments_schema(self) -> dict[str, Any] | None:
        """The JSON schema of the arguments, or None if an empty `properties` says it has none."""
        schema = self.parameters or {"properties": {}}
        has_constraints = any(
            value not in (False, []) and (key, value) != ("properties", {})
            for key, value in schema.items()
            if key not in _ANNOTATION_KEYS
        )
        return (
            None if "properties" in schema and not has_constraints else {"type": "object"} | schema
        )


class Tool(BaseModel):
    """One entry of a request's `tools`."""

    type: Literal["function"] = "function"
    function: Function


class NamedChoice(BaseModel):
    """A `tool_choice` that forces a call to one function."""

    type: Literal["function"] = "function"
    function: FunctionName


class _AllowedTool(BaseModel):
    function: FunctionName = Field(validation_alias=AliasChoices("function", "custom"))

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_name(cls, fields: object) -> object:
        """Accepts `{"name": ...}` without a `function` around it, as in the Responses API."""
        is_bare = isinstance(fields, dict) and fields.keys() <= {"type", "name"}
        return {"function": fields} if is_bare else fields


class _AllowedTools(BaseModel):
    mode: Literal["auto", "required"]
    tools: Annotated[list[_AllowedTool], Field(fail_fast=True)]


class AllowedChoice(BaseModel):
    """A `tool_choice` that allows only some of the tools, while the prompt shows them all."""

    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


Tools = Annotated[list[Tool], Field(fail_fast=True)]
ToolChoice = Literal["none", "auto", "required"] | NamedChoice | AllowedChoice
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatRequest(RequestParams):
    """A conversation with its tools and chat template options, from HTTP or from Python."""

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
        """Whether the response may call some of the tools that the prompt shows, but not all."""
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
    def _lift_prompt_end_fields(cls, fields: Any) -> object:
        """Moves the fields that say how the prompt ends out of `chat_template_kwargs`.

        As in vLLM, a value there wins. The response parser needs it as much as the template does.
        """
        variables = fields.get("chat_template_kwargs") if isinstance(fields, dict) else None
        if not isinstance(variables, dict):
            return fields
        lifted = {name: variables[name] for name in _PROMPT_END_FIELDS if name in variables}
        rest = {name: value for name, value in variables.items() if name not in lifted}
        return fields | lifted | {"chat_template_kwargs": rest}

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

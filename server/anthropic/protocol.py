"""The request body of the Messages API, and its conversion for the frontend."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from ferrule.core.errors import ContextLengthError, InvalidRequestError
from ferrule.frontend.chat.prompt.template import THINKING_SWITCHES
from ferrule.frontend.chat.request import ChatRequest, ReasoningEffort
from ferrule.frontend.chat.request import Tool as FunctionTool
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import StructuredOutputsParams
from ferrule.frontend.request_state import RequestState
from ferrule.server.anthropic.conversation import to_messages
from ferrule.server.anthropic.tools import Tool, ToolChoice
from ferrule.server.base_request import ListOf, SpellCheckedObject
from ferrule.server.generation_request import GenerationRequest
from ferrule.server.options import HttpOptions
from ferrule.server.unknown_fields import NeutralValues


class Thinking(SpellCheckedObject):
    """Says whether the model reasons, for how long, and whether the reply shows it."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(default=None, ge=0, lt=2**31)
    display: str = "summarized"


class OutputFormat(SpellCheckedObject):
    """A JSON schema that the answer fits."""

    type: Literal["json_schema"]
    schema_: dict[str, Any] = Field(alias="schema")


class OutputConfig(SpellCheckedObject):
    """The effort that goes into a reply, and the format of its answer."""

    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class MessagesRequest(GenerationRequest):
    """The body of `/v1/messages` and of `/v1/messages/count_tokens`."""

    _unsupported: ClassVar[NeutralValues] = GenerationRequest._unsupported | {
        "compaction": (),  # it asks for a summary in place of a reply
        # Stored state. Without a token, `resumption` only allows a pause, and no reply pauses.
        "resumption": ({"type": "enabled"}, {"type": "disabled"}),
        "thread": (),
        # OpenAI's names for what has another name here
        "max_completion_tokens": (),
        "reasoning_effort": (),
        "response_format": (),
    }
    accepted_types: ClassVar[dict[str, str]] = GenerationRequest.accepted_types | {
        "system": "a string or a list of text blocks"
    }

    messages: ListOf[dict[str, Any]] = Field(
        min_length=1, examples=[[{"role": "user", "content": "Hello"}]]
    )
    system: str | ListOf[str | dict[str, Any]] | None = None
    tools: ListOf[Tool] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    stop_sequences: ListOf[str] | None = None
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # the beta's name for `output_config.format`
    chat_template_kwargs: dict[str, Any] | None = None

    def refuse_unsupported(self) -> list[str]:
        left_out = [f"tools.{tool.type}" for tool in self.tools if tool.is_server_tool]
        return super().refuse_unsupported() + left_out

    def prepare(self, input_processor: InputProcessor, limits: HttpOptions) -> RequestState:
        """Validates the request, renders its chat template and tokenizes the prompt."""
        return self._prepare_chat(self.chat_request(), input_processor, limits)

    def chat_request(self) -> ChatRequest:
        messages = to_messages(self.system, self.messages)
        last = messages[-1] if messages else {}
        is_prefill = last.get("role") == "assistant" and "tool_calls" not in last
        if is_prefill and not last["content"]:  # it is empty, or its reasoning was cut short
            messages, is_prefill = messages[:-1], False
        if is_prefill and self._output_format():  # its grammar would start a second value
            raise InvalidRequestError(
                "response_format: it cannot continue a prefill; end with the user's message",
                "response_format",
            )
        return ChatRequest(
            messages=messages,
            tools=self._functions(),
            tool_choice=self.tool_choice.for_frontend(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            **self._thinking_fields(),
        )

    def rename_error_field(self, error: InvalidRequestError) -> InvalidRequestError:
        """Also words an overflow as Anthropic does, which is how clients know to compact."""
        if isinstance(error, ContextLengthError) and (size := error.num_tokens) is not None:
            most = min(error.max_model_len, size - 1)  # a full context leaves no room for output
            return error.with_message(f"prompt is too long: {size} tokens > {most} maximum")
        return super().rename_error_field(error)

    def _functions(self) -> list[FunctionTool]:
        """Returns the client's tools. Server tools are left out, unless a call needs one."""
        functions = [tool.as_function() for tool in self.tools if not tool.is_server_tool]
        choice = self.tool_choice
        for tool in self.tools:
            is_named = choice.type == "tool" and choice.name == tool.name
            if tool.is_server_tool and (is_named or (choice.type == "any" and not functions)):
                raise InvalidRequestError(
                    f"tool_choice: Ferrule does not have the server tool {tool.type!r:.60}",
                    "tool_choice",
                )
        return functions

    def _thinking_fields(self) -> dict[str, Any]:
        effort, variables = self.output_config.effort, self.chat_template_kwargs or {}
        for message in self.messages:
            match message:
                case {"role": "system", "output_config": {"effort": later}} if later is not None:
                    effort = later
        if self.thinking is not None and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking is not None and effort is None:  # any effort turns it on by itself
            variables = dict.fromkeys(THINKING_SWITCHES, True) | variables
        return {"reasoning_effort": effort, "chat_template_kwargs": variables}

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if self.stop_sequences:
            if self.stop:
                raise InvalidRequestError("stop: give either this or stop_sequences")
            settings["stop"] = self.stop_sequences
        if self.thinking is not None and self.thinking.budget_tokens is not None:
            settings["thinking_token_budget"] = self.thinking.budget_tokens
        return settings

    def _output_format(self) -> StructuredOutputsParams | None:
        given = self.output_config.format or self.output_format
        return StructuredOutputsParams(json=given.schema_) if given else None

    def _client_names(self) -> dict[str, str]:
        format_field = "output_config.format" if self.output_config.format else "output_format"
        names = {"prompt": "messages", "response_format": format_field}
        names["reasoning_effort"] = "output_config.effort"
        if "structured_outputs" not in self.model_fields_set:
            names["structured_outputs"] = format_field
        if self.stop_sequences:
            names["stop"] = "stop_sequences"
        if self.thinking is not None:
            names["thinking_token_budget"] = "thinking.budget_tokens"
        return names

"""The request body of `/v1/responses`, and its conversion for the frontend."""

from functools import cached_property
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, ValidationError, model_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import Message
from ferrule.frontend.chat.request import ChatRequest, ReasoningEffort
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import StructuredOutputsParams
from ferrule.frontend.request_state import RequestState
from ferrule.server.base_request import JsonObject, ListOf, SpellCheckedObject
from ferrule.server.custom_tools import refuse_forced_lark
from ferrule.server.errors import to_request_error
from ferrule.server.generation_request import GenerationRequest
from ferrule.server.json_encoding import Json
from ferrule.server.options import HttpOptions
from ferrule.server.responses.items import Item, to_messages
from ferrule.server.responses.tool_choice import TOOL_CHOICES, convert_choice
from ferrule.server.responses.toolset import Toolset
from ferrule.server.responses.truncation import drop_oldest_turns
from ferrule.server.unknown_fields import NeutralValues

SEND_THE_HISTORY = "send the whole history in input, with the output items of earlier responses"

_REFUSED = {
    "previous_response_id": f"Ferrule stores no responses; {SEND_THE_HISTORY}",
    "conversation": f"Ferrule stores no conversations; {SEND_THE_HISTORY}",
    "background": "Ferrule stores no responses to fetch later; wait for the reply, or stream it",
    "prompt": "Ferrule stores no prompts; send the text in instructions and input",
    "enable_response_messages": "this field is not supported here",
    "previous_input_messages": "this field is not supported here; use input",
    **{
        name: f"it belongs to chat completions; use {ours}"
        for name, ours in (
            ("logprobs", 'include: ["message.output_text.logprobs"]'),
            ("max_completion_tokens", "max_output_tokens"),
            ("messages", "input"),
            ("reasoning_effort", "reasoning.effort"),
            ("response_format", "text.format"),
        )
    },
}
"""The fields that are refused unless they are empty or false, each with what to do instead."""
# `max_tool_calls` counts only the calls of hosted tools.
_WITHOUT_EFFECT = ("client_metadata", "max_tool_calls", "stream_options")


class ReasoningOptions(SpellCheckedObject):
    """How hard the model thinks, and what becomes of its reasoning."""

    effort: ReasoningEffort | None = None
    summary: Literal["none", "auto", "concise", "detailed"] | None = None
    generate_summary: Literal["auto", "concise", "detailed"] | None = None  # the older name
    context: Literal["auto", "current_turn", "all_turns"] | None = None

    @property
    def wanted_summary(self) -> str | None:
        return None if self.summary == "none" else self.summary or self.generate_summary


class TextFormat(SpellCheckedObject):
    """The structure of the answer. A `json_schema` with no `schema` allows any object."""

    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _refuse_misplaced_schema(self) -> Self:
        extra = self.model_extra or {}
        is_misplaced = "properties" in extra or dict in map(type, extra.values())
        if is_misplaced or (self.schema_ is not None and self.type != "json_schema"):
            raise ValueError('a schema goes in text.format.schema, with the type "json_schema"')
        return self

    def to_params(self) -> StructuredOutputsParams | None:
        if self.schema_ is not None:
            return StructuredOutputsParams(json=self.schema_)
        return None if self.type == "text" else StructuredOutputsParams(json_object=True)

    def echo(self) -> Json:
        if self.type != "json_schema":
            return {"type": self.type}
        schema = {"type": "object"} if self.schema_ is None else self.schema_
        return {"type": self.type, "name": self.name, "schema": schema, "strict": True}


class TextOptions(SpellCheckedObject):
    """The settings of the answer's text."""

    format: TextFormat = TextFormat(type="text")


class _ConfigurationUpdate(JsonObject):
    """An input item that changes settings from its place on."""

    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions | None = None


class ResponsesRequest(GenerationRequest):
    """The body of `/v1/responses` and of `/v1/responses/input_tokens`."""

    _unsupported: ClassVar[NeutralValues] = GenerationRequest._unsupported | dict.fromkeys(
        _REFUSED, (False, "", [], {})
    )
    _large_reply_remedy: ClassVar[str] = "set max_output_tokens to at most {}"
    _streams_hold_reply: ClassVar[bool] = True
    accepted_types: ClassVar[dict[str, str]] = GenerationRequest.accepted_types | {
        "input": "a string or a list of items",
        "tool_choice": TOOL_CHOICES,
    }

    input: str | ListOf[Item | str] = Field(default=[], examples=["Hello"])
    instructions: str | None = None
    tools: ListOf[dict[str, Any]] = Field(default=[])
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: ListOf[str] = Field(default=[])
    max_output_tokens: int | None = None
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: dict[str, Any] = Field(default={})
    include_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] | None = None

    @cached_property
    def toolset(self) -> Toolset:
        """The tools of the request, and those that its items add."""
        lists: dict[str, object] = {"tools": self.tools}
        for index, item in self._items_of("additional_tools", "tool_search_output"):
            lists[f"input[{index}].tools"] = item.get("tools") or []
        return Toolset(lists)

    def refuse_unsupported(self) -> list[str]:
        extra = self.model_extra or {}
        for name, reason in _REFUSED.items():
            if extra.get(name):
                raise InvalidRequestError(f"{name}: {reason}", name)
        match extra.get("prompt_cache_options"):
            case {"prewarm": True}:
                raise InvalidRequestError(
                    "prompt_cache_options: prewarm is not supported; set max_output_tokens to 1",
                    "prompt_cache_options",
                )
        ignored = [name for name in super().refuse_unsupported() if name not in _WITHOUT_EFFECT]
        return ignored + [f"tools.{kind}" for kind in self.toolset.left_out]

    def chat_request(self, input_processor: InputProcessor) -> ChatRequest:
        """Converts the conversation and its tools, and shortens it if `truncation` says so."""
        self._apply_configuration_updates()
        functions, custom_tools = self.toolset.functions()
        chat = ChatRequest(
            messages=self._messages(),
            tools=functions,
            tool_choice=convert_choice(self.tool_choice, self.toolset),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
        refuse_forced_lark(chat, custom_tools)
        if self.truncation == "auto":
            return drop_oldest_turns(chat, input_processor, self._settings().get("max_tokens"))
        return chat

    def prepare(self, input_processor: InputProcessor, limits: HttpOptions) -> RequestState:
        """Validates the request, renders its chat template and tokenizes the prompt."""
        return self._prepare_chat(self.chat_request(input_processor), input_processor, limits)

    def _messages(self) -> list[Message]:
        items = [self.input] if isinstance(self.input, str) else self.input
        messages = to_messages(items, self.toolset.function_name)
        if self.reasoning.context == "current_turn":
            last = max((i for i, m in enumerate(messages) if m["role"] == "user"), default=0)
            for message in messages[:last]:
                message.pop("reasoning_content", None)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": self.instructions})
        return messages

    def _items_of(self, *kinds: str) -> list[tuple[int, Item]]:
        items = enumerate(self.input if isinstance(self.input, list) else ())
        return [(i, item) for i, item in items if type(item) is dict and item.get("type") in kinds]

    def _apply_configuration_updates(self) -> None:
        effort = self.reasoning.effort
        for index, item in self._items_of("configuration_update"):
            if item.get("tools"):
                raise InvalidRequestError(
                    f"input[{index}]: an update of the tools is not supported; change tools, or "
                    "send an additional_tools item",
                    "input",
                )
            try:
                update = _ConfigurationUpdate.model_validate(item)
            except ValidationError as error:
                reason = to_request_error(error, {})
                raise InvalidRequestError(f"input[{index}].{reason}", "input") from None
            effort, self.text = update.reasoning.effort or effort, update.text or self.text
        self.reasoning = self.reasoning.model_copy(update={"effort": effort})

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if self.max_output_tokens is not None:
            settings["max_tokens"] = self.max_output_tokens
        if self.top_logprobs or "message.output_text.logprobs" in self.include:
            settings["logprobs"] = self.top_logprobs
        return settings

    def _output_format(self) -> StructuredOutputsParams | None:
        return self.text.format.to_params()

    def _client_names(self) -> dict[str, str]:
        names = {"messages": "input", "prompt": "input", "logprobs": "top_logprobs"}
        names |= {"response_format": "text.format", "reasoning_effort": "reasoning.effort"}
        if "structured_outputs" not in self.model_fields_set:
            names["structured_outputs"] = "text.format"
        if "max_tokens" not in self.model_fields_set or self.max_output_tokens is not None:
            names["max_tokens"] = "max_output_tokens"
        return names

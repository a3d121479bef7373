"""The request bodies of completions and chat completions, and their conversion for the frontend."""

import json
from abc import abstractmethod
from contextlib import suppress
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, create_model, field_validator, model_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import text_of
from ferrule.frontend.chat.request import (
    ChatRequest,
    Function,
    FunctionName,
    NamedChoice,
    ReasoningEffort,
    Tool,
    ToolChoice,
)
from ferrule.frontend.checkpoint.generation_config import with_defaults
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import RequestOptions, SamplingParams, StructuredOutputsParams
from ferrule.frontend.request_state import RequestState
from ferrule.frontend.spelling import refuse_misspelt
from ferrule.frontend.tokenizer import TokenizedPrompt
from ferrule.server.base_request import (
    BaseRequest,
    JsonObject,
    ListOf,
    Prompts,
    list_prompts,
    request_fields,
)
from ferrule.server.json_body import check_values
from ferrule.server.openai.reply_limits import limit_reply
from ferrule.server.openai.tool_calls import AnyTool, CustomChoice, CustomTool
from ferrule.server.options import HttpOptions
from ferrule.server.unknown_fields import UNSUPPORTED, NeutralValues


class StreamOptions(JsonObject):
    """Says which chunks of a stream carry `usage`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False

    @model_validator(mode="after")
    def _refuse_misspelt(self) -> Self:
        sent = self.values_for(StreamOptions) | (self.model_extra or {})
        refuse_misspelt(sent, StreamOptions.model_fields)
        return self


class JsonSchemaFormat(JsonObject):
    """The `json_schema` of a response format. Without a `schema`, it allows any object."""

    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def to_params(self) -> StructuredOutputsParams | None:
        """Returns the structured output, or None if a schema seems to be under the wrong key."""
        if self.schema_ is not None:
            return StructuredOutputsParams(json=self.schema_)
        has_only_labels = (self.model_extra or {}).keys() <= {"name", "description", "strict"}
        return StructuredOutputsParams(json_object=True) if has_only_labels else None


class ResponseFormat(JsonObject):
    """OpenAI's way to ask for structured output."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def to_params(self) -> StructuredOutputsParams | None:
        schema = self.json_schema
        if self.type == "json_schema" and schema and (params := schema.to_params()):
            return params
        others = (self.model_extra or {}).values()
        if self.type == "json_schema" or schema or dict in map(type, others):
            raise InvalidRequestError(
                'response_format: a schema goes in json_schema.schema, with the type "json_schema"',
                "response_format",
            )
        return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None


SamplingRequest = create_model(
    "SamplingRequest", __base__=BaseRequest, **request_fields(RequestOptions, SamplingParams)
)
"""A request body with a field for each sampling setting and each request option."""


class GenerationRequest(SamplingRequest):
    """The fields that completions and chat completions share."""

    _unsupported: ClassVar[NeutralValues] = UNSUPPORTED

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    truncation_side: Literal["left"] = "left"
    max_completion_tokens: int | None = None
    stop: str | ListOf[str] | None = Field(  # one string may come without a list
        default=None, description=SamplingParams.model_fields["stop"].description
    )

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _drop_unset_options(cls, options: object) -> object:
        """Drops null and false options, such as `disable_any_whitespace` from vLLM's own class."""
        if isinstance(options, dict):
            return {key: v for key, v in options.items() if v is not None and v is not False}
        return options

    def refuse_unsupported(self) -> list[str]:
        extra = self.model_extra or {}
        if "best_of" in extra and extra["best_of"] == (
            self.values_for(SamplingParams).get("n") or 1
        ):
            del extra["best_of"]  # every sample is returned, so none is chosen
        return super().refuse_unsupported()

    def _sampling_params(self, defaults: dict[str, Any], limits: HttpOptions) -> SamplingParams:
        settings = self.values_for(SamplingParams)
        if settings.get("n", 1) > limits.max_n:
            raise InvalidRequestError(f"n: the most is {limits.max_n} (--max-n)", "n")
        if self.stop is not None:
            settings["stop"] = self._stop_strings(self.stop, limits)
        if self.max_completion_tokens is not None:
            settings["max_tokens"] = self.max_completion_tokens
        settings |= self._logprob_settings(settings)
        settings["structured_outputs"] = self._structured_outputs(
            settings.get("structured_outputs"), limits.max_json_depth
        )
        return SamplingParams(**with_defaults(defaults, settings))

    @abstractmethod
    def _logprob_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns the logprob settings that this route derives from its own fields."""

    @staticmethod
    def _stop_strings(stop: str | list[str], limits: HttpOptions) -> list[str]:
        stops = [stop] if isinstance(stop, str) else stop
        if len(stops) > (most := limits.max_stop_strings):
            raise InvalidRequestError(f"stop: at most {most} strings (--max-stop-strings)", "stop")
        if max(map(len, stops), default=0) > (most := limits.max_stop_length):
            raise InvalidRequestError(
                f"stop: at most {most} characters in each (--max-stop-length)", "stop"
            )
        return list(filter(None, stops))  # web forms send an empty string for no stop

    def _structured_outputs(
        self, params: StructuredOutputsParams | None, max_depth: int
    ) -> StructuredOutputsParams | None:
        from_format = self.response_format.to_params() if self.response_format else None
        if params and from_format:
            raise InvalidRequestError(
                "response_format: give either this or structured_outputs", "response_format"
            )
        if params and isinstance(params.schema_, str):
            schema = None
            with suppress(ValueError, RecursionError):  # reported when the grammar is built
                schema = json.loads(params.schema_)
            check_values([schema], "structured_outputs", max_depth)
        return params or from_format

    def _request_options(self) -> RequestOptions:
        return RequestOptions(**self.values_for(RequestOptions))

    def _limit_reply(
        self, request_state: RequestState, input_processor: InputProcessor, limits: HttpOptions
    ) -> None:
        limit_reply(
            request_state,
            limits,
            input_processor.limits.max_model_len,
            echoed_tokens=self._num_echoed_tokens(request_state),
            is_stream=self.stream,
            has_max_tokens=bool({"max_tokens", "max_completion_tokens"} & self.model_fields_set),
        )

    def _num_echoed_tokens(self, request_state: RequestState) -> int:
        return request_state.num_prompt_tokens if self.echo or self.return_token_ids else 0

    def _client_names(self) -> dict[str, str]:
        names = {}
        if "structured_outputs" not in self.model_fields_set:
            names["structured_outputs"] = "response_format"
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names


class CompletionRequest(GenerationRequest):
    """The body of `/v1/completions`."""

    prompt: Prompts
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _accept_boolean(cls, count: object) -> object:
        return (1 if count else None) if isinstance(count, bool) else count

    def prepare(
        self, input_processor: InputProcessor, limits: HttpOptions, max_prompts: int
    ) -> RequestState:
        """Validates and tokenizes the request."""
        params = self._sampling_params(input_processor.sampling_defaults, limits)
        prompts = list_prompts(self.prompt) or [TokenizedPrompt([])]  # refused as having no tokens
        if len(prompts) > max_prompts:  # the queue would refuse them only after tokenizing
            raise InvalidRequestError(
                f"prompt: at most {max_prompts} prompts (--max-num-queued-reqs)", "prompt"
            )
        if "" in prompts:  # a tokenizer that adds BOS would let it through
            raise InvalidRequestError("prompt: it is empty", "prompt")
        request_state = input_processor.completion(
            prompts, params, self._request_options(), add_special_tokens=self.add_special_tokens
        )
        self._limit_reply(request_state, input_processor, limits)
        return request_state

    def _logprob_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Makes `echo` with `logprobs` score the prompt too."""
        logprobs, prompt_logprobs = settings.get("logprobs"), settings.get("prompt_logprobs", 0)
        if not self.echo or logprobs is None or prompt_logprobs < 0:  # `max` would hide that error
            return {}
        return {"prompt_logprobs": max(logprobs, prompt_logprobs)}

    def _client_names(self) -> dict[str, str]:
        is_implied = "prompt_logprobs" not in self.model_fields_set
        return super()._client_names() | ({"prompt_logprobs": "logprobs"} if is_implied else {})


class ChatTemplateFields(JsonObject):
    """The fields beside `messages` that go into a chat's prompt."""

    tools: ListOf[AnyTool] | None = None
    functions: ListOf[Function] | None = None
    documents: ListOf[dict[str, Any]] | None = None
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _chat_request(self, **overrides: Any) -> ChatRequest:
        if self.tools and self.functions:
            raise InvalidRequestError("functions: give either this or tools", "functions")
        fields = self.values_for(ChatRequest)
        fields["tools"] = [
            *(t.as_function() if isinstance(t, CustomTool) else t for t in self.tools or ()),
            *(Tool(function=function) for function in self.functions or ()),
        ]
        if self.documents is not None:
            variables = self.chat_template_kwargs or {}
            fields["chat_template_kwargs"] = {"documents": self.documents} | variables
        return ChatRequest(**fields | overrides)


class ChatCompletionRequest(GenerationRequest, ChatTemplateFields):
    """The body of `/v1/chat/completions`."""

    messages: ListOf[dict[str, Any]] = Field(examples=[[{"role": "user", "content": "Hello"}]])
    tool_choice: ToolChoice | CustomChoice = "auto"
    function_call: Literal["none", "auto"] | FunctionName | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    logprobs: bool = False  # in chat, the count is `top_logprobs`
    top_logprobs: int = 0

    @property
    def custom_tools(self) -> dict[str, CustomTool]:
        return {tool.custom.name: tool for tool in self.tools or () if isinstance(tool, CustomTool)}

    @property
    def echoed_text(self) -> str:
        """The text that `echo` repeats: as in vLLM, the last message if it is the assistant's."""
        last = self.messages[-1]
        is_echoed = self.echo and last["role"] == "assistant"
        return text_of(last.get("content") or "") if is_echoed else ""

    def prepare(self, input_processor: InputProcessor, limits: HttpOptions) -> RequestState:
        """Validates the request, renders its chat template and tokenizes the prompt."""
        defaults = {"max_tokens": None} | input_processor.sampling_defaults
        params = self._sampling_params(defaults, limits)
        chat = self._chat_request(
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
        )
        custom_tools = self.custom_tools
        for function in chat.callable_functions if chat.must_call else ():
            if (tool := custom_tools.get(function.name)) and tool.has_lark_grammar:
                raise InvalidRequestError(
                    f"tools: the Lark grammar of {function.name!r} cannot be enforced; a regex can",
                    "tools",
                )
        request_state = input_processor.chat(chat, params, self._request_options())
        self._limit_reply(request_state, input_processor, limits)
        return request_state

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.function_call, FunctionName):
            return NamedChoice(function=self.function_call)
        if isinstance(self.tool_choice, CustomChoice):
            return self.tool_choice.as_function()
        return "none" if self.functions and self.function_call == "none" else self.tool_choice

    def _logprob_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs: it needs logprobs to be true", "top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}

    def _num_echoed_tokens(self, request_state: RequestState) -> int:
        # The echo is the whole message even if the prompt was cut, so its characters are counted.
        num_ids = request_state.num_prompt_tokens if self.return_token_ids else 0
        return len(self.echoed_text) + num_ids

    def _client_names(self) -> dict[str, str]:
        names = super()._client_names() | {"prompt": "messages", "logprobs": "top_logprobs"}
        if self.functions:
            names["tools"] = "functions"
        if isinstance(self.function_call, FunctionName):
            names["tool_choice"] = "function_call"
        return names

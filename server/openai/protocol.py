"""The request bodies of completions and chat completions, and their conversion for the frontend."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

from pydantic import Field, create_model, field_validator

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import text_of
from ferrule.frontend.chat.request import (
    FunctionName,
    NamedChoice,
    ToolChoice,
)
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import SamplingParams, StructuredOutputsParams
from ferrule.frontend.request_state import RequestState
from ferrule.frontend.tokenizer import TokenizedPrompt
from ferrule.server.base_request import (
    PROMPTS_IN_WORDS,
    ListOf,
    Prompts,
    SpellCheckedObject,
    list_prompts,
)
from ferrule.server.chat_template_fields import ChatTemplateFields
from ferrule.server.custom_tools import CustomChoice, CustomTool, refuse_forced_lark
from ferrule.server.generation_request import CHOICE_FIELDS, GenerationRequest
from ferrule.server.options import HttpOptions
from ferrule.server.response_format import ResponseFormat


class StreamOptions(SpellCheckedObject):
    """Says which chunks of a stream carry `usage`."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


_WithChoices = create_model("_WithChoices", __base__=GenerationRequest, **CHOICE_FIELDS)


class ChoicesRequest(_WithChoices):
    """The fields that completions and chat completions share."""

    accepted_types: ClassVar[dict[str, str]] = GenerationRequest.accepted_types | {
        "prompt": PROMPTS_IN_WORDS,
        "tool_choice": '"none", "auto", "required", {"type": "function", "function": {"name": '
        '...}} or {"type": "allowed_tools", "allowed_tools": {"mode": ..., "tools": [...]}}',
        "function_call": '"none", "auto" or {"name": ...}',
    }

    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None
    truncation_side: Literal["left"] = "left"
    max_completion_tokens: int | None = None

    def refuse_unsupported(self) -> list[str]:
        extra = self.model_extra or {}
        if "best_of" in extra and extra["best_of"] == (
            self.values_for(SamplingParams).get("n") or 1
        ):
            del extra["best_of"]  # every sample is returned, so none is chosen
        return super().refuse_unsupported()

    def _settings(self) -> dict[str, Any]:
        settings = super()._settings()
        if self.max_completion_tokens is not None:
            settings["max_tokens"] = self.max_completion_tokens
        return settings | self._logprob_settings(settings)

    @abstractmethod
    def _logprob_settings(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Returns the logprob settings that this route derives from its own fields."""

    def _output_format(self) -> StructuredOutputsParams | None:
        return self.response_format.to_params() if self.response_format else None

    def _num_echoed_tokens(self, request_state: RequestState) -> int:
        return request_state.num_prompt_tokens if self.echo or self.return_token_ids else 0

    def _client_names(self) -> dict[str, str]:
        names = {}
        if "structured_outputs" not in self.model_fields_set:
            names["structured_outputs"] = "response_format"
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names


class CompletionRequest(ChoicesRequest):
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


class ChatCompletionRequest(ChoicesRequest, ChatTemplateFields):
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
        chat = self._chat_request(
            tool_choice=self._tool_choice(),
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
        )
        refuse_forced_lark(chat, self.custom_tools)
        return self._prepare_chat(chat, input_processor, limits)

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

"""What clients send. `SamplingParams` holds the defaults and the ranges; this holds the shapes."""

import json
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar, cast

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    FiniteFloat,
    Strict,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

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
from ferrule.server.json_body import check_values
from ferrule.server.openai.response_limits import limit_reply
from ferrule.server.openai.tool_calls import AnyTool, CallWriter, CustomChoice, CustomTool
from ferrule.server.openai.unknown_fields import (
    UNSUPPORTED,
    UNSUPPORTED_FOR_POOLING,
    Neutral,
    unknown_fields,
)
from ferrule.server.options import HttpOptions

_T = TypeVar("_T")
ListOf = Annotated[list[_T], Field(fail_fast=True)]  # or a million bad items make as many errors

MAX_LISTED_TOKENS = 1024

_NUMBER = TypeAdapter[int | float](int | FiniteFloat)
_Lax = Annotated[_T, Strict(False)]
_Listed = Annotated[_T, Field(max_length=MAX_LISTED_TOKENS)]


class _Object(BaseModel):
    """Strict, because pydantic's lax mode would read `true` as 1 and `["1", 2]` as token ids."""

    model_config = ConfigDict(strict=True, extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    @field_validator("*", mode="wrap")
    @classmethod
    def _take_lax_forms(cls, value: object, validate: ValidatorFunctionWrapHandler) -> object:
        try:
            return validate(value)
        except ValidationError:
            for reading in _other_readings(value):
                with suppress(ValidationError):
                    return validate(reading)
            raise

    def _given(self, kind: type[BaseModel]) -> dict[str, Any]:
        """The fields that the client set and `kind` has too."""
        shared = kind.model_fields.keys() & type(self).model_fields.keys() & self.model_fields_set
        return {name: getattr(self, name) for name in shared}


def _other_readings(value: object) -> Iterator[object]:
    """What else the value plainly means: forms and templates quote numbers, and some languages
    have only floats, or no booleans."""
    if isinstance(value, str) and len(value) <= 32:
        if value.lower() in ("true", "false"):
            yield value.lower() == "true"
        with suppress(ValidationError):
            value = _NUMBER.validate_python(value)
            yield value
    if isinstance(value, float | list):
        yield _with_whole_numbers(value)
    if isinstance(value, int) and value in (0, 1):
        yield bool(value)


def _with_whole_numbers(value: object) -> object:
    if isinstance(value, list):
        return list(map(_with_whole_numbers, value))
    return int(value) if isinstance(value, float) and value.is_integer() else value


class Body(_Object):
    model: str | None = None
    _unsupported: ClassVar[Neutral] = UNSUPPORTED | UNSUPPORTED_FOR_POOLING
    _ignored: list[str] = []

    @property
    def ignored(self) -> list[str]:
        """The unknown fields that `refuse_unsupported` let through."""
        return self._ignored

    def refuse_unsupported(self) -> None:
        """A field that would change the output, if Ferrule knew it or it were spelt right."""
        known = type(self).model_fields
        self._ignored = unknown_fields(self.model_extra or {}, known, self._unsupported)

    def in_its_own_words(self, error: InvalidRequestError) -> InvalidRequestError:
        """The error, with the client's name for the field."""
        if error.field is None or (field := self._names().get(error.field)) is None:
            return error
        return error.reworded(str(error).replace(error.field, field, 1), field)

    def _names(self) -> dict[str, str]:
        return {}


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False

    @model_validator(mode="after")
    def _refuse_slips(self) -> Self:
        sent = self._given(StreamOptions) | (self.model_extra or {})
        refuse_misspelt(sent, StreamOptions.model_fields)
        return self


class JsonSchemaFormat(_Object):
    schema_: dict[str, Any] | None = Field(default=None, alias="schema")

    def form(self) -> StructuredOutputsParams | None:
        """None if keys other than labels suggest a schema in the wrong place."""
        if self.schema_ is not None:
            return StructuredOutputsParams(json=self.schema_)
        has_only_labels = (self.model_extra or {}).keys() <= {"name", "description", "strict"}
        return StructuredOutputsParams(json_object=True) if has_only_labels else None


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def form(self) -> StructuredOutputsParams | None:
        if self.type == "json_schema" and self.json_schema and (form := self.json_schema.form()):
            return form
        others = (self.model_extra or {}).values()
        if self.type == "json_schema" or self.json_schema or dict in map(type, others):
            raise InvalidRequestError(
                'response_format: a schema goes in json_schema.schema, with the type "json_schema"',
                "response_format",
            )
        return StructuredOutputsParams(json_object=True) if self.type == "json_object" else None


class GenerationBody(Body):
    """The fields that completions and chat share."""

    _unsupported: ClassVar[Neutral] = UNSUPPORTED

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    return_token_ids: bool = False
    response_format: ResponseFormat | None = None

    priority: int | None = None
    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left"] = "left"

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: _Listed[dict[str, _Lax[float]]] | None = None
    seed: int | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | ListOf[str] | None = None
    stop_token_ids: _Listed[ListOf[_Lax[int]]] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: int | None = Field(default=None, ge=0)
    structured_outputs: StructuredOutputsParams | None = None

    @field_validator("structured_outputs", mode="before")
    @classmethod
    def _drop_unset_options(cls, form: object) -> object:
        """vLLM's own class is sent with all its options, such as `disable_any_whitespace`."""
        if isinstance(form, dict):
            return {key: v for key, v in form.items() if v is not None and v is not False}
        return form

    def refuse_unsupported(self) -> None:
        if self.model_extra and self.model_extra.get("best_of") == (self.n or 1):
            del self.model_extra["best_of"]  # every sample is returned, so none is chosen
        super().refuse_unsupported()

    def _params(self, defaults: dict[str, Any], limits: HttpOptions) -> SamplingParams:
        if (self.n or 1) > limits.max_n:
            raise InvalidRequestError(f"n: the most is {limits.max_n} (--max-n)", "n")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if len(stops) > (most := limits.max_stop_strings):
            raise InvalidRequestError(f"stop: at most {most} strings (--max-stop-strings)", "stop")
        if max(map(len, stops), default=0) > (most := limits.max_stop_length):
            raise InvalidRequestError(
                f"stop: at most {most} characters in each (--max-stop-length)", "stop"
            )
        own = self._own_settings() | {"structured_outputs": self._form(limits.max_json_depth)}
        if self.stop is not None:
            own["stop"] = list(filter(None, stops))  # a form's empty box asks for no stop
        if self.max_completion_tokens is not None:
            own["max_tokens"] = self.max_completion_tokens
        return SamplingParams(**with_defaults(defaults, self._given(SamplingParams) | own))

    def _limited(
        self, request_state: RequestState, input_processor: InputProcessor, limits: HttpOptions
    ) -> RequestState:
        with request_state.preparing():
            limit_reply(
                request_state,
                limits,
                input_processor.limits.max_model_len,
                echoed_tokens=self._echoed_tokens(request_state),
                is_stream=self.stream,
                has_max_tokens=(self.max_tokens, self.max_completion_tokens) != (None, None),
            )
        return request_state

    def _echoed_tokens(self, request_state: RequestState) -> int:
        return request_state.num_prompt_tokens if self.echo or self.return_token_ids else 0

    def _form(self, max_depth: int) -> StructuredOutputsParams | None:
        form = self.structured_outputs
        other = self.response_format.form() if self.response_format else None
        if form and other:
            raise InvalidRequestError(
                "response_format: give either this or structured_outputs", "response_format"
            )
        if form and isinstance(form.schema_, str):
            schema = None
            with suppress(ValueError, RecursionError):  # the grammar's writer explains these
                schema = json.loads(form.schema_)
            check_values([schema], "structured_outputs", max_depth)
        return form or other

    def _request_options(self) -> RequestOptions:
        return RequestOptions(**self._given(RequestOptions))

    def _names(self) -> dict[str, str]:
        names = {} if self.structured_outputs else {"structured_outputs": "response_format"}
        if self.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
        return names

    @abstractmethod
    def _own_settings(self) -> dict[str, Any]: ...


class CompletionBody(GenerationBody):
    prompt: str | ListOf[str] | ListOf[int] | ListOf[ListOf[int]]
    logprobs: int | None = None
    add_special_tokens: bool = True

    @field_validator("logprobs", mode="before")
    @classmethod
    def _take_the_form_of_chat(cls, count: object) -> object:
        return (1 if count else None) if isinstance(count, bool) else count

    def prepare(
        self, input_processor: InputProcessor, limits: HttpOptions, most_choices: int
    ) -> RequestState:
        params = self._params(input_processor.sampling_defaults, limits)
        is_single = isinstance(self.prompt, str) or not self.prompt or type(self.prompt[0]) is int
        prompts = cast("list[str | list[int]]", [self.prompt] if is_single else self.prompt)
        if len(prompts) > most_choices:  # found here, before each is tokenized
            raise InvalidRequestError(
                f"prompt: at most {most_choices} prompts (--max-num-queued-reqs)", "prompt"
            )
        if "" in prompts:  # a tokenizer that adds BOS would let it through
            raise InvalidRequestError("prompt: it is empty", "prompt")
        request_state = input_processor.completion(
            [prompt if isinstance(prompt, str) else TokenizedPrompt(prompt) for prompt in prompts],
            params,
            self._request_options(),
            add_special_tokens=self.add_special_tokens,
        )
        return self._limited(request_state, input_processor, limits)

    def _names(self) -> dict[str, str]:
        is_implied = self.prompt_logprobs is None
        return super()._names() | ({"prompt_logprobs": "logprobs"} if is_implied else {})

    def _own_settings(self) -> dict[str, Any]:
        if not self.echo or self.logprobs is None:
            return {}
        return {"prompt_logprobs": max(self.logprobs, self.prompt_logprobs or 0)}


class _Rendering(_Object):
    """The fields beside `messages` that shape a chat's prompt."""

    tools: ListOf[AnyTool] | None = None
    functions: ListOf[Function] | None = None
    documents: ListOf[dict[str, Any]] | None = None
    reasoning_effort: ReasoningEffort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def _chat(self, **overrides: Any) -> ChatRequest:
        if self.tools and self.functions:
            raise InvalidRequestError("functions: give either this or tools", "functions")
        fields = self._given(ChatRequest)
        fields["tools"] = [
            *(t.as_function() if isinstance(t, CustomTool) else t for t in self.tools or ()),
            *(Tool(function=function) for function in self.functions or ()),
        ]
        if self.documents is not None:
            variables = self.chat_template_kwargs or {}
            fields["chat_template_kwargs"] = {"documents": self.documents} | variables
        return ChatRequest(**fields | overrides)


class ChatBody(GenerationBody, _Rendering):
    messages: ListOf[dict[str, Any]] = Field(examples=[[{"role": "user", "content": "Hello"}]])
    tool_choice: ToolChoice | CustomChoice = "auto"
    function_call: Literal["none", "auto"] | FunctionName | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    logprobs: bool = False
    top_logprobs: int = 0

    def prepare(self, input_processor: InputProcessor, limits: HttpOptions) -> RequestState:
        params = self._params({"max_tokens": None} | input_processor.sampling_defaults, limits)
        chat = self._chat(
            tool_choice=self._choice(),
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
        )
        custom_tools = self._custom_tools()
        for function in chat.callable_functions if chat.must_call else ():
            if (tool := custom_tools.get(function.name)) and tool.has_lark_grammar:
                raise InvalidRequestError(
                    f"tools: the Lark grammar of {function.name!r} cannot be enforced; a regex can",
                    "tools",
                )
        return self._limited(
            input_processor.chat(chat, params, self._request_options()), input_processor, limits
        )

    def call_writer(self) -> CallWriter:
        is_legacy = bool(self.functions)
        return CallWriter(self._custom_tools(), is_legacy=is_legacy, is_stream=self.stream)

    def _custom_tools(self) -> dict[str, CustomTool]:
        return {tool.custom.name: tool for tool in self.tools or () if isinstance(tool, CustomTool)}

    def _choice(self) -> ToolChoice:
        if isinstance(self.function_call, FunctionName):
            return NamedChoice(function=self.function_call)
        if isinstance(self.tool_choice, CustomChoice):
            return self.tool_choice.as_function()
        return "none" if self.functions and self.function_call == "none" else self.tool_choice

    def _echoed_tokens(self, request_state: RequestState) -> int:
        """An echo repeats the last message whole, even if the prompt was cut."""
        last = self.messages[-1]
        is_echoed = self.echo and last["role"] == "assistant"
        characters = len(text_of(last.get("content") or "")) if is_echoed else 0
        return characters + (request_state.num_prompt_tokens if self.return_token_ids else 0)

    def _names(self) -> dict[str, str]:
        names = super()._names() | {"prompt": "messages", "logprobs": "top_logprobs"}
        if self.functions:
            names["tools"] = "functions"
        if isinstance(self.function_call, FunctionName):
            names["tool_choice"] = "function_call"
        return names

    def _own_settings(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs: it needs logprobs to be true", "top_logprobs")
        return {"logprobs": self.top_logprobs if self.logprobs else None}


class TokenizeBody(Body, _Rendering):
    prompt: str | None = None
    messages: ListOf[dict[str, Any]] | None = None
    return_token_strs: bool = False

    def encode(self, input_processor: InputProcessor) -> TokenizedPrompt:
        if (self.prompt is None) == (self.messages is None):
            raise InvalidRequestError("prompt: give either this or messages", "prompt")
        if self.prompt is None:
            return input_processor.render(self._chat())
        add_special_tokens = self.add_special_tokens is not False
        return input_processor.tokenizer.encode(self.prompt, add_special_tokens=add_special_tokens)


class DetokenizeBody(Body):
    tokens: ListOf[int]

"""The prompt types and the call keywords of `LLM` and `AsyncLLM`, and their parsing."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, NamedTuple, NotRequired, Self, TypedDict, cast

from ferrule.core.errors import InvalidRequestError
from ferrule.core.validated import RequestParams
from ferrule.frontend.batch_errors import map_with_error_indices
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import RequestOptions
from ferrule.frontend.pooling.request import PoolingParams, PoolingRequest
from ferrule.frontend.request_state import RequestState
from ferrule.frontend.tokenizer import TokenizedPrompt
from ferrule.sampling_params import SamplingParams, Unsupported, without_unsupported


class TextPrompt(TypedDict):
    """A prompt given as text."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt given as token ids."""

    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """The text of the ids, which the output repeats."""
    cache_salt: NotRequired[str]


PromptType = str | Sequence[int] | Mapping[str, Any]
"""A prompt in any accepted form: text, token ids, a `TextPrompt` or a `TokensPrompt`."""
Conversation = Sequence[Mapping[str, Any]]

_TEXT_ONLY = "only text and token ids are supported"
_UNSUPPORTED_KEYS: Unsupported = {
    "multi_modal_data": (({},), _TEXT_ONLY),
    "multi_modal_uuids": (({},), _TEXT_ONLY),
    "mm_processor_kwargs": (({},), _TEXT_ONLY),
    "media_io_kwargs": (({},), _TEXT_ONLY),
    "prompt_embeds": ((), _TEXT_ONLY),
    "token_type_ids": ((), "it is not supported; `score` takes a pair as two texts"),
}
_UNSUPPORTED_KEYWORDS: Unsupported = {
    "lora_request": ((), "adapters are not supported; merge one into the weights"),
    "mm_processor_kwargs": (({},), _TEXT_ONLY),
    "media_io_kwargs": (({},), _TEXT_ONLY),
    "chat_template": ((), "only `LLM.chat` takes one for a single call"),
    "chat_template_content_format": (("auto", "string"), "a template gets content as a string"),
}


class ParsedPrompt(NamedTuple):
    """A prompt's text or token ids, and its own cache salt."""

    prompt: str | TokenizedPrompt
    cache_salt: str | None = None

    @property
    def size(self) -> int:
        return len(self.prompt if isinstance(self.prompt, str) else self.prompt.token_ids)


class CallOptions(RequestParams):
    """The keywords of `generate`, `chat` and the pooling calls, and the requests made with them.

    A prompt's own cache salt wins over these, and so does a setting in its params.
    """

    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        """Validates a call's keywords, given directly or inside `tokenization_kwargs`."""
        rest = without_unsupported(keywords, _UNSUPPORTED_KEYWORDS)
        nested = rest.pop("tokenization_kwargs", None) or {}
        if not isinstance(nested, Mapping):
            raise InvalidRequestError("tokenization_kwargs: give a dict", "tokenization_kwargs")
        return cls(**{**nested, **rest})

    def completion(
        self,
        input_processor: InputProcessor,
        parsed: ParsedPrompt,
        params: SamplingParams,
        priority: int,
    ) -> RequestState:
        request_options = self._request_options(params, priority, parsed.cache_salt)
        add_special_tokens = self.add_special_tokens is not False
        return input_processor.completion(
            [parsed.prompt], params, request_options, add_special_tokens=add_special_tokens
        )

    def chat(
        self,
        input_processor: InputProcessor,
        chat: ChatRequest,
        params: SamplingParams,
        priority: int,
    ) -> RequestState:
        if self.add_special_tokens:
            chat = chat.model_copy(update={"add_special_tokens": True})
        return input_processor.chat(chat, params, self._request_options(params, priority))

    def pooling(
        self,
        task: Literal["embed", "classify"],
        input_processor: InputProcessor,
        prompts: Sequence[ParsedPrompt],
        params: object,
        priority: int = 0,
    ) -> PoolingRequest:
        pooling = input_processor.pooling(task)
        prepare = pooling.embedding if task == "embed" else pooling.classification
        request = prepare(
            [parsed.prompt for parsed in prompts],
            self._pooling_params(params),
            RequestOptions(priority=priority, cache_salt=self.cache_salt),
            add_special_tokens=self.add_special_tokens,
        )
        request.cache_salts = [parsed.cache_salt or self.cache_salt for parsed in prompts]
        return request

    def scoring(
        self,
        input_processor: InputProcessor,
        queries: Sequence[str],
        documents: Sequence[str],
        params: object,
        priority: int = 0,
    ) -> PoolingRequest:
        if self.add_special_tokens is False:
            raise InvalidRequestError(
                "add_special_tokens: what is scored always gets them", "add_special_tokens"
            )
        options = RequestOptions(priority=priority, cache_salt=self.cache_salt)
        pooling = input_processor.pooling("score")
        return pooling.scoring(queries, documents, self._pooling_params(params), options)

    def _pooling_params(self, given: object) -> PoolingParams:
        if not isinstance(given, PoolingParams | None):
            raise InvalidRequestError("pooling_params: give one PoolingParams", "pooling_params")
        params = given or PoolingParams()
        if params.truncate_prompt_tokens is None and self.truncate_prompt_tokens is not None:
            return params.model_copy(update={"truncate_prompt_tokens": self.truncate_prompt_tokens})
        return params

    def _request_options(
        self, params: SamplingParams, priority: int, salt: str | None = None
    ) -> RequestOptions:
        length = params.truncate_prompt_tokens
        return RequestOptions(
            priority=priority,
            cache_salt=salt or self.cache_salt,
            truncate_prompt_tokens=self.truncate_prompt_tokens if length is None else length,
        )


def split_chat_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], CallOptions]:
    """Separates a chat call's keywords into the fields of `ChatRequest` and the call options."""
    own = (ChatRequest.model_fields.keys() - CallOptions.model_fields.keys()) & keywords.keys()
    rest = {name: value for name, value in keywords.items() if name not in own}
    return {name: keywords[name] for name in own}, CallOptions.of(rest)


def parse_chat(messages: object, settings: Mapping[str, Any]) -> ChatRequest:
    chat = ChatRequest(messages=messages, **settings)
    if any(isinstance(message, Mapping) and "cache_salt" in message for message in chat.messages):
        raise InvalidRequestError("cache_salt: pass it to `chat`, not in a message", "cache_salt")
    return chat


def parse_prompt(prompt: object) -> ParsedPrompt:
    if isinstance(prompt, str):
        return ParsedPrompt(prompt)
    if not isinstance(prompt, Mapping):
        return ParsedPrompt(TokenizedPrompt(_token_ids(prompt)))
    keys = without_unsupported(prompt, _UNSUPPORTED_KEYS)
    text, token_ids = keys.pop("prompt", None), keys.pop("prompt_token_ids", None)
    salt = RequestOptions(cache_salt=keys.pop("cache_salt", None)).cache_salt
    if keys:
        raise InvalidRequestError(
            f"prompt: the key {next(iter(keys))!r:.60} is not known; "
            "prompt, prompt_token_ids and cache_salt are",
            "prompt",
        )
    if token_ids is not None and isinstance(text, str | None):
        return ParsedPrompt(TokenizedPrompt(_token_ids(token_ids), text), salt)
    if not isinstance(text, str):
        raise InvalidRequestError(
            "prompt: give text under prompt, or token ids under prompt_token_ids", "prompt"
        )
    return ParsedPrompt(text, salt)


def parse_prompts(prompts: object) -> list[ParsedPrompt]:
    """Parses one prompt or many, and names the refused ones by index."""
    return map_with_error_indices(parse_prompt, as_prompt_list(prompts), "prompts")


def as_prompt_list(prompts: object) -> list[Any]:
    """Makes a list of one prompt or of many. A flat list of integers is one prompt."""
    items = _as_list(prompts)
    return [items] if items and isinstance(items[0], Integral) and _is_batch(prompts) else items


def parse_texts(texts: object, field: str) -> list[str]:
    items = _as_list(texts)
    if not all(isinstance(text, str) for text in items):
        raise InvalidRequestError(f"{field}: give a string or a list of strings", field)
    return items


def _token_ids(given: Any) -> list[int]:
    try:
        if not isinstance(given, bytes | set):
            return list(map(operator.index, given))  # takes NumPy's integers
    except TypeError:
        pass
    raise InvalidRequestError(
        f"prompt: {given!r:.60} is neither text nor a list of token ids", "prompt"
    )


def _is_batch(given: object) -> bool:
    return isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)


def _as_list(given: object) -> list[Any]:
    return list(cast("Iterable[Any]", given)) if _is_batch(given) else [given]

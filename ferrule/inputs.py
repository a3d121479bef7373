"""The prompts and the call keywords that `LLM` and `AsyncLLM` both take."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, NotRequired, Self, TypedDict, TypeVar, cast

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.request import ChatRequest
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import RequestOptions, RequestParams
from ferrule.frontend.request_state import RequestState
from ferrule.frontend.tokenizer import TokenizedPrompt
from ferrule.sampling_params import SamplingParams, Unsupported, without_unsupported


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    prompt: NotRequired[str]
    """The text of the ids, which the output repeats."""
    cache_salt: NotRequired[str]


PromptInput = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, a `TextPrompt` or a `TokensPrompt`."""
Conversation = Sequence[Mapping[str, Any]]

_T = TypeVar("_T")
_R = TypeVar("_R")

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
_MOST_NAMED = 10


class Input(NamedTuple):
    """A prompt that has been read."""

    prompt: str | TokenizedPrompt
    cache_salt: str | None = None

    @property
    def size(self) -> int:
        return len(self.prompt if isinstance(self.prompt, str) else self.prompt.token_ids)


class CallOptions(RequestParams):
    """The keywords that every call takes. What a prompt or its params say wins over these."""

    cache_salt: str | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        rest = without_unsupported(keywords, _UNSUPPORTED_KEYWORDS)
        nested = rest.pop("tokenization_kwargs", None) or {}
        if not isinstance(nested, Mapping):
            raise InvalidRequestError("tokenization_kwargs: give a dict", "tokenization_kwargs")
        return cls(**{**nested, **rest})

    def completion(
        self, input_processor: InputProcessor, given: Input, params: SamplingParams, priority: int
    ) -> RequestState:
        request_options = self._request_options(params, priority, given.cache_salt)
        adds = self.add_special_tokens is not False
        return input_processor.completion(
            [given.prompt], params, request_options, add_special_tokens=adds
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

    def _request_options(
        self, params: SamplingParams, priority: int, salt: str | None = None
    ) -> RequestOptions:
        most = params.truncate_prompt_tokens
        return RequestOptions(
            priority=priority,
            cache_salt=salt or self.cache_salt,
            truncate_prompt_tokens=self.truncate_prompt_tokens if most is None else most,
        )


def split_chat_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], CallOptions]:
    """The fields of `ChatRequest`, and the rest."""
    own = (ChatRequest.model_fields.keys() - CallOptions.model_fields.keys()) & keywords.keys()
    rest = {name: value for name, value in keywords.items() if name not in own}
    return {name: keywords[name] for name in own}, CallOptions.of(rest)


def read_chat(messages: object, settings: Mapping[str, Any]) -> ChatRequest:
    chat = ChatRequest(messages=messages, **settings)
    if any(isinstance(message, Mapping) and "cache_salt" in message for message in chat.messages):
        raise InvalidRequestError("cache_salt: pass it to `chat`, not in a message", "cache_salt")
    return chat


def read_prompt(prompt: object) -> Input:
    if isinstance(prompt, str):
        return Input(prompt)
    if not isinstance(prompt, Mapping):
        return Input(TokenizedPrompt(_token_ids(prompt)))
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
        return Input(TokenizedPrompt(_token_ids(token_ids), text), salt)
    if not isinstance(text, str):
        raise InvalidRequestError(
            "prompt: give text under prompt, or token ids under prompt_token_ids", "prompt"
        )
    return Input(text, salt)


def listed_prompts(prompts: object) -> list[Any]:
    """A flat list of integers is one prompt."""
    listed = _listed(prompts)
    return [listed] if listed and isinstance(listed[0], Integral) and _is_batch(prompts) else listed


def read_texts(texts: object, field: str) -> list[str]:
    listed = _listed(texts)
    if not all(isinstance(text, str) for text in listed):
        raise InvalidRequestError(f"{field}: give a string or a list of strings", field)
    return listed


def map_naming_refused(work: Callable[[_T], _R], batch: Sequence[_T], field: str) -> list[_R]:
    """Raises the first refusal, with the index of each item that is refused."""
    results, refused, first = [], [], None
    for index, item in enumerate(batch):
        try:
            results.append(work(item))
        except InvalidRequestError as error:
            if len(batch) == 1:
                raise
            first = first or error
            refused.append(index)
    if first is None:
        return results
    also = f"; also refused: {indices(field, refused[1:])}" if refused[1:] else ""
    raise first.reworded(f"{first} (in {field}[{refused[0]}]{also})")


def indices(field: str, positions: Sequence[int]) -> str:
    named = ", ".join(f"{field}[{position}]" for position in positions[:_MOST_NAMED])
    return named + (f" and {len(positions) - _MOST_NAMED} more" if positions[_MOST_NAMED:] else "")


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


def _listed(given: object) -> list[Any]:
    return list(cast("Iterable[Any]", given)) if _is_batch(given) else [given]

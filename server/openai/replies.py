"""Renders the frontend's deltas as OpenAI's JSON, either whole or as the chunks of a stream."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import ClassVar

from ferrule.core.request import TokenLogprobs
from ferrule.frontend.delta import Answer, Delta, Reasoning
from ferrule.frontend.echo import echo_prompt
from ferrule.frontend.logprobs import by_token_id
from ferrule.frontend.params import SamplingParams
from ferrule.frontend.request_state import RequestState
from ferrule.server.errors import ApiError
from ferrule.server.json_encoding import Json, ServerEvent
from ferrule.server.logprobs import LogprobWriter, clamp_logprobs
from ferrule.server.openai.protocol import (
    ChatCompletionRequest,
    ChoicesRequest,
    CompletionRequest,
)
from ferrule.server.openai.tool_calls import ToolCallWriter
from ferrule.server.reply import Reply


class _ChoicesReply(Reply):
    """A reply with a list of choices. Subclasses render the content of a choice."""

    _ID_PREFIX: ClassVar[str]
    _WHOLE_OBJECT: ClassVar[str]
    _CHUNK_OBJECT: ClassVar[str]
    body: ChoicesRequest

    def __init__(self, body: ChoicesRequest, request_state: RequestState) -> None:
        super().__init__(body, request_state)
        self._params = request_state.params
        self._tokenizer = request_state.tokenizer
        self._metadata = {
            "id": f"{self._ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": body.model,
        }
        # Taken from the body, because `echo` with `logprobs` also sets it in the params.
        self._prompt_logprobs = num_top = body.values_for(SamplingParams).get("prompt_logprobs")
        self.repeats_prompt = body.echo or body.return_token_ids or num_top is not None

    def whole(self, choices: list[Delta]) -> Json:
        return {
            **self._metadata,
            "object": self._WHOLE_OBJECT,
            "choices": [self._choice(choice) for choice in choices],
            "usage": self._usage(),
            **self._top_level_fields(choices[0]),
        }

    def opening(self) -> Iterable[ServerEvent]:
        return ()

    def events(self, delta: Delta) -> Iterable[Json]:
        if delta.events or delta.finish_reason or self.body.return_token_ids or self._shows(delta):
            return (self._chunk([self._choice(delta)]),)
        return ()

    def keep_alive(self) -> Iterable[ServerEvent]:
        return (b": keep-alive\n\n",)

    def ending(self) -> Iterable[ServerEvent]:
        if self.body.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}
        yield b"data: [DONE]\n\n"

    def failure(self, error: ApiError) -> Iterable[ServerEvent]:
        return (b"data: %b\n\n" % error.encode(),)  # [DONE] is left out, because it means success

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _shows(self, delta: Delta) -> bool:
        """Whether the stream shows a delta even though it has no text."""

    def _top_level_fields(self, delta: Delta) -> Json:
        return {}

    def _chunk(self, choices: list[Json]) -> Json:
        chunk: Json = {**self._metadata, "object": self._CHUNK_OBJECT, "choices": choices}
        options = self.body.stream_options
        if options.include_usage:
            chunk["usage"] = self._usage() if options.continuous_usage_stats else None
        return chunk

    def _choice(self, delta: Delta) -> Json:
        choice = {
            "index": delta.index,
            **self._content(delta),
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _prompt_fields(self, delta: Delta) -> Json:
        fields: Json = {}
        if delta.is_first and self.body.return_token_ids:
            fields["prompt_token_ids"] = self.request_state.prompt_of(delta.index).token_ids
        if delta.is_first and (num_top := self._prompt_logprobs) is not None:
            entries = map(clamp_logprobs, delta.prompt_logprobs or ())
            scored = [by_token_id(entry, self._tokenizer, num_top) for entry in entries]
            fields["prompt_logprobs"] = [None, *scored]
        return fields

    def _usage(self) -> Json:
        request_state = self.request_state
        return {
            "prompt_tokens": request_state.num_prompt_tokens,
            "completion_tokens": request_state.num_output_tokens,
            "total_tokens": request_state.num_prompt_tokens + request_state.num_output_tokens,
            "prompt_tokens_details": {"cached_tokens": request_state.num_cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": request_state.num_reasoning_tokens},
        }


class CompletionReply(_ChoicesReply):
    """The reply to `/v1/completions`."""

    _ID_PREFIX = "cmpl"
    _WHOLE_OBJECT = _CHUNK_OBJECT = "text_completion"

    def __init__(self, body: CompletionRequest, request_state: RequestState) -> None:
        super().__init__(body, request_state)
        self._echoes: dict[int, tuple[str, list[int]]] = {}  # by prompt, which samples share

    def _shows(self, delta: Delta) -> bool:
        return delta.is_first or bool(delta.logprobs)

    def _content(self, delta: Delta) -> Json:
        text, token_ids, offsets = "", [], list[int]()
        entries: list[TokenLogprobs | None] = []
        if self.body.echo and delta.is_first:
            text, offsets = self._echo(delta.index)
            token_ids = self.request_state.prompt_of(delta.index).token_ids
            entries = [None, *(delta.prompt_logprobs or ())]
        logprobs = None
        if self._params.logprobs is not None:
            entries += delta.logprobs
            start = len(self._echo(delta.index)[0]) if self.body.echo else 0
            logprobs = {
                "tokens": [self._tokenizer.token_label(i) for i in token_ids + delta.token_ids],
                "token_logprobs": [entry and clamp_logprobs(entry).logprob for entry in entries],
                "top_logprobs": [entry and self._top_by_label(entry) for entry in entries],
                "text_offset": offsets + [start + offset for offset in delta.text_offsets],
            }
        return {"text": text + delta.text, "logprobs": logprobs, **self._prompt_fields(delta)}

    def _echo(self, choice_index: int) -> tuple[str, list[int]]:
        """Returns the text of a choice's prompt, and the offset of each of its tokens."""
        index = choice_index // self._params.n
        if index not in self._echoes:
            prompt = self.request_state.prompts[index]
            skip = self._params.skip_special_tokens
            self._echoes[index] = echo_prompt(prompt, self._tokenizer, skip_special_tokens=skip)
        return self._echoes[index]

    def _top_by_label(self, entry: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        found = by_token_id(clamp_logprobs(entry), self._tokenizer, self._params.logprobs).values()
        for token in sorted(found, key=lambda token: token.rank):
            top.setdefault(token.decoded_token, token.logprob)  # two tokens may be spelled alike
        return top


class ChatReply(_ChoicesReply):
    """The reply to `/v1/chat/completions`."""

    _ID_PREFIX = "chatcmpl"
    _WHOLE_OBJECT = "chat.completion"
    _CHUNK_OBJECT = "chat.completion.chunk"
    body: ChatCompletionRequest

    def __init__(self, body: ChatCompletionRequest, request_state: RequestState) -> None:
        super().__init__(body, request_state)
        self._has_sent_roles = False
        self._tool_calls = ToolCallWriter(
            body.custom_tools, is_legacy=bool(body.functions), is_stream=body.stream
        )
        self._logprobs = LogprobWriter(self._tokenizer)
        self._echo = body.echoed_text

    def events(self, delta: Delta) -> Iterable[Json]:
        if self._has_sent_roles:
            return super().events(delta)
        self._has_sent_roles = True
        return chain(self._role_chunks(delta), super().events(delta))

    def _role_chunks(self, first: Delta) -> Iterator[Json]:
        """Yields an opening chunk with only the role for each choice.

        OpenAI's client needs the choices to open in order, and counts a first chunk's logprobs
        twice. They wait for the first delta, which has the prompt's logprobs.
        """
        for index in range(self.request_state.num_sequences):
            choice = self._choice(Delta(index, is_first=False))
            choice["delta"] = {"role": "assistant", "content": ""}
            yield self._chunk([choice]) | ({} if index else self._top_level_fields(first))

    def _shows(self, delta: Delta) -> bool:
        return delta.is_first and bool(self._echo)

    def _content(self, delta: Delta) -> Json:
        logprobs = None
        if self._params.logprobs is not None:
            logprobs = {"content": list(map(self._logprobs.entry, delta.text_logprobs))}
        key = "delta" if self.body.stream else "message"
        return {key: self._message(delta), "logprobs": logprobs}

    def _message(self, delta: Delta) -> Json:
        message: Json = {} if self.body.stream else {"role": "assistant"}
        text, reasoning, has_calls = self._echo if delta.is_first else "", "", False
        for event in delta.events:  # one pass, since this runs for every token
            if type(event) is Answer:
                text += event.text
            elif type(event) is Reasoning:
                reasoning += event.text
            else:
                has_calls = True
        message["content"] = text or (None if reasoning or has_calls else "")
        if reasoning and self.body.include_reasoning:
            message["reasoning"] = reasoning
        return message | self._tool_calls.fields(delta) if has_calls else message

    def _choice(self, delta: Delta) -> Json:
        return super()._choice(delta) | {"finish_reason": self._tool_calls.finish_reason(delta)}

    def _top_level_fields(self, delta: Delta) -> Json:
        return self._prompt_fields(delta)

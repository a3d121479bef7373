"""Sends streamed requests and records when each chunk arrives.

The client may share cores with the server, so it does as little as possible for each chunk.
"""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple

import aiohttp
import msgspec

from ferrule.bench.serving.options import LoadOptions, TargetOptions

_KEEP_ALIVE_SECONDS = 1
"""How long an idle connection is kept: less than servers keep it, or a request could be lost."""
_MAX_EVENT_BYTES = 2**24
_MAX_MESSAGE_LENGTH = 300
_REQUEST_ERRORS = (aiohttp.ClientError, TimeoutError, msgspec.DecodeError, UnicodeError)


class RequestFailed(Exception):
    """A request's failure. The report counts failures by `kind`."""

    def __init__(self, kind: str, message: str) -> None:
        super().__init__(" ".join(message.split())[:_MAX_MESSAGE_LENGTH])
        self.kind = kind


class Usage(NamedTuple):
    """The token counts that the server reported for a request."""

    prompt_tokens: int
    output_tokens: int
    cached_tokens: int | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None

    def to_usage(self) -> Usage | None:
        if self.prompt_tokens is None or self.completion_tokens is None:
            return None
        details = self.prompt_tokens_details or _PromptDetails()
        return Usage(self.prompt_tokens, self.completion_tokens, details.cached_tokens)


class _Delta(msgspec.Struct):
    role: str | None = None
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def is_output(self) -> bool:
        """Whether the chunk holds a token, even an empty one, and not only a role or an end."""
        delta = self.delta or _Delta()
        parts = self.text, delta.content, delta.reasoning, delta.reasoning_content, delta.tool_calls
        return any(parts) or not (delta.role or self.finish_reason)


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _Model(msgspec.Struct):
    id: str


class _Models(msgspec.Struct):
    data: list[_Model]


_decode_chunk = msgspec.json.Decoder(_Chunk).decode


@dataclass(slots=True)
class Reply:
    """The timing of a request that succeeded, in seconds of `perf_counter`."""

    sent: float
    outputs: list[float] = field(default_factory=list)
    """The arrival time of each chunk of output. There is at least one."""
    finished: float = 0
    usage: Usage | None = None


class Client:
    """An HTTP client for an OpenAI endpoint, whose methods raise only `RequestFailed`.

    It must be made inside the event loop.
    """

    def __init__(self, target: TargetOptions, load: LoadOptions) -> None:
        self._target = target
        self._url = target.url
        self._fields = {
            "stream": True,
            "stream_options": {"include_usage": True},
            "temperature": load.temperature,
            **({"ignore_eos": True} if load.ignore_eos else {}),
            **load.extra_body,
        }
        self._session = aiohttp.ClientSession(
            headers=target.headers,
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=target.request_timeout),
            cookie_jar=aiohttp.DummyCookieJar(),  # a sticky cookie would pin all to one replica
            skip_auto_headers=["Accept-Encoding"],  # a proxy that compresses holds chunks back
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def models(self) -> list[str]:
        try:
            async with self._session.get(
                self._target.models_url, allow_redirects=False
            ) as response:
                await _require_success(response)
                listed = msgspec.json.decode(await response.read(), type=_Models)
        except _REQUEST_ERRORS as error:
            raise self._failure(error) from None
        return [model.id for model in listed.data]

    async def generate(self, model: str, prompt: str, max_tokens: int) -> Reply:
        inputs: dict[str, Any] = {"prompt": prompt}
        if self._target.is_chat:
            inputs = {"messages": [{"role": "user", "content": prompt}]}
        body = {"model": model, "max_tokens": max_tokens, **inputs, **self._fields}
        reply = Reply(sent=perf_counter())
        try:
            async with self._session.post(self._url, json=body, allow_redirects=False) as response:
                await _require_success(response)
                await _read_stream(response, reply)
        except _REQUEST_ERRORS as error:
            raise self._failure(error) from None
        return reply

    def _failure(self, error: Exception) -> RequestFailed:
        if isinstance(error, TimeoutError):
            seconds = self._target.request_timeout
            return RequestFailed("timeout", f"no end within {seconds:g} s (--request-timeout)")
        if isinstance(error, aiohttp.ClientPayloadError):
            return RequestFailed("truncated", "the connection closed in the middle of the reply")
        kind = "connection" if isinstance(error, aiohttp.ClientConnectionError) else "malformed"
        # A response error's own text lists the request's details.
        text = error.message if isinstance(error, aiohttp.ClientResponseError) else str(error)
        return RequestFailed(kind, text or type(error).__name__)


async def _require_success(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    text = (await response.read()).decode(errors="replace")
    try:
        message = _error_message(msgspec.json.decode(text))
    except msgspec.DecodeError:
        message = text
    raise RequestFailed(f"http {response.status}", message or response.reason or "")


def _error_message(error: object) -> str:
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return str(error)


async def _read_stream(response: aiohttp.ClientResponse, reply: Reply) -> None:
    if response.content_type != "text/event-stream":
        raise RequestFailed("malformed", f"the reply is {response.content_type}, not a stream")
    async for arrived, data in _events(response.content):
        if data == b"[DONE]":
            continue  # reading to the end keeps the connection usable
        chunk = _decode_chunk(data)
        if chunk.error:
            raise RequestFailed("stream error", _error_message(chunk.error))
        if chunk.usage:
            reply.usage = chunk.usage.to_usage() or reply.usage
        for choice in chunk.choices or ():
            if choice.finish_reason in ("abort", "error"):
                raise RequestFailed("stream error", f"finish_reason is {choice.finish_reason}")
            if choice.is_output or (choice.finish_reason and not reply.outputs):
                reply.outputs.append(arrived)
            if choice.finish_reason:
                reply.finished = arrived
    if not reply.finished:
        raise RequestFailed("truncated", "the stream ended with no finish_reason")


async def _events(stream: aiohttp.StreamReader) -> AsyncIterator[tuple[float, bytes]]:
    """Yields the data of each server-sent event, with the time of the read that completed it."""
    unfinished, data = b"", bytearray()
    async for received in stream.iter_any():
        arrived = perf_counter()
        *lines, unfinished = (unfinished + received).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                data += line[5:]
            elif not line.strip() and (event := bytes(data.strip())):
                data.clear()
                yield arrived, event
        if len(unfinished) + len(data) > _MAX_EVENT_BYTES:
            raise RequestFailed("malformed", f"an event is longer than {_MAX_EVENT_BYTES} bytes")

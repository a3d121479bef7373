"""The path of a generation request in every protocol: it is prepared, run and sent."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Generic, TypeVar

from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.frontend.delta import Delta
from ferrule.frontend.frontend import Frontend
from ferrule.frontend.output_queue import OutputQueue
from ferrule.server.context import ServerContext
from ferrule.server.disconnect import cancel_on_disconnect
from ferrule.server.errors import INTERNAL_ERROR, ApiError
from ferrule.server.generation_request import GenerationRequest
from ferrule.server.json_body import openapi_body
from ferrule.server.json_encoding import (
    ServerEvent,
    encode_event,
    encode_in_pieces,
    encode_large_events,
)
from ferrule.server.keep_alive import SilenceTimer
from ferrule.server.reply import Reply

logger = logging.getLogger(__name__)

_Body = TypeVar("_Body", bound=GenerationRequest)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_MAX_ENTRIES_ON_LOOP = 512
"""The most tokens and logprobs in a chunk that is rendered on the event loop."""
_WRITE_BYTES = 2**16
"""The size of a write, after which other clients get a turn."""


@dataclass(frozen=True, slots=True)
class GenerationEndpoint(Generic[_Body]):
    """A protocol's request body, and the function that turns one into a `Reply`."""

    body_type: type[_Body]
    prepare: Callable[[ServerContext, _Body], Reply]
    """Validates and tokenizes a body. It runs in a worker thread."""

    def add_route(self, router: APIRouter, context: ServerContext, path: str) -> None:
        name, schema = path.rpartition("/")[2], openapi_body(self.body_type)

        @router.post(path, name=name, openapi_extra=schema)
        async def generate(request: Request) -> Response:
            received_at = monotonic()
            reply = await context.handle(request, self.body_type, partial(self.prepare, context))
            reply.request_state.received_at = received_at
            return _GenerationResponse(context, reply)

    async def run(self, context: ServerContext, content: bytes) -> bytes:
        """Runs a JSON body without HTTP, and returns its whole reply, whatever `stream` says."""

        def prepare(body: _Body) -> Reply:
            body.stream = False
            return self.prepare(context, body)

        frontend, reply = context.frontend, await context.parse(content, self.body_type, prepare)
        with frontend.dispatcher.submit(reply.request_state) as output_queue:
            try:
                return b"".join(await _render_whole(frontend, reply, output_queue))
            except Exception as error:
                raise _error_for_client(frontend, reply, error) from None


class _GenerationResponse(Response):
    """A response that submits its request to the engine and sends the output, streamed or whole.

    The request is submitted only when the response is sent, so it never runs without a reader.
    An error before the first byte is raised, for the application to answer with its status.
    """

    def __init__(self, context: ServerContext, reply: Reply) -> None:
        super().__init__()
        self._frontend = context.frontend
        self._keep_alive_seconds = context.options.sse_keep_alive_interval
        self._reply = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._frontend.dispatcher.submit(self._reply.request_state) as output_queue:
            writer = _Writer(send, self._reply.headers)
            await cancel_on_disconnect(receive, self._respond(output_queue, writer))

    async def _respond(self, output_queue: OutputQueue[Delta], writer: "_Writer") -> None:
        try:
            send_reply = self._send_stream if self._reply.body.stream else self._send_whole
            await send_reply(output_queue, writer)
        except Exception as cause:
            error = _error_for_client(self._frontend, self._reply, cause)
            if not writer.has_started:
                raise error from None
            await writer.add_events(self._reply.failure(ApiError.of(error)))
        await writer.flush(is_last=True)

    async def _send_whole(self, output_queue: OutputQueue[Delta], writer: "_Writer") -> None:
        pieces = await _render_whole(self._frontend, self._reply, output_queue)
        length = b"%d" % sum(map(len, pieces))
        await writer.start([(b"content-length", length), (b"content-type", b"application/json")])
        await writer.add(pieces)

    async def _send_stream(self, output_queue: OutputQueue[Delta], writer: "_Writer") -> None:
        """Sends server-sent events.

        The status waits for output or for the first keep-alive, so a bad grammar gets a 400.
        """
        reply = self._reply
        with SilenceTimer(self._keep_alive_seconds, output_queue.wake) as silence:
            async for deltas in output_queue:
                if not writer.has_started:
                    await writer.start(_STREAM_HEADERS)
                    await writer.add_events(reply.opening())
                for delta in deltas:
                    if (
                        delta.is_first
                        and (size := _num_entries(reply, delta)) > _MAX_ENTRIES_ON_LOOP
                    ):
                        render = partial(_large_events, reply, delta)
                        await writer.add(await self._frontend.render(size, render))
                    else:
                        await writer.add(map(encode_event, reply.events(delta)))
                has_output = deltas and writer.unsent  # the opening alone is none
                if silence.is_too_long and not has_output:
                    await writer.add_events(reply.keep_alive())
                if writer.unsent:
                    await writer.flush()
                    silence.reset()
        await writer.add_events(reply.ending())


class _Writer:
    """Gathers the pieces of a response's body into writes."""

    def __init__(self, send: Send, headers: Mapping[str, str]) -> None:
        self.has_started = False
        self.unsent = bytearray()
        self._send = send
        self._headers = [(name.encode(), value.encode()) for name, value in headers.items()]

    async def start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self.has_started, headers = True, headers + self._headers
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def add(self, pieces: Iterable[bytes]) -> None:
        for piece in pieces:
            if len(self.unsent) >= _WRITE_BYTES:
                await self.flush()
                await asyncio.sleep(0)  # `send` waits only if the socket is full
            self.unsent += piece

    async def add_events(self, events: Iterable[ServerEvent]) -> None:
        await self.add(map(encode_event, events))

    async def flush(self, *, is_last: bool = False) -> None:
        body = bytes(self.unsent)
        self.unsent.clear()
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})


async def _render_whole(
    frontend: Frontend, reply: Reply, output_queue: OutputQueue[Delta]
) -> list[bytes]:
    """Waits for all of a request's output, and returns the pieces of its reply's JSON."""
    choices = [Delta(index) for index in range(reply.request_state.num_sequences)]
    async for deltas in output_queue:
        for delta in deltas:
            choices[delta.index].extend(delta)
    pieces = await frontend.render(
        sum(_num_entries(reply, choice) for choice in choices),
        lambda: encode_in_pieces(reply.whole(choices)),
    )
    while choices:  # freeing them all at once would hold the GIL
        choices.pop()
    return pieces


def _large_events(reply: Reply, delta: Delta) -> list[bytes]:
    return encode_large_events(reply.events(delta))


def _num_entries(reply: Reply, delta: Delta) -> int:
    """Returns an upper bound on the tokens and logprobs in a choice, or in its first delta."""
    request_state, num_tokens = reply.request_state, len(delta.token_ids)
    if reply.repeats_prompt:
        num_tokens += len(request_state.prompt_of(delta.index).token_ids)
    params = request_state.params
    return num_tokens * (1 + max(params.logprobs or 0, params.prompt_logprobs or 0))


def _error_for_client(frontend: Frontend, reply: Reply, error: Exception) -> FerruleError:
    """Puts an error in the client's terms. A bug is logged, and counts as a failed request."""
    if isinstance(error, InvalidRequestError):
        return reply.body.rename_error_field(error)
    if isinstance(error, FerruleError):
        return error
    logger.error("a reply could not be written", exc_info=error)
    frontend.dispatcher.fail(reply.request_state)
    return RequestFailedError(INTERNAL_ERROR)

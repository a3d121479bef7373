"""Runs a generation for as long as its client is connected, and sends the reply."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable
from functools import partial

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from ferrule.core.errors import FerruleError, InvalidRequestError
from ferrule.frontend.delta import Delta
from ferrule.frontend.frontend import Frontend
from ferrule.frontend.output_queue import OutputQueue
from ferrule.server.disconnect import cancel_on_disconnect
from ferrule.server.errors import ApiError
from ferrule.server.json_encoding import Json, encode_event, encode_in_pieces, escape_line_breaks
from ferrule.server.openai.replies import Reply

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_MAX_ENTRIES_ON_LOOP = 512
"""The most tokens and logprobs in a chunk that is rendered on the event loop."""
_WRITE_BYTES = 2**16
"""The size of a write, after which other clients get a turn."""


class GenerationResponse(Response):
    """A response that submits its request to the engine and sends the output, streamed or whole.

    The request is submitted only when the response is sent, so it never runs without a reader.
    """

    def __init__(self, frontend: Frontend, reply: Reply) -> None:
        super().__init__()
        self._frontend = frontend
        self._reply = reply
        self._has_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._frontend.dispatcher.submit(self._reply.request_state) as output_queue:
            await cancel_on_disconnect(receive, self._respond(output_queue, scope, receive, send))

    async def _respond(
        self, output_queue: OutputQueue[Delta], scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            send_reply = self._send_stream if self._reply.body.stream else self._send_whole
            await send_reply(output_queue, send)
        except Exception as error:
            if isinstance(error, InvalidRequestError):
                error = self._reply.body.rename_error_field(error)
            elif not isinstance(error, FerruleError):
                logger.exception("a reply could not be written")
                self._frontend.dispatcher.fail(self._reply.request_state)
            failure = ApiError.of(error)
            if self._has_started:  # [DONE] is left out, because it means success
                await send({"type": "http.response.body", "body": encode_event(failure.encode())})
            else:
                await failure.response()(scope, receive, send)

    async def _send_whole(self, output_queue: OutputQueue[Delta], send: Send) -> None:
        choices = [Delta(index) for index in range(self._reply.request_state.num_sequences)]
        async for deltas in output_queue:
            for delta in deltas:
                choices[delta.index].extend(delta)
        pieces = await self._frontend.render(
            sum(map(self._num_entries, choices)),
            lambda: encode_in_pieces(self._reply.whole(choices)),
        )
        while choices:  # freeing them all at once would hold the GIL
            choices.pop()
        length = b"%d" % sum(map(len, pieces))
        await self._start(
            send, [(b"content-length", length), (b"content-type", b"application/json")]
        )
        await send({"type": "http.response.body", "body": await _send_buffered(send, pieces)})

    async def _send_stream(self, output_queue: OutputQueue[Delta], send: Send) -> None:
        """Sends server-sent events. The status waits for output, so a bad grammar gets a 400."""
        async for deltas in output_queue:
            unsent = b""
            async for pieces in self._events(deltas):
                await self._start(send, _STREAM_HEADERS)
                unsent = await _send_buffered(send, pieces, unsent)
            if unsent:
                await send({"type": "http.response.body", "body": unsent, "more_body": True})
        ending = [*map(_chunk_event, self._reply.closing_chunks()), encode_event(b"[DONE]")]
        await send({"type": "http.response.body", "body": b"".join(ending)})

    async def _events(self, deltas: list[Delta]) -> AsyncIterator[list[bytes]]:
        """Yields each delta's encoded events. Those that repeat a long prompt go to a thread."""
        for delta in deltas:
            if delta.is_first and (size := self._num_entries(delta)) > _MAX_ENTRIES_ON_LOOP:
                yield await self._frontend.render(size, partial(self._large_events, delta))
            else:
                yield list(map(_chunk_event, self._reply.chunks([delta])))

    def _large_events(self, delta: Delta) -> list[bytes]:
        chunks, pieces = list(self._reply.chunks([delta])), []
        while chunks:
            data = map(escape_line_breaks, encode_in_pieces(chunks.pop(0)))
            pieces += [b"data: ", *data, b"\n\n"]
        return pieces

    def _num_entries(self, delta: Delta) -> int:
        """Returns an upper bound on the tokens and logprobs in a choice, or in its first delta."""
        request_state, num_tokens = self._reply.request_state, len(delta.token_ids)
        if self._reply.repeats_prompt:
            num_tokens += len(request_state.prompt_of(delta.index).token_ids)
        params = request_state.params
        return num_tokens * (1 + max(params.logprobs or 0, params.prompt_logprobs or 0))

    async def _start(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._has_started:
            self._has_started = True
            await send({"type": "http.response.start", "status": 200, "headers": headers})


def _chunk_event(chunk: Json) -> bytes:
    return encode_event(msgspec.json.encode(chunk))


async def _send_buffered(send: Send, pieces: Iterable[bytes], unsent: bytes = b"") -> bytes:
    """Sends `unsent` and the pieces in full writes, and returns the remainder."""
    buffer = bytearray(unsent)
    for piece in pieces:
        buffer += piece
        if len(buffer) >= _WRITE_BYTES:
            await send({"type": "http.response.body", "body": bytes(buffer), "more_body": True})
            buffer.clear()
            await asyncio.sleep(0)  # `send` waits only if the socket is full
    return bytes(buffer)

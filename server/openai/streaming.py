"""Runs a generation for as long as its client is connected, and sends the reply."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Iterable
from functools import partial

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from ferrule.core.errors import FerruleError, InvalidRequestError
from ferrule.frontend.delta import Delta
from ferrule.frontend.frontend import Frontend
from ferrule.frontend.output_queue import OutputQueue
from ferrule.server.errors import ApiError
from ferrule.server.json_encoding import event, json_pieces, on_one_line
from ferrule.server.openai.responses import Reply

logger = logging.getLogger(__name__)

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]
_MOST_ENTRIES_ON_LOOP = 512
_WRITE_BYTES = 2**16
"""Once this much is ready it is sent, and other clients get a turn."""


class GenerationResponse(Response):
    """Submits only when it is sent, so that no path leaves a request running with no reader."""

    def __init__(self, frontend: Frontend, reply: Reply) -> None:
        super().__init__()
        self._frontend = frontend
        self._reply = reply
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._frontend.dispatcher.submit(self._reply.request_state) as output_queue:
            await while_connected(receive, self._answer(output_queue, scope, receive, send))

    async def _answer(
        self, output_queue: OutputQueue, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            await (self._stream if self._reply.body.stream else self._whole)(output_queue, send)
        except Exception as error:
            if isinstance(error, InvalidRequestError):
                error = self._reply.body.in_its_own_words(error)
            elif not isinstance(error, FerruleError):
                logger.exception("a reply could not be written")
                self._frontend.dispatcher.fail(self._reply.request_state)
            failure = ApiError.of(error)
            if self._has_begun:  # and no [DONE], which means success
                await send({"type": "http.response.body", "body": event(failure.encode())})
            else:
                await failure.response()(scope, receive, send)

    async def _whole(self, output_queue: OutputQueue, send: Send) -> None:
        choices = [Delta(index) for index in range(self._reply.request_state.num_choices)]
        async for deltas in output_queue:
            for delta in deltas:
                choices[delta.index].extend(delta)
        pieces = await self._frontend.render(
            sum(map(self._num_entries, choices)), lambda: json_pieces(self._reply.whole(choices))
        )
        while choices:  # freed one at a time
            choices.pop()
        length = b"%d" % sum(map(len, pieces))
        await self._begin(
            send, [(b"content-length", length), (b"content-type", b"application/json")]
        )
        await send({"type": "http.response.body", "body": await _send_most(send, pieces)})

    async def _stream(self, output_queue: OutputQueue, send: Send) -> None:
        """The status waits for the first output, so a grammar that does not compile gets a 400."""
        async for deltas in output_queue:
            unsent = b""
            async for pieces in self._events(deltas):
                await self._begin(send, _STREAM_HEADERS)
                unsent = await _send_most(send, pieces, unsent)
            if unsent:
                await send({"type": "http.response.body", "body": unsent, "more_body": True})
        ending = [event(msgspec.json.encode(chunk)) for chunk in self._reply.closing_chunks()]
        await send({"type": "http.response.body", "body": b"".join(ending) + event(b"[DONE]")})

    async def _events(self, deltas: list[Delta]) -> AsyncIterator[list[bytes]]:
        """The text of each delta's events. Only one that repeats the prompt can be large."""
        for delta in deltas:
            if delta.is_first and (size := self._num_entries(delta)) > _MOST_ENTRIES_ON_LOOP:
                yield await self._frontend.render(size, partial(self._large_events, delta))
            else:
                yield [event(msgspec.json.encode(chunk)) for chunk in self._reply.chunks([delta])]

    def _large_events(self, delta: Delta) -> list[bytes]:
        chunks, pieces = list(self._reply.chunks([delta])), []
        while chunks:
            pieces += [b"data: ", *map(on_one_line, json_pieces(chunks.pop(0))), b"\n\n"]
        return pieces

    def _num_entries(self, delta: Delta) -> int:
        """At most how many tokens and logprobs a choice, or its first delta, lists."""
        request_state, num_tokens = self._reply.request_state, len(delta.token_ids)
        if self._reply.shows_prompt:
            num_tokens += len(request_state.prompt_of(delta.index).token_ids)
        params = request_state.params
        return num_tokens * (1 + max(params.logprobs or 0, params.prompt_logprobs or 0))

    async def _begin(self, send: Send, headers: list[tuple[bytes, bytes]]) -> None:
        if not self._has_begun:
            self._has_begun = True
            await send({"type": "http.response.start", "status": 200, "headers": headers})


async def _send_most(send: Send, pieces: Iterable[bytes], unsent: bytes = b"") -> bytes:
    """Sends `unsent` and the pieces in full writes, and returns what is left."""
    buffer = bytearray(unsent)
    for piece in pieces:
        buffer += piece
        if len(buffer) >= _WRITE_BYTES:
            await send({"type": "http.response.body", "body": bytes(buffer), "more_body": True})
            buffer.clear()
            await asyncio.sleep(0)  # `send` waits only if the socket is full
    return bytes(buffer)


async def while_connected(receive: Receive, answer: Coroutine[None, None, None]) -> None:
    """Cancels `answer` if the client leaves."""
    async with asyncio.TaskGroup() as tasks:
        sending = tasks.create_task(answer)
        watching = tasks.create_task(_disconnected(receive))
        sending.add_done_callback(lambda _: watching.cancel())
        watching.add_done_callback(lambda _: sending.cancel())


async def _disconnected(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""uvicorn's HTTP protocol, with a timeout on request headers and smaller reads."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEAD_BYTES = 2**16
# h11 takes microseconds for each chunk of a body, however short, so asyncio's own reads of 256 KiB
# could hold the loop for half a second.
_READ_BYTES = 2**14


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """A client connection that closes if a request's headers do not arrive in time.

    uvicorn alone would wait for ever. The parser is h11, because httptools puts no limit on the
    size of the headers.
    """

    def __init__(self, header_timeout: float, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._header_timeout = header_timeout
        self._last_response_at = self.loop.time()

    @property
    def idle_since(self) -> float | None:
        """The time of the last response or the accept, or None while a request is open."""
        return self._last_response_at if self._is_between_requests() else None

    def close(self) -> None:
        if self.cycle is None:
            self.transport.abort()  # nothing is left to send, and TLS would wait for the peer
        else:
            self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)  # type: ignore[arg-type]
        self._schedule_check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._check_timer.cancel()
        super().connection_lost(exc)

    def get_buffer(self, sizehint: int) -> memoryview:
        self._buffer = memoryview(bytearray(_READ_BYTES))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        data = bytes(self._buffer[:nbytes])
        del self._buffer  # an idle connection holds none
        self.data_received(data)

    def on_response_complete(self) -> None:
        self._last_response_at = self.loop.time()
        super().on_response_complete()

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _awaits_headers(self) -> bool:
        """Whether headers are due. Until a later request's first byte, uvicorn's timer applies."""
        return self._is_between_requests() and self.timeout_keep_alive_task is None

    def _schedule_check(self) -> None:
        self._check_timer = self.loop.call_later(
            self._header_timeout, self._check_timeout, self._awaits_headers(), self.cycle
        )

    def _check_timeout(self, awaited_headers: bool, last_cycle: object) -> None:
        if awaited_headers and self._awaits_headers() and self.cycle is last_cycle:
            self.close()
        else:
            self._schedule_check()

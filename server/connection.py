"""One client's connection: uvicorn's protocol, with bounds on its waiting and on its work."""

import asyncio
from typing import Any

from uvicorn.protocols.http.h11_impl import H11Protocol

MAX_HEAD_BYTES = 2**16
# h11 takes microseconds for each chunk of a body, however short, so asyncio's own reads of 256 KiB
# could hold the loop for half a second.
_READ_BYTES = 2**14


class Connection(H11Protocol, asyncio.BufferedProtocol):
    """Closes itself if a request's head never ends, where uvicorn would wait for ever.

    It stands on h11, because httptools puts no limit on the size of a head.
    """

    def __init__(self, head_seconds: float, **uvicorn_arguments: Any) -> None:
        super().__init__(**uvicorn_arguments)
        self._head_seconds = head_seconds
        self._answered_at = self.loop.time()

    @property
    def idle_since(self) -> float | None:
        """When it was opened or last answered, or None while a request is open."""
        return self._answered_at if self._is_between_requests() else None

    def hang_up(self) -> None:
        if self.cycle is None:
            self.transport.abort()  # nothing is left to send, and TLS would wait for a goodbye
        else:
            self.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)  # type: ignore[arg-type]
        self._check_later()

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
        self._answered_at = self.loop.time()
        super().on_response_complete()

    def _is_between_requests(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def _awaits_head(self) -> bool:
        """Between requests, uvicorn's own timer runs until the first byte of the next."""
        return self._is_between_requests() and self.timeout_keep_alive_task is None

    def _check_later(self) -> None:
        self._check_timer = self.loop.call_later(
            self._head_seconds, self._check, self._awaits_head(), self.cycle
        )

    def _check(self, awaited_head: bool, last_cycle: object) -> None:
        if awaited_head and self._awaits_head() and self.cycle is last_cycle:
            self.hang_up()
        else:
            self._check_later()

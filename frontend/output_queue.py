"""The bounded queue between the engine's output and one client. The engine never waits on it."""

import asyncio
from collections.abc import AsyncIterator

from ferrule.core.errors import FerruleError
from ferrule.frontend.delta import Delta


class SlowClientError(FerruleError):
    """A client left too much output unread."""


class OutputQueue:
    """Iterating gives all that is unread as one list, so a reader that lags writes less often."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._unread: list[Delta] = []
        self._is_complete = False
        self._error: FerruleError | None = None
        self._changed = asyncio.Event()

    def put(self, delta: Delta) -> None:
        """Raises `SlowClientError` when full."""
        if len(self._unread) >= self._capacity:
            raise SlowClientError(
                "the request was aborted because its output was not read (--max-unread-chunks)"
            )
        self._unread.append(delta)
        self._changed.set()

    def complete(self) -> None:
        self._is_complete = True
        self._changed.set()

    def fail(self, error: FerruleError) -> None:
        """The reader gets `error` next, in place of whatever is unread."""
        self._error = self._error or error
        self._unread = []
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        while True:
            if self._error is not None:
                raise self._error
            if self._unread:
                deltas, self._unread = self._unread, []
                yield deltas
            elif self._is_complete:
                return
            else:
                self._changed.clear()
                await self._changed.wait()

"""The bounded queue between an engine's output and one client. The engine never waits on it."""

import asyncio
from collections.abc import AsyncIterator
from typing import Generic, TypeVar

from ferrule.core.errors import FerruleError

_T = TypeVar("_T")


class SlowClientError(FerruleError):
    """A client left too much output unread."""


class OutputQueue(Generic[_T]):
    """Holds one request's unread outputs.

    Iterating yields all that is unread as one list, so a reader that lags writes less often.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._unread: list[_T] = []
        self._is_complete = False
        self._is_woken = False
        self._error: FerruleError | None = None
        self._changed = asyncio.Event()

    def put(self, output: _T) -> None:
        """Adds an output, or raises `SlowClientError` if the queue is full."""
        if len(self._unread) >= self._capacity:
            raise SlowClientError(
                "the request was aborted because its output was not read (--max-unread-chunks)"
            )
        self._unread.append(output)
        self._changed.set()

    def wake(self) -> None:
        """Makes the iteration yield now, even if the list is empty."""
        self._is_woken = True
        self._changed.set()

    def complete(self) -> None:
        """Ends the iteration once the unread outputs have been read."""
        self._is_complete = True
        self._changed.set()

    def fail(self, error: FerruleError) -> None:
        """Drops the unread outputs and makes the iteration raise `error`."""
        self._error = error
        self._unread = []
        self._changed.set()

    async def __aiter__(self) -> AsyncIterator[list[_T]]:
        while True:
            if self._error is not None:
                raise self._error
            if self._unread or self._is_woken:
                outputs, self._unread, self._is_woken = self._unread, [], False
                yield outputs
            elif self._is_complete:
                return
            else:
                self._changed.clear()
                await self._changed.wait()

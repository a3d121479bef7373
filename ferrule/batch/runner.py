"""Keeps the engine full with a bounded number of a batch's lines."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator

from ferrule.batch.request_line import RequestLine
from ferrule.frontend.dispatcher import QueueFullError


class BatchRunner:
    """Calls `handle` on lines, with up to `max_lines` and about `max_bytes` of bodies open at once.

    A line may hold many sequences, so the queue can fill before that. A line that raises
    `QueueFullError` then waits at the front, and fewer are let in until it fits. Each line that
    ends lets one more in again. Any other exception stops the run.
    """

    def __init__(
        self, handle: Callable[[RequestLine], Awaitable[None]], max_lines: int, max_bytes: int
    ) -> None:
        self._handle = handle
        self._max_lines = self._window = max_lines
        self._max_bytes = max_bytes
        self._num_running = self._num_bytes = 0
        self._refused: deque[RequestLine] = deque()
        self._line_ended = asyncio.Event()

    async def run(self, lines: Iterator[RequestLine]) -> None:
        """Returns once every line has been handled. Cancelling aborts those that are running."""
        try:
            async with asyncio.TaskGroup() as tasks:
                while True:
                    while self._num_running < self._window and (line := self._next_line(lines)):
                        self._num_running += 1
                        tasks.create_task(self._run_line(line))
                    if not self._num_running:
                        return
                    self._line_ended.clear()
                    await self._line_ended.wait()
        except ExceptionGroup as group:  # a full disk or a dead engine fails many lines alike
            raise group.exceptions[0] from None

    def _next_line(self, lines: Iterator[RequestLine]) -> RequestLine | None:
        if self._refused:
            return self._refused.popleft()
        if self._num_bytes >= self._max_bytes or (line := next(lines, None)) is None:
            return None
        self._num_bytes += len(line.body)
        return line

    async def _run_line(self, line: RequestLine) -> None:
        try:
            await self._handle(line)
        except QueueFullError:
            self._refused.append(line)
            self._window = max(1, (self._num_running - 1) * 3 // 4)
        else:
            self._num_bytes -= len(line.body)
            self._window = min(self._window + 1, self._max_lines)
        self._num_running -= 1
        self._line_ended.set()

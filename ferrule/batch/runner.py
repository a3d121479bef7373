"""Keeps the engine full with a bounded number of a batch's lines, and reports each as it ends."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterator
from http import HTTPStatus

from ferrule.batch.app_client import AppClient, Response
from ferrule.batch.request_line import LineError, RequestLine

Finish = Callable[[RequestLine, Response | None, LineError | None], None]
"""A callback that takes a line's outcome. Whatever it raises stops the run."""


class BatchRunner:
    """Sends lines to the application, up to `max_lines` and about `max_bytes` of bodies at once.

    A line may hold many sequences, so the queue can fill before that. A refused line then waits at
    the front, and fewer are let in until it fits. Each line that ends lets one more in again.
    """

    def __init__(self, client: AppClient, finish: Finish, max_lines: int, max_bytes: int) -> None:
        self._client = client
        self._finish = finish
        self._max_lines = self._window = max_lines
        self._max_bytes = max_bytes
        self._num_running = self._num_bytes = 0
        self._refused: deque[RequestLine] = deque()
        self._line_ended = asyncio.Event()

    async def run(self, lines: Iterator[RequestLine]) -> None:
        """Returns once every line has been reported. Cancelling aborts those that are running."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                while self._num_running < self._window and (line := self._next_line(lines)):
                    self._num_running += 1
                    tasks.create_task(self._run_line(line))
                if not self._num_running:
                    return
                self._line_ended.clear()
                await self._line_ended.wait()

    def _next_line(self, lines: Iterator[RequestLine]) -> RequestLine | None:
        if self._refused:
            return self._refused.popleft()
        if self._num_bytes >= self._max_bytes or (line := next(lines, None)) is None:
            return None
        self._num_bytes += len(line.body)
        return line

    async def _run_line(self, line: RequestLine) -> None:
        response, error = await self._send(line)
        self._num_running -= 1
        self._line_ended.set()
        if response is not None and response.status == HTTPStatus.TOO_MANY_REQUESTS:
            self._refused.append(line)
            self._window = max(1, self._num_running * 3 // 4)
        else:
            self._num_bytes -= len(line.body)
            self._window = min(self._window + 1, self._max_lines)
            self._finish(line, response, error)

    async def _send(self, line: RequestLine) -> tuple[Response | None, LineError | None]:
        if line.error is not None:
            return None, line.error
        if (route := self._client.find_route(line.path)) is None:
            known = ", ".join(self._client.paths)
            return None, LineError("invalid_url", f"url: {line.path!r:.200} is not one of {known}")
        response = await self._client.post(route, line.body)
        if response.status == HTTPStatus.SERVICE_UNAVAILABLE:  # another replica may be alive
            response = await self._client.post(route, line.body)
        return response, response.error()

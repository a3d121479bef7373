"""Accepts connections for as long as the process has file descriptors to spare.

asyncio's own server accepts until none is left. It then logs a traceback for each attempt, and
every request that opens a file fails.
"""

import asyncio
import heapq
import logging
import math
import resource
import socket
from contextlib import suppress
from typing import cast

import psutil
import uvicorn

from ferrule.server.connection import Connection

logger = logging.getLogger(__name__)

_SPARE_DESCRIPTORS = 16
_BATCH_SIZE = 64
"""The most connections that are accepted, or closed, at once."""
_RETRY_SECONDS = 0.05
_GRACE_SECONDS = 1
"""How long a connection must be idle before it is closed: it may be about to send a request."""
_QUIET_SECONDS = 60
"""The time without a shortage of file descriptors after which a new one is logged."""


class Acceptor:
    """Accepts a listener's connections in uvicorn's place, up to the limit on open files.

    At the limit, new clients wait in the backlog while idle connections are closed. `timeout` is
    the seconds allowed for a TLS handshake, and for a request's headers.
    """

    def __init__(self, listener: socket.socket, server: uvicorn.Server, timeout: float) -> None:
        self._listener = listener
        self._server = server
        self._timeout = timeout
        self._loop = asyncio.get_running_loop()
        self._connections = cast("set[Connection]", server.server_state.connections)
        self._opening: dict[asyncio.Task[None], float] = {}  # handshakes, with their start times
        self._reserved = psutil.Process().num_fds() + _SPARE_DESCRIPTORS
        self._last_shortage = -math.inf
        self._retry: asyncio.TimerHandle | None = None
        listener.setblocking(False)

    def start(self) -> None:
        self._loop.add_reader(self._listener, self._accept)

    def close(self) -> None:
        if self._retry is not None:
            self._retry.cancel()
        self._loop.remove_reader(self._listener)
        self._listener.close()
        for task in self._opening:
            task.cancel()

    def _accept(self) -> None:
        """Accepts a batch of connections. The event loop calls this only while a client waits."""
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        capacity = max(1, limit - self._reserved) if limit != resource.RLIM_INFINITY else math.inf
        room = capacity - len(self._connections) - len(self._opening)
        if room <= 0:
            self._close_idle_connections(f"the limit of {limit} open files (ulimit -n) is reached")
        for _ in range(int(min(room, _BATCH_SIZE))):
            try:
                client, _ = self._listener.accept()
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                self._close_idle_connections(f"a connection cannot be accepted ({error.strerror})")
                return
            task = self._loop.create_task(self._open(client))
            self._opening[task] = self._loop.time()
            task.add_done_callback(self._opening.pop)

    async def _open(self, client: socket.socket) -> None:
        config, state = self._server.config, self._server.server_state
        with suppress(OSError):  # a failed TLS handshake, which the client reports
            await self._loop.connect_accepted_socket(
                lambda: Connection(self._timeout, config=config, server_state=state, app_state={}),
                client,
                ssl=config.ssl,
                ssl_handshake_timeout=self._timeout if config.ssl else None,
            )

    def _close_idle_connections(self, cause: str) -> None:
        now = self._loop.time()
        if now - self._last_shortage > _QUIET_SECONDS:
            logger.warning("%s: idle connections are closed, and new ones wait for room", cause)
        self._last_shortage = now
        idle = [(since, task.cancel) for task, since in self._opening.items()] + [
            (since, connection.close)
            for connection in self._connections
            if (since := connection.idle_since) and not connection.transport.is_closing()
        ]
        for since, close in heapq.nsmallest(_BATCH_SIZE, idle, key=lambda pair: pair[0]):
            if now - since > _GRACE_SECONDS:
                close()
        self._loop.remove_reader(self._listener)
        self._retry = self._loop.call_later(_RETRY_SECONDS, self.start)

"""ZeroMQ sockets that carry messages between a parent and its children, here or on other nodes.

    ParentChannel  XPUB ── commands ──> SUB   ChildChannel, one for each child
                   PULL <── reports ─── PUSH

One send reaches every child, so Ctrl-C cannot leave a command sent to only some. The queues have
no bound, so a send never waits or drops a message.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from time import sleep
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import uuid4

import zmq
from zmq.utils.monitor import recv_monitor_message

from ferrule.distributed.codec import Message, decoder, encode

_T = TypeVar("_T")

_SUBSCRIPTION = b"\x01"
_SUBSCRIPTION_POLL_SECONDS = 0.005
_NEVER_MILLISECONDS = 2**29  # with -1, a send would block once the connection has broken


class Endpoints(NamedTuple):
    """The ZeroMQ addresses of a parent's two sockets."""

    commands: str
    reports: str


class _Channel(Generic[_T]):
    """One end of a channel. Any thread may send, but only one may receive and close.

    `linger` is the seconds that `close` may wait for unsent messages to leave.
    """

    def __init__(self, incoming: Any, inbox_type: int, outbox_type: int, linger: int) -> None:
        self._decode: Callable[[bytes], _T] = decoder(incoming)
        # Only the end of a context waits for unsent messages.
        self._context = zmq.Context() if linger else _shared_context(os.getpid())
        self._linger = linger
        self._lock = threading.RLock()  # a finalizer may close the channel in any thread
        self._sockets: list[zmq.Socket[bytes]] = []
        self.inbox, self._outbox = self._open(inbox_type), self._open(outbox_type)

    def send(self, message: Message) -> None:
        """Queues a message for the other end. Does nothing once the channel is closed."""
        self._send(self._outbox, encode(message))

    def receive(self, timeout: float | None = None) -> _T | None:
        """Returns the next message, or None if none comes within `timeout` seconds."""
        self.inbox.setsockopt(zmq.RCVTIMEO, -1 if timeout is None else int(1000 * timeout))
        try:
            return self._decode(self.inbox.recv())
        except zmq.Again:
            return None

    def close(self) -> None:
        with self._lock:
            for socket in self._sockets:
                socket.close(linger=1000 * self._linger if socket is self._outbox else 0)
        if self._linger:
            self._context.term()

    def _open(self, socket_type: int) -> zmq.Socket[bytes]:
        socket: zmq.Socket[bytes] = self._context.socket(socket_type)
        socket.hwm = socket.linger = 0
        self._sockets.append(socket)
        return socket

    def _send(self, socket: zmq.Socket[bytes], data: bytes) -> None:
        with self._lock:
            if not socket.closed:
                socket.send(data)


class ParentChannel(_Channel[_T]):
    """The end that broadcasts commands, and receives the reports of all children."""

    def __init__(self, report_type: Any, linger: int = 0) -> None:
        super().__init__(report_type, zmq.PULL, zmq.XPUB, linger)
        self._outbox.setsockopt(zmq.XPUB_VERBOSE, True)  # tells of each child that subscribes
        self._num_children = 0
        self._loopback = self._open(zmq.PUSH)
        self.inbox.bind(address := f"inproc://{uuid4()}")
        self._loopback.connect(address)

    def bind(self, endpoints: Endpoints) -> Endpoints:
        """Listens at more endpoints, and returns them with any wildcard port filled in."""
        for socket, address in zip((self._outbox, self.inbox), endpoints, strict=True):
            socket.ipv6 = _needs_ipv6(address)
            # Any domain turns ZMTP 1.0 off, which would take a port scanner's bytes for messages.
            socket.zap_domain = b"ferrule"
            socket.bind(address)
        return Endpoints(
            *(each.getsockopt_string(zmq.LAST_ENDPOINT) for each in (self._outbox, self.inbox))
        )

    def wait_for_children(self, count: int, should_stop: Callable[[], bool]) -> None:
        """Waits until `count` children have connected. A child misses what was sent before."""
        while self._num_children < count and not should_stop():
            with self._lock:
                if not self._outbox.closed and self._outbox.poll(0):
                    self._num_children += self._outbox.recv() == _SUBSCRIPTION
                    continue
            sleep(_SUBSCRIPTION_POLL_SECONDS)

    def post(self, message: Message) -> None:
        """Queues a message for this end's own `receive`, from any thread."""
        self._send(self._loopback, encode(message))


class ChildChannel(_Channel[_T]):
    """The end that receives commands and sends reports.

    Raises `ConnectionError` unless it reaches the parent within `timeout` seconds.
    """

    def __init__(
        self, command_type: Any, endpoints: Endpoints, timeout: float | None = None, linger: int = 0
    ) -> None:
        super().__init__(command_type, zmq.SUB, zmq.PUSH, linger)
        self.inbox.subscribe(b"")
        try:
            self.disconnected = self._connect(self.inbox, endpoints.commands, timeout)
            """A socket that becomes readable when the parent's end closes."""
            self._connect(self._outbox, endpoints.reports, timeout)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for socket in (self.inbox, self._outbox):
            socket.disable_monitor()  # libzmq would block on an event that nobody can read
        super().close()

    def _connect(
        self, socket: zmq.Socket[bytes], address: str, timeout: float | None
    ) -> zmq.Socket[bytes]:
        events = socket.get_monitor_socket(
            zmq.EVENT_CONNECTED | zmq.EVENT_CLOSED | zmq.EVENT_DISCONNECTED, f"inproc://{uuid4()}"
        )
        self._sockets.append(events)
        socket.ipv6 = _needs_ipv6(address)
        socket.reconnect_ivl = _NEVER_MILLISECONDS  # or messages could go missing unnoticed
        socket.connect(address)
        has_event = events.poll(None if timeout is None else int(1000 * timeout))
        if not has_event or recv_monitor_message(events)["event"] != zmq.EVENT_CONNECTED:
            raise ConnectionError(f"{address} cannot be reached")
        return events


@cache
def _shared_context(_pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """Returns one context for each process, apart from the default that a program may destroy.

    libzmq aborts the process if a new context runs out of file descriptors.
    """
    return zmq.Context()


def _needs_ipv6(address: str) -> bool:
    return address.startswith(("tcp://[", "tcp://*"))

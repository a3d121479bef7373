"""Messages between node 0 and one other node, through two queues in torch.distributed's store."""

import threading
from collections.abc import Callable
from contextlib import suppress
from enum import IntEnum
from queue import Empty, SimpleQueue
from time import monotonic

from ferrule.distributed.tensor_parallel.rendezvous import Session

FAREWELL_SECONDS = 2
_HEARTBEAT_SECONDS = 1
_MOST_SILENCE_SECONDS = 30
_PIECE_BYTES = 2**22  # the store drops a client that sends a value of over 8 MiB


class Kind(IntEnum):
    DATA = 0
    """A command for the ranks, or a report from one."""
    ASK_STATUS = 1
    FAREWELL = 2
    """The last message, which holds the reason if something went wrong."""
    PIECE = 3
    HEARTBEAT = 4


class Channel:
    """No caller ever waits for the network: only the channel's threads do, and they call back.

    A store's client serves one call at a time, and a pop waits, so each way has its own.
    """

    def __init__(
        self,
        session: Session,
        node: int,
        on_message: Callable[[Kind, bytes], None],
        on_lost: Callable[[str], None],
    ) -> None:
        down, up = f"to/{node}", f"from/{node}"
        self._inbox, self._outbox = (down, up) if session.config.node_rank else (up, down)
        self._popping, self._pushing = session.connect(), session.connect()
        self._silence_seconds = min(_MOST_SILENCE_SECONDS, session.config.step_timeout_seconds)
        self._on_message, self._on_lost = on_message, on_lost
        self._unsent: SimpleQueue[tuple[Kind, bytes] | None] = SimpleQueue()
        self._last_heard = monotonic()
        self.peer_is_gone = threading.Event()
        self._threads = [
            threading.Thread(target=work, name="node channel", daemon=True)
            for work in (self._push_all, self._pop_all, self._listen_for_silence)
        ]

    def start(self) -> None:
        self._last_heard = monotonic()
        for thread in self._threads:
            thread.start()

    def send(self, kind: Kind, payload: bytes = b"") -> None:
        self._unsent.put((kind, payload))

    def close(self) -> None:
        """Sends what is left. A thread that wakes inside torch while Python exits would abort."""
        self.peer_is_gone.set()
        self._unsent.put(None)
        deadline = monotonic() + FAREWELL_SECONDS
        for thread in self._threads:
            if thread.is_alive() and thread is not threading.current_thread():
                thread.join(max(0, deadline - monotonic()))

    def _push_all(self) -> None:
        with suppress(RuntimeError):  # the store is gone, which the other thread reports
            while (message := self._next_to_send()) is not None:
                kind, payload = message
                for start in range(0, len(payload) or 1, _PIECE_BYTES):
                    stop = start + _PIECE_BYTES
                    label = kind if stop >= len(payload) else Kind.PIECE
                    self._pushing.queue_push(self._outbox, bytes([label]) + payload[start:stop])
            self._pushing.queue_push(self._inbox, bytes([Kind.HEARTBEAT]))  # ends a waiting pop

    def _next_to_send(self) -> tuple[Kind, bytes] | None:
        try:
            return self._unsent.get(timeout=_HEARTBEAT_SECONDS)
        except Empty:
            return Kind.HEARTBEAT, b""

    def _pop_all(self) -> None:
        pieces = []
        while not self.peer_is_gone.is_set():
            try:
                data = self._popping.queue_pop(self._inbox)
            except RuntimeError:
                self._lose("the connection broke")
                return
            self._last_heard, kind = monotonic(), Kind(data[0])
            pieces.append(data[1:])
            if kind is Kind.FAREWELL:
                self.peer_is_gone.set()
            if kind not in (Kind.PIECE, Kind.HEARTBEAT):
                self._on_message(kind, b"".join(pieces))
            if kind is not Kind.PIECE:
                pieces.clear()

    def _listen_for_silence(self) -> None:
        """A machine that loses power or its cable closes no connection."""
        while not self.peer_is_gone.wait(_HEARTBEAT_SECONDS / 2):
            if monotonic() - self._last_heard > self._silence_seconds + _HEARTBEAT_SECONDS:
                self._lose(f"it has been silent for {self._silence_seconds:g} s")

    def _lose(self, how: str) -> None:
        if not self.peer_is_gone.is_set():
            self.peer_is_gone.set()
            self._on_lost(how)

"""The other machines of a group, as node 0 sees them."""

from collections.abc import Callable
from functools import partial
from time import monotonic

from ferrule.core.config import EngineConfig
from ferrule.core.errors import BackendError, FerruleError
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel.channel import FAREWELL_SECONDS, Channel, Kind
from ferrule.distributed.tensor_parallel.rendezvous import admit_nodes, host_store, new_session


class OtherNodes:
    """The callbacks come from other threads."""

    def __init__(
        self,
        config: EngineConfig,
        on_report: Callable[[bytes], None],
        on_failure: Callable[[FerruleError], None],
    ) -> None:
        self._config = config
        self._on_report, self._on_failure = on_report, on_failure
        self._channels: dict[int, Channel] = {}
        self._server = host_store(config)

    def gather(self, plugins: Plugins) -> str:
        """Waits for them all, and returns where the ranks meet."""
        session = new_session(self._config)
        for node in admit_nodes(session, plugins):
            take, lose = partial(self._take, node), partial(self._lose, node)
            self._channels[node] = channel = Channel(session, node, take, lose)
            channel.start()
        return session.ranks_url

    def send(self, command: bytes) -> None:
        self._tell_all(Kind.DATA, command)

    def ask_status(self) -> None:
        self._tell_all(Kind.ASK_STATUS, b"")

    def dismiss(self, reason: str | None) -> None:
        self._tell_all(Kind.FAREWELL, (reason or "").encode(errors="replace"))

    def await_farewells(self) -> None:
        deadline = monotonic() + FAREWELL_SECONDS
        for channel in list(self._channels.values()):
            channel.peer_is_gone.wait(max(0, deadline - monotonic()))

    def close(self) -> None:
        self.await_farewells()
        for channel in self._channels.values():
            channel.close()
        self._server = None  # frees the port

    def _tell_all(self, kind: Kind, payload: bytes) -> None:
        for channel in list(self._channels.values()):
            channel.send(kind, payload)

    def _take(self, node: int, kind: Kind, payload: bytes) -> None:
        if kind is Kind.DATA:
            self._on_report(payload)
        else:
            self._on_failure(BackendError(f"node {node} left: {payload.decode()}"))

    def _lose(self, node: int, how: str) -> None:
        self._on_failure(BackendError(f"node {node} is lost: {how}"))

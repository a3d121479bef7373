"""A node other than 0. It runs its ranks, and relays between them and node 0."""

import logging
import signal
import threading
from dataclasses import replace
from queue import SimpleQueue
from tempfile import TemporaryDirectory

from ferrule.core.config import EngineConfig
from ferrule.core.errors import BackendError
from ferrule.core.plugins import Plugins
from ferrule.distributed.launch import chosen_backend
from ferrule.distributed.tensor_parallel.channel import Channel, Kind
from ferrule.distributed.tensor_parallel.group import EXIT_SECONDS
from ferrule.distributed.tensor_parallel.placing import (
    assignments,
    first_placement,
    rank_environment,
)
from ferrule.distributed.tensor_parallel.processes import RankProcesses
from ferrule.distributed.tensor_parallel.rendezvous import Session, join

logger = logging.getLogger(__name__)


def follow(config: EngineConfig, plugins: Plugins, drain_seconds: float) -> None:
    """Returns when node 0 shuts down, and raises if the group ends in any other way.

    A job's SIGTERM reaches every node, so node 0 gets `drain_seconds` to finish its requests.
    """
    backend = chosen_backend(config, plugins)
    _ = backend.settings  # what node 0 refuses before it listens must not be waited for
    session = join(backend.config, plugins)
    with TemporaryDirectory(prefix="ferrule-ranks-", ignore_cleanup_errors=True) as folder:
        reason = _Follower(session).run(plugins, folder, drain_seconds)
    if reason:
        raise BackendError(reason)


class _Follower:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._endings: SimpleQueue[str] = SimpleQueue()  # reasons; an empty one is a clean end
        self._commands: SimpleQueue[bytes | None] = SimpleQueue()
        self._channel = Channel(session, session.config.node_rank, self._take, self._lose)
        self._ranks = RankProcesses(lambda report: self._channel.send(Kind.DATA, report))
        # A rank that does not read must not keep this node from hearing that all is over.
        self._sender = threading.Thread(target=self._send_all, name="rank commands", daemon=True)

    def run(self, plugins: Plugins, folder: str, drain_seconds: float) -> str:
        config, reason = self._session.config, "it was interrupted"
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, lambda *_: self._leave_after(drain_seconds))
        self._channel.start()
        try:
            first = replace(first_placement(config), rendezvous=self._session.ranks_url)
            tasks = assignments(config, plugins, first)
            self._ranks.start(tasks, folder, rank_environment(config, first))
            self._sender.start()
            numbers = ", ".join(str(task.placement.rank) for task in tasks)
            logger.info("node %d has joined, with rank %s", config.node_rank, numbers)
            reason = self._endings.get()
            return reason
        except Exception as error:
            reason = str(error)
            raise
        finally:
            self._channel.send(Kind.FAREWELL, reason.encode(errors="replace"))
            self._channel.close()
            self._commands.put(None)
            self._ranks.stop(0 if reason else EXIT_SECONDS)
            if self._sender.is_alive():
                self._sender.join()
            self._ranks.close()

    def _take(self, kind: Kind, payload: bytes) -> None:
        if kind is Kind.DATA:
            self._commands.put(payload)
        elif kind is Kind.ASK_STATUS:
            self._ranks.ask_status()
        else:
            self._endings.put(payload.decode())

    def _lose(self, how: str) -> None:
        self._endings.put(f"node 0 is lost: {how}")

    def _send_all(self) -> None:
        while (command := self._commands.get()) is not None:
            self._ranks.send(command)

    def _leave_after(self, seconds: float) -> None:
        timer = threading.Timer(seconds, self._endings.put, ["it was told to stop (SIGTERM)"])
        timer.daemon = True
        timer.start()

"""The engine's handle on all workers of one model: they reply together, or they end together."""

import logging
import os
import threading
from collections.abc import Callable
from math import inf
from queue import Empty, SimpleQueue
from time import monotonic, sleep
from typing import NoReturn
from uuid import uuid4

from ferrule.core.contract.backend import Backend
from ferrule.core.errors import BackendError, FerruleError
from ferrule.core.plugins import Plugins
from ferrule.distributed.channel import ParentChannel
from ferrule.distributed.child import KILL_TIMEOUT_SECONDS
from ferrule.distributed.codec import Exited, encodable
from ferrule.distributed.tensor_parallel import diagnosis, messages
from ferrule.distributed.tensor_parallel.local_workers import LocalWorkers

logger = logging.getLogger(__name__)

GRACE_SECONDS = 2
"""How long to wait for the workers' statuses, or for the cause of a failed collective."""
_STATUS_POLL_SECONDS = 0.02

OnFailure = Callable[[FerruleError], None]


class WorkerGroup:
    """Starts the workers, broadcasts one thread's commands to them, and collects their replies.

    A monitor thread reads all reports. At the first failure, or on `close`, it ends every worker
    and node. After a failure it then calls `on_failure`.
    """

    def __init__(
        self, backend: Backend, plugins: Plugins, on_failure: OnFailure | None, module: str
    ) -> None:
        self._config = backend.config
        self._on_failure = on_failure
        self._workers = LocalWorkers(backend, plugins)
        self._channel = ParentChannel[messages.Report | messages.Shutdown](
            messages.Report | messages.Shutdown, linger=GRACE_SECONDS * (self._config.nnodes > 1)
        )
        self._store: object = None  # serves for as long as it is referred to
        self._last_heard: dict[int, float] = {}  # by node
        self._replies: SimpleQueue[messages.Reply | None] = SimpleQueue()
        self._statuses: dict[int, messages.Status] = {}
        self._logged: set[str] = set()
        self._error: FerruleError | None = None
        self._stopped = threading.Event()
        self._pid = os.getpid()
        self._monitor = threading.Thread(target=self._run_monitor, name="workers", daemon=True)
        try:
            self.load_command = self._start(plugins, module)
        except BaseException as error:
            if self._monitor.ident is None:
                self._monitor.start()
            self.close(str(error) or "node 0 was interrupted")
            raise

    def broadcast(self, command: messages.Command) -> None:
        if self._error is not None:
            self._raise_error()
        self._channel.send(command)

    def collective_rpc(self, command: messages.Command, activity: str) -> list[messages.Reply]:
        """Runs a command on every worker, and returns the replies in order of rank.

        `activity` names the command in the error after a timeout.
        """
        step = command.step if isinstance(command, messages.Collect) else None
        option = "distributed_timeout_seconds" if step is None else "step_timeout_seconds"
        timeout = getattr(self._config, option)
        deadline = monotonic() + timeout
        if isinstance(command, messages.Load):
            self._channel.wait_for_children(
                len(self._workers.ranks) + self._config.nnodes - 1,
                lambda: self._error is not None or monotonic() > deadline,
            )
        self.broadcast(command)
        replies: dict[int, messages.Reply] = {}
        while len(replies) < self._config.tensor_parallel_size:
            try:
                reply = self._replies.get(timeout=max(0, deadline - monotonic()))
            except Empty:
                limit = f"{timeout:g} s (--{option.replace('_', '-')})"
                self.abort(f"{activity} took more than {limit}: {self._describe_hang()}")
            if reply is None:
                self._raise_error()
            if reply.step == step:  # else Ctrl-C interrupted the wait for it
                replies[reply.rank] = reply
        return [replies[rank] for rank in sorted(replies)]

    def abort(self, reason: str) -> NoReturn:
        """Ends the group and raises `reason`, or the failure that came before it."""
        self._channel.post(messages.Shutdown(encodable(reason)))
        self._raise_error()

    def close(self, reason: str | None = None) -> None:
        """Ends the group. With a `reason`, workers are killed and other nodes exit with it."""
        self._channel.post(messages.Shutdown(reason and encodable(reason)))
        # A finalizer can run in any thread, and in a fork, which has no monitor to wait for.
        if threading.current_thread() is not self._monitor and os.getpid() == self._pid:
            self._stopped.wait(KILL_TIMEOUT_SECONDS)
            self._workers.wait(KILL_TIMEOUT_SECONDS)

    def _start(self, plugins: Plugins, module: str) -> messages.Load:
        config = self._config
        if config.nnodes == 1:
            self._workers.start(self._channel, module)
            self._monitor.start()
            return self._workers.load_command()
        from ferrule.distributed.tensor_parallel import rendezvous  # imports torch

        self._store, session = rendezvous.host_store(config), f"ferrule-{uuid4().hex}"
        address = rendezvous.bind_channel(config, self._channel)
        self._workers.start(self._channel, module)
        self._monitor.start()  # nodes that come early need heartbeats while the rest are awaited
        for node in rendezvous.admit_nodes(config, plugins, session, address):
            self._last_heard[node] = monotonic()
        return self._workers.load_command(rendezvous.store_url(config, session))

    def _describe_hang(self) -> str:
        self._statuses.clear()
        deadline = monotonic() + GRACE_SECONDS
        while len(self._statuses) < self._config.tensor_parallel_size and monotonic() < deadline:
            sleep(_STATUS_POLL_SECONDS)
        return diagnosis.describe_hang(self._config, dict(self._statuses))

    def _raise_error(self) -> NoReturn:
        self._stopped.wait()  # reporting the error may get this process killed
        assert self._error is not None
        raise type(self._error)(str(self._error))  # a new one, or its traceback would grow

    def _run_monitor(self) -> None:
        failure: FerruleError | None = None
        try:
            reason = self._read_reports()
        except FerruleError as error:
            failure, reason = error, encodable(error)
        except Exception as error:  # an undecodable report must not leave the engine waiting
            reason = f"a worker's report could not be handled: {error!a}"
            failure = BackendError(reason)
        self._error = failure or BackendError(reason or "the engine is closed")
        try:
            self._replies.put(None)
            self._channel.send(messages.Shutdown(reason))
            self._workers.stop(is_clean=reason is None)
            self._channel.close()
            self._store = None
        finally:
            self._stopped.set()
        if failure and self._on_failure:
            self._on_failure(failure)

    def _read_reports(self) -> str | None:
        """Handles reports until `Shutdown`, and returns its reason. Raises the first failure."""
        failure, fail_at, next_heartbeat = None, inf, 0.0
        while (now := monotonic()) < fail_at:
            if self._last_heard and now >= next_heartbeat:
                next_heartbeat = now + messages.HEARTBEAT_SECONDS
                self._channel.send(messages.Heartbeat(0))
                for node, last_heard in list(self._last_heard.items()):
                    diagnosis.check_heartbeat(self._config, node, last_heard)
            match report := self._channel.receive(min(messages.HEARTBEAT_SECONDS, fail_at - now)):
                case messages.Reply():
                    self._replies.put(report)
                case messages.Status(rank):
                    self._statuses[rank] = report
                case messages.Heartbeat(node):
                    self._last_heard[node] = monotonic()
                case messages.Log(rank, level, text) if text not in self._logged:
                    self._logged.add(text)  # most of what one worker says, all do
                    logger.log(level, "%s: %s", diagnosis.rank_name(self._config, rank), text)
                case messages.Failed(in_collective=False):
                    failure, fail_at = report, now
                case messages.Failed() if failure is None:  # its cause may be on the way
                    failure, fail_at = report, monotonic() + GRACE_SECONDS
                case Exited(rank):
                    failure = messages.Failed(rank, f"its process {report.describe()}")
                    fail_at = now
                case messages.NodeLeft(node, reason):
                    raise BackendError(f"node {node} left: {reason}")
                case messages.Shutdown():
                    return report.reason
        assert failure is not None
        error = diagnosis.worker_error(self._config, failure)
        if failure.traceback:
            logger.error("%s\n%s", error, failure.traceback.rstrip())
        raise error

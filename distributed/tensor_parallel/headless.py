"""A headless node: any node but 0. It runs its workers, and relays between them and node 0."""

import logging
import signal
import threading
from contextlib import ExitStack, closing
from math import inf
from time import monotonic

import zmq

from ferrule.core.config import EngineConfig
from ferrule.core.errors import BackendError
from ferrule.core.plugins import Plugins
from ferrule.distributed.channel import ChildChannel, ParentChannel
from ferrule.distributed.codec import encodable
from ferrule.distributed.placement import create_backend
from ferrule.distributed.tensor_parallel import diagnosis, messages, rendezvous
from ferrule.distributed.tensor_parallel.local_workers import LocalWorkers

logger = logging.getLogger(__name__)

_LINGER_SECONDS = 1
_LAST_COMMAND_MILLISECONDS = 100


def run_headless(config: EngineConfig, plugins: Plugins, drain_seconds: float) -> None:
    """Runs this node until node 0 shuts down. Raises if the group ends in any other way.

    A job's SIGTERM reaches every node, so node 0 gets `drain_seconds` to finish its requests.
    """
    backend = create_backend(config, plugins)
    _ = backend.settings  # what node 0 refuses before it listens must not be waited for
    config, workers = backend.config, LocalWorkers(backend, plugins)
    with ExitStack() as stack:
        local = stack.enter_context(closing(ParentChannel[messages.Report](messages.Report)))
        stack.callback(workers.stop, is_clean=False)
        workers.start(local)
        deadline = monotonic() + config.distributed_timeout_seconds
        local.wait_for_children(
            len(workers.ranks),
            lambda: monotonic() > deadline or any(c.exited.is_set() for c in workers.children),
        )
        session, endpoints = rendezvous.join(config, plugins)
        timeout = diagnosis.heartbeat_timeout(config)
        try:
            head = ChildChannel[messages.Command](
                messages.Command, endpoints, timeout, _LINGER_SECONDS
            )
        except ConnectionError as error:
            raise BackendError(f"node 0 is lost: {error}") from None
        stack.callback(head.close)
        ranks = ", ".join(map(str, workers.ranks))
        logger.info("node %d has joined, with rank %s", config.node_rank, ranks)
        load = workers.load_command(rendezvous.store_url(config, session))
        try:
            reason = _relay(config, head, local, load, drain_seconds)
        except BaseException as error:
            why = encodable(error) or "it was interrupted"
            head.send(messages.NodeLeft(config.node_rank, why))
            raise
        if reason is not None:
            raise BackendError(reason)
        local.send(messages.Shutdown())
        workers.stop(is_clean=True)


def _relay(
    config: EngineConfig,
    head: ChildChannel[messages.Command],
    local: ParentChannel[messages.Report],
    load: messages.Load,
    drain_seconds: float,
) -> str | None:
    """Passes commands down and reports up until node 0 sends `Shutdown`, and returns its reason."""
    last_heard, next_heartbeat, leave_at = monotonic(), 0.0, inf

    def on_sigterm(*_: object) -> None:
        nonlocal leave_at
        leave_at = min(leave_at, monotonic() + drain_seconds)

    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, on_sigterm)
    poller = zmq.Poller()
    for socket in (head.inbox, head.disconnected, local.inbox):
        poller.register(socket, zmq.POLLIN)
    while monotonic() < leave_at:
        ready = dict(poller.poll(int(1000 * messages.HEARTBEAT_SECONDS)))
        if local.inbox in ready and (report := local.receive()):
            head.send(report)
        if head.inbox in ready:
            last_heard = monotonic()
            match command := head.receive():
                case messages.Shutdown(reason):
                    return reason
                case messages.Heartbeat() | None:
                    pass
                case _:
                    local.send(load if isinstance(command, messages.Load) else command)
        elif head.disconnected in ready and not head.inbox.poll(_LAST_COMMAND_MILLISECONDS):
            raise BackendError("node 0 is lost: the connection broke")
        if monotonic() >= next_heartbeat:
            next_heartbeat = monotonic() + messages.HEARTBEAT_SECONDS
            head.send(messages.Heartbeat(config.node_rank))
            diagnosis.check_heartbeat(config, 0, last_heard)
    raise BackendError("it was told to stop (SIGTERM)")

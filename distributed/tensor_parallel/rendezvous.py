"""How the nodes meet at torch.distributed's store, and are let in or refused.

Node 0 announces a fresh session; a node applies to it with its fingerprint, and gets a verdict.
torchrun's store outlives the processes that it restarts, so all else lies under the session's name.
A later version must keep these keys and their JSON to be able to refuse this one.
"""

import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from ipaddress import ip_address
from time import monotonic, sleep
from uuid import uuid4

from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ferrule.core.config import EngineConfig
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel.fingerprint import disagreement, fingerprint

logger = logging.getLogger(__name__)

_SESSION_KEY = "ferrule/session"
_POLL_SECONDS = 0.05
_REFUSAL_SECONDS = 1
_CONNECT_TIMEOUT, _CALL_TIMEOUT = timedelta(seconds=30), timedelta(minutes=10)


@dataclass(frozen=True, slots=True)
class Session:
    config: EngineConfig
    name: str

    def connect(self) -> Store:
        with _plain_errors(self.config):
            return PrefixStore(self.name, _connect(self.config))

    @property
    def ranks_url(self) -> str:
        """For `Placement.rendezvous`."""
        host, port = self.config.master_addr, self.config.master_port
        return f"tcp://{f'[{host}]' if ':' in host else host}:{port}/{self.name}/ranks"


def host_store(config: EngineConfig) -> Store | None:
    """It serves for as long as it is referred to. None if torchrun has one at that address."""
    agents = os.environ.get("TORCHELASTIC_USE_AGENT_STORE"), os.environ.get("MASTER_PORT")
    if agents == ("True", str(config.master_port)):
        return None
    try:
        listener = _listen(config.master_addr, config.master_port)
    except (OSError, UnicodeError) as error:
        raise ConfigError(
            f"node 0 cannot listen on {_address(config)}: {error}. "
            "Choose another --master-port or --master-addr"
        ) from None
    with _plain_errors(config):
        return TCPStore(
            config.master_addr,
            config.master_port,
            is_master=True,
            timeout=_CONNECT_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


def admit_nodes(session: Session, plugins: Plugins) -> Iterator[int]:
    """On node 0: each other node's number, as it is let in. One that is refused ends it all."""
    config, own = session.config, fingerprint(session.config, plugins)
    missing, deadline = set(range(1, config.nnodes)), _deadline(config)
    with _plain_errors(config):
        _connect(config).set(_SESSION_KEY, session.name)
        store = session.connect()
        while missing:
            absent = ", ".join(f"node {node}" for node in sorted(missing))
            logger.info("waiting for %s at %s", absent, _address(config))
            while not store.queue_len("applicants"):
                _pause(config, deadline, absent)
            applicant, node, theirs = json.loads(store.queue_pop("applicants"))
            twice = None if node in missing else f"two nodes have --node-rank {node}"
            refusal = disagreement(own, theirs, node) or twice
            store.set(f"verdict/{applicant}", refusal or "")
            if refusal:
                sleep(_REFUSAL_SECONDS)  # for the node to read it, before the store goes
                raise ConfigError(refusal)
            missing.remove(node)
            yield node


def join(config: EngineConfig, plugins: Plugins) -> Session:
    """On any other node: waits for node 0 to let it in."""
    applicant, deadline = uuid4().hex, _deadline(config)
    application = json.dumps([applicant, config.node_rank, fingerprint(config, plugins)])
    logger.info("node %d is waiting for node 0 at %s", config.node_rank, _address(config))
    while not _is_listening(config):
        _pause(config, deadline, "node 0")
    with _plain_errors(config):
        store, name = _connect(config), ""
        while not store.check([f"{name}/verdict/{applicant}"]):
            if store.check([_SESSION_KEY]) and (latest := store.get(_SESSION_KEY).decode()) != name:
                name = latest
                store.queue_push(f"{name}/applicants", application)
            _pause(config, deadline, "node 0")
        if refusal := store.get(f"{name}/verdict/{applicant}").decode():
            raise ConfigError(refusal)
    return Session(config, name)


def new_session(config: EngineConfig) -> Session:
    return Session(config, f"ferrule-{uuid4().hex}")


def _address(config: EngineConfig) -> str:
    return f"{config.master_addr}, port {config.master_port}"


def _connect(config: EngineConfig) -> Store:
    store = TCPStore(config.master_addr, config.master_port, timeout=_CONNECT_TIMEOUT)
    store.set_timeout(_CALL_TIMEOUT)
    return store


@contextmanager
def _plain_errors(config: EngineConfig) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise BackendError(f"the rendezvous at {_address(config)} failed: {cause}") from None


def _listen(host: str, port: int) -> socket.socket:
    """An address is taken at its word. A name may resolve to another here than on other nodes."""
    host = "127.0.0.1" if host == "localhost" else host
    with suppress(ValueError):
        family = socket.AF_INET6 if ip_address(host).version == 6 else socket.AF_INET
        return socket.create_server((host, port), family=family)
    socket.getaddrinfo(host, port)  # torch would retry a mistyped name until its timeout
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _is_listening(config: EngineConfig) -> bool:
    """torch would retry by itself, but with a stack trace for each attempt."""
    try:
        socket.create_connection((config.master_addr, config.master_port), timeout=2).close()
    except (OSError, UnicodeError):
        return False
    return True


def _deadline(config: EngineConfig) -> float:
    return monotonic() + config.distributed_timeout_seconds


def _pause(config: EngineConfig, deadline: float, absent: str) -> None:
    """The nodes poll, because Ctrl-C cannot end a wait inside the store."""
    if monotonic() > deadline:
        raise BackendError(
            f"{absent} did not come to {_address(config)} within "
            f"{config.distributed_timeout_seconds:g} s (--distributed-timeout-seconds)"
        )
    sleep(_POLL_SECONDS)

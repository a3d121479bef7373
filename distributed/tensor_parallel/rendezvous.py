"""The rendezvous: nodes meet at torch.distributed's store, and node 0 admits or refuses each.

Node 0 announces a fresh session; a node applies to it with its fingerprint, and gets a verdict.
torchrun's store outlives the processes that it restarts, so all other keys are under the session's
name. A later version must keep these keys and their JSON to be able to refuse this one.
"""

import json
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from ipaddress import ip_address
from time import monotonic, sleep
from typing import Any
from uuid import uuid4

import zmq
from torch.distributed import PrefixStore, Store, TCPStore  # type: ignore[attr-defined]

from ferrule.core.config import EngineConfig
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins
from ferrule.distributed.channel import Endpoints, ParentChannel
from ferrule.distributed.tensor_parallel.fingerprint import find_mismatch, fingerprint
from ferrule.distributed.tensor_parallel.network import reachable_address, tcp_url

logger = logging.getLogger(__name__)

_SESSION_KEY = "ferrule/session"
_POLL_SECONDS = 0.05
_REFUSAL_SECONDS = 1
_STORE_TIMEOUT = timedelta(seconds=30)


def host_store(config: EngineConfig) -> Store | None:
    """Starts the store on node 0, unless torchrun hosts one there. It serves until dropped."""
    agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE"), os.environ.get("MASTER_PORT")
    if agent_store == ("True", str(config.master_port)):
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
            timeout=_STORE_TIMEOUT,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )


def bind_channel(config: EngineConfig, channel: ParentChannel[Any]) -> tuple[str | None, list[str]]:
    """Opens node 0's channel to the network. Returns its IP address, if known, and its ports."""
    host = reachable_address(config.master_addr)
    address = tcp_url(host or "*", "*")
    try:
        bound = channel.bind(Endpoints(address, address))
    except zmq.ZMQError as error:
        raise ConfigError(f"node 0 cannot listen: {error}. Choose another --master-addr") from None
    return host, [endpoint.rpartition(":")[2] for endpoint in bound]


def admit_nodes(
    config: EngineConfig, plugins: Plugins, session: str, channel_address: object
) -> Iterator[int]:
    """Yields the rank of each node that node 0 admits, and raises at the first that it refuses.

    `channel_address` is what `bind_channel` returned.
    """
    own = fingerprint(config, plugins)
    missing, deadline = set(range(1, config.nnodes)), _deadline(config)
    with _plain_errors(config):
        root = _connect(config)
        store = PrefixStore(session, root)
        store.set("channel", json.dumps(channel_address))
        root.set(_SESSION_KEY, session)
        while missing:
            absent = ", ".join(f"node {node}" for node in sorted(missing))
            logger.info("waiting for %s at %s", absent, _address(config))
            while not store.queue_len("applicants"):
                _wait_or_raise(config, deadline, absent)
            applicant, node, theirs = json.loads(store.queue_pop("applicants"))
            duplicate = None if node in missing else f"two nodes have --node-rank {node}"
            refusal = find_mismatch(own, theirs, node) or duplicate
            store.set(f"verdict/{applicant}", refusal or "")
            if refusal:
                sleep(_REFUSAL_SECONDS)  # for the node to read it, before the store goes
                raise ConfigError(refusal)
            missing.remove(node)
            yield node


def join(config: EngineConfig, plugins: Plugins) -> tuple[str, Endpoints]:
    """Waits for node 0 to admit this node. Returns the session and node 0's channel."""
    applicant, deadline = uuid4().hex, _deadline(config)
    application = json.dumps([applicant, config.node_rank, fingerprint(config, plugins)])
    logger.info("node %d is waiting for node 0 at %s", config.node_rank, _address(config))
    while not (store_host := _find_store(config)):
        _wait_or_raise(config, deadline, "node 0")
    with _plain_errors(config):
        store, session = _connect(config), ""
        while not store.check([f"{session}/verdict/{applicant}"]):
            latest = store.get(_SESSION_KEY).decode() if store.check([_SESSION_KEY]) else ""
            if latest != session:
                session = latest
                store.queue_push(f"{session}/applicants", application)
            _wait_or_raise(config, deadline, "node 0")
        if refusal := store.get(f"{session}/verdict/{applicant}").decode():
            raise ConfigError(refusal)
        host, ports = json.loads(store.get(f"{session}/channel"))
    return session, Endpoints(*(tcp_url(host or store_host, port) for port in ports))


def store_url(config: EngineConfig, session: str) -> str:
    """Returns the `Placement.rendezvous` of a session's workers."""
    return f"{tcp_url(config.master_addr, config.master_port)}/{session}/ranks"


def _address(config: EngineConfig) -> str:
    return f"{config.master_addr}, port {config.master_port}"


def _connect(config: EngineConfig) -> Store:
    return TCPStore(config.master_addr, config.master_port, timeout=_STORE_TIMEOUT)


@contextmanager
def _plain_errors(config: EngineConfig) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise BackendError(f"the rendezvous at {_address(config)} failed: {cause}") from None


def _listen(host: str, port: int) -> socket.socket:
    """Listens on an IP address, or on all for a name, which other nodes may resolve otherwise."""
    host = "127.0.0.1" if host == "localhost" else host
    with suppress(ValueError):
        family = socket.AF_INET6 if ip_address(host).version == 6 else socket.AF_INET
        return socket.create_server((host, port), family=family)
    socket.getaddrinfo(host, port)  # torch would retry a mistyped name until its timeout
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("", port))


def _find_store(config: EngineConfig) -> str | None:
    """Returns the store's IP address once it listens. torch's own retries print stack traces."""
    try:
        with socket.create_connection((config.master_addr, config.master_port), 2) as probe:
            return str(probe.getpeername()[0])
    except (OSError, UnicodeError):
        return None


def _deadline(config: EngineConfig) -> float:
    return monotonic() + config.distributed_timeout_seconds


def _wait_or_raise(config: EngineConfig, deadline: float, absent: str) -> None:
    """Sleeps between polls, or raises at the deadline. Ctrl-C cannot end a wait in the store."""
    if monotonic() > deadline:
        raise BackendError(
            f"{absent} did not come to {_address(config)} within "
            f"{config.distributed_timeout_seconds:g} s (--distributed-timeout-seconds)"
        )
    sleep(_POLL_SECONDS)

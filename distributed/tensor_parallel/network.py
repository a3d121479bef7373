"""Chooses the network interface on which a node's workers and sockets listen."""

import logging
import os
import socket
from ipaddress import ip_address

import psutil

from ferrule.core.config import EngineOptions

logger = logging.getLogger(__name__)


def with_interfaces(env: dict[str, str], options: EngineOptions) -> dict[str, str]:
    """Returns a worker's environment with the interfaces for gloo and NCCL added."""
    if options.nnodes == 1:  # left alone, both libraries would listen on the network
        loopback = _interface_towards("127.0.0.1") or "lo"
        return env | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    # gloo would take the address of the host's name, which is often one that no peer can reach.
    if "GLOO_SOCKET_IFNAME" in env or not (interface := _interface_towards(options.master_addr)):
        return env
    if reachable_address(options.master_addr) is None:
        logger.warning(
            "--master-addr %s is a loopback address here, which other machines cannot reach: "
            "give an IP address, or set GLOO_SOCKET_IFNAME",
            options.master_addr,
        )
    return env | {"GLOO_SOCKET_IFNAME": interface}


def reachable_address(master_addr: str) -> str | None:
    """Returns the IP address at which other nodes can reach this one, if it can be told.

    That is its address on the route to node 0. Loopback counts only if all nodes are on this
    machine: a host's name may lead there only here, and so may torchrun's `localhost`.
    """
    address = _address_towards(master_addr)
    num_torchruns = os.environ.get("GROUP_WORLD_SIZE", "1")
    is_one_machine = master_addr.startswith(("localhost", "127.", "::1")) and num_torchruns == "1"
    return address if address and (is_one_machine or not ip_address(address).is_loopback) else None


def tcp_url(host: str, port: object) -> str:
    return f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"


def _address_towards(host: str) -> str | None:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # only looks up the route: no packet is sent
            return str(probe.getsockname()[0])
    except (OSError, UnicodeError):
        return None


def _interface_towards(host: str) -> str | None:
    own = _address_towards(host)
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            return interface
    return None

"""Which ranks run on this machine, on which devices, and in what environment."""

import logging
import os
import socket
import sys
from dataclasses import replace
from ipaddress import ip_address

import psutil

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.contract.collectives import Placement
from ferrule.core.errors import ConfigError
from ferrule.core.host import usable_cores
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel.messages import Assignment
from ferrule.distributed.tensor_parallel.plugin_set import plugin_sources

logger = logging.getLogger(__name__)

_TORCHRUN_VARIABLES = {
    "nnodes": "WORLD_SIZE",
    "node_rank": "RANK",
    "master_addr": "MASTER_ADDR",
    "master_port": "MASTER_PORT",
}
_DIAGNOSIS_SECONDS = 30


def is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def with_torchrun_settings(options: EngineOptions) -> EngineOptions:
    """Each of torchrun's processes is a node, with one rank unless the size says otherwise."""
    if not is_under_torchrun():
        return options
    found: dict[str, object] = {}
    for name, variable in _TORCHRUN_VARIABLES.items():
        found[name] = value = os.environ[variable]
        if name in options.model_fields_set and str(getattr(options, name)) != value:
            flag = "--" + name.replace("_", "-")
            raise ConfigError(f"{flag}: torchrun has set {variable}={value}; leave the flag out")
    if "tensor_parallel_size" not in options.model_fields_set:
        found["tensor_parallel_size"] = found["nnodes"]
    return options.model_copy(update=found)


def first_placement(options: EngineOptions, replica: int = 0) -> Placement:
    """Of an engine's first worker here. Replicas, or torchrun's processes, take devices in turn."""
    workers = options.tensor_parallel_size // options.nnodes
    index, count = replica, options.data_parallel_size
    if options.nnodes > 1 and is_under_torchrun():
        index, count = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    longest_wait = max(options.distributed_timeout_seconds, options.step_timeout_seconds)
    return Placement(
        rank=options.node_rank * workers,
        size=options.tensor_parallel_size,
        local_rank=index * workers,
        local_size=count * workers,
        timeout_seconds=longest_wait + _DIAGNOSIS_SECONDS,
    )


def assignments(config: EngineConfig, plugins: Plugins, first: Placement) -> list[Assignment]:
    text, sources = config.model_dump_json(), plugin_sources(plugins)
    return [
        Assignment(
            text, replace(first, rank=first.rank + i, local_rank=first.local_rank + i), sources
        )
        for i in range(config.tensor_parallel_size // config.nnodes)
    ]


def shared_cores_environment(local_size: int) -> dict[str, str]:
    """OpenMP's idle threads spin, so each worker's libraries get only its share of the cores."""
    return {"OMP_NUM_THREADS": str(max(1, usable_cores() // local_size))} | dict(os.environ)


def rank_environment(options: EngineOptions, first: Placement) -> dict[str, str]:
    environment = shared_cores_environment(first.local_size)
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    if options.nnodes == 1:  # left alone, both libraries would listen on the network
        loopback = _interface_towards("127.0.0.1") or "lo"
        return environment | {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    # gloo would take the address of the host's name, which is often one that no peer can reach.
    if interface := _interface_towards(options.master_addr):
        is_local = interface == _interface_towards("127.0.0.1")
        is_meant = options.master_addr.startswith(("localhost", "127.", "::1"))
        if is_local and not is_meant and "GLOO_SOCKET_IFNAME" not in environment:
            logger.warning(
                "--master-addr %s is a loopback address here, which other machines cannot reach: "
                "give an IP address, or set GLOO_SOCKET_IFNAME",
                options.master_addr,
            )
        environment.setdefault("GLOO_SOCKET_IFNAME", interface)
    return environment


def _interface_towards(host: str) -> str | None:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)  # only looks up the route: no packet is sent
            own = ip_address(probe.getsockname()[0])
    except OSError:
        return None
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.family == family and ip_address(each.address) == own for each in addresses):
            return interface
    return None

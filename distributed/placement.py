"""Decides which workers run on this node, on which devices, and with how many threads."""

import os

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.collectives import Placement
from ferrule.core.errors import ConfigError
from ferrule.core.host import usable_cores
from ferrule.core.plugins import Plugins

_TORCHRUN_VARIABLES = {
    "nnodes": "WORLD_SIZE",
    "node_rank": "RANK",
    "master_addr": "MASTER_ADDR",
    "master_port": "MASTER_PORT",
}
_TIMEOUT_MARGIN_SECONDS = 30  # so that the engine times out before the collectives, and says why


def with_torchrun_settings(options: EngineOptions) -> EngineOptions:
    """Returns the options with torchrun's environment variables applied, if it set any.

    Each of torchrun's processes is a node, with one rank unless the size says otherwise.
    """
    if not _is_under_torchrun():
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
    """Returns the placement of an engine's first worker on this node.

    Replicas, or torchrun's processes, take the node's devices in turn.
    """
    workers = options.tensor_parallel_size // options.nnodes
    index, count = replica, options.data_parallel_size
    if options.nnodes > 1 and _is_under_torchrun():
        index, count = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    longest_wait = max(options.distributed_timeout_seconds, options.step_timeout_seconds)
    return Placement(
        rank=options.node_rank * workers,
        size=options.tensor_parallel_size,
        local_rank=index * workers,
        local_size=count * workers,
        timeout_seconds=longest_wait + _TIMEOUT_MARGIN_SECONDS,
    )


def create_backend(config: EngineConfig, plugins: Plugins, replica: int = 0) -> Backend:
    """Creates the configured backend, placed as the engine's first worker on this node."""
    backend_class = plugins.choose_backend(config.device)
    if config.tensor_parallel_size > 1:  # or each worker would resolve "auto" for itself
        config = config.model_copy(update={"device": backend_class.name})
    backend = backend_class(config)
    backend.placement = first_placement(config, replica)
    return backend


def env_with_thread_limit(local_size: int) -> dict[str, str]:
    """Returns an environment that divides the cores among workers, since idle threads spin."""
    return {"OMP_NUM_THREADS": str(max(1, usable_cores() // local_size))} | dict(os.environ)


def _is_under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1

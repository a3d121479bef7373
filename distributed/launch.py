"""Starts an engine, with its model in this process or split across ranks."""

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.contract.backend import Backend
from ferrule.core.engine import Engine
from ferrule.core.errors import ConfigError
from ferrule.core.plugins import Plugins
from ferrule.core.startup import initialize_engine
from ferrule.distributed.tensor_parallel.executor import TensorParallelExecutor
from ferrule.distributed.tensor_parallel.group import OnFailure, RankGroup
from ferrule.distributed.tensor_parallel.placing import first_placement


def launch_engine(
    config: EngineConfig,
    plugins: Plugins | None = None,
    *,
    replica: int | None = None,
    on_failure: OnFailure | None = None,
) -> Engine:
    """`on_failure` hears of a rank that fails, at once and from another thread."""
    if replica is None:
        check_single_engine(config)
    plugins = plugins or Plugins.discover()
    backend = chosen_backend(config, plugins)
    backend.placement = first = first_placement(config, replica or 0)
    if first.size == 1:
        return initialize_engine(
            backend, lambda: backend.create_executor(plugins, first.local_rank)
        )
    group = RankGroup(backend.config, on_failure)
    return initialize_engine(backend, lambda: TensorParallelExecutor(group.start(plugins, first)))


def check_single_engine(options: EngineOptions) -> None:
    """For callers that drive one engine themselves."""
    if options.data_parallel_size > 1:
        raise ConfigError("--data-parallel-size: replicas need `ferrule serve` or `AsyncLLM`")
    check_leads(options)


def check_leads(options: EngineOptions) -> None:
    if options.node_rank:
        raise ConfigError("--node-rank: only node 0 takes requests; run `ferrule serve` on others")


def chosen_backend(config: EngineConfig, plugins: Plugins) -> Backend:
    backend_class = plugins.choose_backend(config.device)
    if config.tensor_parallel_size > 1:  # or each rank would settle "auto" for itself
        config = config.model_copy(update={"device": backend_class.name})
    return backend_class(config)

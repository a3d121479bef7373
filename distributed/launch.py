"""Starts an engine, with its model in this process or sharded across worker processes."""

from collections.abc import Callable

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.engine import Engine
from ferrule.core.errors import ConfigError, FerruleError
from ferrule.core.plugins import Plugins
from ferrule.core.startup import initialize_engine
from ferrule.distributed.placement import create_backend


def launch_engine(
    config: EngineConfig,
    plugins: Plugins | None = None,
    *,
    replica: int | None = None,
    on_failure: Callable[[FerruleError], None] | None = None,
) -> Engine:
    """Starts an engine of any tensor-parallel size.

    If a worker fails, `on_failure` is called at once from another thread, even between steps.
    """
    if replica is None:
        check_single_engine(config)
    plugins = plugins or Plugins.discover()
    backend = create_backend(config, plugins, replica or 0)
    if config.tensor_parallel_size == 1:
        local_rank = backend.placement.local_rank
        return initialize_engine(backend, lambda: backend.create_executor(plugins, local_rank))
    from ferrule.distributed.tensor_parallel.executor import TensorParallelExecutor  # imports zmq

    return initialize_engine(backend, lambda: TensorParallelExecutor(backend, plugins, on_failure))


def check_single_engine(options: EngineOptions) -> None:
    """Refuses options that a caller who drives one engine in its own process cannot honour."""
    if options.data_parallel_size > 1:
        raise ConfigError("--data-parallel-size: replicas need `ferrule serve` or `AsyncLLM`")
    check_head_node(options)


def check_head_node(options: EngineOptions) -> None:
    if options.node_rank:
        raise ConfigError("--node-rank: only node 0 takes requests; run `ferrule serve` on others")

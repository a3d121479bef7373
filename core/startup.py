"""Starts an engine: chooses the backend, loads the model, sizes the KV cache and warms up."""

import logging
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from ferrule.core.config import EngineConfig, caches_prefixes
from ferrule.core.contract.backend import Backend, Settings
from ferrule.core.contract.executor import Executor, MemoryPlan
from ferrule.core.engine import Engine
from ferrule.core.errors import ConfigError
from ferrule.core.plugins import Plugins

logger = logging.getLogger(__name__)


def start_engine(config: EngineConfig, plugins: Plugins | None = None) -> Engine:
    """Starts an engine in this process. A problem that the user can fix is a `FerruleError`."""
    if config.tensor_parallel_size * config.data_parallel_size > 1:
        raise ConfigError("an engine with several workers is started by `launch_engine`")
    plugins = plugins or Plugins.discover()
    backend = plugins.choose_backend(config.device)(config)
    return initialize_engine(backend, lambda: backend.create_executor(plugins, rank=0))


def initialize_engine(backend: Backend, create_executor: Callable[[], Executor]) -> Engine:
    """Creates the executor, takes it through start-up, and returns an engine that drives it.

    The executor is created only once the config is known to fit the backend.
    """
    began, config, settings = perf_counter(), backend.config, backend.settings
    executor = create_executor()
    try:
        executor.load()
        memory = executor.plan_memory()
        settings = replace(settings, max_model_len=_fit_max_model_len(config, settings, memory))
        executor.allocate(memory.num_blocks, settings.max_model_len)
        executor.warm_up()
        _log_summary(config, settings, memory, executor)
        logger.info("engine started in %.1f s", perf_counter() - began)
        return Engine(config, settings, executor, memory.num_blocks, memory.layout)
    except BaseException:
        executor.close()
        raise


def _log_summary(
    config: EngineConfig, settings: Settings, memory: MemoryPlan, executor: Executor
) -> None:
    limits = settings.limits
    report = {
        "model": f"{config.model} ({config.spec.architecture}), task {config.spec.task}, "
        f"context {settings.max_model_len} tokens",
        **executor.describe(),
        "memory": memory.describe(settings.block_size),
        "steps": f"up to {limits.max_tokens} tokens of {limits.capacity} sequences, "
        f"overlap {'on' if settings.overlap else 'off'}, "
        f"prefix caching {'on' if caches_prefixes(config) else 'off'}",
    }
    for topic, line in report.items():
        logger.info("%s: %s", topic, line)


def _fit_max_model_len(config: EngineConfig, settings: Settings, memory: MemoryPlan) -> int:
    step_tokens = settings.limits.max_tokens
    pool_tokens = memory.layout.max_length(memory.num_blocks, settings.block_size, step_tokens)
    wanted = settings.max_model_len
    if pool_tokens >= wanted or not config.spec.keeps_kv:
        return wanted
    if config.max_model_len is None and pool_tokens >= 2:
        logger.warning(
            "max model length lowered from %d to %d tokens, all that the KV pool holds",
            wanted,
            pool_tokens,
        )
        return pool_tokens
    raise ConfigError(
        f"the KV pool is too small: it holds {pool_tokens} tokens, and one sequence may need "
        f"{wanted} ({memory.describe(settings.block_size)}). Lower --max-model-len, or raise "
        "--num-kv-blocks, --kv-cache-memory-bytes or --gpu-memory-utilization"
    )

"""From a config to a running engine: choose a backend, load, size the pool, warm up."""

import logging
from collections.abc import Callable
from dataclasses import replace
from time import perf_counter

from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Backend, Settings
from ferrule.core.contract.executor import Executor, MemoryPlan
from ferrule.core.engine import Engine
from ferrule.core.errors import ConfigError
from ferrule.core.plugins import Plugins

logger = logging.getLogger(__name__)


def start_engine(config: EngineConfig, plugins: Plugins | None = None) -> Engine:
    """Start an engine in this process. What the user can mend is raised as a `FerruleError`."""
    if config.tensor_parallel_size * config.data_parallel_size > 1:
        raise ConfigError("an engine with several workers is started by `launch_engine`")
    plugins = plugins or Plugins.discover()
    backend = plugins.choose_backend(config.device)(config)
    return initialize_engine(backend, lambda: backend.create_executor(plugins, rank=0))


def initialize_engine(backend: Backend, create_executor: Callable[[], Executor]) -> Engine:
    """The executor is made only once the config is known to fit the backend."""
    began, config, settings = perf_counter(), backend.config, backend.settings
    executor = create_executor()
    try:
        executor.load()
        memory = executor.plan_memory()
        settings = replace(settings, max_model_len=_length_that_fits(config, settings, memory))
        executor.allocate(memory.num_blocks, settings.max_model_len)
        executor.warm_up()
        _log_report(config, settings, memory, executor)
        logger.info("engine started in %.1f s", perf_counter() - began)
        return Engine(config, settings, executor, memory.num_blocks)
    except BaseException:
        executor.close()
        raise


def _log_report(
    config: EngineConfig, settings: Settings, memory: MemoryPlan, executor: Executor
) -> None:
    limits = settings.limits
    caches = config.enable_prefix_caching and not config.spec.needs_whole_prompts
    report = {
        "model": f"{config.model} ({config.spec.architecture}), task {config.spec.task}, "
        f"context {settings.max_model_len} tokens",
        **executor.describe(),
        "memory": memory.describe(settings.block_size),
        "steps": f"up to {limits.max_tokens} tokens of {limits.capacity} sequences, "
        f"overlap {'on' if settings.overlap else 'off'}, "
        f"prefix caching {'on' if caches else 'off'}",
    }
    for topic, line in report.items():
        logger.info("%s: %s", topic, line)


def _length_that_fits(config: EngineConfig, settings: Settings, memory: MemoryPlan) -> int:
    pool_tokens = memory.num_blocks * settings.block_size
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

"""Sizes the KV cache, and explains out-of-memory errors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ferrule.backends.runner.buckets import full_table_width
from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Backend, Settings
from ferrule.core.contract.device import Device, MemoryReading
from ferrule.core.errors import ConfigError

logger = logging.getLogger(__name__)

_MAX_HOST_CACHE_BYTES = 4 * 2**30


def max_num_blocks(settings: Settings) -> int:
    """Returns the most blocks that int32 KV slots can address, less a backend's scratch block."""
    return 2**31 // settings.block_size - 1


def requested_blocks(
    config: EngineConfig,
    settings: Settings,
    reading: MemoryReading,
    reserved: int,
    bytes_per_block: int,
) -> int | None:
    """Returns the number of blocks that the user asked for, if any, having checked that it fits."""
    if config.num_kv_blocks is not None:
        flag, blocks = "--num-kv-blocks", config.num_kv_blocks
    elif config.kv_cache_memory_bytes is not None:
        flag = "--kv-cache-memory-bytes"
        blocks = max(0, config.kv_cache_memory_bytes - reserved) // bytes_per_block
    else:
        return None
    needed = reserved + blocks * bytes_per_block
    if needed > reading.total:  # lazily mapped memory would fail only under load
        raise ConfigError(
            f"{flag}: a KV pool of {needed / 2**30:,.1f} GiB does not fit the "
            f"device's {reading.total / 2**30:,.1f} GiB"
        )
    if blocks > max_num_blocks(settings):
        raise ConfigError(
            f"{flag}: {blocks} blocks is over the limit of {max_num_blocks(settings)}"
        )
    return blocks


def host_blocks(
    backend: Backend, reading: MemoryReading, reserved: int, bytes_per_block: int, is_fixed: bool
) -> int:
    """Returns the default number of blocks in host memory, which other programs also need.

    If `is_fixed`, it does not depend on what those hold.
    """
    by_free = _host_share(backend, reading.free // 2, reserved, bytes_per_block)
    if not is_fixed:
        return by_free
    fixed = _host_share(backend, _round_down(reading.total, bits=4) // 4, reserved, bytes_per_block)
    # This engine's ranks allocate together. Other replicas may have done so already.
    free = reading.free // (backend.config.tensor_parallel_size // backend.config.nnodes)
    return (
        fixed if _fits(backend, reserved + fixed * bytes_per_block, free) else min(fixed, by_free)
    )


def device_blocks(
    backend: Backend, reading: MemoryReading, reserved: int, bytes_per_block: int, is_fixed: bool
) -> int:
    """Returns the number of blocks that fill a device's own memory, but for `reserved` bytes.

    If `is_fixed`, it does not depend on what other processes hold.
    """

    def blocks_in(num_bytes: int) -> int:
        return max(0, num_bytes // bytes_per_block - 1)  # one is kept as scratch for padding

    utilization = backend.config.gpu_memory_utilization
    by_free = blocks_in(spare_bytes(reading, utilization) - reserved)
    if not is_fixed:
        return by_free
    # Rounding hides most of any jitter in the allocator's own count of `held`.
    fixed = blocks_in(_round_down(fixed_spare_bytes(reading, utilization) - reserved, bits=8))
    free = reading.free - reserved - bytes_per_block
    return fixed if _fits(backend, fixed * bytes_per_block, free) else min(fixed, by_free)


def spare_bytes(reading: MemoryReading, utilization: float) -> int:
    """Returns the bytes that the engine may still take under `--gpu-memory-utilization`.

    If other processes hold too much for that, the fraction applies to the free memory.
    """
    taken = reading.held + reading.overhead
    return int(min(utilization * reading.total - taken, utilization * reading.free))


def fixed_spare_bytes(reading: MemoryReading, utilization: float) -> int:
    """Returns the bytes that the engine may still take, whatever other processes hold.

    `overhead` is left out as well, since a device can only infer it from its free memory.
    """
    return int(utilization * _round_down(reading.total, bits=6)) - reading.held


def _host_share(
    backend: Backend, all_workers_bytes: int, reserved: int, bytes_per_block: int
) -> int:
    full_batch = backend.settings.limits.capacity * full_table_width(backend.settings)
    share = min(_MAX_HOST_CACHE_BYTES, all_workers_bytes // backend.placement.local_size)
    return min(full_batch, max(0, share - reserved) // bytes_per_block)


def _fits(backend: Backend, pool_bytes: int, free_bytes: int) -> bool:
    """Whether a fixed pool fits now. It raises if a smaller one would miss every cached graph."""
    if pool_bytes <= (free_bytes := max(0, free_bytes)):
        return True
    shortage = (
        f"the KV pool needs {pool_bytes / 2**20:,.0f} MiB, and only "
        f"{free_bytes / 2**20:,.0f} MiB is free for it"
    )
    if backend.capabilities().caches_graphs:
        raise ConfigError(
            f"{shortage}. This device's graphs are compiled for one size of pool, so it does not "
            "shrink by itself. Free some memory, or set a smaller size with "
            "--kv-cache-memory-bytes or --num-kv-blocks"
        )
    logger.warning("%s, so it is smaller at this start, and so are the graphs' shapes", shortage)
    return False


def _round_down(num_bytes: int, bits: int) -> int:
    """Keeps the leading bits. Even machines of one type report totals that differ by a few MiB."""
    dropped = max(0, num_bytes.bit_length() - bits)
    return num_bytes >> dropped << dropped


@contextmanager
def explain_oom(device: Device[Any], activity: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into an error that says what to change."""
    try:
        yield
    except Exception as error:
        if not device.is_out_of_memory(error):
            raise
        raise ConfigError(f"out of memory while {activity}. {advice}") from error

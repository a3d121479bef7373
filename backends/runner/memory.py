"""Sizes the KV cache, and explains out-of-memory errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ferrule.backends.runner.buckets import full_table_width
from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import Device, MemoryReading
from ferrule.core.errors import ConfigError

_MAX_HOST_CACHE_BYTES = 4 * 2**30


def max_num_blocks(settings: Settings) -> int:
    """Returns the most blocks that int32 KV slots can address, less a backend's scratch block."""
    return 2**31 // settings.block_size - 1


def requested_blocks(
    config: EngineConfig, settings: Settings, reading: MemoryReading, bytes_per_block: int
) -> int | None:
    """Returns the number of blocks that the user asked for, if any, having checked that it fits."""
    if config.num_kv_blocks is not None:
        flag, blocks = "--num-kv-blocks", config.num_kv_blocks
    elif config.kv_cache_memory_bytes is not None:
        flag, blocks = "--kv-cache-memory-bytes", config.kv_cache_memory_bytes // bytes_per_block
    else:
        return None
    if blocks * bytes_per_block > reading.total:  # lazily mapped memory would fail only under load
        raise ConfigError(
            f"{flag}: a KV pool of {blocks * bytes_per_block / 2**30:,.1f} GiB does not fit the "
            f"device's {reading.total / 2**30:,.1f} GiB"
        )
    if blocks > max_num_blocks(settings):
        raise ConfigError(
            f"{flag}: {blocks} blocks is over the limit of {max_num_blocks(settings)}"
        )
    return blocks


def host_blocks(settings: Settings, reading: MemoryReading, bytes_per_block: int) -> int:
    """Returns the default number of blocks in host memory, which other programs also need."""
    full_batch = settings.limits.capacity * full_table_width(settings)
    return min(full_batch, min(_MAX_HOST_CACHE_BYTES, reading.free // 2) // bytes_per_block)


def spare_bytes(reading: MemoryReading, utilization: float) -> int:
    """Returns the bytes that the engine may still take under `--gpu-memory-utilization`.

    If other processes hold too much for that, the fraction applies to the free memory.
    """
    taken = reading.held + reading.overhead
    return int(min(utilization * reading.total - taken, utilization * reading.free))


@contextmanager
def explain_oom(device: Device[Any], activity: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into an error that says what to change."""
    try:
        yield
    except Exception as error:
        if not device.is_out_of_memory(error):
            raise
        raise ConfigError(f"out of memory while {activity}. {advice}") from error

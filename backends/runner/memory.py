"""Sizes the KV pool."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ferrule.backends.runner.buckets import full_table_width
from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import Device, MemoryReading
from ferrule.core.errors import ConfigError

HOST_POOL_BYTES = 4 * 2**30


def most_blocks(settings: Settings) -> int:
    """KV slots are int32, and a backend may add a scratch block."""
    return 2**31 // settings.block_size - 1


def requested_blocks(
    config: EngineConfig, settings: Settings, reading: MemoryReading, bytes_per_block: int
) -> int | None:
    """The pool that the user asked for, if any."""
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
    if blocks > most_blocks(settings):
        raise ConfigError(f"{flag}: {blocks} blocks is over the limit of {most_blocks(settings)}")
    return blocks


def host_blocks(settings: Settings, reading: MemoryReading, bytes_per_block: int) -> int:
    """Host memory has other users, so the pool stays modest."""
    full_batch = settings.limits.capacity * full_table_width(settings)
    return min(full_batch, min(HOST_POOL_BYTES, reading.free // 2) // bytes_per_block)


def spare_bytes(reading: MemoryReading, utilization: float) -> int:
    """What is left of the engine's share. If others hold more, that share of what is free."""
    taken = reading.held + reading.overhead
    return int(min(utilization * reading.total - taken, utilization * reading.free))


@contextmanager
def naming_the_flags(device: Device[Any], activity: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into an error that says what to change."""
    try:
        yield
    except Exception as error:
        if not device.is_out_of_memory(error):
            raise
        raise ConfigError(f"out of memory while {activity}. {advice}") from error

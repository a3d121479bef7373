"""Sizes the KV cache, and explains out-of-memory errors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ferrule.backends.runner.buckets import full_table_width
from ferrule.backends.runner.prompt_logprobs import SCORE_TILE_ROWS
from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import Device, MemoryReading
from ferrule.core.contract.ops import LinearSpec, Op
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


def fixed_host_blocks(
    settings: Settings, reading: MemoryReading, workers: int, bytes_per_block: int
) -> int:
    """Returns the default number of blocks in host memory, whatever other programs hold of it."""
    full_batch = settings.limits.capacity * full_table_width(settings)
    share = _round_down(reading.total, bits=4) // 4 // workers
    return min(full_batch, min(_MAX_HOST_CACHE_BYTES, share) // bytes_per_block)


def fixed_spare_bytes(reading: MemoryReading, utilization: float) -> int:
    """Returns the bytes that the engine may still take, whatever other processes hold.

    `overhead` is left out as well, since a device can only infer it from its free memory.
    """
    return int(utilization * _round_down(reading.total, bits=6)) - reading.held


def check_free(blocks: int, bytes_per_block: int, free_bytes: int) -> None:
    """Refuses a fixed number of blocks that does not fit now. Fewer would change every graph."""
    if blocks * bytes_per_block > max(0, free_bytes):
        raise ConfigError(
            f"the KV pool needs {blocks * bytes_per_block / 2**20:,.0f} MiB, and only "
            f"{max(0, free_bytes) / 2**20:,.0f} MiB is free for it. This device's graphs are "
            "compiled for one size of pool, so it does not shrink by itself. Free some memory, or "
            "set a smaller size with --kv-cache-memory-bytes or --num-kv-blocks"
        )


def estimate_step_bytes(
    config: EngineConfig, settings: Settings, hidden_size: int, ops: Iterable[Op[Any, Any]]
) -> int:
    """Estimates the activations of the largest step, in float32, for a device that cannot run it.

    A layer holds a few hidden states, and its widest product three times: as it is, activated, and
    in a buffer of the compiler's. Sampling holds up to eight copies of the logits.
    """
    widths = [4 * hidden_size]
    for op in ops:
        if isinstance(op.spec, LinearSpec) and not op.spec.logits:
            widths.append(sum(op.spec.out_features))
        widths.append(2 * getattr(op.spec, "intermediate_size", 0) * getattr(op.spec, "top_k", 1))
    layer = settings.limits.max_tokens * (4 * hidden_size + 3 * max(widths))
    logit_rows = 0 if config.spec.pooling else max(settings.limits.capacity, SCORE_TILE_ROWS)
    return 4 * (layer + 8 * logit_rows * config.spec.vocab_size)


def _round_down(total: int, bits: int) -> int:
    """Keeps the leading bits. Machines of one type report totals that differ by a few MiB."""
    dropped = max(0, total.bit_length() - bits)
    return total >> dropped << dropped


@contextmanager
def explain_oom(device: Device[Any], activity: str, advice: str) -> Iterator[None]:
    """Turns running out of memory into an error that says what to change."""
    try:
        yield
    except Exception as error:
        if not device.is_out_of_memory(error):
            raise
        raise ConfigError(f"out of memory while {activity}. {advice}") from error

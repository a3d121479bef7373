"""Sizes the KV cache, and explains out-of-memory errors."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ferrule.backends.runner.buckets import full_table_width
from ferrule.backends.runner.prompt_logprobs import SCORE_TILE_ROWS
from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Backend, Settings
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


def host_blocks(backend: Backend, reading: MemoryReading, bytes_per_block: int) -> int:
    """Returns the default number of blocks in host memory, which other programs also need."""
    return _host_share(backend, reading.free // 2, bytes_per_block)


def fixed_host_blocks(backend: Backend, reading: MemoryReading, bytes_per_block: int) -> int:
    """Returns a number of blocks in host memory that does not depend on what others hold."""
    blocks = _host_share(backend, _round_down(reading.total, bits=4) // 4, bytes_per_block)
    # This engine's ranks allocate together. Other replicas may have done so already.
    ranks = backend.config.tensor_parallel_size // backend.config.nnodes
    _check_free(blocks * bytes_per_block, reading.free // ranks)
    return blocks


def device_blocks(
    config: EngineConfig, reading: MemoryReading, reserved: int, bytes_per_block: int
) -> int:
    """Returns the number of blocks that fill a device's own memory, but for `reserved` bytes."""
    spare = spare_bytes(reading, config.gpu_memory_utilization) - reserved
    return max(0, spare // bytes_per_block - 1)  # one is kept for the scratch that padding may need


def fixed_device_blocks(
    config: EngineConfig, reading: MemoryReading, reserved: int, bytes_per_block: int
) -> int:
    """Does as `device_blocks`, with a result that does not depend on what others hold."""
    spare = fixed_spare_bytes(reading, config.gpu_memory_utilization) - reserved
    # Rounding hides most of any jitter in the allocator's own count of `held`.
    blocks = max(0, _round_down(spare, bits=8) // bytes_per_block - 1)
    _check_free(blocks * bytes_per_block, reading.free - reserved - bytes_per_block)
    return blocks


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


def estimate_step_bytes(
    config: EngineConfig, settings: Settings, hidden_size: int, ops: Iterable[Op[Any, Any]]
) -> int:
    """Estimates the activations of the largest step, in float32, for a device that cannot run it.

    A layer holds a few hidden states, and its widest product three times: as it is, activated, and
    in a buffer of the compiler's. Sampling holds up to eight copies of the logits.
    """
    widths = [4 * hidden_size]
    for spec in (getattr(op.spec, "mlp", op.spec) for op in ops):  # a fused block has one inside
        if isinstance(spec, LinearSpec) and not spec.logits:
            widths.append(sum(spec.out_features))
        widths.append(2 * getattr(spec, "intermediate_size", 0) * getattr(spec, "top_k", 1))
    layer = settings.limits.max_tokens * (4 * hidden_size + 3 * max(widths))
    logit_rows = 0 if config.spec.pooling else max(settings.limits.capacity, SCORE_TILE_ROWS)
    return 4 * (layer + 8 * logit_rows * config.spec.vocab_size)


def _host_share(backend: Backend, all_workers_bytes: int, bytes_per_block: int) -> int:
    full_batch = backend.settings.limits.capacity * full_table_width(backend.settings)
    share = min(_MAX_HOST_CACHE_BYTES, all_workers_bytes // backend.placement.local_size)
    return min(full_batch, share // bytes_per_block)


def _check_free(pool_bytes: int, free_bytes: int) -> None:
    """Refuses a fixed pool that does not fit now. A smaller one would change every graph."""
    if pool_bytes > (free_bytes := max(0, free_bytes)):
        raise ConfigError(
            f"the KV pool needs {pool_bytes / 2**20:,.0f} MiB, and only "
            f"{free_bytes / 2**20:,.0f} MiB is free for it. This device's graphs are compiled for "
            "one size of pool, so it does not shrink by itself. Free some memory, or set a "
            "smaller size with --kv-cache-memory-bytes or --num-kv-blocks"
        )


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

"""Holds an engine that planned its own pool to the share of memory that it was given."""

from ferrule.backends.runner.memory import most_blocks, spare_bytes
from ferrule.conformance.check import case, require
from ferrule.conformance.traffic import Traffic, greedy

PROBE_BYTES = 128 * 2**20
ALLOCATOR_ROUNDING = 4 * 2**20
"""What a caching allocator may add to a few large arrays."""

_MOST_OVER = 0.01
"""Of the device's memory. Allocators round up, and libraries load kernels on first use."""
_MOST_UNUSED = 0.05


def require_within_budget(traffic: Traffic) -> str:
    rig, limits = traffic.rig, traffic.rig.settings.limits
    planned, _, warm = rig.memory_readings()
    rig.device.memory()  # starts a new peak
    length = min(-(-limits.max_tokens // limits.capacity), rig.settings.max_model_len - 1)
    params = None if rig.config.spec.pooling else greedy(2)
    largest = [traffic.add(length, params) for _ in range(limits.capacity)]
    traffic.until(lambda: largest[-1].token_ids or largest[-1].ended, "a full step")
    serving = rig.device.memory()
    traffic.discard()

    # Graph pools and the driver's own memory show only in what is no longer free.
    lasting = max(planned.free - warm.free, warm.held - planned.held)
    used = lasting + serving.peak - warm.held
    budget = spare_bytes(planned, rig.config.gpu_memory_utilization)
    with case(rig.plan.describe(rig.settings.block_size)):
        require(used <= budget + _MOST_OVER * planned.total, f"at most {mib(budget)}", mib(used))
        least = budget - _MOST_UNUSED * planned.total
        is_capped = rig.plan.num_blocks == most_blocks(rig.settings)
        require(used >= least or is_capped, f"at least {mib(least)} in use", mib(used))
    return f"{mib(used)} of a budget of {mib(budget)}"


def mib(num_bytes: float) -> str:
    return f"{num_bytes / 2**20:,.1f} MiB"

"""Checks that an engine which sizes its own KV pool stays within its memory budget."""

from ferrule.backends.runner.memory import fixed_spare_bytes, max_num_blocks, spare_bytes
from ferrule.conformance.check import case, require
from ferrule.conformance.harness.traffic import TrafficGenerator, greedy

TEST_ARRAY_BYTES = 128 * 2**20
"""The size of the allocation with which checks test memory readings."""
ALLOCATOR_ROUNDING = 4 * 2**20
"""The bytes that a caching allocator may add to a few large arrays."""

_MAX_OVERSHOOT = 0.01
"""The fraction of device memory allowed over budget, for rounding and lazily loaded kernels."""
_MAX_UNUSED = 0.05


def require_within_budget(traffic: TrafficGenerator) -> str:
    """Runs the largest step, and requires memory use to be close to the budget."""
    harness, limits = traffic.harness, traffic.harness.settings.limits
    planned, _, warm = harness.memory_readings()
    harness.device.memory()  # starts a new peak
    length = min(-(-limits.max_tokens // limits.capacity), harness.settings.max_model_len - 1)
    params = None if harness.config.spec.pooling else greedy(2)
    largest = [traffic.add(length, params) for _ in range(limits.capacity)]
    traffic.until(lambda: largest[-1].token_ids or largest[-1].ended, "a full step")
    serving = harness.device.memory()
    traffic.discard()

    # Graph pools and the driver's own memory show only in what is no longer free.
    lasting = max(planned.free - warm.free, warm.held - planned.held)
    used = lasting + serving.peak - warm.held
    claims = harness.backend.capabilities()
    spare = fixed_spare_bytes if claims.caches_graphs or not claims.eager_fallback else spare_bytes
    budget = spare(planned, harness.config.gpu_memory_utilization)
    with case(harness.plan.describe(harness.settings.block_size)):
        require(
            used <= budget + _MAX_OVERSHOOT * planned.total, f"at most {mib(budget)}", mib(used)
        )
        least = budget - _MAX_UNUSED * planned.total
        is_capped = harness.plan.num_blocks == max_num_blocks(harness.settings)
        require(used >= least or is_capped, f"at least {mib(least)} in use", mib(used))
    return f"{mib(used)} of a budget of {mib(budget)}"


def mib(num_bytes: float) -> str:
    return f"{num_bytes / 2**20:,.1f} MiB"

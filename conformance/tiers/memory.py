"""Checks that a backend takes the memory that it reports, and leaks none."""

import gc
from itertools import pairwise

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, require
from ferrule.conformance.harness.traffic import greedy
from ferrule.conformance.memory_budget import ALLOCATOR_ROUNDING, mib

checks = Checks("memory")


@checks.add(
    "reported-bytes",
    rule="allocating the pool takes the bytes that the memory plan reports",
    cause="the pool has a workspace or a second copy that `bytes_per_block` leaves out",
)
def reported_bytes(target: BackendUnderTest) -> str:
    harness = target.engine()
    planned, allocated, _ = harness.memory_readings()
    block_bytes, taken = harness.plan.bytes_per_block, allocated.held - planned.held
    reported = harness.plan.num_blocks * block_bytes
    # One more block may be scratch.
    slack = block_bytes + (0 if harness.device.shares_host_memory else 4 * ALLOCATOR_ROUNDING)
    cause = "the pool is not made by `device.zeros`, so it is not counted" if not taken else None
    require(abs(taken - reported) <= slack, f"{reported} ± {slack} bytes", taken, cause)
    return f"{mib(taken)} for {harness.plan.num_blocks} blocks"


@checks.add(
    "no-growth",
    rule="repeating the same requests takes no more memory, and keeps no more arrays",
    cause="a step's inputs or outputs are kept in a list or a cache that nothing empties",
)
def no_growth(target: BackendUnderTest) -> str:
    harness = target.engine()
    device = harness.device
    array_type = type(device.zeros((1,), "int32"))

    def after_a_round() -> tuple[int, int]:
        target.traffic(overlap=target.capabilities.overlap).run(
            target.profile.pick([1], [1, 20, 3]), greedy(target.profile.pick(2, 20))
        )
        gc.collect()
        # In host memory, `held` may leave out the arrays that ops make.
        return device.memory().held, sum(type(found) is array_type for found in gc.get_objects())

    held, arrays = zip(*(after_a_round() for _ in range(3)), strict=True)
    for unit, readings in (("bytes held", held), ("arrays alive", arrays)):
        grows = all(later > earlier for earlier, later in pairwise(readings))  # once: a cache
        require(not grows, f"the same {unit} after each round", list(readings))
    return f"{mib(held[-1])} held after each of 3 rounds"

"""Checks that a backend takes the memory that it reports, and leaks none."""

import gc
import sys
from collections.abc import Callable
from itertools import count

import numpy as np
import psutil

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, Mismatch, case, require
from ferrule.conformance.harness.traffic import ascending_tokens, greedy, uniform_sampling
from ferrule.conformance.harness.workloads import fill_a_step
from ferrule.conformance.memory_budget import ALLOCATOR_ROUNDING, mib

checks = Checks("memory")

_MIN_STRETCHES = 4
_MAX_LEAK = 2**28
"""The growth, in bytes, at which a check stops waiting for it to end."""
_MAX_KEPT_PER_SIZE = 2**11
"""The device's bytes that a new size of step may keep: a few small arrays, but no activations."""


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


def _serve(target: BackendUnderTest, rounds: int, seed: int) -> int:
    """Serves requests of every kind, the same but for their tokens. Returns the steps taken."""
    traffic, profile = target.traffic(overlap=target.capabilities.overlap), target.profile
    traffic.reseed(seed)
    for _ in range(rounds):
        traffic.add(2, greedy(2, prompt_logprobs=1, frequency_penalty=1))
        if profile.is_full:
            traffic.add(1, uniform_sampling(3, top_k=9, top_p=0.5), constrained=True)
            traffic.add(2 * target.prefix_unit + 3, greedy(6, logprobs=None))
            doomed = traffic.add(3, ascending_tokens(None))
            while not doomed.token_ids:
                traffic.step()
            traffic.abort(doomed)
        while traffic.engine.has_work:
            traffic.step()
    steps = len(traffic.plans)
    target.traffic()  # lets go of this one's records before memory is read
    return steps


def _require_no_leak(
    target: BackendUnderTest,
    read: Callable[[], dict[str, int]],
    allowed: dict[str, float],
    max_steps: int,
) -> str:
    """Fails if a reading keeps growing by more than it is `allowed` to in each step.

    A leak grows in every stretch of steps, where noise and a cache that fills do not. So each
    stretch is twice as long as the last, and a reading passes once it has been level in one of
    them, or in two in the full profile.
    """

    def settled_reading() -> dict[str, int]:
        gc.collect()
        return read()

    rounds, total = target.profile.pick(1, 4), _serve(target, 1, seed=0)
    wanted = dict.fromkeys(allowed, target.profile.pick(1, 2))  # the level stretches still to see
    first = before = settled_reading()
    for stretch in count(1):
        steps = _serve(target, rounds, seed=stretch)
        now, total, rounds = settled_reading(), total + steps, 2 * rounds
        for name in list(wanted):
            growth = now[name] - before[name]
            if growth <= allowed[name] * steps:
                wanted[name] -= 1
            elif stretch >= _MIN_STRETCHES and (
                total >= max_steps or now[name] - first[name] > _MAX_LEAK
            ):
                with case(f"the last {steps} of {total} steps"):
                    raise Mismatch(f"no growth in {name}", f"{growth / steps:,.1f} more each step")
        wanted, before = {name: left for name, left in wanted.items() if left}, now
        if not wanted:
            break
    return f"level after {total} steps"


@checks.add(
    "no-growth",
    rule="serving more requests takes no more of the device's memory, and keeps no more arrays",
    cause="a step's inputs, outputs or events are kept in a list or a cache that nothing empties, "
    "or another process is filling the device",
)
def no_growth(target: BackendUnderTest) -> str:
    device = target.engine().device
    array_type = type(device.zeros((1,), "int32"))

    def read() -> dict[str, int]:
        reading = device.memory()
        return {
            "bytes held": reading.held,
            # In host memory, `held` may leave out the arrays that ops make.
            "arrays alive": sum(type(found) is array_type for found in gc.get_objects()),
            "bytes in use on the device": 0 if device.shares_host_memory else -reading.free,
        }

    return _require_no_leak(target, read, dict.fromkeys(read(), 0), max_steps=0)


@checks.add(
    "new-sizes",
    rule="after the largest step, smaller ones of new sizes keep no more of the device's memory",
    cause="a buffer or a workspace is cached for each shape, outside the memory budget",
)
def new_sizes(target: BackendUnderTest) -> str:
    target.profile.require_full()
    traffic = target.traffic()
    device, largest = traffic.harness.device, traffic.harness.settings.limits.max_tokens

    def held_after(sizes: range) -> int:
        for tokens in sizes:
            fill_a_step(traffic, tokens)
        gc.collect()
        return device.memory().held

    # Growth must show in both halves, since a cache that has a bound may fill in the first.
    halves = range(largest - 1, 0, -2), range(largest - 2, 0, -2)
    readings = [held_after(sizes) for sizes in (range(largest, largest + 1), *halves)]
    kept = int(min(np.diff(readings))) // max(1, len(halves[0]))
    require(kept <= _MAX_KEPT_PER_SIZE, "no growth in bytes held", f"{kept:,} more for each size")
    return f"{largest} sizes"


@checks.add(
    "host-leak",
    rule="serving more requests takes no more of the host's memory",
    cause="a staging buffer, a plan or a request's record is never freed",
)
def host_leak(target: BackendUnderTest) -> str:
    def read() -> dict[str, int]:
        # Resident memory alone hides a leak for as long as it fills what earlier checks freed.
        heap = psutil.heap_info() if hasattr(psutil, "heap_info") else None  # musl has none
        return {
            "Python objects": sys.getallocatedblocks(),
            "bytes of the C heap": heap.heap_used + heap.mmap_used if heap else 0,
            "resident bytes": psutil.Process().memory_info().rss,
        }

    # A few steps cannot tell a small leak from a cache that is still filling.
    scale, max_steps = target.profile.pick((32, 100), (1, 3000))
    allowed = {"Python objects": 2, "bytes of the C heap": 512, "resident bytes": 2**13}
    scaled: dict[str, float] = {name: scale * each for name, each in allowed.items()}
    return _require_no_leak(target, read, scaled, max_steps)

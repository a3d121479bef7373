"""Checks that a backend takes the memory that it reports, and leaks none."""

import gc
import sys
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import numpy as np
import psutil

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, Mismatch, NotRun, case, require
from ferrule.conformance.families import LONG_MODEL
from ferrule.conformance.harness.traffic import ascending_tokens, greedy, uniform_sampling
from ferrule.conformance.harness.workloads import fill_a_step
from ferrule.conformance.memory_budget import ALLOCATOR_ROUNDING, mib
from ferrule.conformance.tiers.attention_cases import step_sizes
from ferrule.core.contract.device import Device
from ferrule.core.errors import ConfigError

checks = Checks("memory")

_MIN_STRETCHES = 4
_MAX_LEAK = 2**28
"""The growth, in bytes, at which a check stops waiting for it to end."""
_MAX_KEPT_PER_SIZE = 2**11
"""The device's bytes that a new size of step may keep: a few small arrays, but no activations."""
_MAX_KEPT_PER_START = 2**18
"""The bytes that a closed engine may leave behind, which is less than its weights."""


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


def _live_arrays(device: Device[Any]) -> list[Any]:
    """Finds the process's arrays, since in host memory `held` may leave out those that ops make."""
    array_type = type(device.zeros((1,), "int32"))
    return [found for found in gc.get_objects() if type(found) is array_type]


@checks.add(
    "no-growth",
    rule="serving more requests takes no more of the device's memory, and keeps no more arrays",
    cause="a step's inputs, outputs or events are kept in a list or a cache that nothing empties, "
    "or another process is filling the device",
)
def no_growth(target: BackendUnderTest) -> str:
    device = target.engine().device

    def read() -> dict[str, int]:
        reading = device.memory()
        return {
            "bytes held": reading.held,
            "arrays alive": len(_live_arrays(device)),
            "bytes in use on the device": 0 if device.shares_host_memory else -reading.free,
        }

    return _require_no_leak(target, read, dict.fromkeys(read(), 0), max_steps=0)


def _require_nothing_kept(
    device: Device[Any], serve: Callable[[int], None], largest: int, stretches: Sequence[range]
) -> None:
    """Serves the largest size and then stretches of smaller ones, which must keep little.

    Growth must show in every stretch, since a cache that has a bound may fill in the first.
    """
    readings = []
    for sizes in ([largest], *stretches):
        for size in sizes:
            serve(size)
        gc.collect()
        readings.append(device.memory().held)
    kept = int(min(np.diff(readings))) // max(1, len(stretches[0]))
    require(kept <= _MAX_KEPT_PER_SIZE, "no growth in bytes held", f"{kept:,} more for each size")


@checks.add(
    "new-sizes",
    rule="after the largest step, smaller ones of new sizes keep no more of the device's memory",
    cause="a buffer or a workspace is cached for each shape, outside the memory budget",
)
def new_sizes(target: BackendUnderTest) -> str:
    target.profile.require_full()
    traffic = target.traffic()
    device, largest = traffic.harness.device, traffic.harness.settings.limits.max_tokens
    halves = range(largest - 1, 0, -2), range(largest - 2, 0, -2)
    _require_nothing_kept(device, lambda tokens: fill_a_step(traffic, tokens), largest, halves)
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


@checks.add(
    "new-lengths",
    rule="after a long context, shorter ones of new lengths keep no more of the device's memory",
    cause="a mask, a plan or a workspace is cached for each length, outside the memory budget",
)
def new_lengths(target: BackendUnderTest) -> str:
    target.profile.require_full()
    longest, count = 2**11, 384
    sizes = {"max_model_len": longest + 1, "num_kv_blocks": longest // target.block_size + 8}
    config = target.config(LONG_MODEL, **step_sizes(target, 1, 256), **sizes)
    target.runner_backend(config)
    try:
        traffic = target.traffic(config, sizes["num_kv_blocks"] * target.block_size)
    except ConfigError as refusal:
        raise NotRun(str(refusal)) from None
    prompt = traffic.prompt(longest)

    def serve(length: int) -> None:
        record = traffic.add(prompt[:length], greedy(1))  # its prefix is cached
        traffic.until(lambda: record.ended, "a token")
        del traffic.records[record.request_id]  # or a failure would run the reference on them all

    thirds = [range(longest - first, longest - count - 1, -3) for first in (1, 2, 3)]
    _require_nothing_kept(traffic.harness.device, serve, longest, thirds)
    return f"{count} lengths"


@checks.add(
    "restarts",
    rule="closing an engine frees its arrays, so that the next one in the process has the memory",
    cause="a global or a class keeps graphs, weights, a workspace or the warmup's context",
)
def restarts(target: BackendUnderTest) -> str:
    target.profile.require_full()
    config = target.config(**step_sizes(target, 1, target.prefix_unit))
    target.runner_backend(config)

    def after_a_start() -> dict[str, int]:
        target.stop_engine()
        device = target.engine(config).device
        gc.collect()
        alive = sum(getattr(array, "nbytes", 0) for array in _live_arrays(device))
        return {"bytes held": device.memory().held, "bytes of arrays alive": alive}

    readings = [after_a_start() for _ in range(3)]
    for name in readings[0]:
        # Growth must show twice, since what a process sets up once is no leak.
        kept = int(min(np.diff([reading[name] for reading in readings])))
        require(kept <= _MAX_KEPT_PER_START, f"no growth in {name}", f"{mib(kept)} more each start")
    return f"{len(readings)} starts"

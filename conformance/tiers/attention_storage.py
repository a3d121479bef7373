"""Checks how an attention uses its pool: unwritten slots, padding, and the size of a block."""

from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.compare import differs
from ferrule.conformance.harness.attention import AttentionHarness, Span, decode_span
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.memory_budget import ALLOCATOR_ROUNDING, TEST_ARRAY_BYTES, mib
from ferrule.conformance.tiers.attention_cases import (
    Heads,
    sweep_heads,
    sweep_scenario,
)
from ferrule.core.contract.attention import Attention
from ferrule.core.contract.block import KVCache
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.recurrent import RecurrentOp
from ferrule.core.tree import leaves

checks = Checks("attention")


@checks.add(
    "stale-slots",
    rule="NaN in slots that a sequence has not written changes nothing",
    cause="a masked value is multiplied by a zero weight, and 0 * NaN is NaN; select, or skip it",
)
def stale_slots(target: BackendUnderTest) -> str:
    def scenario(harness: AttentionHarness) -> None:
        harness.poison()
        length = harness.page_size + 1
        short, long = harness.seq([3]), harness.seq([2, 1])  # block 0 pads tables, and stays NaN
        harness.run(Span(short, 0, 1), Span(long, 0, length), padded=True)
        harness.run(decode_span(short, 1), decode_span(long, length), padded=True)

    return sweep_scenario(target, scenario, 4, target.profile.cases([Heads()], [Heads(window=5)]))


def try_padding(harness: AttentionHarness) -> None:
    """Runs padding beside three pages of canaries, and requires them to stay as they are."""

    def snapshot() -> HostArray:
        return np.hstack(
            [x.astype(np.float64).ravel() for x in leaves(harness.ops.get(harness.kv))]
        )

    def require_only(scheduled: HostArray, shape: StepShape, *spans: Span) -> None:
        before = snapshot()
        harness.step(spans, shape)
        num_changed = np.sum(differs(snapshot(), before) & in_blocks & ~scheduled)
        with case(f"{len(spans)} live rows in {shape}"):
            require(not num_changed, "no other KV value to change", f"{num_changed} changed")

    # Whatever unpadded steps can write is part of a block. The rest is scratch.
    empty, size = snapshot(), harness.page_size
    canaries, width = harness.seq([0, 2, 1]), 3 * harness.blocks_per_page
    harness.run(Span(canaries, 0, 3 * size))
    in_blocks = differs(full := snapshot(), empty)
    for decode_only in (True, False):
        require_only(np.zeros_like(in_blocks), StepShape(2, 2, width, decode_only))

    live = decode_span(canaries, 3 * size - 1)
    canaries.k[-1], canaries.v[-1] = -canaries.k[-1], -canaries.v[-1]
    harness.run(live)
    require_only(differs(snapshot(), full), StepShape(2, 2, width, decode_only=True), live)


@checks.add(
    "padding",
    rule="padding tokens change no slot of any block, the first and the last included",
    cause="slot -1 is used as an index and wraps, or the padding slot lies in a real block",
)
def padding(target: BackendUnderTest) -> str:
    return sweep_scenario(target, try_padding, 3, bucketed=False)


def require_block_bytes(
    ops: OpHarness, op: Attention[Any] | KVCache | RecurrentOp[Any, Any]
) -> None:
    reported = op.bytes_per_block()
    if ops.device.shares_host_memory:
        few, more = (sum(x.nbytes for x in leaves(ops.get(op.allocate(n)))) for n in (16, 32))
        require(more - few == 16 * reported, f"{reported} bytes a block", (more - few) / 16)
        return
    num_blocks, before = TEST_ARRAY_BYTES // reported, ops.device.memory().held
    pool = op.allocate(num_blocks)
    taken = ops.device.memory().held - before
    del pool
    # One more block may be scratch.
    close = abs(taken - num_blocks * reported) <= reported + ALLOCATOR_ROUNDING
    require(close, f"{mib(num_blocks * reported)} for {num_blocks} blocks", mib(taken))


@checks.add(
    "block-bytes",
    rule="`bytes_per_block` is what each further block of `allocate` takes",
    cause="it leaves out the values or some padding, or counts a type that the pool does not have",
)
def block_bytes(target: BackendUnderTest) -> str:
    cases = target.profile.cases([Heads()], [Heads(3, 3, 80)])
    return sweep_heads(
        target, cases, lambda ops, spec: require_block_bytes(ops, ops.op(Attention, spec))
    )

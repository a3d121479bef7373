"""Checks batch invariance on the ops that the small profile's engines do not call."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotClaimed, Refused, case
from ferrule.conformance.compare import require_equal
from ferrule.conformance.harness.attention import LatentHarness, Span, decode_span
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.harness.recurrent import StateHarness
from ferrule.conformance.op_usage import own_key
from ferrule.conformance.tiers.attention_cases import step_sizes
from ferrule.conformance.tiers.ops import experts, latent, recurrent, router
from ferrule.conformance.tiers.ops.rowwise import Layer, put_inputs, require_same_bits
from ferrule.core.tree import leaves

checks = Checks("ops")

_ROWS = 131
_BY_CHUNKS = (
    "`batch_invariant` is claimed, but the order of a sum depends on where the scheduler cuts a "
    "prompt, on the rows beside it, or on whether a token is decoded"
)


def _try_rows(harness: OpHarness, layer: Layer) -> None:
    most, results = harness.backend.settings.limits.max_tokens, []
    counts = sorted({min(rows, most) for rows in (1, 2, 9, 35, _ROWS)})
    for rows in counts:
        arrays, _ = put_inputs(harness, replace(layer, inputs=[x[:rows] for x in layer.inputs]))
        results.append(leaves(harness.call(layer.run, layer.params, *arrays)))
    require_same_bits(counts, results)


def _cuts(harness: OpHarness) -> Iterator[tuple[int, int]]:
    """Cuts a prompt into a few chunks, and then the single tokens that a preempted one decoded."""
    alignment = harness.backend.step_limits().chunk_alignment
    cuts = {min(cut + -cut % alignment, _ROWS - 3) for cut in (0, 3, 70)}
    return pairwise([*sorted(cuts | {_ROWS - 3}), _ROWS - 2, _ROWS - 1, _ROWS])


def _try_states(harness: StateHarness) -> None:
    prompt = harness.row(_ROWS, -1, 0, 1, 37)
    whole, chunks = harness.run(prompt), []
    with case("from a snapshot"):
        rest = replace(prompt.cut(37, _ROWS), source=1)
        require_equal("the same output", harness.run(rest), whole[37:], _BY_CHUNKS)
    for start, end in _cuts(harness.ops):
        chunks.append(harness.run(harness.row(5, -1, 2), prompt.cut(start, end))[5:])
    with case("in chunks, behind another prompt"):
        require_equal("the same output", np.vstack(chunks), whole, _BY_CHUNKS)
    with case("decoded alone"):
        harness.run(prompt.cut(0, _ROWS - 1))
        decoded = harness.run(prompt.cut(_ROWS - 1, _ROWS))
        require_equal("the same output", decoded, whole[-1:], _BY_CHUNKS)


def _try_latents(harness: LatentHarness) -> None:
    seq, other = harness.seq(range(1, harness.num_pages)), harness.seq([0])
    whole = harness.run_unjudged(Span(seq, 0, _ROWS))
    with case("decoded alone"):
        decoded = harness.run_unjudged(decode_span(seq, _ROWS - 1))
        require_equal("the same output", decoded, whole[-1:], _BY_CHUNKS)
    for start, end in _cuts(harness.ops):
        with case(f"positions {start}:{end}, behind another prompt"):
            chunk = harness.run_unjudged(Span(other, 0, 5), Span(seq, start, end))[5:]
            require_equal("the same output", chunk, whole[start:end], _BY_CHUNKS)


def _trials(ops: OpHarness) -> Iterator[Callable[[], Callable[[], None]]]:
    """Yields functions that each look up one op, and return the trial of it."""
    rule = router.router_case(_ROWS, 64, 4, scoring="sigmoid", renormalize=True, choice_bias=True)
    moe = experts.ExpertsCase(_ROWS, 128, 128, 5, 3, bias=True, clamp=experts.CLAMP)
    heads = latent.HeadLinearCase(_ROWS, 2, 128, 64)
    yield lambda: partial(_try_rows, ops, router.router_layer(ops, rule))
    yield lambda: partial(_try_rows, ops, experts.routed_experts_layer(ops, moe))
    yield lambda: partial(_try_rows, ops, latent.head_linear_layer(ops, heads))
    size = ops.backend.settings.block_size
    spec = latent.LatentCase(3, 64, 16).spec(size)
    yield lambda: partial(_try_latents, LatentHarness(ops, spec, _ROWS // size + 2))

    def look_up(spec: Any) -> Callable[[], None]:
        return partial(_try_states, StateHarness(ops, recurrent.recurrent_layer(ops, spec), 3))

    for each in (recurrent.conv(64), recurrent.delta(1, 2, 32, 32), recurrent.mamba2(1, 2, 32, 32)):
        yield partial(look_up, each)


@checks.add(
    "batch-invariance",
    rule="where it is claimed, the backend's own routers, experts, latent attention and recurrent "
    "ops give a token the same bits in any batch and any chunk",
    cause="a sum is split, or a kernel is chosen, by the number of rows",
)
def batch_invariance(target: BackendUnderTest) -> str:
    if not target.capabilities.batch_invariant:
        raise NotClaimed("`batch_invariant` is false")
    kinds: dict[str, None] = {}
    for options in target.swept_options():
        with target.op_harness(target.config(**options | step_sizes(target, 4, 2 * _ROWS))) as ops:
            for look_up in _trials(ops):
                with suppress(Refused):
                    trial, op = look_up(), target.usage.seen.requested[-1]
                    if own_key(op):  # the claim does not extend to the portable ops
                        with case(f"{op.name} {op.kind}"):
                            trial()
                        kinds[op.kind] = None
    if not kinds:
        raise NotClaimed("the backend has none of these ops")
    return ", ".join(kinds)

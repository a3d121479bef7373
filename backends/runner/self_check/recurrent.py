"""The self-check's trials of recurrent ops. A state is opaque, so later outputs stand for it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ferrule.backends.runner.self_check.harness import Harness, Trial
from ferrule.backends.runner.self_check.steps import live_and_padding, padded, plan_steps
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.recurrent import (
    LinearAttention,
    LinearAttentionParams,
    RecurrentOp,
    ShortConv,
    ShortConvParams,
    StateBatch,
    StateMeta,
)

_LENGTHS = 259, 71, 3
"""The sequence lengths. The first has several chunks on each side of its snapshot."""
_SNAPSHOT = 2 * len(_LENGTHS)
"""The block for snapshots. Those before it are two for each sequence."""


def _batch(harness: Harness, rows: list[tuple[int, ...]], decode_only: bool) -> StateBatch:
    """Lays out sequences, each its number of tokens and then its other fields of `StateMeta`."""
    counts, *columns = np.array(rows, np.int32).T.copy()
    starts = np.append(0, counts.cumsum()).astype(np.int32)
    shape = padded(harness, StepShape(int(starts[-1]), len(rows), 1, decode_only))
    return StateBatch(shape, StateMeta(starts, *columns))


def _batches(harness: Harness) -> Iterator[StateBatch]:
    """Yields steps whose first sequence leaves a snapshot, and after each a decode from it."""
    settings = harness.backend.settings
    lengths = [max(3, min(length, settings.max_model_len)) for length in _LENGTHS]
    blocks = [-1] * len(lengths)
    for spans, decode_only in plan_steps(lengths[: settings.limits.capacity], settings.limits):
        rows: list[tuple[int, ...]] = []
        for sequence, start, end in spans:
            source = blocks[sequence]
            blocks[sequence] = 2 * sequence + end // 2 % 2  # at times the source, at times not
            snapshot = (-1, 0) if rows else (_SNAPSHOT, (end - start + 1) // 2)
            rows.append((end - start, source, blocks[sequence], *snapshot))
        yield _batch(harness, rows, decode_only)
        yield _batch(harness, [(1, _SNAPSHOT, _SNAPSHOT, -1, 0)], decode_only=True)


def _run(
    harness: Harness, op: RecurrentOp[Any, Any], inputs_for: Callable[[int], tuple[Any, ...]]
) -> list[HostArray]:
    state, results = op.allocate(_SNAPSHOT + 1), []
    call: Any = op
    for batch in _batches(harness):
        meta = harness.ops.device.upload(op.prepare(batch))
        out, state = call(*inputs_for(batch.shape.tokens), state, meta)
        results += live_and_padding(harness.get(out)[0], int(batch.layout.query_starts[-1]))
    return results


def _short_conv(harness: Harness, op: ShortConv[Any]) -> list[HostArray]:
    channels = op.spec.channels
    arrays = harness.random(op.spec.kernel_size, channels), harness.random(channels)
    params = ShortConvParams(*(harness.put(each, "float32") for each in arrays))
    return _run(harness, op, lambda tokens: (params, harness.put(harness.random(tokens, channels))))


def _linear_attention(harness: Harness, op: LinearAttention[Any]) -> list[HostArray]:
    spec, heads = op.spec, op.spec.num_value_heads
    is_delta = spec.rule == "gated_delta"
    # Some heads remember a whole chunk, and others forget within a few tokens.
    vectors = [np.geomspace(0.01, 2, heads), harness.random(heads, std=0.5)]
    vectors += [] if is_delta else [harness.random(heads, std=8)]
    params = LinearAttentionParams(*(harness.put(each, "float32") for each in vectors))

    def inputs_for(tokens: int) -> tuple[Any, ...]:
        qkv, a, b = (
            harness.put(harness.random(tokens, n)) for n in (sum(spec.widths), heads, heads)
        )
        return params, qkv, a, b if is_delta else None

    return _run(harness, op, inputs_for)


TRIALS: dict[str, Trial] = {ShortConv.kind: _short_conv, LinearAttention.kind: _linear_attention}

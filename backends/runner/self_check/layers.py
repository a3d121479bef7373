"""The self-check's trials of the plain ops that models are made of: matmuls, norms and the like."""

from functools import partial
from typing import Any

import numpy as np

from ferrule.backends.runner.self_check.harness import Harness, Trial
from ferrule.core.contract import fused, latent, ops, optional
from ferrule.core.contract.device import HostArray

_MAX_LOGIT_ROWS = 67
"""The most rows of logits to compare. More of a whole vocabulary would take seconds."""


def _linear(harness: Harness, op: ops.Linear[Any]) -> list[HostArray]:
    spec, results = op.spec, []
    shapes = [(outputs, spec.in_features) for outputs in spec.out_features]
    biases = [harness.random(outputs) for outputs in spec.out_features if spec.bias]
    for in_blocks in harness.scale_layouts:
        params = op.pack(harness.weights(shapes, in_blocks), biases)
        for rows in harness.row_counts:
            if rows <= _MAX_LOGIT_ROWS or not spec.logits:
                x = harness.put(harness.random(rows, spec.in_features))
                results += harness.get(op(params, x))
    return results


def _mlp(harness: Harness, op: fused.GatedMLP[Any] | fused.MLP[Any]) -> list[HostArray]:
    hidden, inner, results = op.spec.hidden_size, op.spec.intermediate_size, []
    shapes = [(inner, hidden)] * (1 + isinstance(op, fused.GatedMLP)) + [(hidden, inner)]
    biases = [harness.random(outputs) for outputs, _ in shapes if op.spec.bias]
    for in_blocks in harness.scale_layouts:
        params = op.pack(harness.weights(shapes, in_blocks), biases)
        results += harness.on_rows(partial(op, params), hidden)
    return results


def _head_linear(harness: Harness, op: latent.HeadLinear[Any]) -> list[HostArray]:
    heads, inputs = op.spec.num_heads, op.spec.in_features
    params = op.pack(harness.random(heads, op.spec.out_features, inputs, std=inputs**-0.5))
    return harness.on_rows(partial(op, params), heads * inputs)


def _embedding(harness: Harness, op: ops.Embedding[Any]) -> list[HostArray]:
    vocab = op.spec.vocab_size
    params = op.pack(*harness.weights([(vocab, op.spec.hidden_size)]))
    token_ids = [
        np.append(harness.rng.integers(vocab, size=n - 1), vocab - 1) for n in harness.row_counts
    ]
    return harness.get(tuple(op(params, harness.put(some)) for some in token_ids))


def _norm(vectors: int, inputs: int, harness: Harness, op: Any) -> list[HostArray]:
    params = [harness.put(harness.random(op.spec.size), "float32") for _ in range(vectors)]
    return harness.on_rows(partial(op, *params), *[op.spec.size] * inputs)


def _elementwise(inputs: int, harness: Harness, op: Any) -> list[HostArray]:
    return [result for width in harness.widths for result in harness.on_rows(op, *[width] * inputs)]


def _multiply(harness: Harness, op: optional.Multiply[Any]) -> list[HostArray]:
    width, results = harness.widths[0], []
    for rows in harness.row_counts:
        x = harness.put(harness.random(rows, width))
        for shape in (rows, width), (rows, 1), (1, width):
            y = harness.random(*shape)
            results += harness.get((op(x, harness.put(y)), op(x, harness.put(y, "float32"))))
    return results


def _take_columns(harness: Harness, op: optional.TakeColumns[Any]) -> list[HostArray]:
    return harness.on_rows(op, op.spec.stop + 8)


def _rope(harness: Harness, op: ops.Rope[Any]) -> list[HostArray]:
    table, results = rope_table(harness, 300, op.spec), []
    for rows in harness.row_counts:
        positions, x = harness.rng.integers(300, size=rows), harness.random(rows, 3 * op.spec)
        results += harness.get(op(table, harness.put(positions), harness.put(x)))
    return results


def rope_table(harness: Harness, positions: int, head_size: int) -> Any:
    """Returns a rope table of random angles on the device."""
    angles = harness.rng.uniform(0, 2 * np.pi, (positions, head_size // 2))
    return harness.put(np.hstack([np.cos(angles), np.sin(angles)]), "float32")


def _take_rows(harness: Harness, op: ops.TakeRows[Any]) -> list[HostArray]:
    rows = harness.row_counts[-1]
    x = harness.put(harness.random(rows, harness.widths[0]))
    return harness.get(
        tuple(op(x, harness.put(harness.rng.integers(rows, size=n))) for n in harness.row_counts)
    )


def _mean_rows(harness: Harness, op: optional.MeanRows[Any]) -> list[HostArray]:
    ends = np.array(harness.row_counts)
    x = harness.put(harness.random(int(ends[-1]), harness.widths[0]))
    return harness.get(op(x, harness.put(np.append(0, ends[:-1])), harness.put(ends)))


def _local_tokens(harness: Harness, op: optional.LocalTokens[Any]) -> list[HostArray]:
    first, end = op.spec.first, op.spec.first + op.spec.count
    return harness.get(op(harness.put(np.array([0, max(0, first - 1), first, end - 1, end]))))


TRIALS: dict[str, Trial] = {
    ops.Linear.kind: _linear,
    ops.Embedding.kind: _embedding,
    ops.RMSNorm.kind: partial(_norm, 1, 1),
    ops.Rope.kind: _rope,
    ops.GatedActivation.kind: partial(_elementwise, 2),
    ops.Add.kind: partial(_elementwise, 2),
    ops.TakeRows.kind: _take_rows,
    fused.AddRMSNorm.kind: partial(_norm, 1, 2),
    fused.AddLayerNorm.kind: partial(_norm, 2, 2),
    fused.GatedMLP.kind: _mlp,
    fused.MLP.kind: _mlp,
    optional.LayerNorm.kind: partial(_norm, 2, 1),
    optional.Activate.kind: partial(_elementwise, 1),
    optional.Multiply.kind: _multiply,
    optional.TakeColumns.kind: _take_columns,
    latent.HeadLinear.kind: _head_linear,
    optional.MeanRows.kind: _mean_rows,
    optional.LocalTokens.kind: _local_tokens,
}

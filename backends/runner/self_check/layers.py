"""Trials of the ops that models are made of, but for attention."""

from functools import partial
from typing import Any

import numpy as np

from ferrule.backends.runner.self_check.rig import Rig, Trial
from ferrule.core.contract import fused, ops, optional
from ferrule.core.contract.device import HostArray

_MOST_LOGIT_ROWS = 67
"""Comparing more rows of a whole vocabulary would take seconds."""


def _linear(rig: Rig, op: ops.Linear[Any]) -> list[HostArray]:
    spec, results = op.spec, []
    weights = [rig.matrix(outputs, spec.in_features) for outputs in spec.out_features]
    params = op.pack(weights, [rig.random(outputs) for outputs in spec.out_features if spec.bias])
    for rows in rig.row_counts:
        if rows <= _MOST_LOGIT_ROWS or not spec.logits:
            results += rig.get(op(params, rig.put(rig.random(rows, spec.in_features))))
    return results


def _mlp(rig: Rig, op: fused.GatedMLP[Any] | fused.MLP[Any]) -> list[HostArray]:
    hidden, inner = op.spec.hidden_size, op.spec.intermediate_size
    shapes = [(inner, hidden)] * (1 + isinstance(op, fused.GatedMLP)) + [(hidden, inner)]
    biases = [rig.random(outputs) for outputs, _ in shapes if op.spec.bias]
    params = op.pack([rig.matrix(*shape) for shape in shapes], biases)
    return rig.on_rows(partial(op, params), hidden)


def _experts(rig: Rig, op: optional.Experts[Any]) -> list[HostArray]:
    spec = op.spec
    hidden, inner = spec.hidden_size, spec.intermediate_size
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    params = op.pack([rig.matrix(*shape) for shape in shapes] for _ in range(spec.num_experts))
    # The last gives each expert enough rows for a kernel that is made for prompts.
    crowd = min(33 * spec.num_experts // spec.top_k, rig.backend.settings.limits.max_tokens)
    results = []
    for rows in sorted({*rig.row_counts[:2], crowd}):
        x, logits = (rig.put(rig.random(rows, width)) for width in (hidden, spec.num_experts))
        results += rig.get(op(params, x, logits))
    return results


def _embedding(rig: Rig, op: ops.Embedding[Any]) -> list[HostArray]:
    vocab = op.spec.vocab_size
    params = op.pack(rig.matrix(vocab, op.spec.hidden_size))
    token_ids = [np.append(rig.rng.integers(vocab, size=n - 1), vocab - 1) for n in rig.row_counts]
    return rig.get(tuple(op(params, rig.put(some)) for some in token_ids))


def _norm(vectors: int, inputs: int, rig: Rig, op: Any) -> list[HostArray]:
    params = [rig.put(rig.random(op.spec.size), "float32") for _ in range(vectors)]
    return rig.on_rows(partial(op, *params), *[op.spec.size] * inputs)


def _elementwise(inputs: int, rig: Rig, op: Any) -> list[HostArray]:
    return [result for width in rig.widths for result in rig.on_rows(op, *[width] * inputs)]


def _rope(rig: Rig, op: ops.Rope[Any]) -> list[HostArray]:
    table, results = rope_table(rig, 300, op.spec), []
    for rows in rig.row_counts:
        positions, x = rig.rng.integers(300, size=rows), rig.random(rows, 3 * op.spec)
        results += rig.get(op(table, rig.put(positions), rig.put(x)))
    return results


def rope_table(rig: Rig, positions: int, head_size: int) -> Any:
    angles = rig.rng.uniform(0, 2 * np.pi, (positions, head_size // 2))
    return rig.put(np.hstack([np.cos(angles), np.sin(angles)]), "float32")


def _take_rows(rig: Rig, op: ops.TakeRows[Any]) -> list[HostArray]:
    rows = rig.row_counts[-1]
    x = rig.put(rig.random(rows, rig.widths[0]))
    return rig.get(tuple(op(x, rig.put(rig.rng.integers(rows, size=n))) for n in rig.row_counts))


def _mean_rows(rig: Rig, op: optional.MeanRows[Any]) -> list[HostArray]:
    ends = np.array(rig.row_counts)
    x = rig.put(rig.random(int(ends[-1]), rig.widths[0]))
    return rig.get(op(x, rig.put(np.append(0, ends[:-1])), rig.put(ends)))


def _local_tokens(rig: Rig, op: optional.LocalTokens[Any]) -> list[HostArray]:
    first, end = op.spec.first, op.spec.first + op.spec.count
    return rig.get(op(rig.put(np.array([0, max(0, first - 1), first, end - 1, end]))))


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
    optional.Experts.kind: _experts,
    optional.MeanRows.kind: _mean_rows,
    optional.LocalTokens.kind: _local_tokens,
}

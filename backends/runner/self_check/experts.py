"""The self-check's trials of an MoE layer's ops."""

from typing import Any

import numpy as np

from ferrule.backends.runner.self_check.harness import Harness, Trial
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import (
    Experts,
    ExpertsSpec,
    RoutedExperts,
    RoutedExpertsSpec,
    Router,
    RouterParams,
    RouterSpec,
    Routing,
)
from ferrule.core.contract.ops import LinearWeights

_NEAR_TIE = 1e-5
"""The gap between two scores under which float32 may rightly put either first."""


def _router(harness: Harness, op: Router[Any]) -> list[HostArray]:
    spec, results = op.spec, []
    bias = harness.random(spec.num_experts, std=1 / 8) if spec.choice_bias else None
    scales = harness.rng.uniform(0.5, 2, spec.num_experts) if spec.scaled else None
    vectors = (None if each is None else harness.put(each, "float32") for each in (bias, scales))
    params = RouterParams(*vectors)
    for rows in harness.row_counts:
        for dtype in (None, "float32"):
            logits = harness.random(rows, spec.num_experts)
            ids, weights = harness.get(op(params, harness.put(logits, dtype)))
            order, is_clear = ids.argsort(1), _has_no_near_tie(spec, logits, bias)
            results += [np.take_along_axis(each, order, 1)[is_clear] for each in (ids, weights)]
    return results


def _has_no_near_tie(spec: RouterSpec, logits: HostArray, bias: HostArray | None) -> HostArray:
    """Returns which rows have only one right choice. In an exact tie, the contract names it."""
    powers = np.exp(logits.astype(np.float64))
    merits = powers / (powers.sum(1, keepdims=True) if spec.scoring == "softmax" else 1 + powers)
    merits += 0 if bias is None else bias.astype(np.float64)

    def is_clear(values: HostArray, kept: int) -> HostArray:
        gaps = -np.diff(-np.sort(-values)[:, kept - 1 : kept + 1])
        clear: HostArray = ((gaps == 0) | (gaps > _NEAR_TIE)).all(1)
        return clear

    groups = merits.reshape(len(merits), spec.num_groups, -1)
    totals = np.sort(groups)[..., -2:].sum(2)
    ranks = np.argsort(-totals, kind="stable").argsort()
    allowed = np.where(ranks[..., None] < spec.top_groups, groups, -1e9).reshape(merits.shape)
    return is_clear(totals, spec.top_groups) & is_clear(allowed, spec.top_k)


def _row_counts(harness: Harness, spec: ExpertsSpec | RoutedExpertsSpec) -> list[int]:
    # The last gives each expert enough rows for a kernel that is made for prefill.
    many = min(33 * spec.num_experts // spec.top_k, harness.backend.settings.limits.max_tokens)
    return sorted({*harness.row_counts[:3], many})


def _routed_experts(harness: Harness, op: RoutedExperts[Any]) -> list[HostArray]:
    spec, results = op.spec, []
    hidden, inner = spec.hidden_size, spec.intermediate_size
    shapes = [(inner, hidden)] * (1 + spec.gated) + [(hidden, inner)]
    in_blocks = harness.scale_layouts[-1]  # as checkpoints have them; experts are slow to pack
    params = op.pack(
        LinearWeights(
            harness.weights(shapes, in_blocks),
            [harness.random(outputs) for outputs, _ in shapes if spec.bias],
        )
        for _ in range(spec.num_experts)
    )
    std = spec.clamp.limit / 2 if spec.clamp else 1  # so that some products pass the limit
    for rows in _row_counts(harness, spec):
        ids = harness.rng.random((rows, spec.num_experts)).argsort(1)[:, : spec.top_k]
        weights = harness.rng.uniform(0.5, 1.5, ids.shape) / spec.top_k
        routing = Routing(harness.put(ids), harness.put(weights, "float32"))
        x = harness.put(harness.random(rows, hidden, std=std))
        results += harness.get(op(params, x, routing))
    return results


def _experts(harness: Harness, op: Experts[Any]) -> list[HostArray]:
    spec, results = op.spec, []
    hidden, inner = spec.hidden_size, spec.intermediate_size
    shapes, in_blocks = [(inner, hidden)] * 2 + [(hidden, inner)], harness.scale_layouts[-1]
    params = op.pack(harness.weights(shapes, in_blocks) for _ in range(spec.num_experts))
    for rows in _row_counts(harness, spec):
        x, logits = (harness.put(harness.random(rows, size)) for size in (hidden, spec.num_experts))
        results += harness.get(op(params, x, logits))
    return results


TRIALS: dict[str, Trial] = {
    Router.kind: _router,
    RoutedExperts.kind: _routed_experts,
    Experts.kind: _experts,
}

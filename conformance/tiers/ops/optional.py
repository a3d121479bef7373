"""Checks the ops that only some models need. A missing op counts as not claimed."""

from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.compare import require_equal
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.tiers.ops.rowwise import (
    ActivationCase,
    Shape,
    activations,
    mixed_magnitudes,
    shapes,
    try_rows,
)
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.fused import MLP, AddLayerNorm, MLPSpec
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.ops import NormSpec
from ferrule.core.contract.optional import (
    Activate,
    ActivateSpec,
    Experts,
    ExpertsSpec,
    LayerNorm,
    LocalTokens,
    MeanRows,
    PackedAttention,
    PackedAttentionSpec,
    TokenRange,
)
from ferrule.core.tree import Tree, map_leaves

checks = Checks("ops")

_EPS = 1e-5


@dataclass(frozen=True, slots=True)
class ExpertsCase:
    """The sizes and routing options with which to test `Experts`."""

    rows: int
    hidden: int
    num_experts: int
    top_k: int
    renormalize: bool

    def __str__(self) -> str:
        scaled = ", renormalised" * self.renormalize
        return f"{self.rows} x {self.hidden}, {self.top_k} of {self.num_experts} experts{scaled}"


@dataclass(frozen=True, slots=True)
class PackedCase:
    """The heads and sequence lengths with which to test `PackedAttention`."""

    heads: int
    head_size: int
    lengths: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.heads} heads of {self.head_size}, sequences of {list(self.lengths)}"


def _norm_params(harness: OpHarness, size: int) -> tuple[Tree, partial[HostArray]]:
    weight, bias = harness.random(2, size)
    definition = partial(reference.layer_norm, weight=weight, bias=bias, eps=_EPS)
    return (harness.put(weight, "float32"), harness.put(bias, "float32")), definition


@checks.add(
    "layer-norm",
    rule="LayerNorm centres and scales each row, whatever its magnitude and its mean",
    cause="the variance is taken as a difference of two large means, or is divided by n - 1",
)
def layer_norm(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: LayerNorm[Any] = harness.op(LayerNorm, NormSpec(shape.features, _EPS))
        params, definition = _norm_params(harness, shape.features)
        x = mixed_magnitudes(harness, shape)
        x[0] = 96 + np.round(2 * x[0]) / 2  # far from 0, and still exact in any type
        try_rows(harness, lambda both, x: op(both[0], both[1], x), definition, x, params=params)

    return target.sweep(LayerNorm, shapes(target), attempt)


@checks.add(
    "add-layer-norm",
    rule="AddLayerNorm gives the normalised sum, then the sum",
    cause="the two results are swapped, or the bias is lost",
)
def add_layer_norm(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: AddLayerNorm[Any] = harness.op(AddLayerNorm, NormSpec(shape.features, _EPS))
        params, normalise = _norm_params(harness, shape.features)
        try_rows(
            harness,
            lambda both, x, residual: op(both[0], both[1], x, residual),
            lambda x, residual: (normalise(total := reference.to_f64(x) + residual), total),
            mixed_magnitudes(harness, shape),
            mixed_magnitudes(harness, shape),
            params=params,
        )

    return target.sweep(AddLayerNorm, shapes(target), attempt)


@checks.add(
    "activate",
    rule="Activate gives `outer * function(inner * x)`, for each function that it does not refuse",
    cause="one GELU stands in for the other, a factor is lost, or the exponential overflows",
)
def activate(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, tried: ActivationCase) -> None:
        inner, outer = (0.5, 3.0) if tried.function in ("tanh", "identity") else (1.0, 1.0)
        op: Activate[Any] = harness.op(Activate, ActivateSpec(tried.function, inner, outer))
        x = harness.random(tried.rows, tried.features, std=2)
        x[1:2, :2] = -200, 200

        def definition(x: HostArray) -> HostArray:
            return outer * reference.activate(tried.function, inner * x)

        try_rows(harness, lambda _, x: op(x), definition, x)

    return target.sweep(Activate, activations(target, "gelu"), attempt)


@checks.add(
    "mlp",
    rule="MLP gives `down(activation(up(x)))`",
    cause="the spec's activation is ignored, or a bias is lost",
)
def mlp(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, tried: ActivationCase) -> None:
        hidden, inner, has_bias = tried.features, tried.features * 3 // 2, tried.rows in (3, 5)
        op: MLP[Any] = harness.op(MLP, MLPSpec(hidden, inner, tried.function, has_bias))
        sizes = (inner, hidden), (hidden, inner)
        weights = [harness.random(*size, std=size[1] ** -0.5) for size in sizes]
        biases = [harness.random(size[0]) * has_bias for size in sizes]

        def definition(x: HostArray) -> HostArray:
            up = reference.activate(tried.function, reference.linear(x, weights[0], biases[0]))
            return reference.linear(up, weights[1], biases[1])

        params = op.pack(weights, biases if has_bias else ())
        try_rows(harness, op, definition, harness.random(tried.rows, hidden), params=params)

    return target.sweep(MLP, activations(target, "gelu"), attempt)


@checks.add(
    "experts",
    rule="Experts sums each row's `top_k` likeliest experts by probability, the lower in a tie",
    cause="the softmax comes after the choice, or an expert's rows are dropped past a capacity",
)
def experts(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, routing: ExpertsCase) -> None:
        hidden, inner = routing.hidden, routing.hidden * 3 // 4
        spec = ExpertsSpec(
            hidden_size=hidden,
            intermediate_size=inner,
            activation="silu",
            num_experts=routing.num_experts,
            top_k=routing.top_k,
            renormalize=routing.renormalize,
        )
        op: Experts[Any] = harness.op(Experts, spec)
        sizes = (inner, hidden), (inner, hidden), (hidden, inner)
        matrices = [
            [harness.random(*size, std=size[1] ** -0.5) for size in sizes]
            for _ in range(routing.num_experts)
        ]
        router = harness.random(routing.rows, routing.num_experts)
        router[1:2] = 0.5  # all tie
        router[2:, -1] = 3  # one expert gets nearly every row

        def definition(x: HostArray, router: HostArray) -> HostArray:
            return reference.experts(x, router, matrices, "silu", spec.top_k, spec.renormalize)

        x = harness.random(routing.rows, hidden)
        try_rows(harness, op, definition, x, router, params=op.pack(iter(matrices)))

    larger = [
        ExpertsCase(1, 64, 8, 2, True),
        ExpertsCase(17, 100, 3, 3, True),
        ExpertsCase(131, 64, 60, 8, False),
    ]
    return target.sweep(
        Experts, target.profile.cases([ExpertsCase(3, 48, 5, 2, False)], larger), attempt
    )


@checks.add(
    "packed-attention",
    rule="PackedAttention lets a token see all of its own sequence, and nothing of any other",
    cause="the mask is causal, a tile reaches into the next sequence, or padding divides by zero",
)
def packed_attention(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, packing: PackedCase) -> None:
        size, scale = packing.head_size, 1.25 * packing.head_size**-0.5
        spec = PackedAttentionSpec(num_heads=packing.heads, head_size=size, scale=scale)
        op: PackedAttention[Any] = harness.op(PackedAttention, spec)
        starts = np.cumsum([0, *packing.lengths], dtype=np.int32)
        live = int(starts[-1])
        shape = StepShape(live + 3, len(starts), -(-live // target.block_size), decode_only=False)
        meta = op.prepare(starts, shape)
        sizes, empty_sizes = (
            map_leaves(np.shape, tree) for tree in (meta, op.prepare(starts[:1], shape))
        )
        cause = "`prepare` sizes an array by the batch's contents, which no graph can replay"
        require(sizes == empty_sizes, f"meta of shapes {empty_sizes}", sizes, cause)

        q, k, v = harness.random(3, shape.tokens, packing.heads * size)
        expected = [
            reference.attention(q[a:b], k[a:b], v[a:b], size, scale, None, causal=False)
            for a, b in pairwise(starts)
        ]
        arrays, guards = zip(*map(harness.put_between_guards, (q, k, v)), strict=True)
        out = harness.call(op, *arrays, harness.device.upload(meta), guards=guards)
        harness.require_activations("output", out[:live], np.vstack(expected))
        finite = np.isfinite(reference.to_f64(out[live:])).all()
        require(finite, "finite outputs for padding tokens", "NaN or infinity")

    larger = [PackedCase(3, 80, (15, 16, 17, 1)), PackedCase(2, 64, (300, 2, 129))]
    cases = target.profile.cases([PackedCase(2, 32, (5, 1, 3))], larger)
    return target.sweep(PackedAttention, cases, attempt)


@checks.add(
    "mean-rows",
    rule="MeanRows averages exactly the rows of each span, in float32",
    cause="the end is taken as inclusive, rows outside are weighted by 0, or the sum is 16-bit",
)
def mean_rows(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: MeanRows[Any] = harness.op(MeanRows)
        x, last = harness.random(shape.rows, shape.features), shape.rows - 1
        x[:, 0] = 384  # a long sum of it overflows float16, and stalls in bfloat16
        spans = np.array([(0, 1), (2, last), (last, last + 1), (0, 1)])
        expected = np.stack([reference.to_f64(x[start:end]).mean(0) for start, end in spans])
        for description in ("", "with NaN in a row that no span holds"):
            with case(description or "spans of one row and of many"):
                x[1] = np.nan if description else x[1]
                means = harness.call(
                    op, harness.put(x), *(harness.put(end.copy()) for end in spans.T)
                )
                harness.require_activations("column 0", means[:, :1], expected[:, :1])
                harness.require_activations("the other columns", means[:, 1:], expected[:, 1:])

    return target.sweep(MeanRows, target.profile.cases([Shape(6, 38)], [Shape(520, 1100)]), attempt)


@checks.add(
    "local-tokens",
    rule="LocalTokens gives `id - first` inside its range, and `count` outside",
    cause="an edge of the range is off by one",
)
def local_tokens(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, span: TokenRange) -> None:
        op: LocalTokens[Any] = harness.op(LocalTokens, span)
        first, end = span.first, span.first + span.count
        ids = np.array([0, max(first - 1, 0), first, first + 1, end - 1, end, end + 1, 2**20])
        local = harness.call(op, harness.put(ids))
        require(local.dtype == np.int32, "int32 ids", local.dtype)
        expected = np.where((first <= ids) & (ids < end), ids - first, span.count)
        require_equal("ids", local, expected)

    cases = target.profile.cases([TokenRange(100, 59)], [TokenRange(0, 70_001)])
    return target.sweep(LocalTokens, cases, attempt)

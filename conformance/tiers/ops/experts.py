"""Checks the experts of an MoE layer, apart from the router and fused with it."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import experts as reference
from ferrule.conformance.reference.quantized import weights_of
from ferrule.conformance.schemes import Schemes, formats_in
from ferrule.conformance.tiers.ops.elementwise import FUNCTIONS
from ferrule.conformance.tiers.ops.mlps import MLPCase, mlp_input
from ferrule.conformance.tiers.ops.router import telling_logits
from ferrule.conformance.tiers.ops.rowwise import Layer, sweep_layers
from ferrule.conformance.tiers.ops.sizes import INNER_SIZE, PREFILL_ROWS, Cases
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import (
    ClampedSwiglu,
    Experts,
    ExpertsSpec,
    RoutedExperts,
    RoutedExpertsSpec,
    RouterSpec,
    Routing,
)
from ferrule.core.contract.ops import LinearWeights

checks = Checks("ops")

CLAMP = ClampedSwiglu(limit=1.5, alpha=1.625)
"""Low enough for ordinary rows to reach, and not gpt-oss's values, which a kernel might assume."""


@dataclass(frozen=True, slots=True)
class ExpertsCase:
    """The sizes and the routing with which to test experts. `Experts` lacks the last three."""

    rows: int
    hidden: int
    inner: int
    num_experts: int
    top_k: int
    renormalize: bool = True
    routing: Literal["even", "skewed", "one-sided"] = "even"
    """With "skewed" one expert gets nearly every row, and with "one-sided" most get none."""
    function: Activation = "silu"
    gated: bool = True
    bias: bool = False
    clamp: ClampedSwiglu | None = None

    @property
    def router(self) -> RouterSpec:
        return RouterSpec(
            num_experts=self.num_experts, top_k=self.top_k, renormalize=self.renormalize
        )

    def __str__(self) -> str:
        kind = "clamped" if self.clamp else self.function + ", ungated" * (not self.gated)
        sizes = f"{self.rows} x {self.hidden} through {self.inner}, {kind}{', bias' * self.bias}"
        chosen = f"{self.top_k} of {self.num_experts} experts{', renormalised' * self.renormalize}"
        return f"{sizes}, {chosen}, {self.routing} routing"


def _input(harness: OpHarness, each: ExpertsCase, schemes: Schemes) -> HostArray:
    function = "tanh" if each.clamp else each.function  # a clamp saturates too
    return mlp_input(harness, MLPCase(each.rows, each.hidden, each.inner, function), schemes)


def _router_logits(harness: OpHarness, each: ExpertsCase) -> HostArray:
    logits = harness.values(each.rows, each.num_experts)
    if each.routing == "skewed":
        logits[:, -1] = 3
    elif each.routing == "one-sided":
        logits[:, -each.top_k :] += 12
    return telling_logits(logits, harness.precision.activations)


def _draw_experts(
    harness: OpHarness, each: ExpertsCase, schemes: Schemes
) -> tuple[list[LinearWeights], Callable[[HostArray, HostArray, HostArray], HostArray]]:
    """Returns a copy of each expert's tensors, and their result given `x`, ids and weights."""
    shapes = [*[(each.inner, each.hidden)] * (1 + each.gated), (each.hidden, each.inner)]
    biases = [shape[:1] for shape in shapes if each.bias]
    count, size = each.num_experts, len(shapes)
    tensors = harness.checkpoint(*shapes * count, *biases * count, schemes=[*schemes] * count)
    runs: list[Any] = [tensors[first : first + size] for first in range(0, 2 * size * count, size)]
    stored = list(map(LinearWeights, runs[:count], runs[count:]))
    floats = [(list(map(weights_of, matrices)), biases) for matrices, biases in stored]

    def definition(x: HostArray, ids: HostArray, weights: HostArray) -> HostArray:
        return reference.routed_experts(x, ids, weights, floats, each.function, each.clamp)

    return deepcopy(stored), definition


def routed_experts_layer(harness: OpHarness, each: ExpertsCase, schemes: Schemes = ()) -> Layer:
    spec = RoutedExpertsSpec(
        hidden_size=each.hidden,
        intermediate_size=each.inner,
        activation=each.function,
        num_experts=each.num_experts,
        top_k=each.top_k,
        gated=each.gated,
        bias=each.bias,
        clamp=each.clamp,
        formats=formats_in(schemes),
    )
    op: RoutedExperts[Any] = harness.op(RoutedExperts, spec)
    stored, definition = _draw_experts(harness, each, schemes)
    x = _input(harness, each, schemes)
    ids, weights, _ = reference.route(each.router, _router_logits(harness, each))
    order = harness.rng.random(ids.shape).argsort(1)
    ids, weights = (np.take_along_axis(array, order, 1) for array in (ids, weights))
    return Layer(
        lambda params, x, ids, weights: op(params, x, Routing(ids, weights)),
        definition,
        [x, ids, (1.25 * weights).astype(np.float32)],  # a router's scales may take them past 1
        op.pack(iter(stored)),
        width=each.top_k * each.inner,
        float32_inputs=[2],
    )


def experts_layer(harness: OpHarness, each: ExpertsCase, schemes: Schemes = ()) -> Layer:
    spec = ExpertsSpec(
        hidden_size=each.hidden,
        intermediate_size=each.inner,
        activation=each.function,
        num_experts=each.num_experts,
        top_k=each.top_k,
        renormalize=each.renormalize,
        formats=formats_in(schemes),
    )
    op: Experts[Any] = harness.op(Experts, spec)
    stored, definition = _draw_experts(harness, each, schemes)
    return Layer(
        op,
        lambda x, logits: definition(x, *reference.route(each.router, logits)[:2]),
        [_input(harness, each, schemes), _router_logits(harness, each)],
        op.pack(matrices for matrices, _ in stored),
        width=each.top_k * each.inner,
    )


def _plain_cases() -> Cases[ExpertsCase]:
    routings: tuple[Any, ...] = "one-sided", "even", "skewed"
    row_counts = 2, 5, 8, 9, 16, 17, 33, 64, 65, 128, 129, 256, 257, 513, 1025, 2048, 2049
    by_rows = [
        ExpertsCase(rows, 64, 64, 4, 2, index % 2 == 1, routings[index % 3])
        for index, rows in enumerate(row_counts)
    ]
    counts = (2, 1), (9, 3), (16, 1), (17, 16), (33, 5), (64, 6), (65, 9), (128, 8), (129, 4)
    by_experts = [
        ExpertsCase(33, 64, 64, count, top_k, count % 2 == 0, routings[index % 3])
        for index, (count, top_k) in enumerate(counts)
    ]
    widths = 128, 257, 640, 1152, 2049, 4224, 8320
    return Cases(
        basic=[ExpertsCase(3, 48, 36, 5, 2, False, "skewed")],
        quick=[ExpertsCase(1, 64, 64, 72, 8), ExpertsCase(67, 64, 64, 3, 1, False, "one-sided")],
        varied=[
            ExpertsCase(9, 128, 128, 8, 2),
            ExpertsCase(17, 100, 75, 3, 3),
            ExpertsCase(131, 64, 48, 60, 8, False, "skewed"),
        ],
        sizes=[
            *(ExpertsCase(9, 64, 64, 4, 2, function=name) for name in FUNCTIONS if name != "silu"),
            *by_rows,
            ExpertsCase(5, 64, 64, 4, 2, routing="skewed"),  # the same op again, with few rows
            *by_experts,
            *(ExpertsCase(5, width, 64, 3, 2) for width in widths),
            *(ExpertsCase(5, 64, width, 3, 2) for width in (*widths, 16_512)),
            ExpertsCase(131, 512, 768, 4, 2),
            ExpertsCase(1, 64, 64, 256, 8),
            ExpertsCase(67, 64, 64, 512, 10, routing="skewed"),
            ExpertsCase(8321, 32, 32, 16, 8),  # more assignments than 16 bits count
        ],
        edges=[ExpertsCase(PREFILL_ROWS, 64, INNER_SIZE // 2, 3, 2)],
    )


@checks.add(
    "routed-experts",
    rule="RoutedExperts sums the MLPs of each row's experts, in any order, by their weights",
    cause="the down bias is not weighted, the gate is clamped from below, the weights are "
    "renormalised or rounded, or an expert's rows are dropped past a capacity",
)
def routed_experts(target: BackendUnderTest) -> str:
    clamped = partial(ExpertsCase, bias=True, clamp=CLAMP)
    ungated = partial(ExpertsCase, function="relu", gated=False)
    plain, sizes = _plain_cases(), [(1, 128, 128, 4, 2), (131, 100, 257, 9, 4), (5, 2880, 96, 3, 2)]
    cases = replace(
        plain,
        basic=[*plain.basic, clamped(3, 48, 36, 3, 2)],
        quick=[ungated(3, 48, 36, 3, 2), *plain.quick],
        varied=[
            *plain.varied,
            ExpertsCase(9, 128, 64, 4, 2, bias=True),
            ExpertsCase(9, 128, 64, 4, 2, clamp=CLAMP),
            ungated(9, 128, 64, 4, 2, bias=True),
        ],
        sizes=[*(kind(*each) for each in sizes for kind in (clamped, ungated)), *plain.sizes],
    )
    return sweep_layers(target, RoutedExperts, cases, routed_experts_layer)


@checks.add(
    "experts",
    rule="Experts sums each row's `top_k` likeliest experts by probability, the lower in a tie",
    cause="the softmax comes after the choice, or an expert's rows are dropped past a capacity",
)
def experts(target: BackendUnderTest) -> str:
    return sweep_layers(target, Experts, _plain_cases(), experts_layer)

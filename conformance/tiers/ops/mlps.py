"""Checks the fused MLPs and the experts of an MoE layer."""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks
from ferrule.conformance.harness.ops import OpHarness, exact_in
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.reference.quantized import weights_of
from ferrule.conformance.schemes import Schemes, formats_in
from ferrule.conformance.tiers.ops.elementwise import FUNCTIONS
from ferrule.conformance.tiers.ops.linear import pack_copies
from ferrule.conformance.tiers.ops.rowwise import Layer, sweep_layers, varied_rows
from ferrule.conformance.tiers.ops.sizes import (
    GRID_ROWS,
    INNER_SIZE,
    PREFILL_ROWS,
    Cases,
    ladder,
    real_rows,
)
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import Experts, ExpertsSpec
from ferrule.core.contract.fused import MLP, GatedMLP, GatedMLPSpec, MLPSpec

checks = Checks("ops")


@dataclass(frozen=True, slots=True)
class MLPCase:
    """The sizes and options with which to test an MLP."""

    rows: int
    hidden: int
    inner: int
    function: Activation = "silu"
    bias: bool = False

    def __str__(self) -> str:
        sizes = f"{self.rows} x {self.hidden} through {self.inner}"
        return f"{sizes}, {self.function}{', with bias' * self.bias}"


def _mlp_input(harness: OpHarness, each: "MLPCase | ExpertsCase", schemes: Schemes) -> HostArray:
    # A saturating function turns the rounding of a large input into a change of sign, and a gate
    # multiplies the errors of inputs that were rounded on an outlier's scale.
    is_mild = each.function in ("tanh", "sigmoid") or (schemes and harness.is_coarse)
    return varied_rows(harness, each.rows, each.hidden, 2 if is_mild else 32, tiny=2**-4)


def mlp_layer(harness: OpHarness, each: MLPCase, *, gated: bool, schemes: Schemes = ()) -> Layer:
    settings = each.hidden, each.inner, each.function, each.bias, formats_in(schemes)
    op = (
        harness.op(GatedMLP, GatedMLPSpec(*settings))
        if gated
        else harness.op(MLP, MLPSpec(*settings))
    )
    shapes = [*[(each.inner, each.hidden)] * (1 + gated), (each.hidden, each.inner)]
    bias_shapes = [shape[:1] for shape in shapes if each.bias]
    tensors = harness.checkpoint(*shapes, *bias_shapes, schemes=schemes)
    stored, biases = tensors[: len(shapes)], tensors[len(shapes) :]
    weights = list(map(weights_of, stored))

    def project(x: HostArray, part: int) -> HostArray:
        return reference.linear(x, weights[part], biases[part] if biases else None)

    def definition(x: HostArray) -> HostArray:
        inner = reference.activate(each.function, project(x, 0))
        return project(inner * project(x, 1) if gated else inner, -1)

    x = _mlp_input(harness, each, schemes)
    return Layer(op, definition, [x], pack_copies(op, stored, biases), width=each.inner)


def _mlp_cases(default: Activation) -> Cases[MLPCase]:
    sized = partial(MLPCase, function=default)
    others = [function for function in FUNCTIONS if function != default]
    sizes = [MLPCase(67, 128, 256, function, bias=True) for function in others]
    for index, shape in enumerate(ladder()):
        rows, width, bias = shape.rows, shape.features, index % 2 == 0
        other = 128 if max(rows, width) <= 1024 else 64
        sizes.append(sized(rows, other, width, bias=bias))
        if width > 128 and rows % 2:
            sizes.append(sized(rows, width, other, bias=not bias))
    return Cases(
        basic=[
            sized(1, 64, 96),
            sized(3, 38, 57, bias=True),
            *(MLPCase(3, 38, 57, name, bias=True) for name in others if name.startswith("gelu")),
        ],
        quick=[sized(2, 128, 4224), sized(131, 128, 128, bias=True)],
        varied=[
            *(MLPCase(9, 128, 256, function) for function in others),
            sized(9, 128, 256, bias=True),
            sized(17, 100, 150),
            sized(35, 128, 128),
            sized(67, 576, 896),
        ],
        sizes=[
            *sizes,
            *(sized(rows, 512, 1024) for rows in reversed(real_rows(9))),
            *(sized(rows, 64, 32_896) for rows in (1, 5)),
            sized(GRID_ROWS, 32, 32),
        ],
        edges=[sized(PREFILL_ROWS, 128, INNER_SIZE)],
    )


@checks.add(
    "gated-mlp",
    rule="GatedMLP gives `down(activation(gate(x)) * up(x))`",
    cause="gate and up are packed in the wrong order, or a bias is lost",
)
def gated_mlp(target: BackendUnderTest) -> str:
    return sweep_layers(target, GatedMLP, _mlp_cases("silu"), partial(mlp_layer, gated=True))


@checks.add(
    "mlp",
    rule="MLP gives `down(activation(up(x)))`",
    cause="the spec's activation is ignored, or a bias is lost",
)
def mlp(target: BackendUnderTest) -> str:
    return sweep_layers(target, MLP, _mlp_cases("gelu"), partial(mlp_layer, gated=False))


@dataclass(frozen=True, slots=True)
class ExpertsCase:
    """The sizes and the routing with which to test `Experts`."""

    rows: int
    hidden: int
    inner: int
    num_experts: int
    top_k: int
    renormalize: bool = True
    routing: Literal["even", "skewed", "one-sided"] = "even"
    """With "skewed" one expert gets nearly every row, and with "one-sided" most get none."""
    function: Activation = "silu"

    def __str__(self) -> str:
        sizes = f"{self.rows} x {self.hidden} through {self.inner}, {self.function}"
        chosen = f"{self.top_k} of {self.num_experts} experts{', renormalised' * self.renormalize}"
        return f"{sizes}, {chosen}, {self.routing} routing"


def _router_logits(harness: OpHarness, each: ExpertsCase) -> HostArray:
    router = harness.values(each.rows, each.num_experts)
    if each.routing == "skewed":
        router[:, -1] = 3
    elif each.routing == "one-sided":
        router[:, -each.top_k :] += 12
    router[0, -1] = router[0].max() + 0.5
    router[1:2] = 0.5  # all tie
    router[2:3] += 100  # past where a float32 exponential overflows
    router[3:4] -= 120  # and underflows
    router[4:5] = np.round(router[4:5])  # some tie
    router[6:7] = router[6:7] / 256 + 2  # apart only in float32
    # No two are so close that a float32 softmax makes them tie.
    return exact_in(np.round(router * 2**14) / 2**14, harness.precision.activations)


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
    up = each.inner, each.hidden
    shapes = [up, up, up[::-1]] * each.num_experts
    tensors = harness.checkpoint(*shapes, schemes=[*schemes] * each.num_experts)
    stored = [tensors[first : first + 3] for first in range(0, len(tensors), 3)]
    matrices = [list(map(weights_of, expert)) for expert in stored]

    def definition(x: HostArray, router: HostArray) -> HostArray:
        return reference.experts(x, router, matrices, each.function, spec.top_k, spec.renormalize)

    x = _mlp_input(harness, each, schemes)
    params = op.pack(deepcopy(expert) for expert in stored)
    return Layer(
        op, definition, [x, _router_logits(harness, each)], params, width=each.top_k * each.inner
    )


@checks.add(
    "experts",
    rule="Experts sums each row's `top_k` likeliest experts by probability, the lower in a tie",
    cause="the softmax comes after the choice, or an expert's rows are dropped past a capacity",
)
def experts(target: BackendUnderTest) -> str:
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
    cases = Cases(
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
    return sweep_layers(target, Experts, cases, experts_layer)

"""Checks the ops that work on single values or on pairs: sums, products, rope and activations."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks
from ferrule.conformance.harness.ops import OpHarness, exact_in
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.tiers.ops.linear import telling_ids
from ferrule.conformance.tiers.ops.rowwise import Layer, sweep_layers, varied_rows
from ferrule.conformance.tiers.ops.sizes import (
    GRID_ROWS,
    HIDDEN_SIZE,
    INNER_SIZE,
    PREFILL_ROWS,
    Cases,
    Shape,
    convert,
    ladder,
    row_cases,
)
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.ops import Add, GatedActivation, Rope
from ferrule.core.contract.optional import Activate, ActivateSpec, Multiply

checks = Checks("ops")

FUNCTIONS: tuple[Activation, ...] = get_args(Activation)


def add_layer(harness: OpHarness, shape: Shape) -> Layer:
    op: Add[Any] = harness.op(Add)
    x, y = (varied_rows(harness, shape.rows, shape.features) for _ in "xy")
    layer = Layer(lambda _, x, y: op(x, y), lambda x, y: reference.to_f64(x) + y, [x, y])
    return replace(layer, tolerance=harness.tolerance / 2)  # a sum is rounded only once


@checks.add("add", rule="Add gives `x + y`", cause="a row stride is taken for the width")
def add(target: BackendUnderTest) -> str:
    return sweep_layers(target, Add, row_cases(), add_layer)


@dataclass(frozen=True, slots=True)
class MultiplyCase:
    """The size of `x`, what `y` has a factor for, and whether it is float32."""

    rows: int
    features: int
    per: Literal["value", "row", "column"] = "value"
    float32: bool = False

    def __str__(self) -> str:
        factor = "float32 factor" if self.float32 else "factor"
        return f"{self.rows} x {self.features}, a {factor} for each {self.per}"


def multiply_layer(harness: OpHarness, each: MultiplyCase) -> Layer:
    op: Multiply[Any] = harness.op(Multiply)
    x = varied_rows(harness, each.rows, each.features)
    shape = 1 if each.per == "column" else each.rows, 1 if each.per == "row" else each.features
    dtype = "float32" if each.float32 else harness.precision.activations
    y = exact_in(harness.rng.uniform(0.5, 2, shape) * harness.rng.choice([-1, 1], shape), dtype)
    layer = Layer(
        lambda _, x, y: op(x, y),
        lambda x, y: reference.to_f64(x) * y,
        [x, y],
        tolerance=harness.tolerance / 2,
        float32_inputs=[1] * each.float32,
    )
    if each.per != "column":
        return layer
    return replace(  # such a factor is a weight
        layer,
        run=lambda y, x: op(x, y),
        definition=partial(layer.definition, y=y),
        inputs=[x],
        params=harness.put(y, dtype),
    )


@checks.add(
    "multiply",
    rule="Multiply gives `x * y`, with a factor for each value, each row or each column",
    cause="`y` is read with the strides or in the type of `x`, or a square `x` hides its axis",
)
def multiply(target: BackendUnderTest) -> str:
    forms: list[tuple[Any, bool]] = [("value", False), ("row", False), ("column", True)]
    forms += [(per, not float32) for per, float32 in forms]

    def sized(shape: Shape) -> MultiplyCase:
        return MultiplyCase(shape.rows, shape.features, *forms[(shape.rows + shape.features) % 6])

    cases = convert(row_cases(), sized)
    cases = replace(
        cases,
        basic=[MultiplyCase(3, 38, *form) for form in forms[:3]],
        quick=[*(MultiplyCase(16, 16, *form) for form in forms), *cases.quick],
        varied=[MultiplyCase(16, 16, *form) for form in forms],
    )
    return sweep_layers(target, Multiply, cases, multiply_layer)


@dataclass(frozen=True, slots=True)
class RopeCase:
    """The heads of a test input, and the number of positions in the table."""

    rows: int
    heads: int
    head_size: int
    positions: int = 300

    def __str__(self) -> str:
        return f"{self.rows} x {self.heads} heads of {self.head_size}, {self.positions} positions"


def rope_layer(harness: OpHarness, each: RopeCase) -> Layer:
    op: Rope[Any] = harness.op(Rope, each.head_size)
    # YaRN scales its table, so a row's cosines and sines need not lie on the unit circle.
    table = harness.values(each.positions, each.head_size, std=0.75)

    def definition(positions: HostArray, x: HostArray) -> HostArray:
        cos, sin = np.split(reference.to_f64(table[positions]), 2, axis=1)
        return reference.rope(x, cos + 1j * sin)

    positions = telling_ids(harness, each.rows, each.positions)
    x = varied_rows(harness, each.rows, each.heads * each.head_size)
    return Layer(op, definition, [positions, x], harness.put(table, "float32"))


@checks.add(
    "rope",
    rule="Rope turns feature `i` of each head with feature `i + head_size / 2`, by the table's row",
    cause="neighbouring features are paired, the row number is used for the position, or angles "
    "are taken from the table and its scale is lost",
)
def rope(target: BackendUnderTest) -> str:
    def as_heads(shape: Shape) -> RopeCase:
        size = 128 if shape.features > 256 else 64
        heads = -(-shape.features // size) if shape.features % 2 else shape.features // size
        return RopeCase(shape.rows, heads, size, positions=max(300, shape.rows))

    cases = Cases(
        basic=[RopeCase(1, 3, 64), RopeCase(3, 3, 10)],
        quick=[RopeCase(3, 65, 128), RopeCase(259, 1, 32, positions=65_600)],
        varied=[RopeCase(9, 2, 128), RopeCase(17, 3, 80), RopeCase(67, 5, 64)],
        sizes=[
            *(RopeCase(9, 3, size) for size in (8, 16, 32, 66, 96, 130, 192, 256, 512)),
            *map(as_heads, ladder()),
            RopeCase(GRID_ROWS, 1, 32),
            RopeCase(67, 2, 64, positions=2**18 + 64),
            RopeCase(67, 2, 8, positions=2**20 + 64),
        ],
        edges=[as_heads(Shape(PREFILL_ROWS, HIDDEN_SIZE))],
    )
    return sweep_layers(target, Rope, cases, rope_layer)


@dataclass(frozen=True, slots=True)
class ActivationCase:
    """The size of a test input, the function to apply, and `Activate`'s factors."""

    rows: int
    features: int
    function: Activation
    inner: float = 1.0
    outer: float = 1.0

    def __str__(self) -> str:
        factors = f" between factors {self.inner:.3g} and {self.outer:.3g}"
        scaled = factors * (self.inner != 1 or self.outer != 1)
        return f"{self.rows} x {self.features}, {self.function}{scaled}"


def _activation_cases(default: Activation) -> Cases[ActivationCase]:
    """Returns every size with the default function, and a few with each of the others."""
    cases = convert(
        row_cases(15), lambda shape: ActivationCase(shape.rows, shape.features, default)
    )
    others = [function for function in FUNCTIONS if function != default]
    gelus = [function for function in others if function.startswith("gelu")]
    return Cases(
        basic=[*cases.basic, *(ActivationCase(3, 38, function) for function in gelus)],
        quick=[*(ActivationCase(9, 128, function) for function in FUNCTIONS), *cases.quick],
        varied=[*(ActivationCase(9, 128, function) for function in others), *cases.varied],
        sizes=[*(ActivationCase(67, 1153, function) for function in others), *cases.sizes],
        edges=[ActivationCase(PREFILL_ROWS, INNER_SIZE, default)],
    )


def _activation_input(harness: OpHarness, each: ActivationCase) -> HostArray:
    """Returns rows that pass where exponentials overflow, and each place to clamp them at."""
    x = 2 * varied_rows(harness, each.rows, each.features, large=16, tiny=2**-5)
    x[1:2, :2] = -200, 200
    if harness.precision.activations != "float16":
        x[7:8] *= 2**9
    return x


def gated_activation_layer(harness: OpHarness, each: ActivationCase) -> Layer:
    op: GatedActivation[Any] = harness.op(GatedActivation, each.function)
    inputs = _activation_input(harness, each), harness.values(each.rows, each.features, std=2)
    inputs[1][-1] *= 16
    return Layer(lambda _, gate, up: op(gate, up), partial(reference.gated, each.function), inputs)


@checks.add(
    "gated-activation",
    rule="GatedActivation gives `activation(gate) * up`, for each function that it does not refuse",
    cause="the spec is ignored, gate and up are swapped, or the exponential overflows",
)
def gated_activation(target: BackendUnderTest) -> str:
    return sweep_layers(target, GatedActivation, _activation_cases("silu"), gated_activation_layer)


def activate_layer(harness: OpHarness, each: ActivationCase) -> Layer:
    op: Activate[Any] = harness.op(Activate, ActivateSpec(each.function, each.inner, each.outer))

    def definition(x: HostArray) -> HostArray:
        return each.outer * reference.activate(each.function, each.inner * reference.to_f64(x))

    x = exact_in(_activation_input(harness, each) / each.inner, harness.precision.activations)
    return Layer(lambda _, x: op(x), definition, [x])


@checks.add(
    "activate",
    rule="Activate gives `outer * function(inner * x)`, for each function that it does not refuse",
    cause="one GELU stands in for the other, a factor is lost, or the exponential overflows",
)
def activate(target: BackendUnderTest) -> str:
    cases = _activation_cases("gelu")
    scaled = [
        ActivationCase(9, 128, "identity", outer=3584**0.5),  # as Gemma scales its embeddings
        ActivationCase(9, 128, "tanh", 1 / 30, 30),  # and caps its logits
        *(ActivationCase(9, 128, function, 0.5, 2.7) for function in FUNCTIONS),
    ]
    cases = replace(
        cases,
        quick=[*scaled, *cases.quick],
        varied=[*cases.varied, *scaled[:2]],
        sizes=[*cases.sizes, ActivationCase(3, 262_272, "tanh", 1 / 30, 30)],
    )
    return sweep_layers(target, Activate, cases, activate_layer)

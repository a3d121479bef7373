"""Checks the fused MLPs."""

from dataclasses import dataclass
from functools import partial

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks
from ferrule.conformance.harness.ops import OpHarness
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


def mlp_input(harness: OpHarness, each: MLPCase, schemes: Schemes) -> HostArray:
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

    x = mlp_input(harness, each, schemes)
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

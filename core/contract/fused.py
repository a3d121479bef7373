"""Fused ops, which a backend may leave out: each has a default composed of primitive ops."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.ops import (
    Activation,
    Add,
    GatedActivation,
    Linear,
    LinearSpec,
    NormSpec,
    Op,
    Ops,
    RMSNorm,
)
from ferrule.core.contract.optional import Activate, ActivateSpec, LayerNorm
from ferrule.core.contract.quantized import Matrix
from ferrule.core.tree import Tree
from ferrule.core.weight_format import Formats, fusable_runs

COMPOSED_PRIORITY = -10
"""The priority of the composed defaults.

They lose to a backend's own fused op, and beat a fallback that ignores the backend's primitives.
"""
PORTABLE_NAME = "portable"
"""The name of the portable ops, and of the backend that has no others."""
PORTABLE_PRIORITY = -100
"""The priority of the portable ops, which every device with an array runtime is offered."""


class AddRMSNorm(Op[NormSpec, A]):
    """A residual add fused with `RMSNorm`: returns `rms_norm(x + residual)` and `x + residual`."""

    kind = "add_rms_norm"

    @abstractmethod
    def __call__(self, weight: A, x: A, residual: A) -> tuple[A, A]: ...


class AddLayerNorm(Op[NormSpec, A]):
    """A residual add fused with `LayerNorm`: returns the normalised sum, and the sum."""

    kind = "add_layer_norm"

    @abstractmethod
    def __call__(self, weight: A, bias: A, x: A, residual: A) -> tuple[A, A]: ...


@dataclass(frozen=True, slots=True)
class GatedMLPSpec:
    """The sizes and the activation of a `GatedMLP`, and whether its matrices have biases."""

    hidden_size: int
    intermediate_size: int
    activation: Activation
    bias: bool = False
    formats: Formats = ()
    """The formats of gate, up and down, if quantised. A backend's op gets the first two alike."""


class GatedMLP(Op[GatedMLPSpec, A]):
    """A gated MLP, such as SwiGLU: `down(activation(gate(x)) * up(x))`."""

    kind = "gated_mlp"

    @abstractmethod
    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray] = ()) -> Tree:
        """Packs `[out, in]` weights and their biases, each in the order gate, up, down."""

    @abstractmethod
    def __call__(self, params: Tree, x: A) -> A: ...


@dataclass(frozen=True, slots=True)
class MLPSpec:
    """The sizes and the activation of an `MLP`, and whether its matrices have biases."""

    hidden_size: int
    intermediate_size: int
    activation: Activation
    bias: bool = False
    formats: Formats = ()
    """The formats of up and down, if they are quantised."""


class MLP(Op[MLPSpec, A]):
    """A two-layer MLP with no gate: `down(activation(up(x)))`."""

    kind = "mlp"

    @abstractmethod
    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray] = ()) -> Tree:
        """Packs `[out, in]` weights and their biases, each in the order up, down."""

    @abstractmethod
    def __call__(self, params: Tree, x: A) -> A: ...


class ComposedAddRMSNorm(AddRMSNorm[A]):
    """The default `AddRMSNorm`, made of `Add` and `RMSNorm`."""

    name = "composed"
    priority = COMPOSED_PRIORITY
    composite = True

    def __init__(self, spec: NormSpec, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        self._add: Add[A] = ops.get(Add)
        self._norm: RMSNorm[A] = ops.get(RMSNorm, spec)

    def __call__(self, weight: A, x: A, residual: A) -> tuple[A, A]:
        total = self._add(x, residual)
        return self._norm(weight, total), total


class ComposedAddLayerNorm(AddLayerNorm[A]):
    """The default `AddLayerNorm`, made of `Add` and `LayerNorm`."""

    name = "composed"
    priority = COMPOSED_PRIORITY
    composite = True

    def __init__(self, spec: NormSpec, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        self._add: Add[A] = ops.get(Add)
        self._norm: LayerNorm[A] = ops.get(LayerNorm, spec)

    def __call__(self, weight: A, bias: A, x: A, residual: A) -> tuple[A, A]:
        total = self._add(x, residual)
        return self._norm(weight, bias, total), total


def _why_no_linear(parts: Sequence[LinearSpec], ops: Ops[Any]) -> str | None:
    has_all = all(ops.find(Linear, part) for part in parts if part.formats)
    return None if has_all else "no linear op takes its formats"


def _or_floats(formats: Formats) -> Formats:
    return formats if any(formats) else ()


def _linears_of(spec: GatedMLPSpec | MLPSpec) -> tuple[LinearSpec, LinearSpec]:
    """Returns the specs of an MLP's first matmul and of its second."""
    hidden, inner = spec.hidden_size, spec.intermediate_size
    widths = (inner, inner) if isinstance(spec, GatedMLPSpec) else (inner,)
    return (
        LinearSpec(hidden, widths, spec.bias, formats=_or_floats(spec.formats[:-1])),
        LinearSpec(inner, (hidden,), spec.bias, formats=_or_floats(spec.formats[-1:])),
    )


class ComposedLinear(Linear[A]):
    """The default `Linear` for matrices of several formats, with an op for each fusable run."""

    name = "composed"
    priority = COMPOSED_PRIORITY
    composite = True

    def __init__(self, spec: LinearSpec, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        self._runs = fusable_runs(spec.formats)
        self._parts: list[Linear[A]] = [ops.get(Linear, part) for part in self._split(spec)]

    @classmethod
    def why_unsupported(cls, spec: LinearSpec, ops: Ops[A]) -> str | None:
        return _why_no_linear(cls._split(spec), ops)

    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray] = ()) -> Tree:
        parts = zip(self._parts, self._runs, strict=True)
        return tuple(part.pack(weights[run], biases[run]) for part, run in parts)

    def __call__(self, params: Tree, x: A) -> tuple[A, ...]:
        parts = zip(self._parts, params, strict=True)
        return tuple(out for part, packed in parts for out in part(packed, x))

    @staticmethod
    def _split(spec: LinearSpec) -> list[LinearSpec]:
        return [
            replace(
                spec, out_features=spec.out_features[run], formats=_or_floats(spec.formats[run])
            )
            for run in fusable_runs(spec.formats)
        ]


class ComposedGatedMLP(GatedMLP[A]):
    """The default `GatedMLP`, made of two `Linear` ops and a `GatedActivation`."""

    name = "composed"
    priority = COMPOSED_PRIORITY
    composite = True

    def __init__(self, spec: GatedMLPSpec, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        gate_up, down = _linears_of(spec)
        self._gate_up: Linear[A] = ops.get(Linear, gate_up)
        self._activation: GatedActivation[A] = ops.get(GatedActivation, spec.activation)
        self._down: Linear[A] = ops.get(Linear, down)

    @classmethod
    def why_unsupported(cls, spec: GatedMLPSpec, ops: Ops[A]) -> str | None:
        return _why_no_linear(_linears_of(spec), ops)

    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray] = ()) -> Tree:
        return self._gate_up.pack(weights[:2], biases[:2]), self._down.pack(weights[2:], biases[2:])

    def __call__(self, params: Tree, x: A) -> A:
        gate_up, down = params
        return self._down(down, self._activation(*self._gate_up(gate_up, x)))[0]


class ComposedMLP(MLP[A]):
    """The default `MLP`, made of two `Linear` ops and an `Activate`."""

    name = "composed"
    priority = COMPOSED_PRIORITY
    composite = True

    def __init__(self, spec: MLPSpec, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        up, down = _linears_of(spec)
        self._up: Linear[A] = ops.get(Linear, up)
        self._activate: Activate[A] = ops.get(Activate, ActivateSpec(spec.activation))
        self._down: Linear[A] = ops.get(Linear, down)

    @classmethod
    def why_unsupported(cls, spec: MLPSpec, ops: Ops[A]) -> str | None:
        return _why_no_linear(_linears_of(spec), ops)

    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray] = ()) -> Tree:
        return self._up.pack(weights[:1], biases[:1]), self._down.pack(weights[1:], biases[1:])

    def __call__(self, params: Tree, x: A) -> A:
        up, down = params
        return self._down(down, self._activate(*self._up(up, x)))[0]

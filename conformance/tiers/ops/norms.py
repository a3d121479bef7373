"""Checks the RMS and layer norms, alone and fused with the residual add."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.tiers.ops.rowwise import Layer, sweep_layers, varied_rows
from ferrule.conformance.tiers.ops.sizes import Cases, convert, row_cases
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.fused import AddLayerNorm, AddRMSNorm
from ferrule.core.contract.ops import NormSpec, Op, RMSNorm
from ferrule.core.contract.optional import LayerNorm
from ferrule.core.tree import Tree

checks = Checks("ops")

_USUAL_EPS = 1e-5


@dataclass(frozen=True, slots=True)
class NormCase:
    """An input of `runs` groups of `size` features in each row, and an epsilon."""

    rows: int
    size: int
    runs: int = 1
    eps: float = _USUAL_EPS

    def __str__(self) -> str:
        eps = f", eps {self.eps}" * (self.eps != _USUAL_EPS)
        return f"{self.rows} x {self.runs * self.size}; runs of {self.size}{eps}"


def _cases() -> Cases[NormCase]:
    cases = convert(row_cases(), lambda shape: NormCase(shape.rows, shape.features))
    # BERT's 1e-12 is 0 in float16, which makes NaN of a row of zeros.
    others = [NormCase(9, 64, eps=eps) for eps in (1e-12, 1e-6, 1e-2)]
    return replace(cases, quick=[*others, *cases.quick])


def norm_layer(kind: type[Op[Any, Any]], harness: OpHarness, each: NormCase) -> Layer:
    op: Any = harness.op(kind, NormSpec(each.size, each.eps))
    centres, adds = kind in (LayerNorm, AddLayerNorm), kind in (AddRMSNorm, AddLayerNorm)
    weights = harness.values(1 + centres, each.size)
    inputs = [varied_rows(harness, each.rows, each.runs * each.size) for _ in range(1 + adds)]
    if centres:
        for x in inputs:
            x[0] = np.round(2 * x[0]) / 2
        inputs[0][0] += 96 if each.size <= 1024 else 24  # far from 0, and still exact in any type
    normalise: Any = reference.layer_norm if centres else reference.rms_norm

    def definition(*arrays: HostArray) -> Tree:
        total = sum(map(reference.to_f64, arrays))
        normalised = normalise(total, *weights, each.eps)
        return (normalised, total) if adds else normalised

    params = tuple(harness.put(weight, "float32") for weight in weights)
    return Layer(lambda params, *arrays: op(*params, *arrays), definition, inputs, params)


@checks.add(
    "rms-norm",
    rule="RMSNorm normalises each run of `size` features, be it a row or a head",
    cause="squares are summed in 16 bits, epsilon is misplaced, or a row is taken for one run",
)
def rms_norm(target: BackendUnderTest) -> str:
    cases = _cases()
    heads = [NormCase(1, 128, 129), NormCase(5, 256, 33), NormCase(131, 64, 9)]
    cases = replace(
        cases,
        basic=[*cases.basic, NormCase(3, 19, runs=2)],
        quick=[NormCase(3, 128, runs=33), *cases.quick],
        varied=[NormCase(9, 128, runs=3), NormCase(17, 80, runs=8), *cases.varied],
        sizes=[*heads, *cases.sizes],
    )
    return sweep_layers(target, RMSNorm, cases, partial(norm_layer, RMSNorm))


@checks.add(
    "layer-norm",
    rule="LayerNorm centres and scales each row, whatever its magnitude and its mean",
    cause="the variance is taken as a difference of two large means, or is divided by n - 1",
)
def layer_norm(target: BackendUnderTest) -> str:
    return sweep_layers(target, LayerNorm, _cases(), partial(norm_layer, LayerNorm))


@checks.add(
    "add-rms-norm",
    rule="AddRMSNorm gives the normalised sum, then the sum",
    cause="the two results are swapped, or squares are summed in 16 bits",
)
def add_rms_norm(target: BackendUnderTest) -> str:
    return sweep_layers(target, AddRMSNorm, _cases(), partial(norm_layer, AddRMSNorm))


@checks.add(
    "add-layer-norm",
    rule="AddLayerNorm gives the normalised sum, then the sum",
    cause="the two results are swapped, or the bias is lost",
)
def add_layer_norm(target: BackendUnderTest) -> str:
    return sweep_layers(target, AddLayerNorm, _cases(), partial(norm_layer, AddLayerNorm))

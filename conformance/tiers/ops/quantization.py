"""Checks the ops with matrices under each quantization that the backend claims."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, Refused, case
from ferrule.conformance.compare import op_tolerance, require_close
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.profile import Profile
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.tiers.ops.experts import (
    CLAMP,
    ExpertsCase,
    experts_layer,
    routed_experts_layer,
)
from ferrule.conformance.tiers.ops.latent import HeadLinearCase, head_linear_layer
from ferrule.conformance.tiers.ops.linear import (
    EmbeddingCase,
    embedding_layer,
    linear_layer,
    linear_sizes,
    product,
)
from ferrule.conformance.tiers.ops.mlps import MLPCase, mlp_layer
from ferrule.conformance.tiers.ops.rowwise import Layer, try_every_way, try_layer
from ferrule.conformance.tiers.ops.sizes import real_rows
from ferrule.core.contract.experts import Experts, RoutedExperts
from ferrule.core.contract.fused import MLP, GatedMLP
from ferrule.core.contract.latent import HeadLinear
from ferrule.core.contract.ops import Embedding, Linear, LinearSpec

checks = Checks("ops")

_BUILDERS: dict[str, Callable[[OpHarness, Any], Layer]] = {
    Linear.kind: linear_layer,
    Embedding.kind: embedding_layer,
    GatedMLP.kind: partial(mlp_layer, gated=True),
    MLP.kind: partial(mlp_layer, gated=False),
    RoutedExperts.kind: routed_experts_layer,
    Experts.kind: experts_layer,
    HeadLinear.kind: head_linear_layer,
}


def _cases(profile: Profile) -> Iterator[tuple[str, Any, bool]]:
    """Yields each case with its kind of op, and whether it is called in every way."""
    yield Linear.kind, product(9, 128, 64, 32, bias=True), profile.is_full
    yield Linear.kind, product(1, 128, 8, sensitive=True), False
    yield GatedMLP.kind, MLPCase(1, 128, 128), False
    if not profile.is_full:
        return
    yield Linear.kind, product(17, 200, 70, 35, 35, bias=True), True
    yield Linear.kind, product(9, 128, 259, logits=True), True
    for tied in (False, True):
        yield Embedding.kind, EmbeddingCase(9, 256, 128, tied), True
        yield Embedding.kind, EmbeddingCase(67, 65_601, 38, tied), False
    for each in linear_sizes():
        # Among millions of results, or in a short row, some are rightly outside int8's tolerance.
        if each.rows <= 2049 and min(each.spec.out_features) >= 64:
            yield Linear.kind, each, False
    for kind in (GatedMLP.kind, MLP.kind):
        yield kind, MLPCase(9, 128, 256, "gelu_tanh", bias=True), True
        yield from ((kind, MLPCase(rows, 128, 384), False) for rows in real_rows(9))
        yield kind, MLPCase(3, 200, 4100), False
        yield kind, MLPCase(3, 4224, 128), False
    for kind in (RoutedExperts.kind, Experts.kind):
        yield kind, ExpertsCase(9, 128, 128, 8, 2), True
        yield kind, ExpertsCase(131, 100, 200, 33, 8, False, "skewed"), False
    yield RoutedExperts.kind, ExpertsCase(9, 128, 128, 4, 2, bias=True, clamp=CLAMP), False
    yield RoutedExperts.kind, ExpertsCase(9, 128, 128, 4, 2, function="relu", gated=False), False
    yield HeadLinear.kind, HeadLinearCase(9, 3, 128, 64), True


def _try_unequal_scales(harness: OpHarness) -> None:
    """Outputs and rows of very different sizes must each be right on their own scale."""
    gains = np.float32(4) ** (np.arange(70) % 4 - 3)
    weight, bias = harness.random(70, 200, std=0.07), harness.random(70)
    op: Linear[Any] = harness.op(Linear, LinearSpec(200, (70,), bias=True))
    params = op.pack([weight * gains[:, None]], [bias * gains])
    for rows in (1, 40):
        x = harness.random(rows, 200) * gains[:rows, None] * 64
        (actual,) = harness.call(op, params, harness.put(x))
        expected = reference.linear(x, weight, bias)
        require_close("output", actual / gains, expected, harness.tolerance)


@checks.add(
    "quantization",
    rule="with each claimed quantization, the ops with matrices stay near the exact result, and a "
    "sensitive Linear stays exact",
    cause="one scale for values of very different sizes, a sum that overflows, or a lost bias",
)
def quantization(target: BackendUnderTest) -> str:
    claimed, most_rows = target.capabilities.quantizations, target.backend.step_limits().max_tokens
    if not claimed:
        target.require_refusal("int8", quantization="int8")
    # Kernels that take quantised weights are mostly written for 16-bit activations.
    dtypes = target.profile.cases([target.main_dtype], target.dtypes[-1:])
    for name in claimed:
        for dtype in dict.fromkeys(dtypes):
            config = target.config(dtype=dtype, quantization=name)
            with target.op_harness(config) as harness, case(name):
                harness.tolerance = op_tolerance(harness.precision, Linear.kind)
                with case("rows and outputs of unequal sizes"):
                    _try_unequal_scales(harness)
                for kind, each, every_way in _cases(target.profile):
                    harness.tolerance = op_tolerance(harness.precision, kind)
                    build = partial(_BUILDERS[kind], harness, each)
                    with suppress(Refused), case(f"{kind}, {each}"):
                        if every_way:
                            try_every_way(harness, build)
                        elif each.rows <= most_rows:
                            try_layer(harness, build())
    return " and ".join(claimed)

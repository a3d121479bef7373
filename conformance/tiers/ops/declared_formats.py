"""Finds the weight formats that a backend's ops declare, and those that they accept."""

from collections.abc import Callable
from itertools import chain, islice
from typing import Any, NamedTuple

from ferrule.backends.runner.op_table import OpClass
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.schemes import SCHEMES, Scheme, unnamed_schemes
from ferrule.core.contract.experts import Experts, ExpertsSpec, RoutedExperts, parts_of
from ferrule.core.contract.fused import MLP, GatedMLP, GatedMLPSpec, MLPSpec
from ferrule.core.contract.ops import Embedding, EmbeddingSpec, Linear, LinearSpec, Op
from ferrule.core.weight_format import Formats

ROUND_SIZE = 256
"""A width that holds whole groups of every format, and whole tiles of nearly every kernel."""

_ROUND_SPECS: dict[str, Callable[[Formats], Any]] = {
    Linear.kind: lambda one: LinearSpec(ROUND_SIZE, (ROUND_SIZE,), formats=one),
    Embedding.kind: lambda one: EmbeddingSpec(ROUND_SIZE, ROUND_SIZE, one),
    GatedMLP.kind: lambda one: GatedMLPSpec(ROUND_SIZE, ROUND_SIZE, "silu", formats=one * 3),
    MLP.kind: lambda one: MLPSpec(ROUND_SIZE, ROUND_SIZE, "gelu", formats=one * 2),
    Experts.kind: lambda one: ExpertsSpec(
        hidden_size=ROUND_SIZE,
        intermediate_size=ROUND_SIZE,
        activation="silu",
        num_experts=4,
        top_k=2,
        renormalize=True,
        formats=one * 3,
    ),
    RoutedExperts.kind: lambda one: parts_of(_ROUND_SPECS[Experts.kind](one))[1],
}


class Declared(NamedTuple):
    """The schemes in which to try one kind of op. Each list is part of the one before it."""

    schemes: list[Scheme]
    """Those whose features some op declares, though it may refuse them."""
    accepted: list[Scheme]
    """Those that some op accepts at round sizes."""
    leading: list[Scheme]
    """Each op's first accepted one, for the costly cases. In the full profile, of each type."""


def declared_schemes(
    target: BackendUnderTest, harness: OpHarness, kind: type[Op[Any, Any]]
) -> Declared:
    """Returns the profile's schemes for the quantized ops of a kind, with at least one for each."""
    offered = target.plugins.ops(harness.backend)
    with target.usage.helping():
        found = [
            _declared_by(op, target, harness)
            for op in offered
            if op.kind == kind.kind and op.format_features
        ]
    return Declared(*([*dict.fromkeys(chain(*(each[i] for each in found)))] for i in range(3)))


def _declared_by(op: OpClass, target: BackendUnderTest, harness: OpHarness) -> Declared:
    def declares(scheme: Scheme) -> bool:
        return scheme.format.features <= op.format_features

    def accepts(scheme: Scheme) -> bool:
        spec = _ROUND_SPECS[op.kind]((scheme.format,))
        return declares(scheme) and op.why_unsupported(spec, harness.ops) is None

    is_full = target.profile.is_full
    schemes = [each for each in SCHEMES if declares(each) and (is_full or each.in_small_profile)]
    # A plugin's kernel may be for its own quantiser alone.
    quantizers = (Scheme(name, each.format) for name, each in target.plugins.quantizers().items())
    known = {each.format for each in SCHEMES}
    schemes += [each for each in quantizers if declares(each) and each.format not in known]
    accepted = list(filter(accepts, schemes))
    accepted = accepted or [*islice(filter(accepts, [*SCHEMES, *unnamed_schemes()]), 1)]
    by_type: dict[str | None, Scheme] = {}
    for scheme in accepted:
        by_type.setdefault(scheme.format.values if is_full else None, scheme)
    return Declared([*accepted, *schemes], accepted, list(by_type.values()))

"""Checks that ops stay right over many calls, and that each result has memory of its own."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, Refused, case, pluralize
from ferrule.conformance.compare import op_tolerance, require_close, require_unchanged
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.profile import Profile
from ferrule.conformance.reference.ops import to_f64
from ferrule.conformance.tiers.ops import (
    elementwise,
    experts,
    indexing,
    latent,
    linear,
    mlps,
    norms,
    router,
)
from ferrule.conformance.tiers.ops.rowwise import Layer, put_inputs
from ferrule.conformance.tiers.ops.sizes import Shape
from ferrule.core.contract.experts import Experts, RoutedExperts, Router
from ferrule.core.contract.fused import MLP, AddLayerNorm, AddRMSNorm, GatedMLP
from ferrule.core.contract.latent import HeadLinear
from ferrule.core.contract.ops import (
    Add,
    Embedding,
    GatedActivation,
    Linear,
    RMSNorm,
    Rope,
    TakeRows,
)
from ferrule.core.contract.optional import Activate, LayerNorm, MeanRows, Multiply
from ferrule.core.tree import Tree, leaves

checks = Checks("ops")

_SHARED = "ops share a workspace, or take their results from a ring of buffers"
_WRAPS = "the op keeps a counter or a ring of buffers, which wraps around"
_LAYERS, _ROUNDS = 7, 37
"""Each op is called over 256 times. No likely ring has a multiple of 7 buffers."""


def _builders(harness: OpHarness, profile: Profile) -> list[tuple[str, Callable[[], Layer]]]:
    """Returns each kind of op, with a function that builds a layer of 1 x 64, or as near."""
    norm = partial(norms.norm_layer, harness=harness, each=norms.NormCase(1, 64))
    activation, mlp = elementwise.ActivationCase(1, 64, "silu"), mlps.MLPCase(1, 64, 64)
    lookup, gather = linear.EmbeddingCase(1, 256, 64), indexing.GatherCase(3, 64, 1)
    moe, heads = experts.ExpertsCase(1, 64, 64, 2, 1), latent.HeadLinearCase(1, 2, 32, 32)
    factors = elementwise.MultiplyCase(1, 64)
    return profile.cases(
        [
            (Linear.kind, partial(linear.linear_layer, harness, linear.product(1, 64, 64))),
            (RMSNorm.kind, partial(norm, RMSNorm)),
            (
                GatedActivation.kind,
                partial(elementwise.gated_activation_layer, harness, activation),
            ),
            (Add.kind, partial(elementwise.add_layer, harness, Shape(1, 64))),
        ],
        [
            *((kind.kind, partial(norm, kind)) for kind in (AddRMSNorm, LayerNorm, AddLayerNorm)),
            (Embedding.kind, partial(linear.embedding_layer, harness, lookup)),
            (Rope.kind, partial(elementwise.rope_layer, harness, elementwise.RopeCase(1, 1, 64))),
            (Activate.kind, partial(elementwise.activate_layer, harness, activation)),
            (GatedMLP.kind, partial(mlps.mlp_layer, harness, mlp, gated=True)),
            (MLP.kind, partial(mlps.mlp_layer, harness, mlp, gated=False)),
            (Router.kind, partial(router.router_layer, harness, router.router_case(1, 8, 1))),
            (RoutedExperts.kind, partial(experts.routed_experts_layer, harness, moe)),
            (Experts.kind, partial(experts.experts_layer, harness, moe)),
            (HeadLinear.kind, partial(latent.head_linear_layer, harness, heads)),
            (Multiply.kind, partial(elementwise.multiply_layer, harness, factors)),
            (TakeRows.kind, partial(indexing.take_rows_layer, harness, gather)),
            (MeanRows.kind, partial(indexing.mean_rows_layer, harness, gather)),
        ],
    )


def _overwrite_embedding(harness: OpHarness) -> None:
    """Writes over one token's embedding, as `all_reduce_in_place` may."""
    runtime = harness.device.array_runtime()
    if runtime is None or runtime.is_traced:
        return
    layer = linear.embedding_layer(harness, linear.EmbeddingCase(1, 256, 64))
    table, result = harness.get(layer.params), layer.run(layer.params, harness.put(layer.inputs[0]))
    runtime.scatter(result, (harness.put(np.array([0])),), harness.put(np.ones((1, 64))))
    with case("after an embedding was overwritten, as an all-reduce may"):
        cause = "the result is a view of the table, and not a copy of its row"
        require_unchanged("params", harness.get(layer.params), table, cause)


@checks.add(
    "results-last",
    rule="outside a graph, an op's result lasts while it is held, and is right after many calls",
    cause=_SHARED,
)
def results_last(target: BackendUnderTest) -> str:
    profile, capabilities = target.profile, target.capabilities
    # With no eager ops, each call compiles a graph.
    rounds = profile.pick(1, _ROUNDS) if capabilities.eager_ops else 1
    with target.op_harness(target.config()) as harness:
        calls = []
        for kind, build in _builders(harness, profile) * profile.pick(3, _LAYERS):
            with suppress(Refused):
                layer = build()
                inputs, _ = put_inputs(harness, layer)
                calls.append((kind, partial(layer.run, layer.params, *inputs)))
        held: list[tuple[str, Tree, Tree]] = []
        for index, (kind, call) in enumerate(calls * rounds):
            description, result = f"{kind}, call {index + 1} of {len(calls) * rounds}", call()
            held.append((description, result, harness.get(result)))
            # The order of a sum may vary, so both values may be off by the tolerance.
            tolerance = 2 * op_tolerance(harness.precision, kind)
            pairs = zip(leaves(held[-1][2]), leaves(held[index % len(calls)][2]), strict=True)
            with case(description):
                for latest, first in pairs:
                    require_close("the first such result", latest, to_f64(first), tolerance, _WRAPS)
        for description, result, at_first in held:
            with case(description):
                require_unchanged("result", harness.get(result), at_first, _SHARED)
        if capabilities.collectives and capabilities.eager_ops:
            with suppress(Refused):
                _overwrite_embedding(harness)
    return f"{pluralize(len(held), 'result')} held at once"

"""Checks that one op's result outlives the calls of other ops."""

from functools import partial

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, Refused, case, pluralize
from ferrule.conformance.compare import require_unchanged
from ferrule.conformance.tiers.ops import elementwise, indexing, linear, mlps, norms
from ferrule.conformance.tiers.ops.sizes import Shape
from ferrule.core.contract.fused import AddLayerNorm, AddRMSNorm
from ferrule.core.contract.ops import RMSNorm
from ferrule.core.contract.optional import LayerNorm

checks = Checks("ops")

_CAUSE = "ops share a workspace, or take their results from a ring of buffers"


@checks.add(
    "results-last",
    rule="outside a graph, an op's result lasts for as long as it is held",
    cause=_CAUSE,
)
def results_last(target: BackendUnderTest) -> str:
    with target.op_harness(target.config()) as harness:
        norm = partial(norms.norm_layer, harness=harness, each=norms.NormCase(1, 64))
        activation = elementwise.ActivationCase(1, 64, "silu")
        builders = target.profile.cases(
            [
                partial(linear.linear_layer, harness, linear.product(1, 64, 64)),
                partial(norm, RMSNorm),
                partial(elementwise.gated_activation_layer, harness, activation),
                partial(elementwise.add_layer, harness, Shape(1, 64)),
            ],
            [
                *(partial(norm, kind) for kind in (AddRMSNorm, LayerNorm, AddLayerNorm)),
                partial(linear.embedding_layer, harness, linear.EmbeddingCase(1, 256, 64)),
                partial(elementwise.rope_layer, harness, elementwise.RopeCase(1, 1, 64)),
                partial(elementwise.activate_layer, harness, activation),
                partial(mlps.mlp_layer, harness, mlps.MLPCase(1, 64, 64), gated=True),
                partial(mlps.mlp_layer, harness, mlps.MLPCase(1, 64, 64), gated=False),
                partial(mlps.experts_layer, harness, mlps.ExpertsCase(1, 64, 64, 4, 2)),
                partial(indexing.take_rows_layer, harness, indexing.GatherCase(3, 64, 1)),
                partial(indexing.mean_rows_layer, harness, indexing.GatherCase(3, 64, 1)),
            ],
        )
        held = []
        for build in builders * target.profile.pick(3, 33):
            try:
                layer = build()
            except Refused:
                continue
            result = layer.run(layer.params, *map(harness.put, layer.inputs))
            held.append((result, harness.get(result)))
        for index, (result, at_first) in enumerate(held):
            with case(f"call {index + 1} of {len(held)}"):
                require_unchanged("result", harness.get(result), at_first, _CAUSE)
    return f"{pluralize(len(held), 'result')} held at once"

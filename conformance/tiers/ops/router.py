"""Checks the router of an MoE layer."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.compare import OP_TOLERANCE
from ferrule.conformance.harness.ops import OpHarness, exact_in
from ferrule.conformance.reference.experts import route
from ferrule.conformance.tiers.ops.rowwise import Layer, attempt_layer, put_inputs
from ferrule.conformance.tiers.ops.sizes import GRID_ROWS, Cases, sweep
from ferrule.core.config import FloatType
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import Router, RouterParams, RouterSpec, Routing

checks = Checks("ops")


@dataclass(frozen=True, slots=True)
class RouterCase:
    """A rule, and the logits with which to test it."""

    rows: int
    spec: RouterSpec
    float32_logits: bool = False

    def __str__(self) -> str:
        spec = self.spec
        values = ((each, getattr(spec, each.name)) for each in fields(spec)[2:])
        options = "".join(f", {each.name}={x}" for each, x in values if x != each.default)
        logits = ", float32 logits" * self.float32_logits
        return f"{self.rows} rows, {spec.top_k} of {spec.num_experts} experts{options}{logits}"


def router_case(
    rows: int, num_experts: int, top_k: int, float32_logits: bool = False, **options: Any
) -> RouterCase:
    spec = RouterSpec(num_experts=num_experts, top_k=top_k, **options)
    return RouterCase(rows, spec, float32_logits)


def telling_logits(logits: HostArray, dtype: FloatType, *, is_softmax: bool = True) -> HostArray:
    """Changes the first few rows of random logits to ones that routers get wrong."""
    logits[0, -1] = logits[0].max() + 0.5
    logits[1:2] = 0.5  # all tie
    logits[2:3] += 100  # past where a float32 exponential overflows
    logits[3:4] -= 120 if is_softmax else 8  # and underflows; or where `eps` counts
    logits[4:5] = np.round(logits[4:5])  # some tie
    logits[6:7] = logits[6:7] / 256 + 2  # apart only in float32
    # No two are so close that a float32 softmax makes them tie.
    return exact_in(np.round(logits * 2**14) / 2**14, dtype)


def router_layer(harness: OpHarness, each: RouterCase) -> Layer:
    spec, rng, count = each.spec, harness.rng, each.spec.num_experts
    op: Router[Any] = harness.op(Router, spec)
    is_softmax = spec.scoring == "softmax"
    dtype = "float32" if each.float32_logits else harness.precision.activations
    # As in real models, the biases are close together and far from 0. Some tie.
    steps = rng.integers(-3, 4, count) * (0.3 / count if is_softmax else 0.03)
    bias = (steps - (0.25 if is_softmax else 4)).astype(np.float32) if spec.choice_bias else None
    scales = rng.uniform(0.5, 3, count).astype(np.float32) if spec.scaled else None
    logits = telling_logits(rng.normal(size=(each.rows, count)), dtype, is_softmax=is_softmax)
    while (is_close := route(spec, logits, bias).is_close).any():
        logits[is_close] = exact_in(rng.normal(size=(is_close.sum(), count)), dtype)
    vectors = (None if x is None else harness.put(x, "float32") for x in (bias, scales))
    return Layer(
        op,
        lambda logits: route(spec, logits, bias, scales)[:2],
        [logits],
        RouterParams(*vectors),
        dtype="float32",
        tolerance=OP_TOLERANCE["float32"],
        float32_inputs=[0] * each.float32_logits,
        in_order=_by_expert,
    )


def _by_expert(routing: Routing[HostArray]) -> tuple[HostArray, ...]:
    ids, weights = routing
    require(ids.shape == weights.shape, f"weights of the ids' shape, {ids.shape}", weights.shape)
    return tuple(np.take_along_axis(each, ids.argsort(1), 1) for each in routing)


def _try_non_finite(harness: OpHarness, layer: Layer, spec: RouterSpec) -> None:
    logits = layer.inputs[0].copy()
    logits[0:1], logits[1:2], logits[2:3] = np.nan, -np.inf, np.inf
    logits[3:4, -1], logits[4:5, 1:], logits[5:6, ::2] = np.nan, -np.inf, np.inf
    arrays, _ = put_inputs(harness, replace(layer, inputs=[logits]))
    ids, _ = harness.call(layer.run, layer.params, *arrays)
    cause = "a search that finds nothing leaves its first index, which the experts then read at"
    for row, chosen in enumerate(ids.tolist()):
        with case(f"logits that are not finite, row {row}"):
            is_valid = len(set(chosen) & set(range(spec.num_experts))) == spec.top_k
            require(is_valid, f"{spec.top_k} distinct experts", chosen, cause)


@checks.add(
    "router",
    rule="Router chooses by score plus bias within the best groups, the lower index in a tie, and "
    "weighs by score alone",
    cause="the bias is in the weights or is rounded, a closed group is masked with 0, the softmax "
    "comes after the choice, or rounded scores are compared",
)
def router(target: BackendUnderTest) -> str:
    sigmoid: dict[str, Any] = {"scoring": "sigmoid", "renormalize": True}
    deepseek = sigmoid | {"choice_bias": True, "scaled": True, "float32_logits": True}
    counts = (1, 1), (2, 1), (9, 3), (17, 16), (33, 5), (64, 6), (65, 9), (129, 4), (257, 8)
    cases = Cases(
        basic=[
            router_case(8, 5, 2),
            router_case(8, 12, 3, num_groups=4, top_groups=2, **deepseek),
        ],
        quick=[
            router_case(8, 6, 3, eps=1e-3, **sigmoid),
            router_case(8, 72, 8, renormalize=True, scaled=True),
            router_case(33, 64, 6, **deepseek),
            router_case(67, 512, 10, renormalize=True),
        ],
        varied=[
            router_case(9, 8, 2, renormalize=True, scaled=True),
            router_case(9, 6, 3, eps=1e-3, **sigmoid),
            router_case(9, 7, 7, scoring="sigmoid"),
            router_case(9, 16, 2, True, choice_bias=True),
            router_case(17, 160, 6, num_groups=8, top_groups=3),
            router_case(17, 6, 4, num_groups=3, top_groups=2, **sigmoid),
        ],
        sizes=[
            *(router_case(33, *pair, renormalize=pair[0] % 2 == 0) for pair in counts),
            *(router_case(33, *pair, **deepseek) for pair in (*counts[2::2], (384, 8), (512, 22))),
            router_case(131, 256, 8, num_groups=8, top_groups=4, **deepseek),
            router_case(9, 128, 4, num_groups=64, top_groups=33, **deepseek),
            router_case(9, 8, 2, num_groups=2, top_groups=2, **deepseek),
            *(router_case(rows, 512, 10, renormalize=True) for rows in (1, 67, 2051)),
            router_case(GRID_ROWS, 8, 2),
        ],
    )

    def attempt(harness: OpHarness, each: RouterCase, every_way: bool) -> None:
        attempt_layer(router_layer, harness, each, every_way)
        if each.rows < 256:
            _try_non_finite(harness, router_layer(harness, each), each.spec)

    return sweep(target, Router, cases, attempt)

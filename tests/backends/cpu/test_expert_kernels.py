"""Tests the native router and experts against float64, on each usable instruction set."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ferrule.backends import sdk
from ferrule.backends.cpu.experts import OPS
from ferrule.core.contract.quantized import random_matrix
from tests.backends.cpu.replay import replay
from tests.backends.cpu.test_grouped_kernels import FORMATS
from tests.support.ops import all_in, get_op, normal, quick


def best(values, count):
    return np.argsort(-values, kind="stable")[:count]


def route(spec, params, logits):
    """Returns one row's weights by expert."""
    logits = logits.double()
    scores = (logits.softmax(0) if spec.scoring == "softmax" else logits.sigmoid()).numpy()
    merits = scores + (params.choice_bias.numpy() if spec.choice_bias else 0)
    groups = merits.reshape(spec.num_groups, -1)
    is_open = np.isin(range(spec.num_groups), best(np.sort(groups)[:, -2:].sum(1), spec.top_groups))
    ids = best(np.where(is_open[:, None], groups, -np.inf).flatten(), spec.top_k)
    weights = scores[ids] / (scores[ids].sum() + spec.eps if spec.renormalize else 1)
    return dict(zip(ids, weights * (params.scales.numpy()[ids] if spec.scaled else 1), strict=True))


@quick
@given(
    sizes=st.sampled_from(
        [(2, 2, 1, 1), (7, 3, 1, 1), (256, 8, 1, 1), (15, 6, 5, 2), (160, 8, 8, 3)]
    ),
    scoring=st.sampled_from(["softmax", "sigmoid"]),
    renormalize=st.booleans(),
    choice_bias=st.booleans(),
    scaled=st.booleans(),
    eps=st.sampled_from([1e-20, 0.1]),
    ties=st.booleans(),
)
def test_router(device, sizes, ties, **settings):
    names = "num_experts", "top_k", "num_groups", "top_groups"
    spec = sdk.RouterSpec(**dict(zip(names, sizes, strict=True)), **settings)
    params = sdk.RouterParams(
        normal(spec.num_experts) / 5 if spec.choice_bias else None,
        normal(spec.num_experts, seed=1) if spec.scaled else None,
    )
    logits = (normal(12, spec.num_experts + 3) * 2).round(decimals=0 if ties else 6)[:, 3:]
    routing = get_op(device, sdk.Router, spec, OPS)(params, logits)
    for row, ids, weights in zip(logits, *routing, strict=True):
        actual = dict(zip(ids.tolist(), weights.tolist(), strict=True))
        assert actual == pytest.approx(route(spec, params, row), rel=3e-6)


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_logits_whose_scores_round_to_a_tie_keep_their_order(device, scoring):
    op = get_op(device, sdk.Router, sdk.RouterSpec(num_experts=5, top_k=2, scoring=scoring), OPS)
    routing = op(sdk.RouterParams(), torch.tensor([[40.0, 50, 400, 60, 30]]))
    assert routing.expert_ids.tolist() == [[2, 3]]


@pytest.mark.parametrize("groups", [1, 4])
def test_broken_logits_and_padding_get_distinct_experts(device, groups):
    spec = sdk.RouterSpec(num_experts=20, top_k=5, num_groups=groups)
    op, logits = get_op(device, sdk.Router, spec, OPS), torch.full((6, 20), torch.nan)
    logits[1], logits[2], logits[3, 19] = torch.inf, -torch.inf, 0
    routing = replay(device, lambda x: op(sdk.RouterParams(), x), (logits,), live_rows=4)
    for ids in routing.expert_ids.tolist():
        assert len(set(ids) & set(range(20))) == 5


KINDS = {
    "swiglu": {},
    "biased": {"bias": True, "activation": "gelu_tanh"},
    "clamped": {"bias": True, "clamp": sdk.ClampedSwiglu(limit=0.8, alpha=1.7)},
    "ungated": {"gated": False, "activation": "relu"},
}


def experts_spec(kind, hidden, inner, count, top_k):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "num_experts": count}
    return sdk.RoutedExpertsSpec(**sizes, top_k=top_k, **{"activation": "silu"} | KINDS[kind])


def draw_experts(spec):
    rng, hidden, inner = np.random.default_rng(0), spec.hidden_size, spec.intermediate_size
    shapes = [*[(inner, hidden)] * (1 + spec.gated), (hidden, inner)]

    def matrix(format, shape):
        if format:
            return random_matrix(format, *shape, shape[1] ** -0.5, rng)
        return rng.standard_normal(shape, np.float32) * shape[1] ** -0.5

    return [
        sdk.LinearWeights(
            list(map(matrix, spec.formats or [None] * 3, shapes)),
            [rng.standard_normal(outputs, np.float32) for outputs, _ in shapes] * spec.bias,
        )
        for _ in range(spec.num_experts)
    ]


def draw_routing(spec, rows):
    ids = normal(rows, spec.num_experts).topk(spec.top_k).indices
    return sdk.Routing(ids.int(), normal(rows, spec.top_k).abs() / spec.top_k)


def mlp(spec, expert, x):
    def project(index, x):
        matrix = expert.weights[index]
        matrix = torch.from_numpy(matrix.dequantize() if spec.formats else matrix).double()
        return x @ matrix.T + (torch.from_numpy(expert.biases[index]) if spec.bias else 0)

    gate, up = project(0, x), project(-2, x)
    if spec.clamp:
        limit = spec.clamp.limit
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
        return project(-1, gate * (spec.clamp.alpha * gate).sigmoid() * (up + 1))
    gelu = torch.nn.functional.gelu(gate, approximate="tanh")
    activated = {"silu": gate * gate.sigmoid(), "relu": gate.relu(), "gelu_tanh": gelu}
    return project(-1, activated[spec.activation] * up)


def check_experts(device, serial_device, spec, rows, precision, tolerance):
    """Compares with float64, and then bit for bit with the last row alone, on one thread."""
    experts, routing = draw_experts(spec), draw_routing(spec, rows)
    x = normal(rows, spec.hidden_size)
    op, serial = (
        get_op(each, sdk.RoutedExperts, spec, OPS, precision) for each in (device, serial_device)
    )
    params = op.pack(iter(experts))
    out = op(params, x, routing)
    results = torch.stack([mlp(spec, expert, x.double()) for expert in experts], 1)
    chosen = results[torch.arange(rows)[:, None], routing.expert_ids]
    expected = (chosen * routing.weights[..., None]).sum(1)
    torch.testing.assert_close(out.double(), expected, rtol=0, atol=tolerance)
    last = sdk.Routing(*(each[-1:] for each in routing))
    assert torch.equal(serial(params, x[-1:], last), out[-1:])
    assert torch.equal(op(params, x[-1:], last), out[-1:])


@quick
@given(
    kind=st.sampled_from(list(KINDS)),
    rows=st.integers(1, 40),
    hidden=st.integers(1, 70),
    inner=st.integers(1, 70),
    choice=st.sampled_from([(1, 1), (3, 3), (20, 4)]),
)
@example(kind="biased", rows=3, hidden=520, inner=300, choice=(2, 2))  # tasks of a few panels
@example(kind="clamped", rows=1100, hidden=20, inner=9, choice=(3, 2))  # two passes
def test_experts(device, serial_device, kind, rows, hidden, inner, choice):
    spec = experts_spec(kind, hidden, inner, *choice)
    check_experts(device, serial_device, spec, rows, all_in("float32"), 1e-5)


@pytest.mark.parametrize(("quantization", "tolerance"), [("int16", 2e-3), ("int8", 0.12)])
def test_experts_in_integers(device, serial_device, quantization, tolerance):
    """A level is 1/2400 or 1/40 of a typical value, and three products round both their sides."""
    precision = replace(all_in("float32"), quantization=quantization, quantizes_inputs=True)
    spec = experts_spec("biased", 400, 200, 3, 2)
    check_experts(device, serial_device, spec, 30, precision, tolerance)


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("clamped", ["mxfp4"] * 3),
        ("biased", ["Q4_K", "Q4_K", "Q6_K"]),
        ("swiglu", ["act-order", "Q5_1", "fp8"]),
        ("ungated", ["awq", "nvfp4"]),
    ],
)
def test_quantised_experts(device, serial_device, kind, names):
    spec = replace(experts_spec(kind, 512, 256, 2, 1), formats=tuple(map(FORMATS.get, names)))
    check_experts(device, serial_device, spec, 30, all_in("float32"), 2e-5)


def test_a_graph_of_experts_reads_no_padding(device):
    spec = experts_spec("swiglu", 40, 24, 6, 2)
    op = get_op(device, sdk.RoutedExperts, spec, OPS)
    params, x, routing = op.pack(draw_experts(spec)), normal(8, 40), draw_routing(spec, 8)
    expected = op(params, x, routing)[:5]
    x[5:], routing.expert_ids[5:] = torch.nan, 2**30
    out = replay(device, lambda *inputs: op(params, *inputs), (x, routing), live_rows=5)
    assert torch.equal(out[:5], expected)

"""Tests the router's and the experts' kernels against the portable ops in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ferrule.backends import sdk
from ferrule.backends.cuda.ops import list_ops
from ferrule.backends.portable import experts
from ferrule.backends.sdk_torch import TorchDevice
from ferrule.core.contract.quantized import random_matrix
from tests.backends.cuda.formats import FORMATS
from tests.support.ops import all_in, as_int8, get_op, normal

pytestmark = pytest.mark.slow

HOST = TorchDevice("cpu")
TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}
SIGMOID = {"scoring": "sigmoid", "renormalize": True, "choice_bias": True, "scaled": True}
ROUTERS = [
    sdk.RouterSpec(num_experts=5, top_k=5),
    sdk.RouterSpec(num_experts=60, top_k=4, renormalize=True, eps=0.1),
    sdk.RouterSpec(num_experts=30, top_k=4, num_groups=6, top_groups=2),
    sdk.RouterSpec(num_experts=256, top_k=8, num_groups=8, top_groups=4, **SIGMOID),
    sdk.RouterSpec(num_experts=512, top_k=22, **SIGMOID),
]


def route(device, offered, spec, logits, dtype="float32"):
    """Returns each row's experts in order of id, and their weights."""
    bias, scales = (device.store(x.numpy(), "float32") for x in normal(2, spec.num_experts))
    params = sdk.RouterParams(
        bias / 8 if spec.choice_bias else None, scales if spec.scaled else None
    )
    sliced = device.store(logits.repeat(1, 2).numpy(), dtype)[:, : spec.num_experts]
    ids, weights = get_op(device, sdk.Router, spec, offered)(params, sliced)
    ids, order = ids.cpu().sort()
    return ids, weights.cpu().gather(1, order)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("spec", ROUTERS, ids=lambda spec: spec.num_experts)
def test_the_router(device, spec, dtype):
    logits = normal(5, spec.num_experts).to(getattr(torch, dtype)).float()
    logits[1], logits[2] = 0, logits[2].round()  # ties, among experts and among groups
    if not spec.choice_bias and spec.num_groups == 1:
        logits[3] *= 128  # most scores round to a tie at zero
    expected = route(HOST, experts.OPS, spec, logits)
    torch.testing.assert_close(route(device, list_ops(), spec, logits, dtype), expected)


@pytest.mark.parametrize("spec", ROUTERS[:4], ids=lambda spec: spec.num_experts)
def test_broken_logits_still_give_distinct_experts(device, spec):
    logits = torch.tensor([[torch.nan], [-torch.inf], [torch.inf]]).repeat(1, spec.num_experts)
    ids, weights = route(device, list_ops(), spec, logits)
    assert ids.min() >= 0
    assert ids.max() < spec.num_experts
    assert ids.diff().min() > 0
    assert weights[0].isnan().all()


KINDS = {
    "gated": {"activation": "silu"},
    "clamped": {"activation": "silu", "bias": True, "clamp": sdk.ClampedSwiglu(1.0, 1.702)},
    "relu squared": {"activation": "relu", "gated": False, "bias": True},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("weights", "dtype", "rows"),
    [
        ("floats", "float32", 2),  # fewer choices than experts
        ("floats", "float16", 45),
        ("floats", "bfloat16", 45),  # which takes `grouped_mm`
        ("int8", "float16", 9),
        ("mxfp4", "bfloat16", 45),
        ("act-order", "float16", 2),
    ],
)
def test_the_experts(device, kind, weights, dtype, rows):
    sizes = {"hidden_size": 96, "intermediate_size": 72, "num_experts": 5, "top_k": 2}
    spec, rng = sdk.RoutedExpertsSpec(**sizes, **KINDS[kind]), np.random.default_rng(0)
    shapes, format = [(72, 96)] * (1 + spec.gated) + [(96, 72)], FORMATS.get(weights)
    if weights == "int8":
        format = None  # the op quantises them

    def draw(shape):
        """Returns a matrix, and the floats that it stands for."""
        if format:
            return (matrix := random_matrix(format, *shape, 0.1, rng)), matrix.dequantize()
        matrix = torch.from_numpy(rng.normal(0, 0.1, shape)).float()
        rounded = as_int8(matrix, torch.bfloat16) if weights == "int8" else matrix
        return matrix.numpy(), rounded.numpy()

    drawn = [list(zip(*map(draw, shapes), strict=True)) for _ in range(5)]
    biases = [[rng.normal(size=n).astype("f4") for n, _ in shapes if spec.bias] for _ in drawn]
    ids = rng.random((rows, 5)).argsort(1)[:, :2].astype(np.int32)
    ids[:2] = [4, 1], [1, 3]
    routing = sdk.Routing(ids, rng.random((rows, 2), np.float32))

    def result(op, side):
        params = op.pack(map(sdk.LinearWeights, (each[side] for each in drawn), biases))
        x = op.device.store(normal(rows, 104).numpy(), op.precision.activations)[:, 8:]
        return op(params, x, op.device.upload(routing)).float().cpu()

    packed = replace(spec, formats=(format,) * len(shapes) if format else ())
    op = get_op(device, sdk.RoutedExperts, packed, list_ops(int8=weights == "int8"), all_in(dtype))
    expected = result(get_op(HOST, sdk.RoutedExperts, spec, experts.OPS), 1)
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(result(op, 0), expected, rtol=tolerance, atol=2 * tolerance)

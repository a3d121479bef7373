"""Tests the quantised ops against their dequantised weights."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from ferrule.backends import sdk
from ferrule.backends.cuda.ops import list_ops
from ferrule.backends.portable import experts as portable_experts
from ferrule.backends.sdk_torch import TorchDevice
from ferrule.core.contract.quantized import random_matrix
from tests.backends.cuda.conftest import DTYPES, EMULATED
from tests.backends.cuda.formats import FORMATS
from tests.support.ops import PLAIN, all_in, as_int8, get_op, normal

pytestmark = pytest.mark.slow

HOST = TorchDevice("cpu")
TOLERANCE = {"float32": 3e-5, "float16": 1e-2, "bfloat16": 8e-2}


def draw(format, outputs, inputs, seed=0):
    return random_matrix(format, outputs, inputs, inputs**-0.5, np.random.default_rng(seed))


def op_for(device, kind, spec, dtype, name="triton"):
    offered = [op for op in list_ops() if op.name == name]
    return get_op(device, kind, spec, offered, all_in(dtype))


def assert_close(actual, expected, dtype):
    torch.testing.assert_close(actual.float().cpu(), expected, rtol=0, atol=TOLERANCE[dtype])


def check_linear(device, format, dtype, inputs, row_counts, name="triton"):
    sizes = (37,) if format.permuted else (20, 17)
    matrices = [draw(format, size, inputs, seed=size) for size in sizes]
    spec = sdk.LinearSpec(inputs, sizes, bias=True, formats=(format,) * len(sizes))
    op, bias = op_for(device, sdk.Linear, spec, dtype, name), normal(37)
    params = op.pack(matrices, [part.numpy() for part in bias.split(sizes)])
    weight = torch.from_numpy(np.concatenate([matrix.dequantize() for matrix in matrices]))
    for rows in row_counts:
        x = normal(rows, inputs + 3)
        actual = torch.cat(op(params, device.store(x.numpy(), dtype)[:, :inputs]), 1)
        assert_close(actual, x[:, :inputs] @ weight.T + bias, dtype)


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_on_each_path(device, name):
    check_linear(device, FORMATS[name], "float32", 275, [1, 3, 257])


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("name", ["int4", "q6_k", "fp8 blocks"])
def test_16_bit_activations(device, name, dtype):
    check_linear(device, FORMATS[name], dtype, 1100, [1, 16, 40, 257])


@pytest.mark.parametrize(("name", "inputs"), [("q5_1", 4500), ("fp8", 4096), ("q6_k", 7)])
def test_one_row_through_several_tiles_or_part_of_one(device, name, inputs):
    check_linear(device, FORMATS[name], "float32", inputs, [1])


def test_the_cautious_variant(device):
    check_linear(device, FORMATS["q4_k"], "bfloat16", 300, [1, 17], "triton-cautious")


@pytest.mark.parametrize("gain", [2.0**-30, 2.0**50])
@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_one_row_keeps_its_precision_at_any_likely_size(device, name, gain):
    matrix, x = draw(FORMATS[name], 8, 64), normal(1, 64)
    op = op_for(device, sdk.Linear, sdk.LinearSpec(64, (8,), formats=(matrix.format,)), "float32")
    (out,) = op(op.pack([matrix]), device.store(x.numpy() * gain, "float32"))
    assert_close(out / gain, x @ torch.from_numpy(matrix.dequantize()).T, "float32")


@pytest.mark.parametrize("name", FORMATS)
def test_an_embedding_is_exact_and_shares_a_tied_head(device, name):
    table, ids = draw(FORMATS[name], 50, 544), np.array([49, 0, 7, 7, 31], np.int32)
    if table.scales.dtype == np.int8:
        table.scales[:, ::2] *= -1  # as Q6_K has them
    formats = (table.format,)
    op = op_for(device, sdk.Embedding, sdk.EmbeddingSpec(50, 544, formats), "float32")
    spec = sdk.LinearSpec(544, (50,), logits=True, formats=formats)
    head = op_for(device, sdk.Linear, spec, "float32")
    for params in op.pack(table), op.share(head, head.pack([table])):
        rows = op(params, device.store(ids, "int32")).cpu()
        np.testing.assert_allclose(rows, table.dequantize()[ids], rtol=0, atol=1e-7)
        held = sdk.leaves(params._replace(order=None))
        assert sum(leaf.nbytes for leaf in held) == table.packed_bytes()


def draw_mlp(names, hidden, inner, seed=0):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    parts = enumerate(zip(names, shapes, strict=True), 3 * seed)
    return [draw(FORMATS[name], *shape, seed=index) for index, (name, shape) in parts]


def dequantized(matrices):
    return [matrix.dequantize() for matrix in matrices]


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("name", ["q4_k", "groups of 20"])
def test_gated_mlp(device, name, rows):
    matrices, x = draw_mlp([name, name, "q6_k"], 70, 41), normal(rows, 70)
    biases = [normal(len(each), seed=seed).numpy() for seed, each in enumerate(matrices)]
    spec = sdk.GatedMLPSpec(70, 41, "gelu_tanh", bias=True)
    formats = tuple(matrix.format for matrix in matrices)
    op = op_for(device, sdk.GatedMLP, replace(spec, formats=formats), "float32")
    plain = get_op(HOST, sdk.GatedMLP, spec, PLAIN)
    actual = op(op.pack(matrices, biases), device.store(x.numpy(), "float32"))
    assert op.name == "triton"
    assert_close(actual, plain(plain.pack(dequantized(matrices), biases), x), "float32")


@pytest.mark.parametrize(
    ("names", "dtype", "rows"),
    [
        (["act-order"] * 3, "float32", 2),
        (["q4_k", "nvfp4", "q6_k"], "float16", 1),
        (["fp8 blocks", "act-order", "int8"], "bfloat16", 70),
    ],
)
def test_experts(device, names, dtype, rows):
    experts = [draw_mlp(names, 140, 40, seed) for seed in range(3)]
    sizes = {"hidden_size": 140, "intermediate_size": 40, "num_experts": 3, "top_k": 2}
    spec = sdk.ExpertsSpec(activation="silu", renormalize=True, **sizes)
    formats = tuple(FORMATS[name] for name in names)
    op = op_for(device, sdk.Experts, replace(spec, formats=formats), dtype)
    plain = get_op(HOST, sdk.Experts, spec, portable_experts.OPS)
    inputs = [normal(rows, width).bfloat16().float() for width in (140, 3)]
    actual = op(op.pack(iter(experts)), *(device.store(each.numpy(), dtype) for each in inputs))
    assert_close(actual, plain(plain.pack(map(dequantized, experts)), *inputs), dtype)


def rounded_to_fp8(x, group):
    groups = x.unflatten(1, (-1, group))
    scales = (groups.abs().amax(2, keepdim=True) / 448).clamp(min=1e-30)
    return ((groups * (1 / scales)).to(torch.float8_e4m3fn).float() * scales).flatten(1)


@pytest.mark.parametrize(
    ("name", "outputs", "inputs", "group"),
    [("fp8", 48, 2100, 2100), ("fp8 blocks", 256, 2560, 128)],
)
def test_fp8_inputs_are_rounded_by_token_or_by_group(device, name, outputs, inputs, group):
    matrix, runtime = draw(FORMATS[name], outputs, inputs), device.runtime
    if not (runtime.has_fp8_blocks if group == 128 else runtime.has_fp8_rows):
        pytest.skip("this GPU dequantises them")
    if group == 128:
        matrix = replace(matrix, scales=matrix.scales[::128].repeat(128, 0))
    spec = sdk.LinearSpec(inputs, (outputs,), bias=True, formats=(matrix.format,))
    op, bias = op_for(device, sdk.Linear, spec, "bfloat16"), normal(outputs).bfloat16().float()
    x = normal(18, inputs).bfloat16().float()
    x[1], x[2], x[3, 5], x[4, -1] = 0, x[2] * 2**-20, torch.nan, -torch.inf
    (out,) = op(op.pack([matrix], [bias.numpy()]), device.store(x.numpy(), "bfloat16"))
    out, weight = out.float().cpu(), torch.from_numpy(matrix.dequantize())
    assert out.isnan().all(1).tolist() == [row in (3, 4) for row in range(18)]
    errors = [(out - each @ weight.T - bias)[5:].std() for each in (rounded_to_fp8(x, group), x)]
    assert errors[0] < 0.008 < 0.02 < errors[1]  # bfloat16's rounding, and then E4M3's
    torch.testing.assert_close(out[1:3], bias.expand(2, -1), rtol=0, atol=1e-4)


@pytest.mark.skipif(not EMULATED, reason="it tests the emulator")
def test_the_emulator_refuses_the_operands_that_a_gpu_would(device):
    a, b = (torch.zeros(rows, 256, dtype=torch.float8_e4m3fn) for rows in (6, 128))
    with pytest.raises(RuntimeError, match=r"column-major scales .* start on 16 bytes"):
        device.runtime.scaled_matmul(a, b.T, torch.ones(6, 2), torch.ones(2, 1))


@pytest.mark.parametrize(
    ("dtype", "rows", "depth"), [("float32", 1, 40), ("float32", 70, 300), ("bfloat16", 257, 200)]
)
def test_int8_quantises_floats(device, dtype, rows, depth):
    spec, precision = sdk.LinearSpec(depth, (20, 50)), sdk.Precision(*[dtype] * 3, "int8")
    op = get_op(device, sdk.Linear, spec, list_ops(int8=True), precision)
    weight, x = normal(70, depth) / depth**0.5, normal(rows, depth)
    weight[3] = 0
    params = op.pack([part.numpy() for part in weight.split([20, 50])])
    actual = torch.cat(op(params, device.store(x.numpy(), dtype)), 1)
    assert_close(actual, x @ as_int8(weight, torch.bfloat16).T, dtype)

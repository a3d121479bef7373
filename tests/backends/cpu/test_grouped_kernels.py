"""Tests the matmuls by matrices in a `WeightFormat`, on each instruction set here."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ferrule.backends import sdk
from ferrule.backends.cpu import experts, linear, rowwise
from ferrule.backends.cpu.device import CpuDevice
from ferrule.backends.cpu.library import Library
from ferrule.backends.portable import experts as portable_experts
from ferrule.backends.portable import ops, optional
from ferrule.backends.runner.op_table import OpTable
from ferrule.core.contract.quantized import random_matrix
from tests.support.ops import all_in, get_op, normal, quick

Format = sdk.WeightFormat
K_TYPE = {"scale_type": "int8", "super_type": "float16", "super_size": 256}
FORMATS = {
    "Q4_0": Format(values="int4", group_size=32, scale_type="float16"),
    "Q5_1": Format(values="int5", group_size=32, scale_type="float16", offsets="mins"),
    "Q8_0": Format(values="int8", group_size=32, scale_type="float16"),
    "Q4_K": Format(values="int4", group_size=32, offsets="mins", **K_TYPE),
    "Q5_K": Format(values="int5", group_size=32, offsets="mins", **K_TYPE),
    "Q6_K": Format(values="int6", group_size=16, **K_TYPE),
    "awq": Format(values="int4", group_size=128, scale_type="float16", offsets="zeros"),
    "act-order": Format(values="int4", group_size=64, offsets="zeros", permuted=True),
    "int8 with zeros": Format(values="int8", scale_type="bfloat16", offsets="zeros"),
    "groups across blocks": Format(values="int6", group_size=96, super_type="float32"),
    "groups of 48": Format(values="int5", group_size=48),
    "fp8": Format(values="fp8"),
    "fp8 by block": Format(values="fp8", group_size=128),
    "mxfp4": Format(values="fp4", group_size=32, scale_type="bfloat16"),
    "nvfp4": Format(values="fp4", group_size=16, scale_type="float16", super_type="float32"),
}
NATIVE = [*linear.OPS, *experts.OPS, *rowwise.OPS]
PORTABLE = [*ops.OPS, *optional.OPS, *portable_experts.OPS]

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def get(device, kind, spec, rounds=False):
    precision = replace(all_in("float32"), rounds_packed_inputs=rounds)
    return get_op(device, kind, spec, NATIVE, precision)


def draw(format, outputs, inputs, seed=0):
    return random_matrix(format, outputs, inputs, inputs**-0.5, np.random.default_rng(seed))


def multiply(device, matrix, x, rounds):
    spec = sdk.LinearSpec(x.shape[1], (len(matrix),), formats=(matrix.format,))
    op = get(device, sdk.Linear, spec, rounds)
    return op(op.pack([matrix]), x)[0].clone()


def rounded(x, matrix):
    """Rounds inputs as the kernel should, in groups of the matrix's stored columns."""
    format, width = matrix.format, x.shape[1]
    if format.values == "fp8":
        return x
    size = 16 if format.bits == 6 or (format.group_size or 0) % 32 else 32
    order = torch.arange(width) if matrix.order is None else torch.from_numpy(matrix.order).long()
    groups = torch.nn.functional.pad(x[:, order], (0, -width % size)).unflatten(1, (-1, size))
    scales = groups.abs().amax(2, keepdim=True) * np.float32(
        1 / (32767 if format.bits == 8 else 127)
    )
    levels = (groups * (1 / scales)).nan_to_num(0).round()
    return (levels * scales).flatten(1)[:, order.argsort()]


def product(x, matrix):
    return (x.double() @ torch.from_numpy(matrix.dequantize()).double().T).float()


@each_format
@pytest.mark.parametrize("rounds", [False, True])
def test_products_are_exact_but_for_the_rounding_of_inputs(device, format, rounds):
    for rows, outputs, inputs in (1, 70, 512), (7, 33, 300), (140, 5, 37):
        matrix, x = draw(format, outputs, inputs), normal(rows, inputs)
        expected = product(rounded(x, matrix) if rounds else x, matrix)
        torch.testing.assert_close(multiply(device, matrix, x, rounds), expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", ["Q4_0", "Q5_1", "Q6_K", "Q8_0", "mxfp4"])
def test_the_largest_sums_do_not_overflow(device, name):
    matrix = draw(FORMATS[name], 2, 256)
    matrix.values[:] = [[7 if name == "mxfp4" else 2**matrix.format.bits - 1], [0]]
    x = torch.tensor([[1.0], [-1.0]]).repeat(1, 256)
    torch.testing.assert_close(multiply(device, matrix, x, True), product(x, matrix))


def test_every_fp8_code_is_read_exactly(device):
    codes = np.array([[code for code in range(256) if code % 128 < 127]], np.uint8)
    matrix = sdk.QuantizedMatrix(format=FORMATS["fp8"], values=codes, scales=np.ones((1, 1), "f"))
    out = multiply(device, matrix, torch.eye(254), True)
    assert torch.equal(out[:, 0], torch.from_numpy(codes[0]).view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "Q6_K", "Q8_0"])
def test_rounding_errs_less_than_the_weights_did_whatever_the_outliers(device, name):
    matrix, x = draw(FORMATS[name], 256, 512), normal(4, 512)
    x[:, ::32] *= torch.tensor([[1], [30], [200], [1e4]])
    error = (multiply(device, matrix, x, True) - product(x, matrix)).square().mean(1)
    steps = torch.from_numpy(matrix.group_scales()).repeat_interleave(matrix.format.group_size, 1)
    weights_own = (x.square() @ steps.square().T / 12).mean(1)
    assert (error < 0.5 * weights_own).all()


@quick
@given(
    name=st.sampled_from(["Q4_0", "Q4_K", "Q6_K", "Q8_0", "fp8"]),
    rows=st.sampled_from([2, 3, 5, 6, 7, 13, 49, 133, 300, 1030]),
    inputs=st.sampled_from([32, 288, 1100]),
)
def test_a_row_has_the_same_bits_in_any_batch(device, name, rows, inputs):
    matrix, x = draw(FORMATS[name], 40, inputs), normal(rows, inputs)
    together = multiply(device, matrix, x, True)
    for row in {0, rows // 2, rows - 1}:
        assert torch.equal(multiply(device, matrix, x[row : row + 1], True)[0], together[row])


def test_threads_do_not_change_the_bits(device):
    matrix = draw(FORMATS["Q4_K"], 200, 4096)
    with closing(CpuDevice(Library(device.library.instruction_set, threads=3))) as other:
        for x in normal(1, 4096), normal(200, 4096):
            assert torch.equal(multiply(device, matrix, x, True), multiply(other, matrix, x, True))


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "fp8"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_non_finite_input_affects_only_its_own_row(device, name, bad):
    x = normal(9, 100)
    x[4, 77] = bad
    is_finite = multiply(device, draw(FORMATS[name], 40, 100), x, True).isfinite()
    assert is_finite.sum(1).tolist() == [40] * 4 + [0] + [40] * 4


@each_format
def test_a_table_gives_its_rows_and_is_shared_with_a_tied_head(device, format):
    table, token_ids = draw(format, 70, 300), torch.tensor([69, 0, 33, 17], dtype=torch.int32)
    head = get(device, sdk.Linear, sdk.LinearSpec(300, (70,), formats=(format,)), rounds=True)
    op = get(device, sdk.Embedding, sdk.EmbeddingSpec(70, 300, (format,)), rounds=True)
    expected = torch.from_numpy(table.dequantize())[token_ids]
    for params in op.pack(table), op.share(head, head.pack([table])):
        torch.testing.assert_close(op(params, token_ids), expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    "names", [["Q4_K", "Q4_K", "Q6_K"], ["Q4_0", "Q5_K", "fp8"], ["act-order"] * 3], ids=str
)
@pytest.mark.parametrize("kind", [sdk.Linear, sdk.GatedMLP, sdk.Experts])
def test_layers_of_mixed_formats_match_the_portable_ops(device, kind, names):
    formats, shapes = tuple(map(FORMATS.get, names)), [(100, 256), (100, 256), (256, 100)]
    arguments = [normal(9, 256)]
    if kind is sdk.Linear:
        shapes, spec = [(100, 256)] * 3, sdk.LinearSpec(256, (100,) * 3, True)
    elif kind is sdk.GatedMLP:
        spec = sdk.GatedMLPSpec(256, 100, "silu", True)
    else:
        routing = {"num_experts": 4, "top_k": 2, "renormalize": True}
        spec = sdk.ExpertsSpec(hidden_size=256, intermediate_size=100, activation="silu", **routing)
        arguments.append(normal(9, 4))
    experts = [
        [draw(format, *shapes[i], seed=3 * expert + i) for i, format in enumerate(formats)]
        for expert in range(4)
    ]

    def run(op, experts):
        biases = [normal(outputs, seed=i).numpy() for i, (outputs, _) in enumerate(shapes)]
        return op(
            op.pack(experts) if kind is sdk.Experts else op.pack(experts[0], biases), *arguments
        )

    floats = [[matrix.dequantize() for matrix in expert] for expert in experts]
    expected = run(get_op(device, kind, spec, PORTABLE), floats)
    actual = run(get(device, kind, replace(spec, formats=formats)), experts)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-5)


@each_format
def test_a_matrix_takes_little_more_than_its_packed_size(device, format):
    matrix = draw(format, 64, 1536)
    op = get(device, sdk.Linear, sdk.LinearSpec(1536, (64,), formats=(format,)))
    order_bytes = 4 * 1536 * format.permuted
    limit = 1.25 if format.group_size in (48, 96) else 1.04  # those repeat their scales
    assert op.pack([matrix]).panels.nbytes - order_bytes <= limit * matrix.packed_bytes()


def test_groups_that_the_kernel_cannot_take_are_left_to_the_default(device):
    table = OpTable(device, all_in("float32"), NATIVE)
    spec = sdk.LinearSpec(64, (8,), formats=(Format(values="int4", group_size=8),))
    assert table.find(sdk.Linear, spec) is None
    assert table.fallbacks == [
        "linear falls back to dequantised weights "
        "(native-quantized: a group of 8 inputs is not a multiple of 16)"
    ]

"""Tests the int8 and int16 matmuls on each instruction set that this processor runs."""

from contextlib import closing
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ferrule.backends import sdk
from ferrule.backends.cpu import linear, matmul
from ferrule.backends.cpu.device import CpuDevice
from ferrule.backends.cpu.library import Library
from ferrule.backends.sdk_torch import to_numpy
from tests.support.ops import as_int8, get_op, normal, quick


def get(device, quantization, kind, spec, weights="float32"):
    precision = sdk.Precision(weights, "float32", "float32", quantization)
    return get_op(device, kind, spec, linear.OPS, precision)


def multiply(device, quantization, x, weight):
    spec = sdk.LinearSpec(x.shape[1], (len(weight),))
    op = get(device, quantization, sdk.Linear, spec, to_numpy(weight).dtype.name)
    return op(op.pack([to_numpy(weight)]), x)[0].double()


def with_scales(scales):
    return mock.patch.object(matmul, "typical_scales", return_value=scales.numpy())


def rotation():
    signs = torch.tensor([1.0 - 2 * (0x9E3779B97F4A7C15 >> bit & 1) for bit in range(64)])
    hadamard = torch.tensor([[(-1) ** (i & j).bit_count() for i in range(64)] for j in range(64)])
    return signs[:, None] * hadamard / 8


def rotated_and_rounded(matrix_args):
    def in_runs(values, length):
        padding = 0, -values.shape[-1] % length
        return torch.nn.functional.pad(values, padding).unflatten(-1, (-1, length))

    groups = in_runs((in_runs(matrix_args, 64) @ rotation()).flatten(1), 384)
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups * (1 / scales)).nan_to_num(0).round().double() * scales).flatten(1)


@quick
@given(
    rows=st.integers(1, 20) | st.integers(90, 200),
    depth=st.integers(1, 70) | st.integers(3000, 3200),
    size=st.integers(1, 150),
)
@example(rows=131, depth=3300, size=700)
def test_int8_linear(device, rows, depth, size):
    op = get(device, "int8", sdk.Linear, sdk.LinearSpec(depth, (size,)))
    # On a grid, so that the rotation is exact in any order and halfway values round alike.
    weight, x = ((64 * m).round() / 64 for m in (normal(size, depth), normal(rows, depth, seed=1)))
    weight[0], x[:, 0] = 0, 30
    weight[0, 0] = -1  # which the rotation turns into a run of extremes
    scales = 2.0 ** (torch.arange(depth) % 7 - 3)
    with with_scales(scales):
        params = op.pack([(weight * scales).numpy()])
    (out,) = op(params, x / scales)
    expected = rotated_and_rounded(x) @ rotated_and_rounded(weight).T
    assert (out - expected).norm() < 1e-6 * expected.norm()
    assert torch.equal(op(params, x[-1:] / scales)[0], out[-1:])


@pytest.mark.parametrize(("kind", "most"), [("plain", 1.45), ("positive", 1.45), ("outliers", 1)])
def test_int8_error_is_close_to_that_of_q8_0(device, kind, most):
    weight, x = normal(64, 768), normal(64, 768, seed=1)
    if kind == "positive":
        x = x.relu()
    if kind == "outliers":
        x[:, ::50] *= 30
    exact = x.double() @ weight.double().T
    q8_0 = as_int8(x, torch.float16).double() @ as_int8(weight, torch.float16).double().T
    assert (multiply(device, "int8", x, weight) - exact).norm() < most * (q8_0 - exact).norm()


@quick
@given(
    rows=st.integers(1, 20) | st.integers(90, 200),
    depth=st.integers(1, 70) | st.integers(1400, 1600),
    size=st.integers(1, 150),
    scale=st.sampled_from([1e-12, 1.0, 1e12]),
)
@example(rows=131, depth=1601, size=700, scale=1.0)
def test_int16_linear_is_closer_than_float16(device, rows, depth, size, scale):
    op = get(device, "int16", sdk.Linear, sdk.LinearSpec(depth, (size,)))
    weight, x = normal(size, depth), normal(rows, depth, seed=1)
    weight[0], x[-1] = 1, 1  # parallel sides give the largest sum
    params = op.pack([weight.numpy()])
    (out,) = op(params, x * scale)
    errors = out.double() / scale - x.double() @ weight.double().T
    lengths = x.norm(dim=1, keepdim=True) * weight.norm(dim=1)
    assert (errors.abs() / lengths).max() < 12 / 32760
    if min(rows, depth, size) > 8:
        rounded = x.half().double() @ weight.half().double().T - x.double() @ weight.double().T
        assert errors[:-1, 1:].norm() < rounded[:-1, 1:].norm()
    assert torch.equal(op(params, x[-1:] * scale)[0], out[-1:])


@pytest.mark.parametrize("count", [1, 2, 4, 7, 8, 9, 384])
def test_int16_plain_and_winograd_sums_do_not_overflow(device, count):
    """Tries equal values, which give the largest sums or, when few, the largest terms."""
    ones = (torch.arange(384) < count).float()
    rotated = torch.stack([ones, -ones, ones.roll(2), -ones.roll(2)] * 3)
    sides = (rotated.view(-1, 64) @ rotation().T).view(-1, 384)
    exact = sides.double() @ sides.double().T
    with with_scales(torch.ones(384)):
        actual = multiply(device, "int16", sides, sides)
    torch.testing.assert_close(actual, exact, rtol=5e-4, atol=0)


@pytest.mark.parametrize("quantization", ["int8", "int16"])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(("rows", "depth"), [(1, 5), (7, 384), (131, 3300)])
def test_a_non_finite_input_affects_only_its_own_row(device, quantization, bad, rows, depth):
    x = normal(rows, depth, seed=1)
    x[0, -1] = bad
    out = multiply(device, quantization, x, normal(70, depth))
    assert out[0].isnan().all()
    assert out[1:].isfinite().all()


@pytest.mark.parametrize("size", [1e-30, 1e-22, 1e-19, 1e19, 1e30])
def test_int16_is_right_where_squares_leave_float32(device, size):
    x, weight = torch.full((1, 384), size), torch.full((1, 384), 1 / size)
    assert multiply(device, "int16", x, weight).item() == pytest.approx(384, rel=1e-3)


def error_by_block(actual, exact):
    """Returns the error's norm for each input row and each block of 64 outputs."""
    return (actual - exact).unflatten(1, (-1, 64)).norm(dim=2)


@quick
@given(
    spread=st.sampled_from([0, 1, 4, 12, 40]),
    muted=st.sampled_from([1, 0.1, 0.03, 0.01, 1e-3, 1e-6, 0]),
    seed=st.integers(0, 9),
)
def test_int16_beats_bfloat16_on_any_input_however_channels_are_scaled(device, spread, muted, seed):
    """Tests int16 with a few huge channels, which one block of outputs nearly ignores."""
    weight, x = normal(192, 450, seed=seed), normal(24, 450, seed=seed + 1)
    x[8:, [5, 400]] *= 1e4
    weight[64:128, [5, 400]] *= muted
    weight[:, 77], x[:, 77] = 0, 1e9
    columns, rows = (2 ** (spread * normal(n, seed=seed).clamp(-1, 1)) for n in (450, 192))
    weight, x = (weight * rows[:, None] / columns).bfloat16(), x * columns
    exact = x.double() @ weight.double().T
    rounded = x.bfloat16().double() @ weight.double().T
    ours, theirs = (
        error_by_block(each / rows, exact / rows).square().view(3, 8, -1).sum(1)
        for each in (multiply(device, "int16", x, weight), rounded)
    )
    assert (ours < theirs).all()


def test_only_a_matrix_that_needs_it_is_left_in_floats(device):
    weight, x = normal(192, 384), normal(4, 384, seed=1)
    weight[:, ::50] *= 1e-6

    def is_held_as_floats():
        stored = weight.bfloat16()
        return torch.equal(*(multiply(device, each, x, stored) for each in ("int16", None)))

    assert not is_held_as_floats()
    weight[:64, 3] *= 1e-3
    assert is_held_as_floats()


@pytest.mark.parametrize("run", [1, 32, 64])
@pytest.mark.parametrize("spread", [3, 12])
def test_int8_keeps_its_error_when_channels_are_rescaled(device, run, spread):
    weight, x = normal(128, 768), normal(64, 768, seed=1)
    scales = 2 ** (spread * normal(768 // run).clamp(-1, 1)).repeat_interleave(run)
    exact = x.double() @ weight.double().T
    error = (multiply(device, "int8", x * scales, weight / scales) - exact).norm()
    as_before = (multiply(device, "int8", x, weight) - exact).norm()
    q8_0 = as_int8(x * scales, torch.float32) @ as_int8(weight / scales, torch.float32).T
    assert error < max(1.05 * as_before, (q8_0 - exact).norm())


@pytest.mark.parametrize(("every", "factor"), [(2, 2), (2, 4), (3, 4), (8, 4), (8, 0.25)])
def test_int8_keeps_its_error_when_many_channels_are_scaled_mildly(device, every, factor):
    weight, x = normal(128, 768), normal(64, 768, seed=1)
    scales = torch.where(torch.arange(768) % every == 0, factor, 1.0)
    exact = x.double() @ weight.double().T
    error = (multiply(device, "int8", x * scales, weight / scales) - exact).norm()
    assert error < 1.05 * (multiply(device, "int8", x, weight) - exact).norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [5, 64, 384, 450])
def test_quantized_embeddings_match_the_table(device, width, dtype):
    table, token_ids = normal(70, width).to(dtype), torch.tensor([69, 0, 33]).int()
    expected, rows = table[token_ids].float(), {}
    for quantization in ("int8", "int16"):
        op = get(device, quantization, sdk.Embedding, sdk.EmbeddingSpec(70, width))
        rows[quantization] = op(op.pack(to_numpy(table)), token_ids)
    assert (rows["int8"] - expected).norm() < 0.01 * expected.norm()
    assert (rows["int16"] - expected).norm() < 1.5e-4 * expected.norm()


@pytest.mark.parametrize("quantization", ["int8", "int16"])
@pytest.mark.parametrize("threads", [1, 7])
def test_threads_do_not_change_the_bits(device, quantization, threads):
    weight = normal(300, 3500)
    with closing(CpuDevice(Library(device.library.instruction_set, threads))) as other:
        for x in normal(3, 3500, seed=1), normal(130, 3500, seed=1):
            ours, theirs = (multiply(each, quantization, x, weight) for each in (device, other))
            assert torch.equal(ours, theirs)

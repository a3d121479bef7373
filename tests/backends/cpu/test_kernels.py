"""Tests the native ops against float64 and the portable ops, on each usable instruction set."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ferrule.backends import sdk
from ferrule.backends.cpu import linear, rowwise, sampler
from ferrule.backends.cpu.attention import NativeAttention
from ferrule.backends.cpu.library import usable_instruction_sets
from ferrule.backends.sdk_torch import torch_dtype
from ferrule.conformance.reference.sampling import key_with_bits
from tests.backends.cpu.replay import replay
from tests.support.ops import PLAIN, attend, get_op, normal, quick, sample

float_types = st.sampled_from(["float32", "float16", "bfloat16"])
NATIVE = [*linear.OPS, *rowwise.OPS, *sampler.OPS, NativeAttention]


def get(device, kind, spec, offered=NATIVE, weights="float32", kv="float32"):
    return get_op(device, kind, spec, offered, sdk.Precision(weights, "float32", kv))


def test_the_kernels_were_built():
    assert "baseline" in usable_instruction_sets()


@quick
@given(
    rows=st.integers(1, 30) | st.integers(90, 200),
    depth=st.integers(1, 70) | st.integers(760, 1600),
    sizes=st.lists(st.integers(1, 150), min_size=1, max_size=3),
    bias=st.booleans(),
    dtype=float_types,
)
@example(rows=127, depth=811, sizes=[2300], bias=True, dtype="bfloat16")
@example(rows=1100, depth=9, sizes=[40], bias=False, dtype="float16")
def test_linear(device, rows, depth, sizes, bias, dtype):
    op = get(device, sdk.Linear, sdk.LinearSpec(depth, tuple(sizes), bias), weights=dtype)
    weights = [normal(size, depth, seed=seed) for seed, size in enumerate(sizes)]
    biases = [normal(size) * bias for size in sizes]
    params = op.pack([w.numpy() for w in weights], [b.numpy() for b in biases] if bias else ())
    wider = torch.full((rows, depth + 9), torch.nan)
    x = wider[:, 3 : 3 + depth].copy_(normal(rows, depth, seed=10**4))
    outputs = op(params, x)
    for out, weight, added in zip(outputs, weights, biases, strict=True):
        expected = x.double() @ weight.to(torch_dtype(dtype)).double().T + added
        torch.testing.assert_close(out.double(), expected, rtol=0, atol=3e-7 * depth + 1e-6)
    assert torch.equal(op(params, x[-1:])[0], outputs[0][-1:])


@quick
@given(rows=st.integers(1, 20), hidden=st.integers(1, 40), inner=st.integers(1, 90))
@example(rows=13, hidden=800, inner=33)
def test_gated_mlp(device, rows, hidden, inner):
    shapes = [(inner, hidden), (inner, hidden), (hidden, inner)]
    weights = [normal(*shape, seed=seed).numpy() for seed, shape in enumerate(shapes)]
    biases = [normal(shape[0], seed=seed).numpy() for seed, shape in enumerate(shapes)]
    spec, x = sdk.GatedMLPSpec(hidden, inner, "silu", bias=True), normal(rows, hidden) * 5
    ops = (get(device, sdk.GatedMLP, spec, offered) for offered in (NATIVE, PLAIN))
    actual, expected = (op(op.pack(weights, biases), x) for op in ops)
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * expected.abs().max())


@pytest.mark.parametrize("shape", [(5, 19), (5, 1), (1, 19)])
def test_multiplying_some_columns_in_a_graph(device, shape):
    take, multiply = (
        get(device, sdk.TakeColumns, sdk.ColumnRange(2, 21)),
        get(device, sdk.Multiply, None),
    )
    x, y = normal(5, 30), normal(*shape)
    out = replay(device, lambda x, y: multiply(take(x), y), (x, y), live_rows=4)
    assert torch.equal(out[:4], (x[:, 2:21] * y)[:4])


def test_every_finite_float16_survives_the_embedding(device):
    values = np.arange(2**16, dtype=np.uint16).view(np.float16)
    table = np.where(np.isfinite(values), values, 0).reshape(-1, 64)
    op = get(device, sdk.Embedding, sdk.EmbeddingSpec(*table.shape), weights="float16")
    out = op(op.pack(table), torch.arange(len(table), dtype=torch.int32))
    np.testing.assert_array_equal(out.numpy(), table.astype(np.float32))


def through_the_cache(device, dtype, values, kv_cache_type=None):
    """Writes rows of 16 values to the KV cache, and reads each back through a window of 1."""
    spec = sdk.AttentionSpec(
        num_heads=1, num_kv_heads=1, head_size=16, scale=1, block_size=16, window=1
    )
    spec, v = replace(spec, kv_cache_type=kv_cache_type), values.view(-1, 16)
    return attend(get(device, sdk.Attention, spec, kv=dtype), [(0, len(v))], torch.zeros_like(v), v)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("size", [2.0**-40, 1, 2.0**100])
def test_a_16_bit_cache_rounds_as_float16_at_any_size(device, dtype, size):
    halves = torch.arange(0x0400, 0x7C00, dtype=torch.int16).view(torch.float16).float()
    between = (halves[1:] + halves[:-1]) / 2
    values = torch.cat([between, -between.nextafter(between * 0), torch.zeros(18)])
    out = through_the_cache(device, dtype, values[:-16] * size)
    assert torch.equal(out.flatten(), values[:-16].half().float() * size)
    assert not through_the_cache(device, dtype, values[-16:]).any()


@pytest.mark.parametrize("size", [2.0**-40, 1, 2.0**100])
def test_an_fp8_cache_rounds_as_e4m3_at_any_size(device, size):
    levels = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    between = (levels[1:] + levels[:-1]) / 2
    values = torch.cat([levels, between, -between.nextafter(between * 0), torch.zeros(11)])
    values = torch.cat([values.view(-1, 15), torch.full((26, 1), -448)], 1)  # which fixes the scale
    out = through_the_cache(device, "float32", values * size, "fp8")
    assert torch.equal(out, values.to(torch.float8_e4m3fn).float() * size)
    assert not through_the_cache(device, "float32", torch.zeros(16), "fp8").any()


@pytest.mark.parametrize("spread", [8, 15, 16, 17, 40, 120])
def test_the_cache_is_never_coarser_than_bfloat16(device, spread):
    """Spreads only some rows over `spread` powers of two, so that pages mix both formats."""
    exponents = spread * normal(300, 16).clamp(-1, 1) * (torch.arange(300) % 3 == 0)[:, None]
    values = (1 + normal(300, 16, seed=1).abs() % 1) * 2**exponents
    errors = (through_the_cache(device, "bfloat16", values) / values - 1).abs()
    assert errors.max() <= 2**-8
    assert errors[1::3].max() <= 2**-11


def test_a_key_in_bfloat16_changes_no_bit_of_the_tokens_before_it(device):
    spec = sdk.AttentionSpec(num_heads=2, num_kv_heads=1, head_size=32, scale=0.2, block_size=16)
    keys, values = normal(2, 150, 32)

    def outputs(kv):
        return attend(get(device, sdk.Attention, spec, kv=kv), [(0, 150)], keys, values)

    before = outputs("bfloat16")
    keys[140, 3] = values[141, 5] = 1e-20
    assert torch.equal(outputs("bfloat16")[:140], before[:140])
    torch.testing.assert_close(outputs("bfloat16"), outputs("float32"), rtol=0, atol=5e-3)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("kv_cache_type", [None, "fp8"])
def test_the_cache_does_not_hide_a_value_that_is_not_finite(device, bad, kv_cache_type):
    values = torch.ones(16).index_fill(0, torch.tensor(5), bad)
    assert through_the_cache(device, "bfloat16", values, kv_cache_type).isnan().all()


@quick
@given(
    sequences=st.lists(
        st.tuples(st.sampled_from([0, 1, 15, 16, 127, 128, 300]), st.sampled_from([1, 2, 17, 70])),
        min_size=1,
        max_size=4,
    ),
    group=st.integers(1, 8),
    kv_heads=st.integers(1, 3),
    head_size=st.sampled_from([16, 48, 64, 80, 128]),
    block_size=st.sampled_from([16, 48, 256]),
    window=st.sampled_from([None, 1, 20, 130]),
    eps=st.sampled_from([None, 1e-6]),
)
def test_attention(device, sequences, group, kv_heads, head_size, block_size, window, eps):
    spec = sdk.AttentionSpec(
        num_heads=group * kv_heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        scale=0.2,
        block_size=block_size,
        window=window,
        qk_norm_eps=eps,
    )
    keys, values = normal(2, sum(map(sum, sequences)), kv_heads * head_size)
    ops = (get(device, sdk.Attention, spec, offered) for offered in (NATIVE, PLAIN))
    actual, expected = (attend(op, sequences, keys, values) for op in ops)
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-5)


@quick
@given(
    vocab=st.sampled_from([1, 7, 100, 3001]),
    temperature=st.sampled_from([0.0, 1e-5, 0.7, 30.0]),
    top_k=st.sampled_from([1, 3, 50, 10**6]),
    top_p=st.sampled_from([1e-30, 0.31, 0.93, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    ties=st.booleans(),
)
def test_sampler(device, vocab, top_k, ties, **settings):
    logits = normal(40, vocab) * 3
    logits = logits.round() if ties else logits
    settings["top_k"] = min(top_k, vocab)
    assert sample(device, NATIVE, logits, **settings) == sample(device, PLAIN, logits, **settings)


@pytest.mark.parametrize("offered", [NATIVE, PLAIN], ids=["native", "plain"])
@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_logits_still_give_valid_tokens(device, offered, temperature):
    logits = torch.full((4, 37), torch.nan)
    logits[1], logits[2, 36], logits[3, 5] = -torch.inf, 0, torch.inf
    token_ids = sample(device, offered, logits, temperature=temperature, top_k=5, top_p=0.5)
    assert all(0 <= token_id < 37 for token_id in token_ids)
    assert token_ids[2:] == [36, 5]


@pytest.mark.parametrize("offered", [NATIVE, PLAIN], ids=["native", "plain"])
def test_the_only_allowed_token_wins_with_the_least_noise(device, offered):
    logits = torch.full((1, 37), -torch.inf).index_fill(1, torch.tensor(9), 0)
    keys = np.array([key_with_bits(0, token=9, bits=2**32 - 1)], np.int32)
    assert sample(device, offered, logits, keys) == [9]


@pytest.mark.parametrize("vocab", [5, 151_936])
def test_logprobs(device, vocab):
    logits, targets = normal(3, vocab) * 4, torch.tensor([0, vocab - 1, 2], dtype=torch.int32)
    op = get(device, sdk.Logprobs, sdk.LogprobsSpec(vocab, 5))
    out = op(logits, targets, torch.full((3,), 5, dtype=torch.int32))
    expected = logits.double().log_softmax(1)
    chosen, top = expected[range(3), targets], expected.topk(5)
    torch.testing.assert_close(out.logprobs.double(), chosen, rtol=0, atol=4e-6)
    torch.testing.assert_close(out.top_logprobs.double(), top.values, rtol=0, atol=4e-6)
    assert out.top_token_ids.tolist() == top.indices.tolist()
    assert out.ranks.tolist() == (1 + (expected > chosen[:, None]).sum(1)).tolist()

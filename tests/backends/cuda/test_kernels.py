"""Tests the Triton kernels against the portable ops in float32."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.backends import sdk
from ferrule.backends.cuda.attention import KVCache, TritonAttention
from ferrule.backends.cuda.ops import list_ops
from ferrule.backends.cuda.split_kv import SplitPolicy, Splits
from ferrule.backends.portable.attention import PortableAttention
from ferrule.backends.portable.optional import PortablePackedAttention
from ferrule.backends.sdk_torch import TorchDevice
from tests.backends.cuda.conftest import DTYPES
from tests.support.ops import PLAIN, all_in, attend, get_op, normal, quick, sample

pytestmark = pytest.mark.slow

TRITON = [*list_ops(), TritonAttention]
HOST = TorchDevice("cpu")
TOLERANCE = {"float32": 3e-5, "float16": 1e-2, "bfloat16": 8e-2}
few = settings(quick, max_examples=40)


def attention_spec(group=2, kv_heads=1, head_size=32, block_size=16, **extras):
    return sdk.AttentionSpec(
        num_heads=group * kv_heads,
        num_kv_heads=kv_heads,
        head_size=head_size,
        scale=head_size**-0.5,
        block_size=block_size,
        **extras,
    )


def check_attention(device, spec, sequences, dtype, first_block=0):
    keys, values = normal(2, sum(map(sum, sequences)), spec.num_kv_heads * spec.head_size)
    op = get_op(device, sdk.Attention, spec, TRITON, all_in(dtype))
    expected = attend(get_op(HOST, sdk.Attention, spec, PLAIN), sequences, keys, values)
    actual = attend(op, sequences, keys, values, first_block)
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])


MIXED = [(0, 70), (130, 1), (0, 1), (63, 2)]


@pytest.mark.parametrize("head_size", [32, 64, 80, 96, 128, 256, 512])
def test_head_sizes(device, head_size):
    spec = attention_spec(head_size=head_size, qk_norm_eps=1e-6)
    check_attention(device, spec, MIXED, DTYPES[-1])


@pytest.mark.parametrize(
    "shape",
    [
        {"group": 1, "kv_heads": 3},
        {"group": 7, "block_size": 5},
        {"group": 20, "block_size": 256},
        {"window": 1},
        {"window": 37, "kv_heads": 2},
        {"softcap": 0.7},
    ],
    ids=str,
)
def test_attention_features(device, shape):
    sequences = [(0, 9), (40, 1)] if shape.get("group") == 20 else MIXED
    check_attention(device, attention_spec(**shape), sequences, "float16")


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("cached", "window"), [(0, None), (64, None), (600, None), (600, 300)])
def test_one_sequence_is_split_across_programs(device, dtype, cached, window):
    check_attention(device, attention_spec(group=1, window=window), [(cached, 1)], dtype)


@pytest.mark.parametrize("features", [{"qk_norm_eps": 1e-6, "head_size": 80}, {"softcap": 0.7}])
def test_a_decode_step_of_uneven_lengths(device, features):
    spec = attention_spec(group=3, kv_heads=2, **features)
    check_attention(device, spec, [(1, 1), (530, 1), (16, 1), (270, 1)], "float16")


@pytest.mark.parametrize("window", [None, 1030])
def test_a_short_chunk_after_a_long_context_is_split(device, window):
    """Splits a prefill chunk so that its first rows see nothing of its last split."""
    spec = attention_spec(group=1, window=window)
    check_attention(device, spec, [(1100, 100), (300, 1)], "float16")


def test_many_short_prompts_share_programs(device):
    check_attention(
        device, attention_spec(kv_heads=2), [(0, 2 + n % 3) for n in range(20)], "float16"
    )


def test_more_splits_than_one_merge_iteration_takes(device, monkeypatch):
    monkeypatch.setattr(
        TritonAttention, "_split_policy", lambda *_, **__: SplitPolicy(99, 16, 16, 99)
    )
    check_attention(device, attention_spec(group=5, head_size=128), [(150, 1), (40, 30)], "float16")


class WithSinks:
    """Gives an attention op its sinks, one of which outweighs any key by far."""

    def __call__(self, params, *inputs):
        sinks = np.array([3, -np.inf, 200, 0.5], np.float32)
        return super().__call__(params._replace(sinks=self.device.store(sinks, "float32")), *inputs)


@pytest.mark.parametrize("sequences", [MIXED, [(70, 1), (1, 1)]], ids=["mixed", "decode"])
@pytest.mark.parametrize("window", [None, 40])
def test_a_sink_counts_once_among_the_splits(device, monkeypatch, sequences, window):
    policy = SplitPolicy(99, 16, 32, 3, programs=2)
    monkeypatch.setattr(TritonAttention, "_split_policy", lambda *_, **__: policy)
    spec = attention_spec(kv_heads=2, sinks=True, window=window)
    keys, values = normal(2, sum(map(sum, sequences)), 64)
    ours, plain = (type("Op", (WithSinks, op), {}) for op in (TritonAttention, PortableAttention))
    expected = attend(get_op(HOST, sdk.Attention, spec, [plain, *PLAIN]), sequences, keys, values)
    op = get_op(device, sdk.Attention, spec, [ours], all_in("float16"))
    torch.testing.assert_close(attend(op, sequences, keys, values), expected, rtol=0, atol=1e-2)


def test_blocks_past_32_bit_offsets(device):
    first_block = 2**31 // (16 * 32)
    check_attention(device, attention_spec(), [(20, 1), (0, 20)], "float16", first_block)


class PoisonedFp8Attention(TritonAttention):
    """Shows its codes to `attend` as E4M3, which can be filled with NaN, and keeps its cache."""

    def allocate(self, num_blocks):
        self.kv = keys, values, *scales = super().allocate(num_blocks)
        return KVCache(keys.view(torch.float8_e4m3fn), values.view(torch.float8_e4m3fn), *scales)

    def __call__(self, params, q, k, v, kv, meta):
        return super().__call__(params, q, k, v, self.kv, meta)[0], kv


def fp8_attention(device, dtype, **features):
    spec = attention_spec(kv_cache_type="fp8", **features)
    return get_op(device, sdk.Attention, spec, [PoisonedFp8Attention], all_in(dtype))


@pytest.mark.parametrize("has_fp8", [True, False])
@pytest.mark.parametrize("sequences", [MIXED, [(1, 1), (300, 1)]], ids=["mixed", "decode"])
def test_fp8_kv_is_rounded_as_the_portable_cache_is(device, monkeypatch, sequences, has_fp8):
    if not has_fp8:
        monkeypatch.setattr(device.runtime, "chip", replace(device.runtime.chip, architecture=80))
    op = fp8_attention(device, "float32", kv_heads=2, head_size=24, qk_norm_eps=1e-6)
    keys, values = normal(2, sum(map(sum, sequences)), 48)
    values = values * 4.0 ** normal(len(values), 1).round().clamp(-3, 0)
    expected = attend(
        get_op(HOST, sdk.Attention, op.spec, [PortableFp8, *PLAIN]), sequences, keys, values
    )
    errors = (attend(op, sequences, keys, values) - expected).abs()
    assert errors.median() < 1e-5
    assert errors.max() < 0.02  # a GPU's division may round a near tie the other way
    assert sum(leaf[0].nbytes for leaf in op.kv) == op.bytes_per_block()


class PortableFp8(PortableAttention):
    """Hides its cache, which is of integers, from `attend`."""

    def allocate(self, num_blocks):
        self.kv = super().allocate(num_blocks)

    def __call__(self, params, q, k, v, kv, meta):
        out, self.kv = super().__call__(params, q, k, v, self.kv, meta)
        return out, kv


@pytest.mark.parametrize(("dtype", "gain"), [("float16", 2**-15), ("bfloat16", 2**20)])
def test_fp8_kv_neither_clips_nor_underflows(device, dtype, gain):
    keys, values = normal(2, sum(map(sum, MIXED)), 32)
    actual = attend(fp8_attention(device, dtype), MIXED, keys, values * gain) / gain
    expected = attend(get_op(HOST, sdk.Attention, attention_spec(), PLAIN), MIXED, keys, values)
    assert ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max() < 0.08


@pytest.mark.parametrize("bad", [torch.nan, -torch.inf])
def test_fp8_kv_that_is_not_finite_spoils_its_sequence_alone(device, bad):
    keys, values = normal(2, 5 * 4, 32)
    keys[1, 3] = values[4 + 1, 3] = keys[8 + 3, 3] = values[12 + 3, 3] = bad
    out = attend(fp8_attention(device, "bfloat16"), [(3, 1)] * 5, keys, values)
    assert out.isnan().all(1).tolist() == [True] * 4 + [False]


def test_soft_capping_is_what_the_spec_says():
    spec = attention_spec(group=1, head_size=2, softcap=0.5)
    op = get_op(HOST, sdk.Attention, spec, PLAIN)
    layout = sdk.PagedMeta(*(np.array(x, np.int32) for x in ([0, 1], [0, 1], [0, 2], [2], [[0]])))
    q, v = torch.tensor([[0.0, 0], [2, 0]]), torch.eye(2)
    out, _ = op.attend(q, q, v, op.allocate(1), HOST.upload(layout))
    capped = 0.5 * torch.tanh(torch.tensor([0, 4 * spec.scale]) / 0.5)
    torch.testing.assert_close(out[1], capped.softmax(0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_encoder_form_sees_whole_sequences(device, dtype):
    lengths, spec = [70, 1, 64, 9], attention_spec(kv_heads=2, head_size=48)
    op, sizes = get_op(device, sdk.Attention, spec, TRITON, all_in(dtype)), [4 * 48, 96, 96]
    qkv = normal(sum(lengths), sum(sizes))
    shape = sdk.StepShape(sum(lengths), len(lengths), 1, decode_only=False)
    tiles = device.upload(op.prepare_packed(np.cumsum([0, *lengths]), shape))
    actual = op.attend_packed(*device.store(qkv.numpy(), dtype).split(sizes, 1), tiles)
    for out, rows in zip(actual.float().cpu().split(lengths), qkv.split(lengths), strict=True):
        heads = (x.unflatten(1, (-1, 48)).transpose(0, 1) for x in rows.split(sizes, 1))
        expected = torch.nn.functional.scaled_dot_product_attention(*heads, enable_gqa=True)
        expected = expected.transpose(0, 1).flatten(1)
        torch.testing.assert_close(out, expected, rtol=0, atol=TOLERANCE[dtype])


@pytest.mark.parametrize(("radius", "bias_radius"), [(0, None), (9, None), (None, 20), (70, 3)])
def test_an_encoder_with_a_radius_and_a_bias(device, radius, bias_radius):
    reach, starts = {"radius": radius, "bias_radius": bias_radius}, np.array([0, 1, 301, 310])
    spec = sdk.PackedAttentionSpec(num_heads=2, head_size=24, scale=0.2, **reach)

    def result(device, offered, dtype):
        op = get_op(device, sdk.PackedAttention, spec, offered, all_in(dtype))
        meta = op.prepare(starts.astype(np.int32), sdk.StepShape(310, 3, 1, decode_only=False))
        bias = bias_radius and device.store(normal(2, 2 * bias_radius + 1).numpy(), "float32")
        qkv = device.store(normal(310, 144).numpy(), dtype).split(48, 1)
        return op(*qkv, device.upload(meta), bias).float().cpu(), meta

    actual, work = result(device, TRITON, "float16")
    expected, _ = result(HOST, [PortablePackedAttention], "float32")
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE["float16"])
    if radius is not None:  # keys out of every query's reach are not read
        tiles = Splits(*work.splits.T)
        assert (tiles.end - tiles.start <= tiles.num_tokens + 2 * radius).all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "size"), [(1, 4096), (5, 1100), (37, 40)])
def test_row_ops_on_column_slices(device, dtype, rows, size):
    def results(device, offered, dtype):
        def op(kind, spec):
            return get_op(device, kind, spec, offered, all_in(dtype))

        x, y, _ = device.store(normal(rows, 2 * size + 3).numpy(), dtype).split(size, 1)
        weight = device.store(normal(size).numpy(), "float32")
        table = device.store(normal(rows, size // 2).sin().numpy(), "float32")
        outputs = [
            *op(sdk.AddRMSNorm, sdk.NormSpec(size, 1e-2))(weight, x, y),
            op(sdk.RMSNorm, sdk.NormSpec(size // 4, 1e-2))(weight[: size // 4], x),
            *(op(sdk.GatedActivation, name)(x, y) for name in ("silu", "gelu", "sigmoid", "relu")),
            op(sdk.Rope, size // 2)(table, device.upload(np.arange(rows, dtype="i4") // 2), x),
        ]
        return [output.float().cpu() for output in outputs]

    actual, expected = results(device, TRITON, dtype), results(HOST, PLAIN, "float32")
    torch.testing.assert_close(actual, expected, rtol=0, atol=2 * TOLERANCE[dtype])


@few
@given(
    vocab=st.sampled_from([100, 5000, 1]),
    temperature=st.sampled_from([0.7, 30.0, 0.0, 1e-5]),
    top_k=st.sampled_from([10**6, 50, 3, 1]),
    top_p=st.sampled_from([0.31, 0.93, 1.0, 1e-30]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
    biased=st.integers(0, 1),
    repetition_penalty=st.sampled_from([1.0, 1.7]),
    frequency_penalty=st.sampled_from([0.0, -0.5]),
    presence_penalty=st.sampled_from([0.0, 2.0]),
    ties=st.booleans(),
)
def test_sampler(device, vocab, top_k, ties, **settings):
    logits = normal(6, vocab) * 3
    logits = logits.round() if ties else logits
    settings["top_k"] = min(top_k, vocab)
    assert sample(device, TRITON, logits, **settings) == sample(HOST, PLAIN, logits, **settings)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_broken_logits_still_give_valid_tokens(device, temperature):
    logits = torch.full((4, 37), torch.nan)
    logits[1], logits[2, 36], logits[3, 5] = -torch.inf, 0, torch.inf
    token_ids = sample(device, TRITON, logits, temperature=temperature, top_k=5, top_p=0.5)
    assert all(0 <= token_id < 37 for token_id in token_ids)
    assert token_ids[2:] == [36, 5]


@pytest.mark.parametrize("top_k", [3, 70, 200, 9000])
def test_the_best_tokens_may_share_a_few_groups(device, top_k):
    logits, sampling = normal(4, 9000), {"top_k": top_k, "top_p": 0.8, "temperature": 3.0}
    logits[:, 4090:4200] += 4
    assert sample(device, TRITON, logits, **sampling) == sample(HOST, PLAIN, logits, **sampling)


def test_a_chunk_may_have_fewer_tokens_than_are_listed(device):
    logits = normal(1, 4099)
    logits[0, -3:], logits[0, :4000] = 9, -torch.inf
    op = get_op(device, sdk.Logprobs, sdk.LogprobsSpec(4099, 120), TRITON)
    inputs = device.upload((logits.numpy(), np.zeros(1, np.int32), np.full(1, 120, np.int32)))
    out, top = device.download(op(*inputs)).wait(), logits.sort(descending=True, stable=True)
    assert out.top_token_ids.tolist() == top.indices[:, :120].tolist()
    assert out.top_logprobs[0, -1] == out.logprobs[0] == -np.inf


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_row_through_several_tiles(device, dtype):
    weights = [
        normal(*shape, seed=i) / shape[1] ** 0.5
        for i, shape in enumerate([(9, 1100)] * 2 + [(1100, 9)])
    ]
    weights, biases = [w.numpy() for w in weights], [normal(len(w)).numpy() for w in weights]

    def result(device, offered, dtype):
        spec = sdk.GatedMLPSpec(1100, 9, "silu", bias=True)
        op = get_op(device, sdk.GatedMLP, spec, offered, all_in(dtype))
        return (
            op(op.pack(weights, biases), device.store(normal(1, 1100).numpy(), dtype)).float().cpu()
        )

    actual, expected = result(device, TRITON, dtype), result(HOST, PLAIN, "float32")
    torch.testing.assert_close(actual, expected, rtol=0, atol=TOLERANCE[dtype])


def test_logprobs_list_ties_by_id(device):
    logits, targets = (normal(2, 9000) * 4).round(), np.array([0, 8999], np.int32)
    op = get_op(device, sdk.Logprobs, sdk.LogprobsSpec(9000, 6), TRITON)
    inputs = device.upload((logits.numpy(), targets, np.full(2, 6, np.int32)))
    out, expected = device.download(op(*inputs)).wait(), logits.double().log_softmax(1)
    chosen, top = expected[range(2), targets], expected.sort(descending=True, stable=True)
    np.testing.assert_allclose(out.logprobs, chosen, rtol=0, atol=1e-5)
    np.testing.assert_allclose(out.top_logprobs, top.values[:, :6], rtol=0, atol=1e-5)
    assert out.top_token_ids.tolist() == top.indices[:, :6].tolist()
    assert out.ranks.tolist() == (1 + (expected > chosen[:, None]).sum(1)).tolist()

"""Tests the recurrent kernels against their rules, applied one token at a time in float64."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from ferrule.backends import sdk
from ferrule.backends.cuda.ops import list_ops
from tests.backends.cuda.conftest import DTYPES
from tests.support.ops import all_in, get_op, normal

pytestmark = pytest.mark.slow

TOLERANCE = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
BLOCKS = 12
STEPS = [
    # For each sequence: tokens, source, target, snapshot, snapshot length.
    [(150, -1, 0, 1, 70), (1, -1, 2, 3, 1), (2, -1, 4, 5, 2), (17, -1, 6, -1, 0)],
    [(1, 1, 7, -1, 0), (64, 0, 0, 8, 1), (1, 2, 2, -1, 0), (2, 3, 3, 9, 1), (3, 5, 4, -1, 0)],
    [(1, 0, 0, 1, 1), (1, 8, 2, -1, 0), (1, 9, 9, -1, 0), (1, 3, 3, -1, 0), (1, -1, 4, -1, 0)],
    [(1, 1, 1, -1, 0), (1, 7, 7, -1, 0), (1, 6, 6, -1, 0), (1, 4, 4, -1, 0)],
]


def check(op, call, rule, width, steps=STEPS, first_block=0, gains=1, offset=0):
    """Compares `call(x, state, meta)` with `rule(state, token)`, which starts from None.

    The pool starts poisoned, each step has padding, and only named blocks may change.
    """
    device, dtype, states = op.device, op.precision.activations, {-1: None}
    pool = op.allocate(first_block + BLOCKS)
    pool[first_block:] = torch.nan
    assert pool[0].nbytes == op.bytes_per_block()
    for index, rows in enumerate(steps):
        counts, *columns, cuts = np.array(rows, np.int32).T
        starts, live = np.append(0, counts.cumsum()).astype(np.int32), int(counts.sum())
        blocks = [np.where(each < 0, each, each + first_block) for each in columns]
        shape = sdk.StepShape(live + 2, len(rows) + 2, 1, decode_only=live == len(rows))
        meta = op.prepare(sdk.StateBatch(shape, sdk.StateMeta(starts, *blocks, cuts)))
        x = (normal(live + 2, width + 8, seed=index)[:, 8:] * gains + offset).bfloat16().float()
        untouched = [first_block + n for n in range(BLOCKS) if n not in np.hstack(columns[1:])]
        before = pool[untouched]
        sliced = device.store(functional.pad(x, (8, 0)).numpy(), dtype)[:, 8:]
        out, pool = call(sliced, pool, device.upload(meta))
        torch.testing.assert_close(pool[untouched], before, rtol=0, atol=0, equal_nan=True)
        assert out.isfinite().all()

        expected, tokens = [], iter(x.double())
        for count, source, target, snapshot, cut in rows:
            state = states[source]
            for done in range(1, count + 1):
                result, state = rule(state, next(tokens))
                expected.append(result)
                states |= {snapshot: state} if done == cut else {}
            states[target] = state
        expected = torch.stack(expected)
        sizes = expected.abs() + expected.square().mean(1, keepdim=True).sqrt()
        assert ((out[:live].cpu() - expected).abs() / sizes).max() < TOLERANCE[dtype]


def check_conv(device, dtype, channels, taps, activation, **options):
    spec = sdk.ShortConvSpec(channels=channels, kernel_size=taps, activation=activation)
    op = get_op(device, sdk.ShortConv, spec, list_ops(), all_in(dtype))
    weight = normal(taps, channels)
    params = sdk.ShortConvParams(*(device.store(x.numpy(), "float32") for x in (weight, weight[0])))

    def rule(state, token):
        inputs = torch.cat(
            [torch.zeros(taps - 1, channels) if state is None else state, token[None]]
        )
        out = (inputs * weight).sum(0) + weight[0]
        return functional.silu(out) if activation == "silu" else out, inputs[1:]

    check(op, lambda *inputs: op(params, *inputs), rule, channels, **options)


@pytest.mark.parametrize(
    ("dtype", "channels", "taps", "activation"),
    [("bfloat16", 530, 4, "silu"), ("float16", 40, 3, "identity"), ("float32", 7, 2, "silu")],
)
def test_the_convolution(device, dtype, channels, taps, activation):
    check_conv(device, dtype, channels, taps, activation)


def check_scan(
    device, dtype, rule_name, sizes, dt_limits=(0.0, np.inf), key_gain=1, dt_gain=1, **options
):
    names = "num_key_heads", "num_value_heads", "key_size", "value_size"
    spec = sdk.LinearAttentionSpec(
        rule=rule_name, dt_limits=dt_limits, **dict(zip(names, sizes, strict=True))
    )
    op, heads = get_op(device, sdk.LinearAttention, spec, list_ops(), all_in(dtype)), sizes[1]
    is_delta, widths = rule_name == "gated_delta", [sum(spec.widths), heads, heads]
    rate, (bias, skip) = torch.logspace(-2, 1, heads), normal(2, heads)
    vectors = [device.store(x.numpy(), "float32") for x in (rate, bias, skip)]
    params = sdk.LinearAttentionParams(*vectors[: 3 - is_delta])

    def call(x, state, meta):
        qkv, a, b = x.split(widths, 1)
        return op(params, qkv, a, b if is_delta else None, state, meta)

    def rule(state, token):
        q, k, v, a, b = token.split([*spec.widths, heads, heads])
        q, k = (x.view(sizes[0], -1).repeat_interleave(spec.group_size, 0) for x in (q, k))
        v, dt = v.view(heads, -1), functional.softplus(a + bias).clip(*dt_limits)
        state = torch.zeros(heads, *sizes[2:]) if state is None else state
        state = state * torch.exp(-rate * dt)[:, None, None]
        if is_delta:
            q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
            q, writes = q / sizes[2] ** 0.5, b.sigmoid()[:, None] * (v - (k[:, None] @ state)[:, 0])
        else:
            writes = dt[:, None] * v
        state = state + k[:, :, None] * writes[:, None]
        return (
            (q[:, None] @ state)[:, 0] + (0 if is_delta else skip[:, None] * v)
        ).flatten(), state

    gains = torch.tensor([1, key_gain, 1, dt_gain, 1])
    gains = gains.repeat_interleave(torch.tensor([*spec.widths, heads, heads]))
    check(op, call, rule, sum(widths), gains=gains, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", ["gated_delta", "mamba2"])
def test_linear_attention(device, rule, dtype):
    sizes = (2, 4, 24, 40) if dtype == "bfloat16" else (1, 2, 32, 16)
    check_scan(device, dtype, rule, sizes, (0.3, 1.5) if dtype == "float16" else (0.0, np.inf))


@pytest.mark.parametrize(("rule", "value_size"), [("gated_delta", 128), ("mamba2", 80)])
def test_real_head_sizes(device, rule, value_size):
    steps = [[(70, -1, 0, 1, 3)], [(1, 0, 0, -1, 0), (1, 1, 1, -1, 0)]]
    check_scan(device, "bfloat16", rule, (1, 2, 128, value_size), steps=steps)


def test_steps_that_forget_all_beside_steps_that_forget_nothing(device):
    """Needs running sums of the decays that are finer than float32."""
    check_scan(device, "float32", "gated_delta", (1, 2, 16, 16), dt_gain=300, steps=STEPS[:2])


def test_time_steps_too_small_to_add_to_one(device):
    offset = torch.tensor([0.0] * 48 + [-14, 0])
    check_scan(device, "float32", "mamba2", (1, 1, 16, 16), key_gain=2**20, offset=offset)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_keys_that_are_nearly_the_same(device, dtype):
    """Needs more digits than the type has, since each write then nearly undoes the one before."""
    offset = torch.tensor([1.0] * 64 + [0] * 16 + [-8, 4])  # no decay, and writes in full
    check_scan(device, dtype, "gated_delta", (1, 1, 32, 16), key_gain=0.02, offset=offset)


def test_many_short_prompts_share_programs(device):
    steps = [[(2 + n % 2, -1, n, -1, 0) for n in range(11)], [(1, n, n, -1, 0) for n in range(11)]]
    check_scan(device, "bfloat16", "gated_delta", (1, 1, 16, 16), steps=steps)


def test_blocks_past_32_bit_offsets(device):
    steps = [[(3, -1, 0, 1, 2), (1, -1, 2, -1, 0)], [(1, n, n, -1, 0) for n in range(3)]]
    check_conv(device, "float16", 32, 3, "silu", steps=steps, first_block=2**31 // 64)
    check_scan(device, "bfloat16", "mamba2", (1, 1, 16, 16), steps=steps, first_block=2**31 // 256)

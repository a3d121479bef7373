"""Tests latent attention's kernels against the portable ops in float32."""

import numpy as np
import pytest
import torch

from ferrule.backends import sdk
from ferrule.backends.cuda.ops import list_ops
from ferrule.backends.portable import latent, ops
from ferrule.backends.runner.layout import layout_of
from ferrule.backends.sdk_torch import TorchDevice
from tests.backends.cuda.conftest import DTYPES
from tests.support.ops import all_in, get_op, normal

pytestmark = pytest.mark.slow

HOST = TorchDevice("cpu")
TOLERANCE = {"float32": 3e-5, "float16": 5e-3, "bfloat16": 4e-2}


def run(op, steps, first_block=0):
    """Runs steps of each sequence's (start, end), with two rows of padding and poisoned blocks."""
    spec, device, outputs = op.spec, op.device, []
    width = -(-max(end for spans in steps for _, end in spans) // spec.block_size)
    tables = first_block + np.random.default_rng(0).permutation(3 * width).reshape(3, width)
    kv = op.allocate(first_block + tables.size)
    kv[first_block : first_block + tables.size] = torch.nan
    sizes = [heads * n for heads in (spec.num_heads, 1) for n in (spec.latent_size, spec.rope_size)]
    for index, spans in enumerate(steps):
        rows = [(table.tolist(), *span) for table, span in zip(tables, spans, strict=False)]
        layout = layout_of(rows, spec.block_size)
        live = len(layout.positions)
        shape = sdk.StepShape(live + 2, len(spans) + 2, width, decode_only=live == len(spans))
        meta = device.upload(op.prepare(sdk.AttentionBatch(shape, layout)))
        inputs = normal(live + 2, sum(sizes), seed=index).bfloat16().float().numpy()
        for _ in range(1 + (live < 9)):  # as the next layer would, with the same meta
            out, kv = op(*device.store(inputs, op.precision.activations).split(sizes, 1), kv, meta)
        assert out.isfinite().all()
        outputs.append(out[:live].float().cpu())
    return torch.cat(outputs)


def check(device, dtype, steps, heads, latent_size, rope_size, block_size=16, first_block=0):
    sizes = {"num_heads": heads, "latent_size": latent_size, "rope_size": rope_size}
    scale = (latent_size + rope_size) ** -0.5
    spec = sdk.LatentAttentionSpec(**sizes, scale=scale, block_size=block_size)
    op = get_op(device, sdk.LatentAttention, spec, list_ops(), all_in(dtype))
    expected = run(get_op(HOST, sdk.LatentAttention, spec, [*latent.OPS, *ops.OPS]), steps)
    torch.testing.assert_close(run(op, steps, first_block), expected, rtol=0, atol=TOLERANCE[dtype])


SHORT = [[(0, 5), (0, 1)], [(5, 6), (1, 4), (0, 2)], [(6, 7), (4, 5), (2, 3)]]


@pytest.mark.parametrize(
    ("dtype", "sizes"),
    [
        ("bfloat16", (64, 512, 64)),
        ("bfloat16", (20, 256, 64)),
        ("float16", (3, 40, 6, 5)),
        ("float32", (34, 8, 24)),
    ],
    ids=str,
)
def test_heads_and_sizes(device, dtype, sizes):
    check(device, dtype, SHORT, *sizes)


def test_a_long_sequence_is_split_in_decode_and_in_a_short_chunk(device):
    steps = [[(0, 530), (0, 3)], [(530, 533), (3, 4)], [(533, 534), (4, 5)]]
    check(device, "float16", steps, 1, 32, 16)


def test_blocks_past_32_bit_offsets(device):
    check(device, "float16", SHORT, 2, 16, 16, first_block=2**31 // (16 * 32))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, 5])
def test_head_linear(device, dtype, rows):
    spec = sdk.HeadLinearSpec(num_heads=3, in_features=24, out_features=10)
    weights = normal(3, 10, 24) / 5
    op, x = get_op(device, sdk.HeadLinear, spec, list_ops(), all_in(dtype)), normal(rows, 80)
    out = op(op.pack(weights.numpy()), device.store(x.numpy(), dtype)[:, 8:])
    expected = torch.einsum("rhi,hoi->rho", x[:, 8:].unflatten(1, (3, 24)), weights).flatten(1)
    torch.testing.assert_close(out.float().cpu(), expected, rtol=0, atol=TOLERANCE[dtype])

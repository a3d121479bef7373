"""Calls single ops on any torch device, with host tensors in and out."""

import numpy as np
import torch
from hypothesis import settings

from ferrule.backends import sdk
from ferrule.backends.portable import ops, sampler, slot_rows
from ferrule.backends.portable.attention import PortableAttention
from ferrule.backends.runner.op_table import OpTable

quick = settings(max_examples=25, deadline=None, derandomize=True, database=None)
PLAIN = [*ops.OPS, *sampler.OPS, *slot_rows.OPS, PortableAttention]


def all_in(dtype):
    """Returns a `Precision` with one type for weights, activations and KV."""
    return sdk.Precision(dtype, dtype, dtype)


def get_op(device, kind, spec, offered, precision=None):
    """Builds the op that an engine would choose from those `offered`."""
    return OpTable(device, precision or all_in("float32"), offered).get(kind, spec)


def normal(*shape, seed=0):
    """Returns standard normal values that depend only on the shape and the seed."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def attend(op, sequences, keys, values, first_block=0):
    """Runs each sequence's (cached, new) tokens in two steps, on shuffled and poisoned blocks."""
    spec, lengths = op.spec, np.array([cached + new for cached, new in sequences], np.int32)
    size, width = spec.block_size, -(-int(lengths.max()) // spec.block_size)
    tables = np.random.default_rng(0).permutation(len(lengths) * width).reshape(len(lengths), -1)
    tables += first_block
    kv = op.allocate(first_block + tables.size)
    sdk.map_leaves(lambda cache: cache[first_block:].fill_(torch.nan), kv)

    def stored(tensor, dtype="float32"):
        return op.device.store(tensor.numpy(), dtype)

    angles = normal(int(lengths.max()), spec.head_size // 2)
    norm = stored(normal(spec.head_size)) if spec.qk_norm_eps else None
    params = sdk.AttentionParams(stored(torch.cat([angles.cos(), angles.sin()], 1)), norm, norm)
    offsets = np.cumsum([0, *lengths])
    queries = normal(len(values), spec.num_heads * spec.head_size)
    for spans in ([(0, cached) for cached, _ in sequences], [(c, c + n) for c, n in sequences]):
        owners = np.repeat(range(len(spans)), [end - start for start, end in spans])
        positions = np.concatenate([np.arange(*span) for span in spans])
        if not len(positions):
            continue
        layout = sdk.PagedMeta(
            positions,
            tables[owners, positions // size] * size + positions % size,
            np.cumsum([0, *(end - start for start, end in spans)]),
            np.array([end for _, end in spans]),
            tables,
        )
        is_decode = all(0 < start == end - 1 for start, end in spans)
        shape = sdk.StepShape(len(positions), len(spans), width, is_decode)
        layout = sdk.map_leaves(lambda array: array.astype(np.int32), layout)
        meta = op.device.upload(op.prepare(sdk.AttentionBatch(shape, layout)))
        taken = offsets[owners] + positions
        q, k, v = (stored(x[taken], op.precision.activations) for x in (queries, keys, values))
        before = sdk.map_leaves(torch.clone, meta)
        out, kv = op(params, q, k, v, kv, meta)
        assert all(map(torch.equal, sdk.leaves(meta), sdk.leaves(before))), (
            "the next layer needs it"
        )
    return out.float().cpu()


def sample(device, offered, logits, keys=None, **settings):
    """Runs a sampler op once on `logits`, and returns the token ids."""
    count, vocab = logits.shape
    defaults = {"repetition_penalty": 1.0, "temperature": 1.0, "top_k": vocab, "top_p": 1.0}
    defaults |= {"biased": 0, "frequency_penalty": 0.0, "presence_penalty": 0.0, "min_p": 0.0}
    columns = {
        name: np.full(count, value, np.int32 if type(value) is int else np.float32)
        for name, value in (defaults | settings).items()
    }
    if keys is None:
        keys = np.random.default_rng(0).integers(-(2**31), 2**31, (count, 2), np.int32)
    rows = device.upload(sdk.SamplingRows(np.arange(count, dtype=np.int32), keys, **columns))
    state = sdk.SlotState(
        device.zeros((count,), "int32"),
        device.store((normal(count, vocab).abs() * 2).int().numpy(), "int32"),
        device.store(normal(count, vocab, seed=1).numpy(), "float32"),
    )
    op = get_op(device, sdk.Sampler, vocab, offered)
    return op(device.store(logits.numpy(), "float32"), rows, state)[0].tolist()


def as_int8(matrix, scale_type):
    """Rounds each run of 32 values to 255 even levels up to its largest, as Q8_0 does."""
    groups = torch.nn.functional.pad(matrix, (0, -matrix.shape[-1] % 32)).unflatten(-1, (-1, 32))
    scales = (groups.abs().amax(-1, keepdim=True) / 127).to(scale_type).float()
    rounded = (groups / scales).nan_to_num(0).round().clamp(-127, 127) * scales
    return rounded.flatten(-2)[..., : matrix.shape[-1]]

"""Builds a typical call of each tunable kernel, for `ferrule tune` to time."""

from collections.abc import Callable, Sequence
from itertools import cycle
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ferrule.backends import sdk
from ferrule.backends.cuda.attention import TritonPackedAttention
from ferrule.backends.cuda.moe import CROWDED_ROWS, SortingExperts
from ferrule.backends.cuda.packed_matmul import FEW_ROWS, MAX_FUSED_ROWS
from ferrule.backends.cuda.quantized import QuantizedGatedMLP, QuantizedLinear
from ferrule.backends.cuda.triton_op import TritonOp

Call = Callable[[], object]

_MAX_COPIES = 64


def typical_call(op: TritonOp[Any], kernel: str, settings: sdk.Settings) -> Call:
    """Returns a function that runs `op` at a size that uses `kernel`, within `settings`.

    `kernel` is the part before the colon in a key of `op.candidates`.
    """
    limits = settings.limits
    batch, prompt = min(64, limits.capacity), min(4096, limits.max_tokens, settings.max_model_len)
    match op:
        case sdk.Attention() | sdk.LatentAttention():
            call = attention_call if isinstance(op, sdk.Attention) else _latent_call
            if kernel.endswith("prompts"):
                return call(op, [prompt], prompt)
            return call(op, [min(2048, settings.max_model_len)] * batch, 1)
        case sdk.LinearAttention():
            sizes = (batch, 1) if kernel == "advance_tokens" else (1, prompt)
            return _linear_attention_call(op, *sizes)
        case TritonPackedAttention():
            shape = sdk.StepShape(prompt, 1, 1, decode_only=False)
            meta = op.device.upload(op.prepare(np.array([0, prompt], np.int32), shape))
            q = _normal(op, prompt, op.spec.num_heads * op.spec.head_size)
            radius, bias = op.spec.bias_radius, None
            if radius is not None:
                bias = op.device.zeros((op.spec.num_heads, 2 * radius + 1), "float32")
            return lambda: op(q, q, q, meta, bias)
        case QuantizedLinear() | QuantizedGatedMLP():
            rows = MAX_FUSED_ROWS if kernel.endswith("many rows") else FEW_ROWS
            x = _normal(op, 1 if "vector" in kernel else rows, op.matmul.layout.inputs)
            return _call_with_cold_weights(op, op.matmul.allocate(), x, x.dtype, call=op.matmul)
        case sdk.Linear():
            width = op.spec.in_features
            params = op.pack([_zeros(outputs, width) for outputs in op.spec.out_features])
            return _call_with_cold_weights(op, params, _normal(op, 1, width))
        case sdk.GatedMLP():
            return _call_with_cold_weights(
                op, op.pack(_mlp_weights(op.spec)), _normal(op, 1, op.spec.hidden_size)
            )
        case SortingExperts():
            max_sparse_rows = CROWDED_ROWS * op.spec.num_experts // op.spec.top_k
            is_crowded = kernel.endswith("crowded")
            rows = max(prompt, max_sparse_rows + 1) if is_crowded else min(8, max_sparse_rows)
            return _experts_call(op, rows)
        case sdk.RMSNorm() | sdk.AddRMSNorm():
            weight, x = (
                op.device.zeros((op.spec.size,), "float32"),
                _normal(op, batch, op.spec.size),
            )
            inputs = (x, x) if isinstance(op, sdk.AddRMSNorm) else (x,)
            return lambda: op(weight, *inputs)
        case sdk.GatedActivation():
            gate, up = _normal(op, prompt, 2 * prompt).chunk(2, 1)
            return lambda: op(gate, up)
        case sdk.Sampler():
            return _sampler_call(op, batch)
        case sdk.Logprobs():
            logits, zeros = _normal(op, batch, op.spec.vocab_size).float(), _ints(op, batch)
            return lambda: op(logits, zeros, zeros)
    raise sdk.BackendError(f"no call of {kernel} is known to time")


def attention_call(op: Any, lengths: Sequence[int], new_tokens: int) -> Call:
    """Returns a call that attends the last `new_tokens` of each sequence, on shuffled blocks."""
    spec, tokens = op.spec, len(lengths) * new_tokens
    kv, meta = _cache_and_meta(op, lengths, new_tokens)
    table = op.device.zeros((max(lengths), spec.head_size), "float32").fill_(0.7)
    norm = None if spec.qk_norm_eps is None else table[0]
    sinks = op.device.zeros((spec.num_heads,), "float32") if spec.sinks else None
    params = sdk.AttentionParams(table, q_norm=norm, k_norm=norm, sinks=sinks)
    heads = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
    q, k, v = (_normal(op, tokens, count * spec.head_size) for count in heads)
    return lambda: op(params, q, k, v, kv, meta)


def _latent_call(op: Any, lengths: Sequence[int], new_tokens: int) -> Call:
    spec, tokens = op.spec, len(lengths) * new_tokens
    kv, meta = _cache_and_meta(op, lengths, new_tokens)
    sizes = spec.latent_size, spec.rope_size
    inputs = [_normal(op, tokens, heads * size) for heads in (spec.num_heads, 1) for size in sizes]
    return lambda: op(*inputs, kv, meta)


def _cache_and_meta(op: Any, lengths: Sequence[int], new_tokens: int) -> tuple[sdk.Tree, sdk.Tree]:
    spec, ends = op.spec, np.array(lengths)
    widths = -(-ends // spec.block_size)
    tables = np.zeros((len(ends), widths.max()), np.int32)
    tables[np.arange(widths.max()) < widths[:, None]] = np.random.default_rng(0).permutation(
        widths.sum()
    )
    positions = (ends[:, None] + np.arange(-new_tokens, 0)).ravel()
    blocks = tables[np.arange(len(ends)).repeat(new_tokens), positions // spec.block_size]
    slots = blocks * spec.block_size + positions % spec.block_size
    layout = sdk.PagedMeta(positions, slots, np.arange(len(ends) + 1) * new_tokens, ends, tables)
    shape = sdk.StepShape(len(positions), len(ends), tables.shape[1], decode_only=new_tokens == 1)
    batch = sdk.AttentionBatch(shape, sdk.map_leaves(lambda array: array.astype(np.int32), layout))
    meta = op.device.upload(op.prepare(batch))
    return sdk.map_leaves(_randomize, op.allocate(int(widths.sum()))), meta


def _linear_attention_call(op: Any, sequences: int, new_tokens: int) -> Call:
    """Returns a call that advances each sequence's state, in place, by `new_tokens`."""
    spec, tokens, blocks = op.spec, sequences * new_tokens, np.arange(sequences, dtype=np.int32)
    starts, zeros = np.append(blocks, np.int32(sequences)) * new_tokens, np.zeros_like(blocks)
    shape = sdk.StepShape(tokens, sequences, 1, decode_only=new_tokens == 1)
    batch = sdk.StateBatch(shape, sdk.StateMeta(starts, blocks, blocks, zeros - 1, zeros))
    meta, state = op.device.upload(op.prepare(batch)), op.allocate(sequences)
    ones, is_delta = op.device.zeros((spec.num_value_heads,), "float32") + 1, spec.rule != "mamba2"
    params = sdk.LinearAttentionParams(ones, ones, None if is_delta else ones)
    qkv, a = _normal(op, tokens, sum(spec.widths)), _normal(op, tokens, spec.num_value_heads)
    return lambda: op(params, qkv, a, a if is_delta else None, state, meta)


def _experts_call(op: SortingExperts, rows: int) -> Call:
    """Returns a call in which each row has chosen its experts at random."""
    spec, rng = op.spec, np.random.default_rng(0)
    ids = rng.random((rows, spec.num_experts)).argsort(1)[:, : spec.top_k].astype(np.int32)
    routing = op.device.upload(sdk.Routing(ids, rng.random(ids.shape, np.float32)))
    return _call_with_cold_weights(op, op.allocate(), _normal(op, rows, spec.hidden_size), routing)


def _sampler_call(op: Any, count: int) -> Call:
    """Returns a call that samples `count` rows with a temperature and no filter."""
    zeros, logits = _ints(op, count), _normal(op, count, op.spec).float()
    off, one = zeros.float(), zeros.float() + 1
    keys = _ints(op, count, 2)
    rows = sdk.SamplingRows(
        slots=zeros,
        noise_keys=keys,
        biased=zeros,
        repetition_penalty=one,
        frequency_penalty=off,
        presence_penalty=off,
        temperature=one,
        top_k=zeros + op.spec,
        top_p=one,
        min_p=off,
    )
    state = sdk.SlotState(_ints(op, 1), _ints(op, 1, op.spec), logits)
    return lambda: op(logits, rows, state)


def _call_with_cold_weights(op: Any, params: sdk.Tree, *inputs: Any, call: Any = None) -> Call:
    """Returns a call that cycles through copies of the weights, so that L2 never holds them.

    `call` is a part of `op` to run in place of all of it.
    """
    size = sum(leaf.nbytes for leaf in sdk.leaves(params))
    copies = min(_MAX_COPIES, 2 * op.runtime.chip.l2_cache_bytes // size)
    rotation = cycle([params, *(sdk.map_leaves(torch.clone, params) for _ in range(copies))])
    return lambda: (call or op)(next(rotation), *inputs)


def _mlp_weights(spec: sdk.GatedMLPSpec) -> list[sdk.HostArray]:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    return [_zeros(inner, hidden), _zeros(inner, hidden), _zeros(hidden, inner)]


def _randomize(tensor: Tensor) -> Tensor:
    return tensor.normal_() if tensor.is_floating_point() else tensor.random_(64)


def _zeros(*shape: int) -> sdk.HostArray:
    return np.zeros(shape, np.float16)


def _normal(op: TritonOp[Any], *shape: int) -> Tensor:
    return op.device.zeros(shape, op.precision.activations).normal_()


def _ints(op: TritonOp[Any], *shape: int) -> Tensor:
    return op.device.zeros(shape, "int32")

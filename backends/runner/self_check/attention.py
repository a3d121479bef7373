"""The self-check's trials of attention ops."""

from collections.abc import Sequence
from math import log2
from typing import Any

import numpy as np

from ferrule.backends.runner.layout import layout_of
from ferrule.backends.runner.self_check.harness import Harness, Trial
from ferrule.backends.runner.self_check.layers import rope_table
from ferrule.backends.runner.self_check.steps import live_and_padding, padded, plan_steps
from ferrule.core.contract.attention import (
    Attention,
    AttentionBatch,
    AttentionParams,
    AttentionSpec,
)
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.latent import LatentAttention
from ferrule.core.contract.optional import PackedAttention
from ferrule.core.tree import Tree

_LENGTHS = 2103, 71, 3
"""The sequence lengths. The first is long enough for a kernel to split it across programs."""
_MAX_WINDOWED_LENGTH = 8300
_LATENT_LENGTH = 583
"""Latent attention's first length. It is less, since a token may have 65,536 outputs."""


def _keys_or_values(harness: Harness, spec: AttentionSpec, tokens: int) -> Any:
    heads = harness.random(tokens, spec.num_kv_heads, spec.head_size)
    if harness.backend.settings.kv_cache_type:  # so that another head's scale is far off
        heads = heads * harness.rng.choice([0.25, 1], (tokens, spec.num_kv_heads, 1))
    return harness.put(heads.reshape(tokens, -1))


def _batches(harness: Harness, block_size: int, longest: int) -> tuple[int, list[AttentionBatch]]:
    """Returns how many blocks the sequences need, and their steps, on shuffled blocks."""
    settings, batches = harness.backend.settings, []
    lengths = [max(3, min(length, settings.max_model_len)) for length in (longest, *_LENGTHS[1:])]
    lengths = lengths[: settings.limits.capacity]
    width = -(-lengths[0] // block_size)
    tables = harness.rng.permutation(len(lengths) * width).reshape(len(lengths), width)
    for spans, decode_only in plan_steps(lengths, settings.limits):
        rows = [(tables[sequence].tolist(), start, end) for sequence, start, end in spans]
        layout = layout_of(rows, block_size)
        shape = StepShape(
            len(layout.positions), len(rows), layout.block_tables.shape[1], decode_only
        )
        batches.append(AttentionBatch(padded(harness, shape), layout))
    return tables.size, batches


def _run_step(
    harness: Harness, op: Any, batch: AttentionBatch, inputs: Sequence[Any], kv: Tree
) -> tuple[list[HostArray], Tree]:
    meta = harness.ops.device.upload(op.prepare(batch))
    live = len(batch.layout.positions)
    results = []
    # Layers share a step's meta, so the short steps run twice: the first may corrupt it.
    for _ in range(1 + (live <= _LENGTHS[1])):
        out, kv = op(*inputs, kv, meta)
        results += live_and_padding(harness.get(out)[0], live)
    return results, kv


def _paged(harness: Harness, op: Attention[Any]) -> list[HostArray]:
    spec, settings = op.spec, harness.backend.settings
    longest = max(_LENGTHS[0], min((spec.window or 0) + _LENGTHS[1], _MAX_WINDOWED_LENGTH))
    num_blocks, batches = _batches(harness, spec.block_size, longest)
    # Scores get a standard deviation of about 1. Larger ones would magnify rounding errors.
    q_std = 1 / (spec.scale * spec.head_size**0.5)
    if settings.kv_cache_type:
        q_std /= 4  # or a row that attends to one key would magnify that key's rounding too
    stds = () if spec.qk_norm_eps is None else (q_std, 1)
    # Normal gains would let a few features rule a score, and its rounding then fail a sound op.
    gains = (harness.rng.uniform(0.5, 1.5, spec.head_size) * std for std in stds)
    norms = [harness.put(each, "float32") for each in gains]
    positions = max(3, min(longest, settings.max_model_len))
    params = AttentionParams(rope_table(harness, positions, spec.head_size), *norms)
    if spec.sinks:  # some weigh as much as all the keys of the longest sequence
        params = params._replace(sinks=harness.put(np.linspace(8, 0, spec.num_heads), "float32"))
    # The cap is tried with huge scores, whose signs the rounding of keys to FP8 would flip.
    softcap = None if settings.kv_cache_type else spec.softcap
    kv, results = op.allocate(num_blocks), []
    for batch in batches:
        tokens, length = batch.shape.tokens, batch.layout.lengths[0]
        queries = harness.random(tokens, spec.num_heads * spec.head_size, std=q_std)
        if softcap and batch.shape.decode_only and min(length, spec.window or length) > 64:
            # Far past the cap, where many keys tie and so rounding matters no more than elsewhere.
            queries[0] *= 2 ** round(log2(32 * softcap))
        k, v = (_keys_or_values(harness, spec, tokens) for _ in "kv")
        outputs, kv = _run_step(harness, op, batch, (params, harness.put(queries), k, v), kv)
        results += outputs
    return results


def _latent(harness: Harness, op: LatentAttention[Any]) -> list[HostArray]:
    spec, sizes = op.spec, (op.spec.latent_size, op.spec.rope_size)
    num_blocks, batches = _batches(harness, spec.block_size, _LATENT_LENGTH)
    # Each part of a query adds a variance of about 1/2 to the scores.
    queries = [(spec.num_heads * size, 1 / (spec.scale * (2 * size) ** 0.5)) for size in sizes]
    kv, results = op.allocate(num_blocks), []
    for batch in batches:
        inputs = [
            harness.put(harness.random(batch.shape.tokens, width, std=std))
            for width, std in [*queries, *((size, 1) for size in sizes)]
        ]
        outputs, kv = _run_step(harness, op, batch, inputs, kv)
        results += outputs
    return results


def _packed(harness: Harness, op: PackedAttention[Any]) -> list[HostArray]:
    spec, settings = op.spec, harness.backend.settings
    limits, past_radius = settings.limits, (spec.radius or 0) + _LENGTHS[1]
    longest = min(
        max(harness.row_counts[-1], past_radius), limits.max_tokens, settings.max_model_len
    )
    ends = np.cumsum([longest, min(longest, 7), 1][: min(limits.capacity, limits.max_prefills)])
    starts = np.append(0, ends[ends <= limits.max_tokens]).astype(np.int32)
    live, width = int(starts[-1]), -(-longest // settings.block_size)
    shape = padded(harness, StepShape(live, len(starts) - 1, width, decode_only=False))
    size, stds = spec.num_heads * spec.head_size, (1 / (spec.scale * spec.head_size**0.5), 1, 1)
    q, k, v = (harness.put(harness.random(shape.tokens, size, std=std)) for std in stds)
    bias = []  # an op is passed one only if its spec asks
    if spec.bias_radius is not None:
        bias = [harness.put(harness.random(spec.num_heads, 2 * spec.bias_radius + 1), "float32")]
    out = op(q, k, v, harness.ops.device.upload(op.prepare(starts, shape)), *bias)
    return live_and_padding(harness.get(out)[0], live)


TRIALS: dict[str, Trial] = {
    Attention.kind: _paged,
    LatentAttention.kind: _latent,
    PackedAttention.kind: _packed,
}

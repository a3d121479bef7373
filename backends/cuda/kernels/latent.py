"""The kernels of latent attention, with the splits and the merge of `attention.py`.

The cache is [blocks, BLOCK_SIZE, LATENT + ROPE]. All heads read the same entries, but their outputs
would not fit one program's registers. So they are cut into HEAD_GROUPS groups of GROUP, and each
group takes the place that a KV head has in `attention.py`.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.attention import (
    END,
    FIRST_TOKEN,
    LOG2_E,
    NUM_FIELDS,
    POSITION,
    START,
    TABLE,
    TOKENS,
    empty_softmax,
    store_or_merge,
)
from ferrule.backends.cuda.kernels.pdl import pdl_wait


@triton.jit
def cache_latents(
    out: tl.tensor,
    cache: tl.tensor,
    latent: tl.tensor,
    k_rope: tl.tensor,
    latent_stride: tl.tensor,
    rope_stride: tl.tensor,
    kv_slots: tl.tensor,
    HEADS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes each token's entry to the cache or, for padding, zeros to its row of `out`."""
    pdl_wait(USE_PDL)
    token, feature = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    slot = tl.load(kv_slots + token).to(tl.int64)
    if slot >= 0:
        entry = cache + slot * (LATENT + ROPE) + feature
        latents = tl.load(latent + token * latent_stride + feature, feature < LATENT)
        tl.store(entry, latents, feature < LATENT)
        ropes = tl.load(k_rope + token * rope_stride + feature, feature < ROPE)
        tl.store(entry + LATENT, ropes, feature < ROPE)
    else:
        for head in range(HEADS):
            tl.store(out + (token * HEADS + head) * LATENT + feature, 0.0, feature < LATENT)


@triton.jit
def _load_rows(
    rows: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, PADDED: tl.constexpr
) -> tl.tensor:
    feature = tl.arange(0, PADDED)[None, :]
    return tl.load(rows[:, None] + feature, live[:, None] & (feature < SIZE), 0.0)


@triton.jit(do_not_specialize=["capacity"])
def attend_latents(
    out: tl.tensor,
    cache: tl.tensor,
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    latent_stride: tl.tensor,
    rope_stride: tl.tensor,
    capacity: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    counters: tl.tensor,
    splits: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_GROUPS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_LATENT: tl.constexpr,
    PADDED_ROPE: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Causal attention in which one load of a latent serves as a key's part and as the value.

    If the grid is shorter than the list of `capacity` splits, each program takes several.
    """
    pdl_wait(USE_PDL)
    index, row, column = tl.program_id(0) // HEAD_GROUPS, tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    head = tl.program_id(0) % HEAD_GROUPS * GROUP + row % GROUP
    tokens = tl.load(splits + index * NUM_FIELDS + TOKENS)
    while tokens > 0:
        split, live = splits + index * NUM_FIELDS, row < tokens * GROUP
        token = (tl.load(split + FIRST_TOKEN) + row // GROUP).to(tl.int64)
        query = _load_rows(
            q_latent + token * latent_stride + head * LATENT, live, LATENT, PADDED_LATENT
        )
        query_rope = _load_rows(q_rope + token * rope_stride + head * ROPE, live, ROPE, PADDED_ROPE)
        last_visible = tl.load(split + POSITION) + row // GROUP
        table = blocks + tl.load(split + TABLE)
        start = tl.load(split + START)
        end = tl.load(split + END)

        acc, maximum, exp_sum = empty_softmax(ROWS, PADDED_LATENT)
        block = tl.load(table + (start + column) // BLOCK_SIZE, start + column < end, 0)
        for first in range(start, end, COLUMNS):
            position = first + column
            slot = block.to(tl.int64) * BLOCK_SIZE + position % BLOCK_SIZE
            entries, valid = cache + slot * (LATENT + ROPE), position < end
            # Loaded one iteration early, so that Triton pipelines the loads that depend on it.
            block = tl.load(table + (position + COLUMNS) // BLOCK_SIZE, position + COLUMNS < end, 0)
            latent = _load_rows(entries, valid, LATENT, PADDED_LATENT)
            rope = _load_rows(entries + LATENT, valid, ROPE, PADDED_ROPE)
            scores = tl.dot(query_rope, tl.trans(rope), input_precision="ieee")
            scores = tl.dot(query, tl.trans(latent), scores, input_precision="ieee")
            visible = valid[None, :] & (position[None, :] <= last_visible[:, None])
            scores = tl.where(visible, scores * (scale * LOG2_E), float("-inf"))

            new_max = tl.maximum(maximum, tl.max(scores, 1))
            weights, alpha = tl.exp2(scores - new_max[:, None]), tl.exp2(maximum - new_max)
            exp_sum = exp_sum * alpha + tl.sum(weights, 1)
            acc = tl.dot(
                weights.to(latent.dtype), latent, acc * alpha[:, None], input_precision="ieee"
            )
            maximum = new_max
        store_or_merge(
            (acc, maximum, exp_sum), out, (partial_out, partial_lse, counters), split,
            GROUP, HEAD_GROUPS, LATENT, ROWS, PADDED_LATENT, MERGE_ROWS, MERGE_SPLITS,
        )  # fmt: skip
        index += tl.num_programs(0) // HEAD_GROUPS
        tokens = tl.load(splits + index * NUM_FIELDS + TOKENS, index < capacity, 0)

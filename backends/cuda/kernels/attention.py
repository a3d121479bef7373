"""Paged attention kernels with online softmax and split-KV, as in Flash-Decoding.

A tile is some consecutive queries of one sequence, and a split is a tile with a range of its keys.
A program serves one split, for all the query heads of one KV head. The host lists the splits (see
`split_kv.py`), so the grid, (splits * KV_HEADS,), depends on the step's shape alone. Of a tile's
splits, the last to finish merges their results. Scores are kept in base 2.

A cache in FP8 has `key_scales` and `value_scales`, which are otherwise None. HAS_FP8 says whether
the chip can decode it with one instruction. `sinks` and `bias` may be None too.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.cache import cache_index
from ferrule.backends.cuda.kernels.fp8 import decode_fp8, encode_fp8, fp8_scale, magnitude_bits
from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.split_kv import Splits

LOG2_E = tl.constexpr(1.4426950408889634)
MIN_SCORE = tl.constexpr(-1e30)
"""The running maximum's first value. With -inf, a row that sees no key would turn into NaN."""

NUM_FIELDS = tl.constexpr(len(Splits._fields))
# The columns of `Splits`.
FIRST_TOKEN, TOKENS, POSITION, TABLE, KV_SLOT, START, END, SPLIT_INDEX, NUM_SPLITS, SCRATCH = map(
    tl.constexpr, range(len(Splits._fields))
)


@triton.jit
def _scale_scores(scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        tanh = 1 - 2 / (tl.exp(scores * (2 * scale / SOFTCAP)) + 1)
        scores = tanh * (SOFTCAP * LOG2_E)
    else:
        scores *= scale * LOG2_E
    return scores


@triton.jit
def empty_softmax(ROWS: tl.constexpr, PADDED_HEAD: tl.constexpr) -> tl.tuple:
    """Returns an online softmax's first state: weighted values, top scores and sums of weights."""
    acc = tl.zeros((ROWS, PADDED_HEAD), tl.float32)
    maximum = tl.full((ROWS,), MIN_SCORE, tl.float32)
    return acc, maximum, tl.zeros((ROWS,), tl.float32)


@triton.jit
def _add_sinks(
    state: tl.tuple, sinks: tl.tensor, split: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr
) -> tl.tuple:
    """Adds each row's sink, a score with no value, to the state of a tile's first split."""
    acc, maximum, exp_sum = state
    head = tl.program_id(0) % KV_HEADS * GROUP + tl.arange(0, acc.shape[0]) % GROUP
    sink = tl.load(sinks + head).to(tl.float32) * LOG2_E
    sink = tl.where(tl.load(split + SPLIT_INDEX) == 0, sink, float("-inf"))
    new_max = tl.maximum(maximum, sink)
    alpha = tl.exp2(maximum - new_max)
    return acc * alpha[:, None], new_max, exp_sum * alpha + tl.exp2(sink - new_max)


@triton.jit
def _attend_range(
    state: tl.tuple,
    query: tl.tensor,
    cache: tl.tuple,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    query_positions: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    BIAS_RADIUS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    MASKED: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tuple:
    """Returns the online softmax `state` with the KV positions `start` to `end` added.

    Unless MASKED, the range must be a multiple of COLUMNS long, and visible to every row. `bias`
    points at the head's bias for a distance of 0.
    """
    acc, maximum, exp_sum = state
    keys, values, key_stride, value_stride, table, kv_head = cache
    column, feature = tl.arange(0, COLUMNS), tl.arange(0, PADDED_HEAD)[None, :]
    if BLOCK_SIZE:
        block = tl.load(table + (start + column) // BLOCK_SIZE, start + column < end, 0)
    for first in range(start, end, COLUMNS):
        position = first + column
        # Slots past the end may hold NaN, which a weight of zero would not cancel.
        valid = position < end if MASKED else tl.full((COLUMNS,), True, tl.int1)
        if BLOCK_SIZE:
            offset = position % BLOCK_SIZE
            index = cache_index(block, kv_head, offset, KV_HEADS, BLOCK_SIZE)
            key_offsets = index * HEAD_SIZE
            value_offsets = key_offsets
            # Loaded one iteration early: if this one's loads waited on it, Triton would not
            # pipeline them.
            next_position = position + COLUMNS
            block = tl.load(table + next_position // BLOCK_SIZE, next_position < end, 0)
        else:
            key_offsets = position.to(tl.int64) * key_stride + kv_head * HEAD_SIZE
            value_offsets = position.to(tl.int64) * value_stride + kv_head * HEAD_SIZE
        mask = valid[:, None] & (feature < HEAD_SIZE)
        key = tl.load(keys + key_offsets[:, None] + feature, mask, 0.0)
        value = tl.load(values + value_offsets[:, None] + feature, mask, 0.0)
        if key_scales is not None:
            key_scale = tl.load(key_scales + index, valid, 0.0)
            value_scale = tl.load(value_scales + index, valid, 0.0)
            key = decode_fp8(key, query.dtype, HAS_FP8)
            value = decode_fp8(value, query.dtype, HAS_FP8)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee")
        if key_scales is not None:
            scores *= key_scale[None, :]
        scores = _scale_scores(scores, scale, SOFTCAP)
        distance = query_positions[:, None] - position[None, :]
        if bias is not None:
            clipped = tl.minimum(tl.maximum(distance, -BIAS_RADIUS), BIAS_RADIUS)
            scores += tl.load(bias - clipped) * LOG2_E
        if MASKED:
            visible = valid[None, :]
            if BLOCK_SIZE:
                visible &= distance >= 0
            if WINDOW:
                visible &= (distance if BLOCK_SIZE else tl.abs(distance)) < WINDOW
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - new_max[:, None])
        alpha = tl.exp2(maximum - new_max)
        exp_sum = exp_sum * alpha + tl.sum(weights, 1)
        if key_scales is not None:
            if query.dtype == tl.float16:  # in which a weight times a scale would underflow
                value = (value.to(tl.float32) * value_scale[:, None]).to(tl.float16)
            else:
                weights *= value_scale[None, :]
        acc = tl.dot(weights.to(value.dtype), value, acc * alpha[:, None], input_precision="ieee")
        maximum = new_max
    return acc, maximum, exp_sum


@triton.jit
def head_offsets(
    split: tl.tensor, row: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr
) -> tl.tensor:
    """Returns each row's index among the step's query heads. Rows go by token, then by head."""
    token = (tl.load(split + FIRST_TOKEN) + row // GROUP).to(tl.int64)
    return (token * KV_HEADS + tl.program_id(0) % KV_HEADS) * GROUP + row % GROUP


@triton.jit
def store_or_merge(
    state: tl.tuple,
    out: tl.tensor,
    scratch: tl.tuple,
    split: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
) -> None:
    """Writes the tile's output, or this split's partial output for the last split to merge."""
    acc, maximum, exp_sum = state
    partial_out, partial_lse, counters = scratch
    row, feature = tl.arange(0, ROWS), tl.arange(0, PADDED_HEAD)[None, :]
    rows, num_splits = tl.load(split + TOKENS) * GROUP, tl.load(split + NUM_SPLITS)
    mask = (row < rows)[:, None] & (feature < HEAD_SIZE)
    exp_sum = tl.where(exp_sum == 0, 1.0, exp_sum)  # for a row that saw no key
    result = acc / exp_sum[:, None]
    if num_splits == 1:
        heads = head_offsets(split, row, GROUP, KV_HEADS)
        tl.store(out + heads[:, None] * HEAD_SIZE + feature, result, mask)
    else:
        first = tl.load(split + SCRATCH) * KV_HEADS + tl.program_id(0) % KV_HEADS
        own_rows = (first + tl.load(split + SPLIT_INDEX) * KV_HEADS) * ROWS + row
        tl.store(partial_out + own_rows[:, None] * PADDED_HEAD + feature, result, mask)
        tl.store(partial_lse + own_rows, maximum + tl.log2(exp_sum), row < rows)
        tl.debug_barrier()  # all threads must have stored before one adds to the counter
        if tl.atomic_add(counters + first, 1, sem="acq_rel") == num_splits - 1:
            tl.store(counters + first, 0)  # for the next layer
            for first_row in range(0, rows, MERGE_ROWS):
                merge_row = first_row + tl.arange(0, MERGE_ROWS)
                merged = _merge_splits(
                    partial_out, partial_lse, first * ROWS + merge_row, merge_row < rows,
                    num_splits, KV_HEADS * ROWS, HEAD_SIZE, PADDED_HEAD, MERGE_SPLITS,
                )  # fmt: skip
                offsets = (
                    head_offsets(split, merge_row, GROUP, KV_HEADS)[:, None] * HEAD_SIZE + feature
                )
                tl.store(out + offsets, merged, (merge_row < rows)[:, None] & (feature < HEAD_SIZE))


@triton.jit
def _merge_splits(
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    num_splits: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Merges split-KV's partial outputs, weighted by their log-sum-exps.

    It goes in order of position, so the bits do not depend on which split finished last.
    """
    feature = tl.arange(0, PADDED_HEAD)[None, None, :]
    acc = tl.zeros((rows.shape[0], PADDED_HEAD), tl.float32)
    maximum, exp_sum = tl.full(rows.shape, MIN_SCORE, tl.float32), tl.zeros(rows.shape, tl.float32)
    for first in range(0, num_splits, SPLITS):
        index = first + tl.arange(0, SPLITS)[None, :]
        partial_row, valid = rows[:, None] + index * STRIDE, live[:, None] & (index < num_splits)
        # ".cg" bypasses the L1 cache, which other programs' writes do not update.
        lse = tl.load(partial_lse + partial_row, valid, MIN_SCORE, cache_modifier=".cg")
        mask = valid[:, :, None] & (feature < HEAD_SIZE)
        pointers = partial_out + partial_row[:, :, None] * PADDED_HEAD + feature
        results = tl.load(pointers, mask, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(maximum, tl.max(lse, 1))
        weights, alpha = tl.exp2(lse - new_max[:, None]), tl.exp2(maximum - new_max)
        acc = acc * alpha[:, None] + tl.sum(results * weights[:, :, None], 1)
        exp_sum = exp_sum * alpha + tl.sum(weights, 1)
        maximum = new_max
    return acc / exp_sum[:, None]


@triton.jit(do_not_specialize=["capacity"])
def attend_prompts(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    capacity: tl.tensor,
    bias: tl.tensor,
    sinks: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    counters: tl.tensor,
    splits: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BIAS_RADIUS: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Prefill attention: replaces the rotated `queries` with their outputs.

    With a BLOCK_SIZE it is causal and reads the paged cache. With 0, `keys` and `values` are the
    step's own rows and a query sees both ways, as an encoder needs. If the grid is shorter than the
    list of `capacity` splits, each program takes several.
    """
    pdl_wait(USE_PDL)
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row, feature = tl.arange(0, ROWS), tl.arange(0, PADDED_HEAD)[None, :]
    if bias is not None:  # which only an encoder has, whose GROUP is 1
        bias += kv_head * (2 * BIAS_RADIUS + 1) + BIAS_RADIUS
    tokens = tl.load(splits + index * NUM_FIELDS + TOKENS)
    while tokens > 0:
        split = splits + index * NUM_FIELDS
        start, end = tl.load(split + START), tl.load(split + END)
        offsets = head_offsets(split, row, GROUP, KV_HEADS)[:, None] * HEAD_SIZE + feature
        mask = (row < tokens * GROUP)[:, None] & (feature < HEAD_SIZE)
        query = tl.load(queries + offsets, mask, 0.0)

        cache = keys, values, key_stride, value_stride, blocks + tl.load(split + TABLE), kv_head
        state, position = empty_softmax(ROWS, PADDED_HEAD), tl.load(split + POSITION)
        positions = position + row // GROUP
        if not WINDOW:
            visible_end = tl.minimum(position + 1, end) if BLOCK_SIZE else end  # to every row
            unmasked_end = start + tl.maximum(visible_end - start, 0) // COLUMNS * COLUMNS
            state = _attend_range(
                state, query, cache, key_scales, value_scales, start, unmasked_end, positions,
                scale, bias, BIAS_RADIUS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE, WINDOW, SOFTCAP, False,
                COLUMNS, PADDED_HEAD, HAS_FP8,
            )  # fmt: skip
            start = unmasked_end
        state = _attend_range(
            state, query, cache, key_scales, value_scales, start, end, positions,
            scale, bias, BIAS_RADIUS, KV_HEADS, HEAD_SIZE, BLOCK_SIZE, WINDOW, SOFTCAP, True,
            COLUMNS, PADDED_HEAD, HAS_FP8,
        )  # fmt: skip
        if sinks is not None:
            state = _add_sinks(state, sinks, split, GROUP, KV_HEADS)
        store_or_merge(
            state, queries, (partial_out, partial_lse, counters), split,
            GROUP, KV_HEADS, HEAD_SIZE, ROWS, PADDED_HEAD, MERGE_ROWS, MERGE_SPLITS,
        )  # fmt: skip
        index += tl.num_programs(0) // KV_HEADS
        tokens = tl.load(splits + index * NUM_FIELDS + TOKENS, index < capacity, 0)


@triton.jit
def _load_rotated(
    heads: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    """Loads one token's heads, from a pointer to each, and applies QK-norm and rope."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    feature = tl.arange(0, PADDED_HEAD)[None, :]
    in_head, partner = feature < HEAD_SIZE, (feature + HALF) % HEAD_SIZE
    stored = tl.load(heads[:, None] + feature, live[:, None] & in_head, 0.0)
    own = stored.to(tl.float32)
    other = tl.load(heads[:, None] + partner, live[:, None] & in_head, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(own * own, 1) / HEAD_SIZE + eps)[:, None]
        own *= scale * tl.load(norm + feature, in_head, 0.0)
        other *= scale * tl.load(norm + partner)
    cos, sin = tl.load(angles + feature % HALF), tl.load(angles + HALF + feature % HALF)
    rotated = own * cos + other * tl.where(feature < HALF, -sin, sin)
    return tl.where(live[:, None] & in_head, rotated, 0.0).to(stored.dtype)


@triton.jit
def _cache_head(
    cache: tl.tensor,
    scales: tl.tensor,
    index: tl.tensor,
    head: tl.tensor,
    is_written: tl.tensor,
    HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    """Writes one key or value, and returns it in float32 as later steps will read it."""
    feature, stored = tl.arange(0, head.shape[1])[None, :], head
    floats = head.to(tl.float32)
    if scales is not None:
        scale = fp8_scale(tl.max(magnitude_bits(floats)))
        tl.store(scales + index, scale, is_written)
        stored = encode_fp8(floats, scale)
        floats = decode_fp8(stored, tl.float32, False) * scale
    tl.store(cache + index * HEAD_SIZE + feature, stored, is_written & (feature < HEAD_SIZE))
    return floats


@triton.jit
def attend_tokens(
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    rope_table: tl.tensor,
    q_norm: tl.tensor,
    k_norm: tl.tensor,
    eps: tl.tensor,
    sinks: tl.tensor,
    partial_out: tl.tensor,
    partial_lse: tl.tensor,
    counters: tl.tensor,
    splits: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    NORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_HEAD: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Decode attention, fused with QK-norm, rope and the KV write, for tiles of one token.

    Splits cover the positions before the token. The first split adds the token itself from
    registers, so no program reads a key that another writes.
    """
    pdl_wait(USE_PDL)
    split, kv_head = splits + tl.program_id(0) // KV_HEADS * NUM_FIELDS, tl.program_id(0) % KV_HEADS
    if tl.load(split + TOKENS) == 0:
        return
    token, position = tl.load(split + FIRST_TOKEN).to(tl.int64), tl.load(split + POSITION)
    row, feature = tl.arange(0, ROWS), tl.arange(0, PADDED_HEAD)[None, :]
    angles, one = rope_table + position.to(tl.int64) * HEAD_SIZE, tl.arange(0, 1)
    q_heads = q + token * q_stride + (kv_head * GROUP + row) * HEAD_SIZE
    query = _load_rotated(q_heads, row < GROUP, angles, q_norm, eps, HEAD_SIZE, PADDED_HEAD, NORM)
    k_head = k + token * k_stride + (kv_head + one) * HEAD_SIZE
    key = _load_rotated(k_head, one == 0, angles, k_norm, eps, HEAD_SIZE, PADDED_HEAD, NORM)
    value = tl.load(v + token * v_stride + kv_head * HEAD_SIZE + feature, feature < HEAD_SIZE, 0.0)

    is_first, slot = tl.load(split + SPLIT_INDEX) == 0, tl.load(split + KV_SLOT)
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    index = cache_index(block, kv_head, offset, KV_HEADS, BLOCK_SIZE)
    is_written = is_first & (slot >= 0)
    key = _cache_head(keys, key_scales, index, key, is_written, HEAD_SIZE)
    value = _cache_head(values, value_scales, index, value, is_written, HEAD_SIZE)

    score = _scale_scores(tl.sum(query.to(tl.float32) * key, 1), scale, SOFTCAP)
    state = (
        tl.zeros((ROWS, PADDED_HEAD), tl.float32) + tl.where(is_first, value, 0.0),
        tl.where(is_first, score, MIN_SCORE),
        tl.zeros((ROWS,), tl.float32) + tl.where(is_first, 1.0, 0.0),
    )
    cache = keys, values, k_stride, v_stride, blocks + tl.load(split + TABLE), kv_head
    start, end = tl.load(split + START), tl.load(split + END)
    positions = tl.zeros((ROWS,), tl.int32) + position
    state = _attend_range(
        state, query, cache, key_scales, value_scales, start, end, positions, scale, None, 0,
        KV_HEADS, HEAD_SIZE, BLOCK_SIZE, 0, SOFTCAP, True, COLUMNS, PADDED_HEAD, HAS_FP8,
    )  # fmt: skip
    if sinks is not None:
        state = _add_sinks(state, sinks, split, GROUP, KV_HEADS)
    store_or_merge(
        state, out, (partial_out, partial_lse, counters), split,
        GROUP, KV_HEADS, HEAD_SIZE, ROWS, PADDED_HEAD, MERGE_ROWS, MERGE_SPLITS,
    )  # fmt: skip

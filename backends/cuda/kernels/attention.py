"""Attention by online softmax. A program serves all the query heads of one KV head.

A tile is a run of one sequence's queries, and a part is a tile with a range of its keys. The host
lists a step's parts, so the grid, (parts * KV_HEADS,), depends on the step's shape alone. Of a tile
with several parts, the last to finish joins their results. Scores are kept in base 2.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.cache import cache_offsets
from ferrule.backends.cuda.kernels.launch import await_inputs
from ferrule.backends.cuda.parts import Part

LOG2_E = tl.constexpr(1.4426950408889634)
FLOOR = tl.constexpr(-1e30)
"""The starting maximum. Were it -inf, a row that sees nothing of a tile would turn into NaN."""

FIELDS = tl.constexpr(len(Part._fields))
FIRST_TOKEN, TOKENS, POSITION, TABLE, KV_SLOT, START, END, ORDINAL, SIBLINGS, SCRATCH = map(
    tl.constexpr, range(len(Part._fields))
)


@triton.jit
def _scaled(scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP > 0:
        tanh = 1 - 2 / (tl.exp(scores * (2 * scale / SOFTCAP)) + 1)
        scores = tanh * (SOFTCAP * LOG2_E)
    else:
        scores *= scale * LOG2_E
    return scores


@triton.jit
def _fold_range(
    state: tl.tuple,
    query: tl.tensor,
    cache: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    last_seen: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    MASKED: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Adds positions `start` to `end`. Unless MASKED, they are whole tiles that all rows see."""
    sums, maximum, total = state
    keys, values, key_stride, value_stride, table, kv_head = cache
    column, feature = tl.arange(0, COLUMNS), tl.arange(0, WIDTH)[None, :]
    if BLOCK_SIZE:
        block = tl.load(table + (start + column) // BLOCK_SIZE, start + column < end, 0)
    for first in range(start, end, COLUMNS):
        position = first + column
        # Slots past the end may hold NaN, which a weight of zero would not cancel.
        present = position < end if MASKED else tl.full((COLUMNS,), True, tl.int1)
        if BLOCK_SIZE:
            offset = position % BLOCK_SIZE
            key_place = cache_offsets(block, kv_head, offset, KV_HEADS, BLOCK_SIZE, HEAD_SIZE)
            value_place = key_place
            # One turn ahead. If this turn's loads waited on it, Triton would not pipeline them.
            ahead = position + COLUMNS
            block = tl.load(table + ahead // BLOCK_SIZE, ahead < end, 0)
        else:
            key_place = position.to(tl.int64) * key_stride + kv_head * HEAD_SIZE
            value_place = position.to(tl.int64) * value_stride + kv_head * HEAD_SIZE
        inside = present[:, None] & (feature < HEAD_SIZE)
        key = tl.load(keys + key_place[:, None] + feature, inside, 0.0)
        value = tl.load(values + value_place[:, None] + feature, inside, 0.0)

        scores = _scaled(tl.dot(query, tl.trans(key), input_precision="ieee"), scale, SOFTCAP)
        if MASKED:
            distance = last_seen[:, None] - position[None, :]
            seen = present[None, :] & (distance >= 0)
            if WINDOW:
                seen &= distance < WINDOW
            scores = tl.where(seen, scores, float("-inf"))

        raised = tl.maximum(maximum, tl.max(scores, 1))
        weights = tl.exp2(scores - raised[:, None])
        fade = tl.exp2(maximum - raised)
        total = total * fade + tl.sum(weights, 1)
        sums = tl.dot(weights.to(value.dtype), value, sums * fade[:, None], input_precision="ieee")
        maximum = raised
    return sums, maximum, total


@triton.jit
def _head_offsets(
    part: tl.tensor, row: tl.tensor, GROUP: tl.constexpr, KV_HEADS: tl.constexpr
) -> tl.tensor:
    """Each row's head among all of the step's. A tile's rows go by token, then by head."""
    token = (tl.load(part + FIRST_TOKEN) + row // GROUP).to(tl.int64)
    return (token * KV_HEADS + tl.program_id(0) % KV_HEADS) * GROUP + row % GROUP


@triton.jit
def _finish(
    state: tl.tuple,
    out: tl.tensor,
    scratch: tl.tuple,
    part: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    JOIN_ROWS: tl.constexpr,
    JOIN_PARTS: tl.constexpr,
) -> None:
    """Writes the tile's output, or leaves this part's share of it for the last part to join."""
    sums, maximum, total = state
    partial_sums, partial_logs, arrivals = scratch
    row, feature = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    rows, count = tl.load(part + TOKENS) * GROUP, tl.load(part + SIBLINGS)
    inside = (row < rows)[:, None] & (feature < HEAD_SIZE)
    total = tl.where(total == 0, 1.0, total)  # a row that saw nothing keeps its maximum of FLOOR
    result = sums / total[:, None]
    if count == 1:
        heads = _head_offsets(part, row, GROUP, KV_HEADS)
        tl.store(out + heads[:, None] * HEAD_SIZE + feature, result, inside)
    else:
        first = tl.load(part + SCRATCH) * KV_HEADS + tl.program_id(0) % KV_HEADS
        own = (first + tl.load(part + ORDINAL) * KV_HEADS) * ROWS + row
        tl.store(partial_sums + own[:, None] * WIDTH + feature, result, inside)
        tl.store(partial_logs + own, maximum + tl.log2(total), row < rows)
        tl.debug_barrier()  # one thread counts for the program, so all must have stored by then
        if tl.atomic_add(arrivals + first, 1, sem="acq_rel") == count - 1:
            tl.store(arrivals + first, 0)  # for the next layer
            for first_row in range(0, rows, JOIN_ROWS):
                some = first_row + tl.arange(0, JOIN_ROWS)
                joined = _join(
                    partial_sums, partial_logs, first * ROWS + some, some < rows, count,
                    KV_HEADS * ROWS, HEAD_SIZE, WIDTH, JOIN_PARTS,
                )  # fmt: skip
                places = _head_offsets(part, some, GROUP, KV_HEADS)[:, None] * HEAD_SIZE + feature
                tl.store(out + places, joined, (some < rows)[:, None] & (feature < HEAD_SIZE))


@triton.jit
def _join(
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    count: tl.tensor,
    STRIDE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tensor:
    """Goes in order of position, so the bits do not depend on which part finished last."""
    feature = tl.arange(0, WIDTH)[None, None, :]
    sums = tl.zeros((rows.shape[0], WIDTH), tl.float32)
    maximum, total = tl.full(rows.shape, FLOOR, tl.float32), tl.zeros(rows.shape, tl.float32)
    for first in range(0, count, PARTS):
        ordinal = first + tl.arange(0, PARTS)[None, :]
        place, present = rows[:, None] + ordinal * STRIDE, live[:, None] & (ordinal < count)
        # Past the multiprocessor's own cache, which others' writes do not update.
        logs = tl.load(partial_logs + place, present, FLOOR, cache_modifier=".cg")
        inside = present[:, :, None] & (feature < HEAD_SIZE)
        places = partial_sums + place[:, :, None] * WIDTH + feature
        results = tl.load(places, inside, 0.0, cache_modifier=".cg")
        raised = tl.maximum(maximum, tl.max(logs, 1))
        weights, fade = tl.exp2(logs - raised[:, None]), tl.exp2(maximum - raised)
        sums = sums * fade[:, None] + tl.sum(results * weights[:, :, None], 1)
        total = total * fade + tl.sum(weights, 1)
        maximum = raised
    return sums / total[:, None]


@triton.jit(do_not_specialize=["capacity"])
def attend_prompts(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_stride: tl.tensor,
    value_stride: tl.tensor,
    capacity: tl.tensor,
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    arrivals: tl.tensor,
    parts: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    JOIN_ROWS: tl.constexpr,
    JOIN_PARTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Replaces rotated `queries` with their outputs.

    With a BLOCK_SIZE they are causal. With none, `keys` and `values` are the step's own rows and a
    part's whole range is seen, as an encoder needs. If the grid is shorter than the list of
    `capacity` parts, programs take several.
    """
    await_inputs(DEPENDENT)
    index, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    row, feature = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    tokens = tl.load(parts + index * FIELDS + TOKENS)
    while tokens > 0:
        part = parts + index * FIELDS
        start, end = tl.load(part + START), tl.load(part + END)
        places = _head_offsets(part, row, GROUP, KV_HEADS)[:, None] * HEAD_SIZE + feature
        inside = (row < tokens * GROUP)[:, None] & (feature < HEAD_SIZE)
        query = tl.load(queries + places, inside, 0.0)

        cache = keys, values, key_stride, value_stride, blocks + tl.load(part + TABLE), kv_head
        state = (
            tl.zeros((ROWS, WIDTH), tl.float32),
            tl.full((ROWS,), FLOOR, tl.float32),
            tl.zeros((ROWS,), tl.float32),
        )
        position = tl.load(part + POSITION) if BLOCK_SIZE else end
        last_seen = position + row // GROUP
        if not WINDOW:
            seen_by_all = tl.maximum(tl.minimum(position + 1, end) - start, 0)
            clear = start + seen_by_all // COLUMNS * COLUMNS
            state = _fold_range(
                state, query, cache, start, clear, last_seen, scale,
                KV_HEADS, HEAD_SIZE, BLOCK_SIZE, WINDOW, SOFTCAP, False, COLUMNS, WIDTH,
            )  # fmt: skip
            start = clear
        state = _fold_range(
            state, query, cache, start, end, last_seen, scale,
            KV_HEADS, HEAD_SIZE, BLOCK_SIZE, WINDOW, SOFTCAP, True, COLUMNS, WIDTH,
        )  # fmt: skip
        _finish(
            state, queries, (partial_sums, partial_logs, arrivals), part,
            GROUP, KV_HEADS, HEAD_SIZE, ROWS, WIDTH, JOIN_ROWS, JOIN_PARTS,
        )  # fmt: skip
        index += tl.num_programs(0) // KV_HEADS
        tokens = tl.load(parts + index * FIELDS + TOKENS, index < capacity, 0)


@triton.jit
def _load_rotated(
    heads: tl.tensor,
    live: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor,
    eps: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    NORM: tl.constexpr,
) -> tl.tensor:
    """One token's heads after QK-norm and rope, in their own type. `heads` points at each."""
    HALF: tl.constexpr = HEAD_SIZE // 2
    feature = tl.arange(0, WIDTH)[None, :]
    real, partner = feature < HEAD_SIZE, (feature + HALF) % HEAD_SIZE
    stored = tl.load(heads[:, None] + feature, live[:, None] & real, 0.0)
    own = stored.to(tl.float32)
    other = tl.load(heads[:, None] + partner, live[:, None] & real, 0.0).to(tl.float32)
    if NORM:
        scale = tl.rsqrt(tl.sum(own * own, 1) / HEAD_SIZE + eps)[:, None]
        own *= scale * tl.load(norm + feature, real, 0.0)
        other *= scale * tl.load(norm + partner)
    cos, sin = tl.load(angles + feature % HALF), tl.load(angles + HALF + feature % HALF)
    rotated = own * cos + other * tl.where(feature < HALF, -sin, sin)
    return tl.where(live[:, None] & real, rotated, 0.0).to(stored.dtype)


@triton.jit
def attend_tokens(
    out: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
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
    partial_sums: tl.tensor,
    partial_logs: tl.tensor,
    arrivals: tl.tensor,
    parts: tl.tensor,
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
    WIDTH: tl.constexpr,
    JOIN_ROWS: tl.constexpr,
    JOIN_PARTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """All of attention for tiles of one token: QK-norm, rope, the KV write and the sum.

    Parts cover the positions before the token. The first part adds the token itself from registers,
    so no program reads a key that another writes.
    """
    await_inputs(DEPENDENT)
    part, kv_head = parts + tl.program_id(0) // KV_HEADS * FIELDS, tl.program_id(0) % KV_HEADS
    if tl.load(part + TOKENS) == 0:
        return
    token, position = tl.load(part + FIRST_TOKEN).to(tl.int64), tl.load(part + POSITION)
    row, feature = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    angles, one = rope_table + position.to(tl.int64) * HEAD_SIZE, tl.arange(0, 1)
    q_heads = q + token * q_stride + (kv_head * GROUP + row) * HEAD_SIZE
    query = _load_rotated(q_heads, row < GROUP, angles, q_norm, eps, HEAD_SIZE, WIDTH, NORM)
    k_head = k + token * k_stride + (kv_head + one) * HEAD_SIZE
    key = _load_rotated(k_head, one == 0, angles, k_norm, eps, HEAD_SIZE, WIDTH, NORM)
    value = tl.load(v + token * v_stride + kv_head * HEAD_SIZE + feature, feature < HEAD_SIZE, 0.0)

    is_first, slot = tl.load(part + ORDINAL) == 0, tl.load(part + KV_SLOT)
    block, offset = slot // BLOCK_SIZE, slot % BLOCK_SIZE
    place = cache_offsets(block, kv_head, offset, KV_HEADS, BLOCK_SIZE, HEAD_SIZE) + feature
    tl.store(keys + place, key, is_first & (slot >= 0) & (feature < HEAD_SIZE))
    tl.store(values + place, value, is_first & (slot >= 0) & (feature < HEAD_SIZE))

    score = _scaled(tl.sum(query.to(tl.float32) * key.to(tl.float32), 1), scale, SOFTCAP)
    state = (
        tl.zeros((ROWS, WIDTH), tl.float32) + tl.where(is_first, value.to(tl.float32), 0.0),
        tl.where(is_first, score, FLOOR),
        tl.zeros((ROWS,), tl.float32) + tl.where(is_first, 1.0, 0.0),
    )
    cache = keys, values, k_stride, v_stride, blocks + tl.load(part + TABLE), kv_head
    start, end = tl.load(part + START), tl.load(part + END)
    state = _fold_range(
        state, query, cache, start, end, tl.zeros((ROWS,), tl.int32) + position, scale,
        KV_HEADS, HEAD_SIZE, BLOCK_SIZE, 0, SOFTCAP, True, COLUMNS, WIDTH,
    )  # fmt: skip
    _finish(
        state, out, (partial_sums, partial_logs, arrivals), part,
        GROUP, KV_HEADS, HEAD_SIZE, ROWS, WIDTH, JOIN_ROWS, JOIN_PARTS,
    )  # fmt: skip

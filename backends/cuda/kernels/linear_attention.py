"""The kernels of the gated delta rule and of Mamba2, whose states are float32.

The pool is [blocks, value heads, value size, key size]. `inputs` is a `ScanInputs`, SPEC is the
op's `LinearAttentionSpec`, and a program keeps COLUMNS of a head's value features.

A prompt goes in chunks of ROWS tokens, with two kernels. In a chunk that starts from the state S,
token j adds `outer(k[j], writes[j])`, which token i sees decayed. So the chunk is a few matmuls:

    writes = solve @ (v - k_factor * (k @ S))       or, in Mamba2, just v
    out    = q_factor * (q @ S) + mix @ writes
    S      = decay * S + k.T @ (end_factor * writes)

`prepare_chunks` finds all that does not depend on S, for all chunks at once, as `ChunkTerms`. They
hold the norms of q and k too, so that those reach the tensor cores unrounded. `scan_chunks` then
takes each prompt's chunks in turn.

Where keys are alike, as a repeated token's are, the delta rule's writes mostly cancel. So it never
rounds `solve`, `mix` or `writes` to bfloat16. PRECISION is how float32 operands are multiplied.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.conv import (
    FIRST_TOKEN,
    RUN_FIELDS,
    SNAPSHOT,
    SNAPSHOT_LENGTH,
    SOURCE,
    TARGET,
    TOKENS,
)
from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.kernels.rowwise import activate
from ferrule.backends.sdk import L2_NORM_EPS

NORM_EPS = tl.constexpr(L2_NORM_EPS)


@triton.jit
def _gates(
    inputs: tl.tuple, token: tl.tensor, head: tl.tensor, live: tl.tensor, SPEC: tl.constexpr
) -> tl.tuple:
    """Returns the log of each token's decay, and the factor on what it writes. 0 if not `live`."""
    shifted = tl.load(inputs.a + token * inputs.a_stride + head, live, 0.0).to(tl.float32)
    shifted += tl.load(inputs.dt_bias + head)
    # Softplus. The quotient makes up for what `1 + small` rounds away.
    small = tl.exp(-tl.abs(shifted))
    rounded = (1 + small) - 1
    dt = tl.where(rounded == 0, small, tl.log(1 + small) * (small / rounded))
    dt += tl.maximum(shifted, 0.0)
    LOW: tl.constexpr = SPEC.dt_limits[0]
    HIGH: tl.constexpr = SPEC.dt_limits[1]
    dt = tl.where(dt < LOW, LOW, tl.where(dt > HIGH, HIGH, dt))
    rate = dt
    if inputs.b is not None:
        b = tl.load(inputs.b + token * inputs.b_stride + head, live, 0.0)
        rate = activate(b.to(tl.float32), "sigmoid")
    log_decay = -tl.load(inputs.decay_rate + head) * dt
    return tl.where(live, log_decay, 0.0), tl.where(live, rate, 0.0)


@triton.jit
def _load_queries_and_keys(
    inputs: tl.tuple,
    token: tl.tensor,
    head: tl.tensor,
    live: tl.tensor,
    SPEC: tl.constexpr,
    PADDED_KEY: tl.constexpr,
) -> tl.tuple:
    """Returns a value head's queries and keys, each [tokens, PADDED_KEY]."""
    feature = tl.arange(0, PADDED_KEY)[None, :]
    first = inputs.qkv + token * inputs.qkv_stride + head // SPEC.group_size * SPEC.key_size
    queries, mask = first[:, None] + feature, live[:, None] & (feature < SPEC.key_size)
    keys = queries + SPEC.num_key_heads * SPEC.key_size
    return tl.load(queries, mask, 0.0), tl.load(keys, mask, 0.0)


@triton.jit
def _inverse_norms(rows: tl.tensor) -> tl.tensor:
    wide = rows.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, 1) + NORM_EPS)


@triton.jit
def _head_and_values(SPEC: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Returns the program's value head and its features of it, from the grid's second axis."""
    TILES: tl.constexpr = (SPEC.value_size + COLUMNS - 1) // COLUMNS
    return tl.program_id(1) // TILES, tl.program_id(1) % TILES * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _state_at(
    states: tl.tensor,
    entry: tl.tensor,
    head: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tuple:
    """Returns pointers to a tile of the block that `entry` points at, and a mask: false for -1."""
    block = tl.load(entry).to(tl.int64)
    matrix = states + (block * SPEC.num_value_heads + head) * (SPEC.value_size * SPEC.key_size)
    mask = (block >= 0) & (value < SPEC.value_size) & (key < SPEC.key_size)
    return matrix + value * SPEC.key_size + key, mask


@triton.jit
def advance_tokens(
    out: tl.tensor,
    states: tl.tensor,
    inputs: tl.tuple,
    runs: tl.tensor,
    SPEC: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """One step of the rule, all in float32. The grid is (runs of one token, tiles of values)."""
    pdl_wait(USE_PDL)
    run = runs + tl.program_id(0) * RUN_FIELDS
    if tl.load(run + TOKENS) == 0:
        return
    head, value = _head_and_values(SPEC, COLUMNS)
    token = tl.load(run + FIRST_TOKEN).to(tl.int64) + tl.arange(0, 1)
    key, live = tl.arange(0, PADDED_KEY)[None, :], token >= 0
    pointers, mask = _state_at(states, run + SOURCE, head, key, value[:, None], SPEC)
    state = tl.load(pointers, mask, 0.0)
    q, k = _load_queries_and_keys(inputs, token, head, live, SPEC, PADDED_KEY)
    q, k, column = q.to(tl.float32), k.to(tl.float32), head * SPEC.value_size + value
    values = inputs.qkv + token * inputs.qkv_stride + 2 * SPEC.num_key_heads * SPEC.key_size
    v = tl.load(values + column, value < SPEC.value_size, 0.0).to(tl.float32)
    log_decay, rate = _gates(inputs, token, head, live, SPEC)

    state *= tl.exp(log_decay)[:, None]
    writes = v
    if inputs.b is not None:
        q *= _inverse_norms(q)[:, None] * SPEC.key_size**-0.5
        k *= _inverse_norms(k)[:, None]
        writes -= tl.sum(state * k, 1)
    state += (rate * writes)[:, None] * k
    result = tl.sum(state * q, 1)
    if inputs.skip is not None:
        result += tl.load(inputs.skip + head) * v
    row = out + token * (SPEC.num_value_heads * SPEC.value_size)
    tl.store(row + column, result, value < SPEC.value_size)
    tl.debug_barrier()  # all threads must have read the source before one overwrites it
    pointers, mask = _state_at(states, run + TARGET, head, key, value[:, None], SPEC)
    tl.store(pointers, state, mask)
    pointers, mask = _state_at(states, run + SNAPSHOT, head, key, value[:, None], SPEC)
    tl.store(pointers, state, mask)


@triton.jit
def _invert(lower: tl.tensor, LEVELS: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Inverts the identity plus a strictly lower triangle, by blocks that double in size."""
    row, column = tl.arange(0, lower.shape[0])[:, None], tl.arange(0, lower.shape[0])[None, :]
    inverse = tl.where(row == column, 1.0, tl.where(row ^ 1 == column, -lower, 0.0))
    for level in range(1, LEVELS):
        corners = tl.where((row >> level) ^ 1 == column >> level, lower, 0.0)
        left = tl.dot(inverse, corners, input_precision=PRECISION)
        inverse -= tl.dot(left, inverse, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["capacity"])
def prepare_chunks(
    terms: tl.tuple,
    inputs: tl.tuple,
    chunks: tl.tensor,
    capacity: tl.tensor,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    LEVELS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Fills in `terms`. The grid is (chunks, value heads), and ROWS is `2**LEVELS`.

    If the grid is shorter than the list of `capacity` chunks, each program takes several.
    """
    pdl_wait(USE_PDL)
    index, head, row = tl.program_id(0), tl.program_id(1), tl.arange(0, ROWS)
    is_earlier, is_seen = row[None, :] < row[:, None], row[None, :] <= row[:, None]
    tokens = tl.load(chunks + index * RUN_FIELDS + TOKENS)
    while tokens > 0:
        token = tl.load(chunks + index * RUN_FIELDS + FIRST_TOKEN).to(tl.int64) + row
        live, own = row < tokens, token * SPEC.num_value_heads + head
        square = own[:, None] * ROWS + row[None, :]
        q, k = _load_queries_and_keys(inputs, token, head, live, SPEC, PADDED_KEY)
        log_decay, rate = _gates(inputs, token, head, live, SPEC)
        # A span is a difference of running sums, so each sum is kept as two floats: one would lose
        # a slow decay that follows a fast one.
        sums = tl.cumsum(log_decay.to(tl.float64), 0)
        high = sums.to(tl.float32)
        low = (sums - high).to(tl.float32)
        spans = (high[:, None] - high[None, :]) + (low[:, None] - low[None, :])
        decay, from_start = tl.where(is_seen, tl.exp(spans), 0.0), tl.exp(high)
        to_end = tl.exp((tl.sum(log_decay.to(tl.float64), 0) - sums).to(tl.float32))
        tl.store(terms.decay + own, from_start, live)

        if inputs.b is not None:
            q_scale, k_scale = _inverse_norms(q) * SPEC.key_size**-0.5, _inverse_norms(k)
        else:  # Mamba2 has no norms, and its rate goes with the key
            q_scale, k_scale = tl.full((ROWS,), 1.0, tl.float32), rate
        decay *= k_scale[None, :]
        mix = tl.dot(q, tl.trans(k), input_precision="ieee") * q_scale[:, None] * decay
        tl.store(terms.mix + square, mix, live[:, None])
        tl.store(terms.q_factor + own, from_start * q_scale, live)
        tl.store(terms.end_factor + own, to_end * k_scale, live)
        if inputs.b is not None:  # each write is corrected for all the earlier ones
            tl.store(terms.k_factor + own, from_start * k_scale, live)
            overlaps = tl.dot(k, tl.trans(k), input_precision="ieee") * (rate * k_scale)[:, None]
            inverse = _invert(tl.where(is_earlier, overlaps * decay, 0.0), LEVELS, PRECISION)
            tl.store(terms.solve + square, inverse * rate[None, :], live[:, None])
        index += tl.num_programs(0)
        tokens = tl.load(chunks + index * RUN_FIELDS + TOKENS, index < capacity, 0)


@triton.jit
def _scan(
    state: tl.tensor,
    out: tl.tensor,
    terms: tl.tuple,
    inputs: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Writes the outputs of the tokens from `start` to `end`, and returns the state after them."""
    head, value = _head_and_values(SPEC, state.shape[1])
    row, column = tl.arange(0, ROWS), (head * SPEC.value_size + value)[None, :]
    values = inputs.qkv + 2 * SPEC.num_key_heads * SPEC.key_size + column
    for first in range(start, end, ROWS):
        token, live = (first + row).to(tl.int64), first + row < end
        own, mask = token * SPEC.num_value_heads + head, live[:, None] & (value < SPEC.value_size)
        square = own[:, None] * ROWS + row[None, :]
        mix = tl.load(terms.mix + square, live[:, None], 0.0)
        q, k = _load_queries_and_keys(inputs, token, head, live, SPEC, state.shape[0])
        if q.dtype != tl.bfloat16:  # a state may be too large for float16
            q, k = q.to(tl.float32), k.to(tl.float32)
        before = state.to(q.dtype)
        v = tl.load(values + token[:, None] * inputs.qkv_stride, mask, 0.0).to(tl.float32)

        writes = v
        if inputs.b is not None:
            k_factor = tl.load(terms.k_factor + own, live, 0.0)[:, None]
            writes -= k_factor * tl.dot(k, before, input_precision=PRECISION)
            solve = tl.load(terms.solve + square, live[:, None], 0.0)
            writes = tl.dot(solve, writes, input_precision=PRECISION)
        result = tl.dot(q, before, input_precision=PRECISION)
        result *= tl.load(terms.q_factor + own, live, 0.0)[:, None]
        result = tl.dot(mix, writes.to(mix.dtype), result, input_precision=PRECISION)
        if inputs.skip is not None:
            result += tl.load(inputs.skip + head) * v
        tl.store(
            out + token[:, None] * (SPEC.num_value_heads * SPEC.value_size) + column, result, mask
        )

        last = tl.minimum(first + ROWS, end) - 1
        state *= tl.load(terms.decay + last * SPEC.num_value_heads + head)
        writes *= tl.load(terms.end_factor + own, live, 0.0)[:, None]
        rounded = writes.to(k.dtype)
        state = tl.dot(tl.trans(k), rounded, state, input_precision=PRECISION)
        if inputs.b is not None and k.dtype == tl.bfloat16:
            state = tl.dot(tl.trans(k), (writes - rounded.to(tl.float32)).to(k.dtype), state)
    return state


@triton.jit(do_not_specialize=["capacity"])
def scan_chunks(
    out: tl.tensor,
    states: tl.tensor,
    terms: tl.tuple,
    inputs: tl.tuple,
    runs: tl.tensor,
    capacity: tl.tensor,
    SPEC: tl.constexpr,
    PRECISION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_KEY: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Takes a prompt's state through its chunks, in registers. The grid is (runs, tiles of values).

    If the grid is shorter than the list of `capacity` runs, each program takes several.
    """
    pdl_wait(USE_PDL)
    head, value = _head_and_values(SPEC, COLUMNS)
    index, key = tl.program_id(0), tl.arange(0, PADDED_KEY)[:, None]
    tokens = tl.load(runs + index * RUN_FIELDS + TOKENS)
    while tokens > 0:
        run = runs + index * RUN_FIELDS
        pointers, mask = _state_at(states, run + SOURCE, head, key, value[None, :], SPEC)
        state = tl.load(pointers, mask, 0.0)
        tl.debug_barrier()  # all threads must have read the source before one overwrites it
        start = tl.load(run + FIRST_TOKEN)
        cut, end = start + tl.load(run + SNAPSHOT_LENGTH), start + tokens
        for part in range(2):  # up to the snapshot, and then up to the target
            stop, entry = tl.where(part == 0, cut, end), run + tl.where(part == 0, SNAPSHOT, TARGET)
            state = _scan(state, out, terms, inputs, start, stop, SPEC, PRECISION, ROWS)
            targets, is_kept = _state_at(states, entry, head, key, value[None, :], SPEC)
            tl.store(targets, state, is_kept)
            start = stop
        index += tl.num_programs(0)
        tokens = tl.load(runs + index * RUN_FIELDS + TOKENS, index < capacity, 0)

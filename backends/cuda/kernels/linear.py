"""Products that are bound by reading their weights: with one row, and with int8 weights."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.launch import await_inputs
from ferrule.backends.cuda.kernels.rows import activate


@triton.jit
def multiply_vector(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BIAS: tl.constexpr,
    GATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """One row times `weights`, [OUTPUTS, INPUTS]. Memory is the limit, so it uses no tensor cores.

    If GATE names an activation, `weights` and `bias` have as many rows again, for the up matrix.
    """
    await_inputs(DEPENDENT)
    GATED: tl.constexpr = GATE != ""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live = column < OUTPUTS
    matrix = weights + column[:, None].to(tl.int64) * INPUTS
    sums, ups = tl.zeros((COLUMNS, DEPTH), tl.float32), tl.zeros((COLUMNS, DEPTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + k, k < INPUTS, 0.0).to(tl.float32)
        inside = live[:, None] & (k < INPUTS)
        sums += tl.load(matrix + k, inside, 0.0, eviction_policy="evict_first") * inputs
        if GATED:
            second = matrix + OUTPUTS * INPUTS + k
            ups += tl.load(second, inside, 0.0, eviction_policy="evict_first") * inputs
    result = tl.sum(sums, 1)
    if BIAS:
        result += tl.load(bias + column, live, 0.0)
    if GATED:
        up = tl.sum(ups, 1)
        if BIAS:
            up += tl.load(bias + OUTPUTS + column, live, 0.0)
        result = activate(result, GATE) * up
    tl.store(out + column, result, live)


@triton.jit
def _widen(
    weights: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """float32 [columns, DEPTH] of int8 `weights`, [OUTPUTS, PADDED]. Each GROUP has a scale."""
    COLUMNS: tl.constexpr = column.shape[0]
    k, group = start + tl.arange(0, DEPTH), start // GROUP + tl.arange(0, DEPTH // GROUP)
    whole = tl.load(weights + column * PADDED + k[None, :], column < OUTPUTS, 0)
    places = scales + column * (PADDED // GROUP) + group[None, :]
    scale = tl.load(places, column < OUTPUTS, 0.0).to(tl.float32)
    grouped = whole.to(tl.float32).reshape(COLUMNS, DEPTH // GROUP, GROUP) * scale[:, :, None]
    return grouped.reshape(COLUMNS, DEPTH)


@triton.jit
def widen_int8(
    out: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The whole matrix in floats. The grid is (column tiles, depth tiles)."""
    await_inputs(DEPENDENT)
    column = (tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    start = tl.program_id(1) * DEPTH
    widened = _widen(weights, scales, column, start, PADDED, OUTPUTS, GROUP, DEPTH)
    places = column * PADDED + start + tl.arange(0, DEPTH)[None, :]
    tl.store(out + places, widened, column < OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def multiply_int8(
    out: tl.tensor,
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BIAS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`weights` is [OUTPUTS, INPUTS padded to DEPTH]. The grid is (row tiles, column tiles)."""
    await_inputs(DEPENDENT)
    PADDED: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH * DEPTH
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[None, :]
    column = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    k = tl.arange(0, DEPTH)
    # Transposed: tensor cores take their left operand from registers, where the widening leaves it.
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, PADDED, DEPTH):
        inside = (row < rows) & (start + k < INPUTS)[:, None]
        inputs = tl.load(x + row * stride + (start + k)[:, None], inside, 0.0)
        widened = _widen(weights, scales, column, start, PADDED, OUTPUTS, GROUP, DEPTH)
        sums = tl.dot(widened.to(inputs.dtype), inputs, sums, input_precision="ieee")
    if BIAS:
        sums += tl.load(bias + column, column < OUTPUTS, 0.0)
    tl.store(out + row * OUTPUTS + column, sums, (row < rows) & (column < OUTPUTS))

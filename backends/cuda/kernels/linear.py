"""Matmul kernels that are bound by reading their weights: GEMV, and int8 weights."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.kernels.rowwise import activate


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
    USE_PDL: tl.constexpr,
) -> None:
    """A GEMV: multiplies one row by `weights`, [OUTPUTS, INPUTS], without tensor cores.

    If GATE names an activation, `weights` and `bias` have as many rows again, for the up matrix.
    """
    pdl_wait(USE_PDL)
    GATED: tl.constexpr = GATE != ""
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    live = column < OUTPUTS
    matrix = weights + column[:, None].to(tl.int64) * INPUTS
    acc, up_acc = tl.zeros((COLUMNS, DEPTH), tl.float32), tl.zeros((COLUMNS, DEPTH), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        k = start + tl.arange(0, DEPTH)[None, :]
        inputs = tl.load(x + k, k < INPUTS, 0.0).to(tl.float32)
        mask = live[:, None] & (k < INPUTS)
        acc += tl.load(matrix + k, mask, 0.0, eviction_policy="evict_first") * inputs
        if GATED:
            up_matrix = matrix + OUTPUTS * INPUTS + k
            up_acc += tl.load(up_matrix, mask, 0.0, eviction_policy="evict_first") * inputs
    result = tl.sum(acc, 1)
    if BIAS:
        result += tl.load(bias + column, live, 0.0)
    if GATED:
        up = tl.sum(up_acc, 1)
        if BIAS:
            up += tl.load(bias + OUTPUTS + column, live, 0.0)
        result = activate(result, GATE) * up
    tl.store(out + column, result, live)


@triton.jit
def _dequantize(
    weights: tl.tensor,
    scales: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Loads a [columns, DEPTH] tile of int8 `weights` as float32, times each GROUP's scale."""
    COLUMNS: tl.constexpr = column.shape[0]
    k, group = start + tl.arange(0, DEPTH), start // GROUP + tl.arange(0, DEPTH // GROUP)
    quantized = tl.load(weights + column * PADDED + k[None, :], column < OUTPUTS, 0)
    pointers = scales + column * (PADDED // GROUP) + group[None, :]
    scale = tl.load(pointers, column < OUTPUTS, 0.0).to(tl.float32)
    grouped = quantized.to(tl.float32).reshape(COLUMNS, DEPTH // GROUP, GROUP) * scale[:, :, None]
    return grouped.reshape(COLUMNS, DEPTH)


@triton.jit
def dequantize_int8(
    out: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes the whole int8 matrix as floats. The grid is (column tiles, depth tiles)."""
    pdl_wait(USE_PDL)
    column = (tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    start = tl.program_id(1) * DEPTH
    dequantized = _dequantize(weights, scales, column, start, PADDED, OUTPUTS, GROUP, DEPTH)
    offsets = column * PADDED + start + tl.arange(0, DEPTH)[None, :]
    tl.store(out + offsets, dequantized, column < OUTPUTS)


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
    USE_PDL: tl.constexpr,
) -> None:
    """A GEMM that dequantises int8 `weights`, [OUTPUTS, INPUTS padded to DEPTH], as it loads.

    The grid is (row tiles, column tiles).
    """
    pdl_wait(USE_PDL)
    PADDED: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH * DEPTH
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[None, :]
    column = (tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    k = tl.arange(0, DEPTH)
    # Transposed, since tensor cores take their left operand from registers, where the dequantised
    # weights are.
    acc = tl.zeros((COLUMNS, ROWS), tl.float32)
    for start in range(0, PADDED, DEPTH):
        mask = (row < rows) & (start + k < INPUTS)[:, None]
        inputs = tl.load(x + row * stride + (start + k)[:, None], mask, 0.0)
        dequantized = _dequantize(weights, scales, column, start, PADDED, OUTPUTS, GROUP, DEPTH)
        acc = tl.dot(dequantized.to(inputs.dtype), inputs, acc, input_precision="ieee")
    if BIAS:
        acc += tl.load(bias + column, column < OUTPUTS, 0.0)
    tl.store(out + row * OUTPUTS + column, acc, (row < rows) & (column < OUTPUTS))

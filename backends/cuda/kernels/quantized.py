"""Kernels over quantised matrices: products that dequantise as they load, and dequantising.

`matrix` is a `PackedMatrix`, and LAYOUT is its `Layout`.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.moe import activate_expert, find_group
from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.kernels.rowwise import activate
from ferrule.backends.cuda.kernels.unpack import (
    code_places,
    dequantize_tile,
    float_exponent,
    load_codes,
    load_scales,
    power_of_two,
)


@triton.jit
def _matrix_rows(column: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    """Returns the rows to load for a tile's columns. Those past the end repeat the last."""
    return tl.minimum(column, OUTPUTS - 1).to(tl.int64)[:, None, None]


@triton.jit
def _load_vector(
    x: tl.tensor, start: tl.tensor, LAYOUT: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """Loads DEPTH inputs as float32 [1, words, codes in a word].

    A thread holds four words of codes, and four loads give it their inputs. With one load, Triton
    would move the codes between threads to suit the inputs.
    """
    PER_WORD: tl.constexpr = LAYOUT.per_word
    k = start + tl.arange(0, DEPTH // PER_WORD // 4)[None, :, None] * 4 * PER_WORD
    k += tl.arange(0, PER_WORD)[None, None, :]
    first = tl.load(x + k, k < LAYOUT.inputs, 0.0)
    second = tl.load(x + k + PER_WORD, k + PER_WORD < LAYOUT.inputs, 0.0)
    third = tl.load(x + k + 2 * PER_WORD, k + 2 * PER_WORD < LAYOUT.inputs, 0.0)
    fourth = tl.load(x + k + 3 * PER_WORD, k + 3 * PER_WORD < LAYOUT.inputs, 0.0)
    joined = tl.join(tl.join(first, third), tl.join(second, fourth)).permute(0, 1, 3, 4, 2)
    return joined.reshape(1, DEPTH // PER_WORD, PER_WORD).to(tl.float32)


@triton.jit
def multiply_packed_vector(
    out: tl.tensor,
    x: tl.tensor,
    matrix: tl.tuple,
    bias: tl.tensor,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A GEMV that takes one mask and one multiply-add for each integer weight.

    The codes are multiplied as the subnormals that `load_codes` gives, by inputs that are made up
    to 2**64 times larger, and each span's sum is scaled once. If GATE names an activation, `matrix`
    and `bias` have as many rows again, for the up matrix.
    """
    pdl_wait(USE_PDL)
    SPAN: tl.constexpr = LAYOUT.span
    SPANS: tl.constexpr = DEPTH // SPAN
    PARTS: tl.constexpr = 1 if GATE == "" else 2
    ROWS: tl.constexpr = COLUMNS * PARTS
    index = tl.arange(0, ROWS)
    row = tl.minimum(tl.program_id(0) * COLUMNS + index // PARTS, OUTPUTS - 1)
    row += index % PARTS * OUTPUTS
    column = row.to(tl.int64)[:, None, None]
    acc = tl.zeros((ROWS, SPANS), tl.float32)
    for start in range(0, LAYOUT.inputs, DEPTH):
        codes = load_codes(matrix, column, start, LAYOUT, DEPTH).to(tl.float32, bitcast=True)
        scale, zero, least = load_scales(matrix, column, start, LAYOUT, DEPTH)
        inputs = _load_vector(x, start, LAYOUT, DEPTH)
        if LAYOUT.is_float:
            products = codes * (inputs * 2.0**64)
            sums = tl.sum(products.reshape(ROWS, SPANS, SPAN), 2, keep_dims=True)
            result = sums * 2.0 ** (float_exponent(LAYOUT.bits) - 64) * scale
        else:
            products = codes * (inputs * power_of_two(64 - code_places(LAYOUT)))
            sums = tl.sum(products.reshape(ROWS, SPANS, SPAN), 2, keep_dims=True)
            total = tl.sum(inputs.reshape(1, SPANS, SPAN), 2, keep_dims=True)
            result = (sums * 2.0**85 - zero * total) * scale
            if matrix.mins is not None:
                result -= least * total
        acc += result.reshape(ROWS, SPANS)
    results = tl.sum(acc, 1)
    if bias is not None:
        results += tl.load(bias + row)
    if GATE != "":
        gate, up = results.reshape(COLUMNS, 2).split()
        results = activate(gate, GATE) * up
    stored = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + stored, results, stored < OUTPUTS)


@triton.jit
def _product(
    rows: tl.tensor,
    live: tl.tensor,
    matrix: tl.tuple,
    column: tl.tensor,
    order: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Multiplies a tile's `column`s by inputs `first` to `end` of the `rows`, [1, rows] pointers.

    The result is [columns, rows], since tensor cores take their left operand from registers, where
    the dequantised weights are. `order` points at the order to read the inputs in, or is None.
    """
    acc = tl.zeros((column.shape[0], rows.shape[1]), tl.float32)
    for start in range(first, end, DEPTH):
        k = start + tl.arange(0, DEPTH)[:, None]
        source = k
        if order is not None:
            source = tl.load(order + k, k < LAYOUT.inputs, 0)
        inputs = tl.load(rows + source, live & (k < LAYOUT.inputs), 0.0)
        weights = dequantize_tile(matrix, column, start, LAYOUT, DEPTH)
        acc = tl.dot(weights.to(inputs.dtype), inputs, acc, input_precision="ieee")
    return acc


@triton.jit(do_not_specialize=["rows"])
def multiply_packed(
    out: tl.tensor,
    x: tl.tensor,
    matrix: tl.tuple,
    bias: tl.tensor,
    rows: tl.tensor,
    stride: tl.tensor,
    LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SPLIT_DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A GEMM that dequantises as it loads. The grid is (row tiles * column tiles, splits).

    A split multiplies SPLIT_DEPTH of the inputs, and `out` is [splits, rows, OUTPUTS].
    """
    pdl_wait(USE_PDL)
    row_tiles = tl.cdiv(rows, ROWS)
    row = ((tl.program_id(0) % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS))[None, :]
    column = tl.program_id(0) // row_tiles * COLUMNS + tl.arange(0, COLUMNS)
    loaded, column = _matrix_rows(column, OUTPUTS), column[:, None]
    first = tl.program_id(1) * SPLIT_DEPTH
    end = tl.minimum(first + SPLIT_DEPTH, LAYOUT.inputs)
    acc = _product(x + row * stride, row < rows, matrix, loaded, None, first, end, LAYOUT, DEPTH)
    if bias is not None:
        acc += tl.load(bias + column, column < OUTPUTS, 0.0)
    offsets = (tl.program_id(1) * rows + row) * OUTPUTS + column
    tl.store(out + offsets, acc, (row < rows) & (column < OUTPUTS))


@triton.jit(do_not_specialize=["rows"])
def sum_splits(
    out: tl.tensor,
    partials: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sums split-K's `partials`, [SPLITS, rows, OUTPUTS]. The grid is (rows, column tiles)."""
    pdl_wait(USE_PDL)
    column = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    offsets, live = tl.program_id(0) * OUTPUTS + column, column < OUTPUTS
    total = tl.zeros((WIDTH,), tl.float32)
    if bias is not None:
        total += tl.load(bias + column, live, 0.0)
    for split in tl.static_range(SPLITS):
        total += tl.load(partials + split * rows * OUTPUTS + offsets, live, 0.0)
    tl.store(out + offsets, total, live)


@triton.jit
def _expert_product(
    rows: tl.tensor,
    live: tl.tensor,
    matrix: tl.tuple,
    expert: tl.tensor,
    column: tl.tensor,
    LAYOUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    order = None
    if matrix.order is not None:
        order = matrix.order + expert * LAYOUT.inputs
    return _product(rows, live, matrix, column, order, 0, LAYOUT.inputs, LAYOUT, DEPTH)


@triton.jit
def multiply_packed_groups(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    matrix: tl.tuple,
    up_matrix: tl.tuple,
    bias: tl.tensor,
    choices: tl.tuple,
    EXPERTS: tl.constexpr,
    LAYOUT: tl.constexpr,
    UP_LAYOUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`multiply_groups` for quantised experts. If GATED, `matrix` has the gate matrices."""
    pdl_wait(USE_PDL)
    expert, group_start, end = find_group(choices, EXPERTS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    loaded, column = expert * OUTPUTS + _matrix_rows(column, OUTPUTS), column[:, None]
    for first in range(group_start, end, ROWS):
        sorted_index = (first + tl.arange(0, ROWS))[None, :].to(tl.int64)
        live, row = sorted_index < end, sorted_index
        if GATE != "":
            row = tl.load(choices.source_rows + sorted_index, live, 0).to(tl.int64)
        rows = x + row * stride
        acc = _expert_product(rows, live, matrix, expert, loaded, LAYOUT, DEPTH)
        up = acc
        if GATED:
            up = _expert_product(rows, live, up_matrix, expert, loaded, UP_LAYOUT, DEPTH)
        if GATE != "":
            acc = activate_expert(acc, up, bias, expert, column, OUTPUTS, GATE, GATED, CLAMP)
        tl.store(out + sorted_index * OUTPUTS + column, acc, live & (column < OUTPUTS))


@triton.jit(do_not_specialize=["rows"])
def dequantize_rows(
    out: tl.tensor,
    matrix: tl.tuple,
    ids: tl.tensor,
    rows: tl.tensor,
    LAYOUT: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes the matrix's rows that `ids` lists as floats, or all of them if it is None.

    The grid is (row tiles, depth tiles). If the matrix has an order, it is undone.
    """
    pdl_wait(USE_PDL)
    row = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    loaded, start = tl.minimum(row, rows - 1)[:, None, None], tl.program_id(1) * DEPTH
    if ids is not None:
        loaded = tl.load(ids + loaded).to(tl.int64)
    weights = dequantize_tile(matrix, loaded, start, LAYOUT, DEPTH)
    k = start + tl.arange(0, DEPTH)[None, :]
    mask = (row[:, None] < rows) & (k < LAYOUT.inputs)
    if matrix.order is not None:
        k = tl.load(matrix.order + k, k < LAYOUT.inputs, 0)
    tl.store(out + row[:, None] * LAYOUT.inputs + k, weights, mask)

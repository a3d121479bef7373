"""MoE kernels. Routing and sorting stay on the device, so no grid depends on the routing.

A choice is one of a row's TOP_K experts, numbered `row * TOP_K + nth`.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.kernels.rowwise import activate


@triton.jit(do_not_specialize=["rows"])
def route(
    experts: tl.tensor,
    topk_weights: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes each row's top-k experts and their weights, from a softmax of the router's logits."""
    pdl_wait(USE_PDL)
    row, expert = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)
    valid = (expert < EXPERTS)[None, :]
    scores = tl.load(logits + row * stride + expert[None, :], (row < rows) & valid, 0.0)
    scores = tl.where(scores > float("-inf"), scores.to(tl.float32), -3e38)  # NaN is chosen once
    scores = tl.where(valid, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    order = tl.full((ROWS, WIDTH), TOP_K, tl.int32)
    for nth in range(TOP_K):
        is_best = expert[None, :] == tl.argmax(scores, 1)[:, None]
        order = tl.where(is_best, nth, order)
        scores = tl.where(is_best, float("-inf"), scores)
    total = tl.sum(tl.where(order < TOP_K, weights, 0.0) if RENORMALIZE else weights, 1)
    choice, chosen = row * TOP_K + order, (row < rows) & (order < TOP_K)
    tl.store(experts + choice, expert[None, :], chosen)
    tl.store(topk_weights + choice, weights / total[:, None], chosen)


@triton.jit(do_not_specialize=["choices"])
def sort_by_expert(
    source_rows: tl.tensor,
    sorted_indices: tl.tensor,
    expert_ends: tl.tensor,
    experts: tl.tensor,
    choices: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sorts the (row, expert) choices by expert. Each program places one expert's choices.

    `sorted_indices` gets each choice's index in the sorted order, and `source_rows` the input row
    at each such index.
    """
    pdl_wait(USE_PDL)
    expert, earlier = tl.program_id(0), tl.zeros((WIDTH,), tl.int32)
    for first in range(0, choices, WIDTH):
        choice = first + tl.arange(0, WIDTH)
        earlier += (tl.load(experts + choice, choice < choices, expert) < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for first in range(0, choices, WIDTH):
        choice = first + tl.arange(0, WIDTH)
        matches = (tl.load(experts + choice, choice < choices, -1) == expert).to(tl.int32)
        sorted_index = end + tl.cumsum(matches, 0) - 1
        tl.store(source_rows + sorted_index, choice // TOP_K, matches > 0)
        tl.store(sorted_indices + choice, sorted_index, matches > 0)
        end += tl.sum(matches, 0)
    tl.store(expert_ends + expert, end)


@triton.jit
def multiply_groups(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    source_rows: tl.tensor,
    expert_ends: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A grouped GEMM: writes a row of `out` for each sorted choice, using its expert's matrix.

    The grid is (column tiles, experts), and `weights` is [experts, OUTPUTS, INPUTS]. If GATE names
    an activation, each expert has a gate matrix and then an up matrix, and `x` has the step's rows.
    If not, `x` has a row for each sorted choice.
    """
    pdl_wait(USE_PDL)
    expert, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    GATED: tl.constexpr = GATE != ""
    matrix = weights + (expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS + column) * INPUTS
    end = tl.load(expert_ends + expert)
    for first in range(tl.load(expert_ends + expert - 1, expert > 0, 0), end, ROWS):
        sorted_index = (first + tl.arange(0, ROWS))[:, None].to(tl.int64)
        row = (
            tl.load(source_rows + sorted_index, sorted_index < end, 0).to(tl.int64)
            if GATED
            else sorted_index
        )
        acc, up_acc = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            k = start + tl.arange(0, DEPTH)
            input_mask = (sorted_index < end) & (k[None, :] < INPUTS)
            inputs = tl.load(x + row * stride + k[None, :], input_mask, 0.0)
            weight_mask = (k[:, None] < INPUTS) & (column < OUTPUTS)
            tile = tl.load(matrix + k[:, None], weight_mask, 0.0)
            acc = tl.dot(inputs, tile, acc, input_precision="ieee")
            if GATED:
                tile = tl.load(matrix + OUTPUTS * INPUTS + k[:, None], weight_mask, 0.0)
                up_acc = tl.dot(inputs, tile, up_acc, input_precision="ieee")
        if GATED:
            acc = activate(acc, GATE) * up_acc
        tl.store(
            out + sorted_index * OUTPUTS + column, acc, (sorted_index < end) & (column < OUTPUTS)
        )


@triton.jit
def sum_choices(
    out: tl.tensor,
    results: tl.tensor,
    sorted_indices: tl.tensor,
    topk_weights: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Sums each row's expert outputs, times their weights. The grid is (rows, column tiles)."""
    pdl_wait(USE_PDL)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for nth in tl.static_range(TOP_K):
        sorted_index = tl.load(sorted_indices + row * TOP_K + nth).to(tl.int64)
        result = tl.load(results + sorted_index * SIZE + column, column < SIZE, 0.0)
        total += tl.load(topk_weights + row * TOP_K + nth) * result.to(tl.float32)
    tl.store(out + row * SIZE + column, total, column < SIZE)

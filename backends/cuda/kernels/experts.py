"""A mixture of experts, grouped on the device, so that no grid depends on the routing.

A choice is one of a row's TOP_K experts, numbered `row * TOP_K + rank`.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.launch import await_inputs
from ferrule.backends.cuda.kernels.rows import activate


@triton.jit(do_not_specialize=["rows"])
def route(
    experts: tl.tensor,
    shares: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    rows: tl.tensor,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Writes each choice's expert and weight."""
    await_inputs(DEPENDENT)
    row, expert = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, WIDTH)
    real = (expert < EXPERTS)[None, :]
    scores = tl.load(logits + row * stride + expert[None, :], (row < rows) & real, 0.0)
    scores = tl.where(scores > float("-inf"), scores.to(tl.float32), -3e38)  # NaN is chosen once
    scores = tl.where(real, scores, float("-inf"))
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    ranks = tl.full((ROWS, WIDTH), TOP_K, tl.int32)
    for rank in range(TOP_K):
        is_best = expert[None, :] == tl.argmax(scores, 1)[:, None]
        ranks = tl.where(is_best, rank, ranks)
        scores = tl.where(is_best, float("-inf"), scores)
    total = tl.sum(tl.where(ranks < TOP_K, weights, 0.0) if RENORMALIZE else weights, 1)
    choice, chosen = row * TOP_K + ranks, (row < rows) & (ranks < TOP_K)
    tl.store(experts + choice, expert[None, :], chosen)
    tl.store(shares + choice, weights / total[:, None], chosen)


@triton.jit(do_not_specialize=["choices"])
def group(
    sources: tl.tensor,
    places: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    choices: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Sorts choices by expert. A program places one expert's, and notes where they end.

    `places` gets each choice's place, and `sources` the row that each place is for.
    """
    await_inputs(DEPENDENT)
    mine, earlier = tl.program_id(0), tl.zeros((WIDTH,), tl.int32)
    for first in range(0, choices, WIDTH):
        choice = first + tl.arange(0, WIDTH)
        earlier += (tl.load(experts + choice, choice < choices, mine) < mine).to(tl.int32)
    end = tl.sum(earlier, 0)
    for first in range(0, choices, WIDTH):
        choice = first + tl.arange(0, WIDTH)
        is_mine = (tl.load(experts + choice, choice < choices, -1) == mine).to(tl.int32)
        place = end + tl.cumsum(is_mine, 0) - 1
        tl.store(sources + place, choice // TOP_K, is_mine > 0)
        tl.store(places + choice, place, is_mine > 0)
        end += tl.sum(is_mine, 0)
    tl.store(ends + mine, end)


@triton.jit
def multiply_groups(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    sources: tl.tensor,
    ends: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A row of `out` for each place. The grid is (column tiles, experts).

    `weights` is [experts, OUTPUTS, INPUTS]. If GATE names an activation, each expert has a gate
    matrix and then an up matrix, and `x` has the step's rows. If not, it has a row for each place.
    """
    await_inputs(DEPENDENT)
    expert, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    GATED: tl.constexpr = GATE != ""
    matrix = weights + (expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS + column) * INPUTS
    end = tl.load(ends + expert)
    for first in range(tl.load(ends + expert - 1, expert > 0, 0), end, ROWS):
        place = (first + tl.arange(0, ROWS))[:, None].to(tl.int64)
        row = tl.load(sources + place, place < end, 0).to(tl.int64) if GATED else place
        sums, ups = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            k = start + tl.arange(0, DEPTH)
            present = (place < end) & (k[None, :] < INPUTS)
            inputs = tl.load(x + row * stride + k[None, :], present, 0.0)
            inside = (k[:, None] < INPUTS) & (column < OUTPUTS)
            tile = tl.load(matrix + k[:, None], inside, 0.0)
            sums = tl.dot(inputs, tile, sums, input_precision="ieee")
            if GATED:
                tile = tl.load(matrix + OUTPUTS * INPUTS + k[:, None], inside, 0.0)
                ups = tl.dot(inputs, tile, ups, input_precision="ieee")
        if GATED:
            sums = activate(sums, GATE) * ups
        tl.store(out + place * OUTPUTS + column, sums, (place < end) & (column < OUTPUTS))


@triton.jit
def sum_choices(
    out: tl.tensor,
    results: tl.tensor,
    places: tl.tensor,
    shares: tl.tensor,
    SIZE: tl.constexpr,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (rows, column tiles)."""
    await_inputs(DEPENDENT)
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    total = tl.zeros((WIDTH,), tl.float32)
    for rank in tl.static_range(TOP_K):
        place = tl.load(places + row * TOP_K + rank).to(tl.int64)
        result = tl.load(results + place * SIZE + column, column < SIZE, 0.0)
        total += tl.load(shares + row * TOP_K + rank) * result.to(tl.float32)
    tl.store(out + row * SIZE + column, total, column < SIZE)

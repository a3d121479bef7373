"""The experts' kernels. Sorting stays on the device, so no grid depends on the routing.

A choice is one of a row's TOP_K experts, numbered `row * TOP_K + nth`, and `choices` is a
`SortedChoices`. An expert's first matrices are its gate and its up if it is GATED, or else its up
alone. Their `bias` is [experts, matrices, outputs], or None. GATE names the activation, unless
CLAMP, a `ClampedSwiglu` or None, replaces it.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.kernels.rowwise import activate


@triton.jit(do_not_specialize=["count"])
def sort_by_expert(
    choices: tl.tuple,
    count: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Fills in `choices` from its `count` expert ids. Each program places one expert's choices."""
    pdl_wait(USE_PDL)
    expert, earlier = tl.program_id(0), tl.zeros((WIDTH,), tl.int32)
    for first in range(0, count, WIDTH):
        choice = first + tl.arange(0, WIDTH)
        chosen = tl.load(choices.expert_ids + choice, choice < count, expert)
        earlier += (chosen < expert).to(tl.int32)
    end = tl.sum(earlier, 0)
    for first in range(0, count, WIDTH):
        choice = first + tl.arange(0, WIDTH)
        matches = (tl.load(choices.expert_ids + choice, choice < count, -1) == expert).to(tl.int32)
        sorted_index = end + tl.cumsum(matches, 0) - 1
        tl.store(choices.source_rows + sorted_index, choice // TOP_K, matches > 0)
        tl.store(choices.sorted_indices + choice, sorted_index, matches > 0)
        end += tl.sum(matches, 0)
    tl.store(choices.expert_ends + expert, end)


@triton.jit
def find_group(choices: tl.tuple, EXPERTS: tl.constexpr) -> tl.tuple:
    """Returns the program's expert, and where that expert's sorted choices start and end.

    The grid's second axis is the experts, or the choices if those are fewer. The program of an
    expert's first choice then serves them all, and the others get an empty range.
    """
    index, by_choice = tl.program_id(1), tl.num_programs(1) < EXPERTS
    expert = tl.load(choices.expert_ids + index, by_choice, index)
    start = tl.load(choices.expert_ends + expert - 1, expert > 0, 0)
    is_first = tl.load(choices.sorted_indices + index, by_choice, start) == start
    return expert.to(tl.int64), start, tl.load(choices.expert_ends + expert, is_first, start)


@triton.jit
def activate_expert(
    gate: tl.tensor,
    up: tl.tensor,
    bias: tl.tensor,
    expert: tl.tensor,
    column: tl.tensor,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
) -> tl.tensor:
    """Turns the products of an expert's first matrices into the input of its down matrix."""
    if bias is not None:
        own = bias + expert * (2 if GATED else 1) * OUTPUTS + column
        gate += tl.load(own, column < OUTPUTS, 0.0)
        if GATED:
            up += tl.load(own + OUTPUTS, column < OUTPUTS, 0.0)
    if not GATED:
        up = gate
    if CLAMP is None:
        inner = activate(gate, GATE) * up
    else:
        gate = tl.where(gate > CLAMP.limit, CLAMP.limit, gate)  # `minimum` would drop a NaN
        up = tl.where(up > CLAMP.limit, CLAMP.limit, tl.where(up < -CLAMP.limit, -CLAMP.limit, up))
        inner = gate * activate(CLAMP.alpha * gate, "sigmoid") * (up + 1)
    return inner


@triton.jit
def multiply_groups(
    out: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weights: tl.tensor,
    bias: tl.tensor,
    choices: tl.tuple,
    EXPERTS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """A grouped GEMM: writes a row of `out` for each sorted choice, using its expert's matrix.

    The grid is (column tiles, groups). With a GATE, `weights` has the first matrices and `x` the
    step's rows. Without, they have the down matrices and a row for each sorted choice.
    """
    pdl_wait(USE_PDL)
    expert, group_start, end = find_group(choices, EXPERTS)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    matrix = weights + (expert * (2 if GATED else 1) * OUTPUTS + column) * INPUTS
    for first in range(group_start, end, ROWS):
        sorted_index = (first + tl.arange(0, ROWS))[:, None].to(tl.int64)
        row = sorted_index
        if GATE != "":
            row = tl.load(choices.source_rows + sorted_index, sorted_index < end, 0).to(tl.int64)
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
        if GATE != "":
            acc = activate_expert(acc, up_acc, bias, expert, column, OUTPUTS, GATE, GATED, CLAMP)
        tl.store(
            out + sorted_index * OUTPUTS + column, acc, (sorted_index < end) & (column < OUTPUTS)
        )


@triton.jit
def activate_choices(
    out: tl.tensor,
    products: tl.tensor,
    bias: tl.tensor,
    choices: tl.tuple,
    OUTPUTS: tl.constexpr,
    GATE: tl.constexpr,
    GATED: tl.constexpr,
    CLAMP: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """`activate_expert` on a library's sorted products. The grid is (choices, column tiles)."""
    pdl_wait(USE_PDL)
    choice, column = tl.program_id(0), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    row = tl.load(choices.sorted_indices + choice).to(tl.int64)
    own = products + row * (2 if GATED else 1) * OUTPUTS + column
    gate = tl.load(own, column < OUTPUTS, 0.0).to(tl.float32)
    up = gate
    if GATED:
        up = tl.load(own + OUTPUTS, column < OUTPUTS, 0.0).to(tl.float32)
    expert = tl.load(choices.expert_ids + choice)
    inner = activate_expert(gate, up, bias, expert, column, OUTPUTS, GATE, GATED, CLAMP)
    tl.store(out + row * OUTPUTS + column, inner, column < OUTPUTS)


@triton.jit
def sum_choices(
    out: tl.tensor,
    results: tl.tensor,
    down_bias: tl.tensor,
    choices: tl.tuple,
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
        choice = row * TOP_K + nth
        sorted_index = tl.load(choices.sorted_indices + choice).to(tl.int64)
        result = tl.load(results + sorted_index * SIZE + column, column < SIZE, 0.0).to(tl.float32)
        if down_bias is not None:
            expert = tl.load(choices.expert_ids + choice)
            result += tl.load(down_bias + expert * SIZE + column, column < SIZE, 0.0)
        total += tl.load(topk_weights + choice) * result
    tl.store(out + row * SIZE + column, total, column < SIZE)

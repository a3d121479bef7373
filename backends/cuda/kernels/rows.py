"""Kernels that work row by row. They compute in float32 and round once."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.launch import await_inputs

ACTIVATIONS = "silu", "gelu_tanh"


@triton.jit(do_not_specialize=["runs"])
def rms_norm(
    out: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    runs: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    RUNS_PER_ROW: tl.constexpr,
    ADD: tl.constexpr,
    RUNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Normalises each run of SIZE features, after adding `residual` into `total` if ADD."""
    await_inputs(DEPENDENT)
    run = (tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS))[:, None]
    feature = tl.arange(0, WIDTH)[None, :]
    inside = (run < runs) & (feature < SIZE)
    row, column = run // RUNS_PER_ROW, run % RUNS_PER_ROW * SIZE + feature
    values = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(residual + row * residual_stride + column, inside, 0.0).to(tl.float32)
        tl.store(total + run * SIZE + feature, values, inside)
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    gain = tl.load(weight + feature, feature < SIZE, 0.0)
    tl.store(out + run * SIZE + feature, values * scale * gain, inside)


@triton.jit
def activate(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """FUNCTION is "silu" or "gelu_tanh"; each is `x` times a sigmoid."""
    steepened = x if FUNCTION == "silu" else x * (1.59576912 + 0.0713548163 * x * x)
    return x / (1 + tl.exp(-steepened))


@triton.jit(do_not_specialize=["rows"])
def gate_times(
    out: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    inside = (row < rows) & (column < columns)
    gates = tl.load(gate + row * gate_stride + column, inside, 0.0).to(tl.float32)
    ups = tl.load(up + row * up_stride + column, inside, 0.0).to(tl.float32)
    tl.store(out + row * columns + column, activate(gates, FUNCTION) * ups, inside)


@triton.jit(do_not_specialize=["count"])
def fill_tokens(
    out: tl.tensor,
    token_ids: tl.tensor,
    last_tokens: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    index = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    given = tl.load(token_ids + index, index < count, 0)
    sampled = tl.load(last_tokens + (-1 - given), given < 0, 0)
    tl.store(out + index, tl.where(given < 0, sampled, given), index < count)

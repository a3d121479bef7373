"""Kernels that treat each row separately. They compute in float32 and round once."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.pdl import pdl_wait

ACTIVATIONS = "silu", "gelu", "gelu_tanh", "sigmoid", "relu", "identity"


@triton.jit(do_not_specialize=["groups"])
def rms_norm(
    out: tl.tensor,
    total: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    groups: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    GROUPS_PER_ROW: tl.constexpr,
    ADD: tl.constexpr,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Normalises each group of SIZE features. With ADD, it first sets `total = x + residual`."""
    pdl_wait(USE_PDL)
    group = (tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS))[:, None]
    feature = tl.arange(0, WIDTH)[None, :]
    mask = (group < groups) & (feature < SIZE)
    row, column = group // GROUPS_PER_ROW, group % GROUPS_PER_ROW * SIZE + feature
    gain = tl.load(weight + feature, feature < SIZE, 0.0)  # first, being the one that L2 lacks
    values = tl.load(x + row * x_stride + column, mask, 0.0).to(tl.float32)
    if ADD:
        values += tl.load(residual + row * residual_stride + column, mask, 0.0).to(tl.float32)
        tl.store(total + group * SIZE + feature, values, mask)
    scale = tl.rsqrt(tl.sum(values * values, 1) / SIZE + eps)[:, None]
    tl.store(out + group * SIZE + feature, values * scale * gain, mask)


@triton.jit
def activate(x: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    """Applies one of `ACTIVATIONS`, each of which keeps a NaN."""
    if FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif FUNCTION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    elif FUNCTION != "identity":  # SiLU and tanh GELU are each `x` times a sigmoid
        sigmoid_input = x if FUNCTION == "silu" else x * (1.59576912 + 0.0713548163 * x * x)
        x /= 1 + tl.exp(-sigmoid_input)
    return x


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
    USE_PDL: tl.constexpr,
) -> None:
    """Writes `activate(gate) * up`. The grid is (row tiles, column tiles)."""
    pdl_wait(USE_PDL)
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * WIDTH + tl.arange(0, WIDTH))[None, :]
    mask = (row < rows) & (column < columns)
    gates = tl.load(gate + row * gate_stride + column, mask, 0.0).to(tl.float32)
    ups = tl.load(up + row * up_stride + column, mask, 0.0).to(tl.float32)
    tl.store(out + row * columns + column, activate(gates, FUNCTION) * ups, mask)


@triton.jit(do_not_specialize=["count"])
def fill_tokens(
    out: tl.tensor,
    token_ids: tl.tensor,
    last_tokens: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Copies `token_ids` to `out`, with each negative id `-1 - slot` as `last_tokens[slot]`."""
    pdl_wait(USE_PDL)
    index = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    given = tl.load(token_ids + index, index < count, 0)
    sampled = tl.load(last_tokens + (-1 - given), given < 0, 0)
    tl.store(out + index, tl.where(given < 0, sampled, given), index < count)

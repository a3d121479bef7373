"""The kernel of the short causal convolution. Its states are [blocks, TAPS - 1, CHANNELS]."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.kernels.rowwise import activate
from ferrule.backends.cuda.runs import Runs

RUN_FIELDS = tl.constexpr(len(Runs._fields))
# The columns of `Runs`.
FIRST_TOKEN, TOKENS, SOURCE, TARGET, SNAPSHOT, SNAPSHOT_LENGTH, OFFSET = map(
    tl.constexpr, range(len(Runs._fields))
)


@triton.jit
def _load_inputs(
    sequence: tl.tuple, offset: tl.tensor, mask: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Loads inputs by their offset from the run's first token. Earlier ones are in its state."""
    first_input, stride, state_end, has_state = sequence
    in_step = tl.load(first_input + offset.to(tl.int64) * stride, mask & (offset >= 0), 0.0)
    earlier = tl.load(state_end + offset * CHANNELS, mask & (offset < 0) & has_state, 0.0)
    return tl.where(offset >= 0, in_step, earlier)


@triton.jit
def convolve(
    out: tl.tensor,
    states: tl.tensor,
    x: tl.tensor,
    stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    runs: tl.tensor,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_KEPT: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Convolves a tile of one run. The grid is (tiles of tokens, tiles of channels).

    Only a run's first tile reaches back into its state, so that tile also writes the new one: the
    target may be the source.
    """
    pdl_wait(USE_PDL)
    KEPT: tl.constexpr = TAPS - 1
    run = runs + tl.program_id(0) * RUN_FIELDS
    tokens, first_offset = tl.load(run + TOKENS), tl.load(run + OFFSET)
    if tokens == 0:
        return
    first, source = tl.load(run + FIRST_TOKEN).to(tl.int64), tl.load(run + SOURCE).to(tl.int64)
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    state_end = states + (source + 1) * KEPT * CHANNELS + channel
    sequence = x + first * stride + channel, stride, state_end, source >= 0

    offset = first_offset + tl.arange(0, ROWS)[:, None]
    mask = (offset < tokens) & (channel < CHANNELS)
    acc = tl.zeros((ROWS, COLUMNS), tl.float32) + tl.load(bias + channel, channel < CHANNELS, 0.0)
    for tap in tl.static_range(TAPS):
        inputs = _load_inputs(sequence, offset + (tap - KEPT), mask, CHANNELS).to(tl.float32)
        acc += inputs * tl.load(weight + tap * CHANNELS + channel, channel < CHANNELS, 0.0)
    tl.store(out + (first + offset) * CHANNELS + channel, activate(acc, FUNCTION), mask)

    if first_offset == 0:
        target, snapshot = tl.load(run + TARGET).to(tl.int64), tl.load(run + SNAPSHOT).to(tl.int64)
        row = tl.arange(0, PADDED_KEPT)[:, None]
        is_kept, cut = (row < KEPT) & (channel < CHANNELS), tl.load(run + SNAPSHOT_LENGTH)
        at_end = _load_inputs(sequence, tokens - KEPT + row, is_kept, CHANNELS)
        at_cut = _load_inputs(sequence, cut - KEPT + row, is_kept & (snapshot >= 0), CHANNELS)
        tl.debug_barrier()  # all threads must have read the source before one overwrites it
        own = states + row * CHANNELS + channel
        tl.store(own + target * KEPT * CHANNELS, at_end, is_kept & (target >= 0))
        tl.store(own + snapshot * KEPT * CHANNELS, at_cut, is_kept & (snapshot >= 0))

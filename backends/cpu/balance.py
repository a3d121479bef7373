"""Chooses a scale for each input channel of a matrix that will be held as integers.

Integers share one step size across a group of channels, so a channel with huge inputs and tiny
weights would leave the others few levels. A product is unchanged if an input is multiplied by a
scale and its column of weights is divided by it. Scales taken from the columns themselves undo
whatever scaling the checkpoint's channels have.

The functions take `energies`, [blocks, inputs]: each column's mean square within each block of
rows, after every row is brought to one size.
"""

import numpy as np

from ferrule.backends.sdk import HostArray

BLOCK_ROWS = 64
"""About one attention head. Heads differ a thousandfold in the weight that they give a channel."""

_GROUP = 384
"""Inputs that share a step size, as in `native/rounding.h`."""
_MOST_SPREAD = 64
"""The variance of int16's error in a group is 1/91 of that of rounding the inputs to bfloat16."""
_RUN = 32
"""Neighbouring channels that may be scaled as one, as those of a head are."""
_NATURAL_SPREAD = 16
"""A trained column's energy is mostly within this factor of its neighbours', and says little about
its inputs. Evening that out too doubles int8's divergence on SmolLM2."""
_MOST_NATURAL_DEVIATION = 0.8
"""Of a matrix's energies from their runs', in octaves. In nearly all trained ones it is less."""


def typical_scales(energies: HostArray) -> HostArray:
    """Scales that even out runs of columns, and rein in each column that is far from its run.

    If many are uneven, all are evened out. A column of zeros gets 0, which silences its input.
    """
    squares = energies.mean(0)
    padded = np.pad(squares, (0, -len(squares) % _RUN)).reshape(-1, _RUN)
    runs = np.sort(padded)
    # Of the columns that are not zeros.
    middles = _RUN - 1 - (np.count_nonzero(runs, 1) - 1).clip(0) // 2
    medians = np.repeat(runs[np.arange(len(runs)), middles], _RUN)[: len(squares)]
    reined = medians.clip(squares / _NATURAL_SPREAD, squares * _NATURAL_SPREAD)
    left_over = np.log2(squares[squares > 0] / reined[squares > 0])
    is_rescaled = left_over.size and left_over.std() > _MOST_NATURAL_DEVIATION
    return _as_scales(squares if is_rescaled else reined)


def int16_safe_scales(energies: HostArray) -> HostArray | None:
    """Scales with which int16 errs less than bfloat16 on any input; None if none are found."""
    live_blocks = energies[energies.any(1)]
    if _is_finer_than_bfloat16(live_blocks, scales := typical_scales(energies)):
        return scales
    # These lift each column to the same level in the block where it is weakest.
    scales = _as_scales(live_blocks.min(0))
    return scales if _is_finer_than_bfloat16(live_blocks, scales) else None


def _is_finer_than_bfloat16(energies: HostArray, scales: HostArray) -> bool:
    """Whether in every block, no column that is in use lies far below its group's mean.

    An input adds error to a block's outputs in proportion to its group's mean energy when it is an
    integer, and to its own column's when it is a float. So this bounds the ratio for every input.
    """
    is_used = energies.sum(0) > 0
    if not scales[is_used].all():
        return False
    scaled = energies / np.square(np.where(is_used, scales, 1), dtype=np.float64)
    for first in range(0, len(scales), _GROUP):
        group, used = scaled[:, first : first + _GROUP], is_used[first : first + _GROUP]
        if (group.mean(1) > _MOST_SPREAD * group.min(1, initial=np.inf, where=used)).any():
            return False
    return True


def _as_scales(squares: HostArray) -> HostArray:
    """Each is 0, or a float32 whose inverse is one too."""
    scales: HostArray = np.sqrt(squares).clip(2.0**-126, 2.0**126) * (squares > 0)
    return scales.astype(np.float32)

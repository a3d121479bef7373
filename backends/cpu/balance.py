"""Chooses a scale for each input channel of a matrix that will be held as integers.

Integers share one step size across a group of channels, so a channel with huge inputs and tiny
weights would leave the others few levels. A product is unchanged if an input is multiplied by a
scale and its column of weights is divided by it. Scales taken from the columns themselves undo
whatever scaling the checkpoint's channels have.

Both functions take `energies`, [blocks, inputs]: each column's mean square within each block of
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


def typical_scales(energies: HostArray) -> HostArray:
    """Scales that even out runs of columns, and rein in each column that is far from its run.

    A column of zeros gets 0, which silences its input.
    """
    squares = energies.mean(0)
    padded = np.pad(squares, (0, -len(squares) % _RUN)).reshape(-1, _RUN)
    runs = np.sort(padded)
    middles = _RUN - 1 - (np.count_nonzero(runs, 1) - 1).clip(0) // 2  # of the columns that are not zeros
    medians = np.repeat(runs[np.arange(len(runs)), middles], _RUN)[: len(squares)]
    return _as_scales(medians.clip(squares / _NATURAL_SPREAD, squares * _NATURAL_SPREAD))


def int16_safe_scales(energies: HostArray) -> HostArray | None:
    """Scales with which int16 errs less than bfloat16 on any input; None if there are none.

    An input adds error to a block's outputs in proportion to its group's mean weight when it is an
    integer, and to its own column's weights when it is a float. So the ratio of the two is bounded
    for every input if, in every block, no scaled column is far below its group's mean.
    """
    live_blocks = energies[energies.any(1)]
    least = live_blocks.min(0, initial=np.inf)
    is_used = live_blocks.any(0)
    if not least[is_used].all():
        return None
    spreads = live_blocks / np.where(is_used, least, 1)
    for first in range(0, len(least), _GROUP):
        if (spreads[:, first : first + _GROUP].mean(1) > _MOST_SPREAD).any():
            return None
    return _as_scales(np.where(is_used, least, 0))


def _as_scales(squares: HostArray) -> HostArray:
    """Each is 0, or a float32 whose inverse is one too."""
    return (np.sqrt(squares).clip(2.0**-126, 2.0**126) * (squares > 0)).astype(np.float32)

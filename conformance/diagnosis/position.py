"""Reads a cause from where the wrong values lie."""

import numpy as np

from ferrule.conformance.evidence import ATTENTIONS, NORMS, Evidence, Finding
from ferrule.core.contract.device import HostArray

_SMALLEST_TILE = 4


def place(evidence: Evidence) -> Finding | None:
    """Returns a finding whose observation is a place, such as "rows 16 to 18 of 19"."""
    rows, columns = evidence.wrong_rows, evidence.wrong_columns
    # A few values just beyond the tolerance lie in a few columns by chance.
    is_dense = evidence.wrong.sum() >= 0.5 * len(rows) * len(columns)
    by_column = _columns(evidence) if is_dense else None
    by_row = _rows(evidence)
    if by_column and by_row:
        both = f"{by_column.observation}, in {by_row.observation}"
        return (by_column if by_column.is_specific else by_row)._replace(observation=both)
    return by_column or by_row


def _columns(evidence: Evidence) -> Finding | None:
    columns, width = evidence.wrong_columns, evidence.wrong.shape[1]
    if head := _heads(evidence):
        return head
    if len(columns) > 0.97 * width and columns[0] == 0 and columns[-1] == width - 1:
        return None
    if tile := _tail(columns, width):
        where = f"{_span('column', columns[0], width - 1)} of {width}, past a multiple of {tile}"
        return Finding(
            where, "a tile edge: the last, partial tile of columns is skipped or mishandled"
        )
    if len(columns) >= 4 and np.all(np.diff(columns) == 2):
        cause = "pairs of values are packed, unpacked or interleaved wrongly"
        return Finding("every second column", cause)
    if not _is_run(columns) or len(columns) > 0.8 * width:
        return None
    where = f"{_span('column', columns[0], columns[-1])} of {width}"
    if columns[-1] == width - 1 and (len(columns) == 1 or columns[0] > 1):
        if len(columns) == 1:
            return Finding(where, "a loop or a mask over columns ends one short")
        if _is_power_of_two(columns[0]):
            cause = f"only the first tile of {columns[0]} columns is right: a grid, loop or offset"
            return Finding(where, f"{cause} stops at one tile")
    return Finding(where, None, is_specific=False) if len(columns) > 2 else None


def _heads(evidence: Evidence) -> Finding | None:
    size, width = evidence.circumstances.head_size, evidence.wrong.shape[1]
    if not size or width % size or width == size:
        return None
    heads, features = (np.unique(each) for each in np.divmod(evidence.wrong_columns, size))
    if tile := _tail(features, size):
        where = f"{_span('feature', features[0], size - 1)} of each head of {size}"
        return Finding(where, f"a tile edge: the head size is taken for a multiple of {tile}")
    if len(heads) < width // size and len(features) > 0.8 * size:
        where = f"head{'s' * (len(heads) > 1)} {', '.join(map(str, heads[:8]))} of {width // size}"
        if evidence.kind == "attention":
            cause = "a query head reads the wrong KV head, which is `h // group_size`"
            return Finding(where, f"{cause}, or a head's offset is wrong")
        return Finding(where, "the loop over heads stops early, or a head's offset is wrong")
    if evidence.kind == "rope" and (features[0] >= size // 2 or features[-1] < size // 2):
        where = f"the {'second' if features[0] else 'first'} half of each head"
        cause = "that half has the sine's sign wrong, or reads the other after it was overwritten"
        return Finding(where, cause)
    return None


def _rows(evidence: Evidence) -> Finding | None:
    rows, height = evidence.wrong_rows, evidence.wrong.shape[0]
    if len(rows) == height:
        return None
    where = f"{_span('row', rows[0], rows[-1])} of {height}"
    if by_size := _row_sizes(evidence):
        return by_size
    if not _is_run(rows):
        listed = ", ".join(map(str, rows[:6])) + ", ..." * (len(rows) > 6)
        return Finding(f"rows {listed} of {height}", None, is_specific=False)
    if evidence.kind in ATTENTIONS:
        known = evidence.circumstances
        if known.window and rows[0] in (known.window - 1, known.window) and rows[-1] == height - 1:
            cause = f"tokens are right until the window of {known.window} fills: its edge is wrong"
            return Finding(where, cause)
        if known.block_size and rows[0] and rows[0] % known.block_size == 0:
            cause = "they start at a block edge: a block's id or its offset is computed wrongly"
            return Finding(where, cause, is_specific=False)
        return Finding(where, _attention_cause(rows, height), is_specific=False)
    if (tile := _tail(rows, height)) and (tile > 4 or evidence.kind not in NORMS):
        cause = "a tile edge: the last, partial tile of rows is skipped or mishandled"
        return Finding(f"{where}, past a multiple of {tile}", cause)
    if rows[0] == 1 and rows[-1] == height - 1:
        cause = "only row 0 is addressed rightly: a row stride or a per-row index is wrong"
        return Finding("all rows but the first", cause, is_specific=False)
    if rows[-1] == height - 1 and rows[0] >= 8 and _is_power_of_two(rows[0]):
        return Finding(where, f"a grid, a loop or a buffer ends at {rows[0]} rows")
    cause = "a loop over rows starts at 1, or something else writes to row 0"
    return Finding(where, None if rows[-1] else cause, is_specific=False)


def _row_sizes(evidence: Evidence) -> Finding | None:
    """Finds errors in only the rows whose values are much larger, or smaller, than the rest."""
    if evidence.kind in NORMS:  # their results do not show the size of their inputs
        return None
    sizes = abs(evidence.expected).max(1).astype(np.float64)
    wrong, right = sizes[evidence.wrong_rows], np.delete(sizes, evidence.wrong_rows)
    where = f"row{'s' * (len(wrong) > 1)} {', '.join(map(str, evidence.wrong_rows[:6]))}"
    if wrong.min() > 8 * right.max() > 0:
        cause = "large values are clamped, overflow on the way, or take another branch"
        return Finding(f"{where} (the largest by far)", cause, is_specific=False)
    if 0 < 8 * wrong.max() < right.min():
        cause = "small values underflow, or share a scale with large ones"
        return Finding(f"{where} (the smallest by far)", cause, is_specific=False)
    return None


def _attention_cause(rows: HostArray, height: int) -> str | None:
    if rows[0] == 0 and rows[-1] == height - 2:
        return "only the last token is right, so tokens see later ones: the causal mask"
    if rows[0] == 1 and rows[-1] == height - 1:
        cause = "the scores are wrong: their scale, rope or mask; or some keys are left out"
        return f"a token with one key is right, so {cause}"
    if rows[-1] == height - 1:
        return f"something changes once a token has more than {rows[0]} keys in the step"
    return None


def _tail(indices: HostArray, size: int) -> int | None:
    """Returns the largest tile whose last, partial one the indices fill."""
    first = int(indices[0])
    tile = first & -first
    is_filled = len(indices) >= 0.75 * (size - first)
    return tile if is_filled and tile >= _SMALLEST_TILE and size - first < tile else None


def _is_run(indices: HostArray) -> bool:
    return bool(len(indices) >= 0.9 * (indices[-1] - indices[0] + 1))


def _is_power_of_two(number: int) -> bool:
    return bool(number & (number - 1) == 0)


def _span(noun: str, first: int, last: int) -> str:
    return f"{noun} {first}" if first == last else f"{noun}s {first} to {last}"

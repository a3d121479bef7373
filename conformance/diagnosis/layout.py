"""Reads a cause from values that are right, but stand in the wrong place."""

from collections.abc import Iterator

import numpy as np

from ferrule.conformance.check import pluralize
from ferrule.conformance.evidence import Evidence, Finding, Sample
from ferrule.core.contract.device import HostArray

_PROBES = 16
"""The values of a row or a column by which it is looked for among the others."""


def moved(evidence: Evidence) -> Finding | None:
    sample = evidence.sample
    if sample.wrong.sum() < 3 or np.ptp(sample.actual[sample.wrong]) == 0:
        return None
    for finding, prediction in _rearrangements(evidence):
        if sample.fits(prediction):
            return finding
    return _other_rows(evidence) or _shuffled(evidence)


def _rearrangements(evidence: Evidence) -> Iterator[tuple[Finding, HostArray]]:
    expected, (height, width) = evidence.sample.expected, evidence.wrong.shape
    columns = np.arange(width)
    for shift in (1, -1, 2, -2):
        side = "left" if shift > 0 else "right"
        observation = f"those of {pluralize(abs(shift), 'column')} to the {side}"
        yield (
            Finding(observation, "a column index or a pointer is off"),
            np.roll(expected, shift, 1),
        )
    for size in dict.fromkeys([evidence.circumstances.head_size or width, width]):
        if size % 2 == 0 and width % size == 0:
            unit, groups = "row" if size == width else "head", columns.reshape(-1, size)
            swapped = np.roll(groups, size // 2, 1).ravel()
            finding = Finding(f"those of the other half of the {unit}", "the halves are swapped")
            yield finding, expected[:, swapped]
            cause = "one side stores pairs interleaved, and the other as two halves"
            for split in ((2, -1), (-1, 2)):
                order = groups.reshape(len(groups), *split).swapaxes(1, 2).ravel()
                yield Finding(f"interleaved within each {unit}", cause), expected[:, order]
    if width % 2 == 0:
        cause = "two values that share a word are packed or unpacked in the wrong order"
        yield Finding("swapped with their neighbours", cause), expected[:, columns ^ 1]
    if height > 1 and width > 1:
        flat = evidence.sample.rows[:, None] * width + columns
        finding = Finding("transposed", "the result is written column by column, and read by rows")
        yield finding, evidence.expected[flat % height, flat // height]


def _other_rows(evidence: Evidence) -> Finding | None:
    sample = evidence.sample
    probes = evidence.wrong_columns[:_PROBES]
    candidates = evidence.expected[:, probes].astype(np.float64)
    rows, actual = sample.rows[:_PROBES], sample.actual[:_PROBES]
    sources = np.array([abs(candidates - row[probes]).sum(1).argmin() for row in actual])
    few = Sample(*(part[:_PROBES] for part in sample))
    if np.any(sources == rows) or not few.fits(evidence.expected[sources]):
        return None
    if len(set(sources)) == 1 and (len(rows) > 1 or sources[0] == 0):
        cause = "the row index is not used, or a row stride is 0"
        return Finding(f"copies of row {sources[0]}", cause)
    offset = int(np.median(sources - rows))
    if np.mean(sources - rows == offset) > 0.6:
        side = "after" if offset > 0 else "before"
        return Finding(f"those of the row {abs(offset)} {side}", "a row index is off")
    observation = f"those of other rows: row {rows[0]} has row {sources[0]}'s"
    return Finding(observation, "rows are reordered and not put back, or a row index wraps")


def _shuffled(evidence: Evidence) -> Finding | None:
    sample = evidence.sample
    in_order = sample._replace(
        actual=np.sort(sample.actual), allowed=sample.allowed.max(1)[:, None]
    )
    # At a 16-bit tolerance, any two sorted rows of one distribution are close.
    in_order = in_order._replace(allowed=in_order.allowed / 8)
    if in_order.fits(np.sort(sample.expected), np.ones_like(sample.wrong)):
        cause = "a packed or tiled layout is not undone, or heads or parts are in another order"
        return Finding("the right ones, in another order within each row", cause)
    return None

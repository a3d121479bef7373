"""Reads a cause from how large errors correlate with the right values."""

import numpy as np

from ferrule.conformance.evidence import MLPS, Evidence, Finding
from ferrule.core.contract.device import HostArray

_SUMS = "linear", "mean_rows", *MLPS
_FEWEST_VALUES = 48
_OTHER_OPERANDS = {
    "linear": "a weight is read transposed or in another layout than it was packed in",
    "rope": "the rotation is wrong: the table's row, the sine's sign, or which features pair up",
    "embedding": "another row is read: an id or the table's stride is wrong",
    "take_rows": "another row is read: an index or the stride is wrong",
}


def terms(evidence: Evidence) -> Finding | None:
    """Finds sums of too few terms or too many, and values unrelated to the right ones.

    Terms are independent, so what is missing from a sum is unrelated to what is left of it.
    """
    sample, columns = evidence.sample, evidence.wrong_columns
    actual, expected = sample.actual[:, columns], sample.expected[:, columns]
    sizes = np.linalg.norm(expected, axis=1, keepdims=True)
    if actual.size < _FEWEST_VALUES or sample.wrong[:, columns].mean() < 0.4 or not sizes.all():
        return None
    actual, expected = (actual / sizes).ravel(), (expected / sizes).ravel()
    error, chance = actual - expected, 2.5 / actual.size**0.5
    with_actual, with_expected = abs(_cosine(error, actual)), abs(_cosine(error, expected))
    share = float(error @ error / (expected @ expected))
    if abs(_cosine(actual, expected)) < chance:
        cause = _OTHER_OPERANDS.get(evidence.kind, "the wrong operand, or other memory, is read")
        return Finding("unrelated to the right ones", cause, is_specific=False)
    if evidence.kind not in _SUMS:
        return None
    if min(with_actual, with_expected) > 1.5 * chance:
        cause = "some terms are counted twice: tiles overlap, or an accumulator is not cleared"
        is_larger = actual @ expected > (1 + chance) * (expected @ expected)
        return Finding("larger, but like the right ones", cause, False) if is_larger else None
    dropped = "terms are dropped, such as the tail of the sum past the last whole tile"
    extra = "the sum has extra terms: an accumulator is not cleared, or tiles overlap or overrun"
    if abs(with_actual - with_expected) < chance / 2:
        observation = f"off by {share**0.5:.0%}, as if a few terms of their sums were wrong"
        return Finding(observation, f"{dropped}; or {extra}", is_specific=False)
    if with_actual < with_expected:
        return Finding(f"short of about {share:.0%} of their terms", dropped, is_specific=False)
    return Finding("the right ones plus something unrelated", extra, is_specific=False)


def _cosine(first: HostArray, second: HostArray) -> float:
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second)))

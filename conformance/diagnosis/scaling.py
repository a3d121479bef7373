"""Reads a cause from errors that are one factor or one offset: for all, by row or by column."""

from collections.abc import Iterator

import numpy as np

from ferrule.conformance.evidence import ATTENTIONS, NORMS, Evidence, Finding, Sample
from ferrule.core.contract.device import HostArray

_ROUNDED = 2.0**-7
"""The most by which a factor is off after a few roundings to bfloat16."""


def scaled(evidence: Evidence) -> Finding | None:
    columns = evidence.wrong_columns
    # A small factor leaves small values within the tolerance, so judge the whole span.
    span = slice(columns[0], columns[-1] + 1)
    rows, *arrays = evidence.sample
    sample = Sample(rows, *(array[:, span] for array in arrays))
    if sample.actual.size < 4:
        return None
    errors = sample.actual - sample.expected
    height, width = errors.shape
    # Rows differ in size by orders, and the largest would drown the others.
    weights = 1 / np.maximum(np.mean(sample.expected**2, 1, keepdims=True), 1e-60)

    def explains(prediction: HostArray) -> bool:
        left = np.linalg.norm((sample.actual - prediction) / np.maximum(sample.allowed, 1e-300))
        was = np.linalg.norm(errors / np.maximum(sample.allowed, 1e-300))
        return sample.fits(prediction, np.ones_like(sample.wrong)) and bool(left <= was / 3)

    def factors(axis: int | None) -> HostArray:
        products = (weights * each * sample.expected for each in (sample.actual, sample.expected))
        above, below = (each.sum(axis, keepdims=True) for each in products)
        found: HostArray = above / np.where(below == 0, 1, below)
        return found

    if explains(factors(None) * sample.expected):
        return _one_factor(evidence, factors(None).item())
    if explains(sample.expected + np.median(errors)):
        return _one_offset(evidence, float(np.median(errors)))
    if width >= 4 and explains(factors(1) * sample.expected):
        return _row_factors(evidence, factors(1).ravel())
    if width >= 4 and explains(sample.expected + np.median(errors, 1, keepdims=True)):
        cause = "a row's mean, maximum or log-sum is wrong, or is not subtracted"
        return Finding("off by an amount that depends only on the row", cause)
    if height >= 2 and explains(sample.expected + (weights * errors).sum(0) / weights.sum()):
        cause = "the bias is lost, added twice, or taken from the wrong columns"
        return Finding("off by an amount that depends only on the column", cause)
    if height >= 2 and explains(factors(0) * sample.expected):
        cause = "a column's scale is wrong or left out"
        if evidence.kind in NORMS:
            cause = "the weight is left out, misplaced, rounded, or used as `1 + weight`"
        if abs(factors(0) - 1).max() < _ROUNDED:
            cause = "it looks like rounding: the weight or a column's scale is held in 16 bits"
        return Finding("off by a factor that depends only on the column", cause)
    return _head_factors(evidence)


def _one_factor(evidence: Evidence, factor: float) -> Finding:
    if abs(factor + 1) < 0.02:
        return Finding("right but for their sign", "a sign is flipped, or a subtraction reversed")
    observation = f"{factor:.6g} times what they should be"
    if cause := _known_cause(evidence, factor):
        return Finding(observation, cause)
    if evidence.kind in NORMS:
        return _row_factors(evidence, np.array([factor]))._replace(observation=observation)
    if evidence.kind in ATTENTIONS:
        cause = "the softmax's sum counts other keys than its weights do, such as padding"
        return Finding(observation, cause, is_specific=False)
    cause = "a scale or a divisor is wrong, left out or applied twice"
    return Finding(observation, cause, is_specific=len(evidence.sample.rows) > 1)


def _known_cause(evidence: Evidence, factor: float) -> str | None:
    noise = max(evidence.tolerance / 8, 1e-5)
    known = _known_factors(evidence)
    return next((cause for value, cause in known if abs(factor / value - 1) <= noise), None)


def _known_factors(evidence: Evidence) -> Iterator[tuple[float, str]]:
    width = evidence.wrong.shape[1]
    if evidence.kind in NORMS and width >= 4:
        for size in (width, width // 2):
            yield ((size - 1) / size) ** 0.5, f"the mean divides by {size} - 1, not by {size}"
            yield size**-0.5, "the sum of squares is not divided by their number"
            for padded in sorted({-(-size // 2**n) * 2**n for n in range(2, 13)} - {size})[:4]:
                yield (padded / size) ** 0.5, f"the mean divides by {padded}, the padded width"
    yield 2, "something is added twice, or a mean is taken for a sum"
    yield 0.5, "half of a sum is lost, or a sum is taken for a mean"
    yield from ((base, "base 2 and base e are mixed up") for base in (np.log(2), np.log2(np.e)))


def _one_offset(evidence: Evidence, offset: float) -> Finding:
    observation = f"{abs(offset):.4g} too {'high' if offset > 0 else 'low'}"
    if evidence.actual.dtype.kind == "i":
        return Finding(observation, "an index, a count or an offset is off by that much")
    cause = "a mean, a log-sum or a zero point is wrong, or is not subtracted"
    return Finding(observation, cause)


def _row_factors(evidence: Evidence, factors: HostArray) -> Finding:
    low, high = factors.min(), factors.max()
    observation = f"off by a factor for each row, from {low:.6g} to {high:.6g}"
    if evidence.kind not in NORMS:
        wrong = "a row's divisor or scale is wrong: a count, a softmax's sum, or a router's weights"
        return Finding(observation, wrong)
    if cause := _known_cause(evidence, float(factors[0])):
        return Finding(observation, cause)
    is_slight = abs(factors - 1).max() < _ROUNDED
    if is_slight and evidence.wrong_rows[0] == 0:
        cause = (
            "it looks like rounding: the sum of squares or its root is in 16 bits or approximate"
        )
        return Finding(observation, cause)
    if evidence.wrong_rows[0] > 0 and len(evidence.wrong_rows) <= 2:
        cause = "ordinary rows are right, so epsilon is wrong, left out or outside the root"
        return Finding(observation, cause)
    cause = "the mean square is taken over the wrong values: part of the run, more, or another row"
    return Finding(observation, cause)


def _head_factors(evidence: Evidence) -> Finding | None:
    sample, width = evidence.sample, evidence.wrong.shape[1]
    size = width // 2 if evidence.kind in NORMS else evidence.circumstances.head_size
    if not size or size < 4 or width % size:
        return None
    actual, expected = (x.reshape(len(x), -1, size) for x in (sample.actual, sample.expected))
    above, below = ((x * expected).sum(2, keepdims=True) for x in (actual, expected))
    prediction = (above / np.where(below == 0, 1, below) * expected).reshape(-1, width)
    if not sample.fits(prediction, np.ones_like(sample.wrong)):
        return None
    if evidence.kind in NORMS:
        cause = "the whole row is normalised as one, and not each run of `size` features"
        return Finding("off by a factor for each run", cause)
    cause = "the softmax's sum is wrong: it counts other keys, or is not rescaled with the maximum"
    return Finding("off by a factor for each head", cause, is_specific=evidence.kind in ATTENTIONS)

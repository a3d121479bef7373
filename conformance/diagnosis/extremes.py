"""Reads a cause from wrong values that are NaN, infinite, zero or clipped."""

import numpy as np

from ferrule.conformance.evidence import ACTIVATIONS, ATTENTIONS, NORMS, Evidence, Finding

_FLOAT16_MAX = 65504
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_OVERFLOW = "an intermediate value is held in float16, which overflows at 65,504"
_SQUARES_OVERFLOW = "the squares or their sum are held in float16, and overflow at 65,504"


def non_finite(evidence: Evidence) -> Finding | None:
    sample, circumstances = evidence.sample, evidence.circumstances
    broken = sample.wrong & ~np.isfinite(sample.actual)
    if not broken.any():
        return None
    observation = "NaN" if np.isnan(sample.actual[broken]).any() else "infinite"
    if circumstances.activations == "float16" and "float32" in circumstances.passed_dtypes:
        return Finding(observation, _FLOAT16_OVERFLOW)
    sizes = abs(sample.expected[broken])
    if sizes.min() > _FLOAT16_MAX:
        return Finding(f"{observation} where they should exceed 65,504", _FLOAT16_OVERFLOW)
    if evidence.kind in ACTIVATIONS and broken.mean() < 0.9:
        cause = "an exponential overflows for large inputs, and inf / inf or 0 * inf follows"
        return Finding(observation, cause)
    if evidence.kind in NORMS and not sample.expected[broken.any(1)].any():
        return Finding(f"{observation} in a row of zeros", "epsilon is missing, so 0 / 0 follows")
    if observation == "infinite":
        return Finding(observation, "an intermediate value overflows, or is divided by zero", False)
    cause = "memory that was never written is read or returned, or a value beyond the input is read"
    if evidence.kind in ATTENTIONS:
        cause = "a softmax overflows or has no key, or a slot that was never written is read"
    return Finding(observation, cause, is_specific=False)


def zeros(evidence: Evidence) -> Finding | None:
    sample = evidence.sample
    is_zero = sample.actual[sample.wrong] == 0
    if is_zero.mean() < 0.9:
        return None
    if evidence.kind in NORMS and not sample.actual.any() and sample.rows[0] < 8:
        return Finding("zero", f"a large row is divided by infinity: {_SQUARES_OVERFLOW}")
    lost, kept = sample.expected[sample.wrong], sample.expected[sample.actual != 0]
    if abs(lost).max() < _FLOAT16_SMALLEST_NORMAL:
        return Finding(
            "zero where they should be tiny", "they underflow in float16, or are flushed"
        )
    if len(lost) >= 8 and kept.size and lost.max() < 0 <= kept.min():
        return Finding("zero where they should be negative", "a ReLU or a clamp is applied")
    return Finding("zero", "they are never written, or a mask drops them", is_specific=False)


def clipped(evidence: Evidence) -> Finding | None:
    sample = evidence.sample
    actual, expected = abs(sample.actual[sample.wrong]), abs(sample.expected[sample.wrong])
    limit = actual.max()
    is_the_largest = limit >= abs(sample.actual).max()
    is_telling = len(actual) >= 2 or limit == _FLOAT16_MAX
    if not (is_telling and is_the_largest and np.all(actual == limit) and np.all(expected > limit)):
        return None
    if abs(limit / _FLOAT16_MAX - 1) < 0.01:
        return Finding("clipped at 65,504", "they pass through float16, whose range ends there")
    return Finding(f"clipped at {limit:.6g}", "a clamp, or a conversion that saturates")

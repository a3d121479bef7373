"""Tells rounding from other small errors, and names the precision that their size suggests."""

import numpy as np

from ferrule.conformance.evidence import (
    ACTIVATIONS,
    ATTENTIONS,
    MLPS,
    Evidence,
    Finding,
    scale_of,
)
from ferrule.core.contract.device import HostArray, numpy_type

_TYPES = {name: numpy_type(name) for name in ("bfloat16", "float16")}
_SIZES = (
    (2.5e-5, "a few bits fewer than float32: a fast approximation, or a very long plain sum"),
    (4e-4, "float16 or TF32, which keep 11 bits"),
    (3e-3, "bfloat16, which keeps 8 bits"),
    (1.5e-2, "a sum that is kept in bfloat16, or 8-bit values"),
)
"""The largest RMS error, on the scale of `scale_of`, that each precision explains."""
_ONE_ROUNDING = {"float16": 1e-4, "bfloat16": 8e-4}
_APPROXIMATION = (
    "another formula is used, such as GELU's tanh or sigmoid form for the exact one, or a "
    "coarse approximation of it"
)


def narrow_result(evidence: Evidence) -> Finding | None:
    """Finds results that a 16-bit type holds exactly, although their own type is wider."""
    sample, own_type = evidence.sample, evidence.actual.dtype
    if own_type.kind == "i" or sample.wrong.sum() < 8 or _typical_error(evidence) > _SIZES[-1][0]:
        return None
    actual, expected = sample.actual[sample.wrong], sample.expected[sample.wrong]
    for name, dtype in _TYPES.items():
        if own_type == dtype:
            break
        if np.array_equal(actual.astype(dtype).astype(np.float64), actual):
            observation = f"{name} values, off by about {_typical_error(evidence):.1g}"
            if np.mean(abs(actual) < abs(expected)) > 0.95:
                cause = f"it looks like rounding: they are truncated to {name}, towards zero"
                return Finding(f"{observation} and always too small", cause)
            return Finding(observation, f"it looks like rounding: the op works in {name}")
    return None


def small_errors(evidence: Evidence) -> Finding | None:
    sample, typical = evidence.sample, _typical_error(evidence)
    if evidence.actual.dtype.kind == "i" or sample.actual.size < 8 or not evidence.tolerance:
        return None
    errors = _errors(evidence)
    if typical > _SIZES[-1][0] or abs(errors).max() > 0.15:
        return None
    observation = f"off by about {typical:.1g} of their size"
    if evidence.kind in ACTIVATIONS and _spares_no_small_value(evidence, typical):
        return Finding(f"{observation}, and small ones by far more", _APPROXIMATION)
    # Rounding touches every value.
    if min(float(np.median(abs(errors))), _error_elsewhere(evidence)) < typical / 8:
        return Finding(f"{observation}, and most others by far less", None, is_specific=False)
    precision = next(name for limit, name in _SIZES if typical <= limit)
    if (own := _ONE_ROUNDING.get(evidence.actual.dtype.name)) is not None:
        observation += (
            f", which is {typical / own:.0f} times one rounding to {evidence.actual.dtype}"
        )
        precision = "a sum that is kept in 16 bits, or narrower values than the dtype's"
    too_small = np.mean((errors * sample.expected)[errors != 0] < 0)
    if too_small > 0.9 and errors.size >= 32:
        cause = f"it looks like rounding towards zero, or truncation, to {precision}"
        return Finding(f"{observation}, and nearly always too small", cause)
    # Attention's errors are sums of the same values as its results, so they lean by chance.
    if evidence.kind not in ATTENTIONS and (leaning := _leaning(evidence, observation)):
        return leaning
    cause = f"it looks like rounding, of the size of {precision}"
    if evidence.kind in MLPS and _is_gelu(evidence):
        return Finding(f"{observation}, in either direction", f"{_APPROXIMATION}; or {cause}")
    return Finding(f"{observation}, in either direction", cause)


def _leaning(evidence: Evidence, observation: str) -> Finding | None:
    """Finds errors that follow the values, which rounding to nearest does not."""
    sample = evidence.sample
    errors, values = _errors(evidence), sample.expected / scale_of(sample.expected)
    slope = float(np.nansum(errors * values) / np.nansum(values**2))
    correlation = slope * np.sqrt(np.nansum(values**2) / np.sum(errors**2))
    # A layer norm's bias is not scaled, so it hides a part of the slope.
    is_centred = evidence.kind.endswith("layer_norm")
    if abs(correlation) < max(0.3, (2.2 if is_centred else 3.5) / errors.size**0.5):
        return None
    observation += f", and on average {abs(slope):.2%} too {'large' if slope > 0 else 'small'}"
    if not is_centred:
        return Finding(observation, "a scale or a constant is slightly wrong", is_specific=False)
    width = errors.shape[1]
    if 0.15 < -2 * width * slope < 1.2:
        return Finding(observation, f"the variance divides by {width} - 1, not by {width}")
    cause = "the variance is inexact: a difference of two large means, 16 bits, or a wrong epsilon"
    return Finding(observation, cause)


def _error_elsewhere(evidence: Evidence) -> float:
    """Returns the RMS error of some rows that are right, or infinity if few are."""
    right = np.flatnonzero(~evidence.wrong.any(1))
    if len(right) < max(8, 3 * len(evidence.wrong_rows)):
        return np.inf
    actual, expected = (
        x[right[-8:]].astype(np.float64) for x in (evidence.actual, evidence.expected)
    )
    return float(
        np.sqrt(np.mean(((actual - expected) / np.maximum(scale_of(expected), 1e-300)) ** 2))
    )


def _is_gelu(evidence: Evidence) -> bool:
    return "gelu" in evidence.circumstances.case


def _errors(evidence: Evidence) -> HostArray:
    sample = evidence.sample
    errors: HostArray = (sample.actual - sample.expected) / np.maximum(
        scale_of(sample.expected), 1e-300
    )
    return errors


def _typical_error(evidence: Evidence) -> float:
    return float(np.sqrt(np.mean(_errors(evidence) ** 2)))


def _spares_no_small_value(evidence: Evidence, typical: float) -> bool:
    """Whether some values are off by much of themselves. Rounding is proportional."""
    sample = evidence.sample
    relative = abs(sample.actual - sample.expected) / np.maximum(abs(sample.expected), 1e-300)
    is_judged = abs(sample.actual - sample.expected) > sample.allowed / 4
    return bool(relative[is_judged].max() > 40 * typical)


def by_magnitude(evidence: Evidence) -> Finding | None:
    """Finds errors that only the largest values have, or the smallest, or those of one sign."""
    sample = evidence.sample
    wrong, right = sample.expected[sample.wrong], sample.expected[~sample.wrong]
    if len(wrong) < 2 or len(right) < 8:
        return None
    if np.mean(abs(right) >= abs(wrong).min()) < 0.02:
        observation = f"wrong only where they should be {abs(wrong).min():.3g} or more in size"
        return Finding(observation, "large values are clamped, or overflow on the way", False)
    if len(wrong) >= 8 and np.mean(abs(right) <= abs(wrong).max()) < 0.02:
        observation = f"wrong only where they should be {abs(wrong).max():.3g} or less in size"
        return Finding(observation, "small values underflow, or take another branch", False)
    if len(wrong) >= 8 and len(set(np.sign(wrong))) == 1 and np.mean(right * wrong[0] > 0) < 0.3:
        observation = (
            f"wrong only where they should be {'negative' if wrong[0] < 0 else 'positive'}"
        )
        return Finding(observation, "one branch of a function is wrong, or a sign is lost", False)
    return None

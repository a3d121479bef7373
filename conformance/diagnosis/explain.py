"""Puts the findings about one failure into a sentence."""

import numpy as np

from ferrule.conformance.check import Mismatch
from ferrule.conformance.diagnosis import extremes, layout, rounding, scaling, sums
from ferrule.conformance.diagnosis.position import place
from ferrule.conformance.evidence import Evidence, Finding

_NO_PATTERN = "the errors fit no known pattern"
_PATTERNS = (
    extremes.non_finite,
    extremes.zeros,
    extremes.clipped,
    rounding.narrow_result,
    layout.moved,
    scaling.scaled,
    rounding.small_errors,
    rounding.by_magnitude,
    sums.terms,
)
"""Each describes the wrong values themselves. The first that fits is taken."""


def read_arrays(evidence: Evidence) -> Finding:
    """Returns what the wrong values are and where they lie, with the cause that says the most."""
    try:
        with np.errstate(all="ignore"):
            part = evidence.cropped()
            what = next(filter(None, (pattern(part) for pattern in _PATTERNS)), None)
            where = place(evidence)
    except Exception as error:  # it must not take the place of the failure that it explains
        return Finding(f"the errors could not be analysed: {error!r}", None, is_specific=False)
    if what is None and where is None:
        return Finding(_NO_PATTERN, None, is_specific=False)
    subject = f"the values in {where.observation}" if where else "the wrong values"
    subject += "," * (", past" in subject or ", in" in subject)
    observation = f"{subject} are {what.observation}" if what else f"only {subject} are wrong"
    causes = [each for each in (what, where) if each and each.cause]
    specific = [each for each in causes if each.is_specific]
    cause = "; ".join(str(each.cause) for each in specific or causes)
    return Finding(observation, cause or None, is_specific=bool(specific))


def explain(mismatch: Mismatch, suspects: str) -> str:
    """Returns the observation, then its cause. `suspects` are the faults that the check aims at."""
    finding, circumstances = mismatch.finding, mismatch.circumstances
    parts: list[str] = []
    if finding is None and mismatch.evidence is not None:
        finding = read_arrays(mismatch.evidence)
    # Rounding near the tolerance may pass one call and fail the next by chance.
    if circumstances.changed and not (finding and "like rounding" in (finding.cause or "")):
        parts += [finding.observation] if finding and finding.observation != _NO_PATTERN else []
        return _sentences([*parts, circumstances.changed])
    if finding is not None:
        parts += filter(None, [finding.observation, finding.cause])
    is_open = finding is None or not finding.is_specific
    if circumstances.passed_dtypes:
        dtypes = " and ".join(sorted(circumstances.passed_dtypes, reverse=True))  # finest first
        parts.append(f"the same case passed in {dtypes}, so look at what this precision changes")
    elif is_open and (passed := circumstances.passed_cases):
        parts.append(
            f"the cases before it passed, up to {passed[-1]}, so look at what is new in this one"
        )
    if is_open:
        parts.append(f"usual suspects: {suspects}" if parts else suspects)
    return _sentences(parts)


def _sentences(parts: list[str]) -> str:
    return ". ".join([parts[0], *(part[0].upper() + part[1:] for part in parts[1:])])

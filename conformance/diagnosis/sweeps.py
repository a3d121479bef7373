"""Adds what a sweep knows to a failure: the op's spec, and how the other cases went."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.check import Mismatch
from ferrule.conformance.diagnosis.explain import read_arrays
from ferrule.core.contract.ops import Op, Rope


def investigate(
    mismatch: Mismatch,
    ops: Sequence[Op[Any, Any]],
    backend: RunnerBackend,
    passed: Sequence[tuple[str, str]],
    cases: Sequence[tuple[str, Callable[[], None]]],
) -> None:
    """Reads a failure of `cases[0]`, which asked for `ops`. `passed` has dtypes and cases.

    One row shows no pattern by row or by column, so the next cases are then tried as well.
    """
    if mismatch.cause or not ops:
        return
    op, dtype, known = ops[-1], backend.config.dtype, mismatch.circumstances
    known.kind, known.case, known.activations = op.kind, cases[0][0], op.precision.activations
    known.head_size = op.spec if op.kind == Rope.kind else getattr(op.spec, "head_size", None)
    known.window, known.block_size = (getattr(op.spec, n, None) for n in ("window", "block_size"))
    known.passed_dtypes = sorted({d for d, each in passed if each == known.case} - {dtype})
    known.passed_cases = [each for d, each in passed if d == dtype]
    if mismatch.evidence is None:
        return
    mismatch.finding = read_arrays(mismatch.evidence)
    if mismatch.finding.is_specific or len(mismatch.evidence.wrong) > 1 or known.passed_cases:
        return
    if known.changed:
        return
    for description, attempt in cases[1:]:
        try:
            attempt()
        except Mismatch as later:
            if later.evidence is not None and not later.cause:
                later.evidence.circumstances = replace(known, case=description, head_size=None)
                if (finding := read_arrays(later.evidence)).is_specific:
                    observation = f"in the case {description}, {finding.observation}"
                    mismatch.finding = finding._replace(observation=observation)
                    return
        except Exception:  # the first failure is the one to report
            return

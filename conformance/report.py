"""The outcome of a run, as text and as JSON."""

import json
from collections import Counter
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from ferrule.conformance.check import Failure

REPORT_VERSION = 1
"""The version of the JSON report. It rises when a field is removed or changes its meaning."""


class Status(StrEnum):
    """How a check ended."""

    PASSED = "passed"
    FAILED = "failed"
    NOT_CLAIMED = "not claimed"
    NOT_APPLICABLE = "not applicable"
    NOT_RUN = "not run"


@dataclass(frozen=True, slots=True)
class Result:
    """One check's outcome."""

    name: str
    tier: str
    rule: str
    status: Status
    detail: str
    """A few words on what the check covered, or on why it did not run."""
    seconds: float
    failure: Failure | None = None

    def explain(self, *, traceback: bool = True) -> str:
        if self.failure is None:
            return f"{self.name} {self.status}: {self.detail}"
        fields = {
            "rule": self.rule,
            "case": self.failure.case,
            "expected": self.failure.expected,
            "actual": self.failure.actual,
            "likely cause": self.failure.likely_cause,
        }
        lines = [f"  {label + ':':<14}{text}" for label, text in fields.items() if text]
        if traceback and self.failure.traceback:
            lines += [f"  | {line}" for line in self.failure.traceback.splitlines()]
        return "\n".join([f"{self.name} FAILED", *lines])


@dataclass(frozen=True, slots=True)
class Report:
    """The results of one run. `str(report)` gives the whole table and the summary."""

    device: str
    run: dict[str, Any]
    """The arguments of the run, and the versions that it ran on."""
    results: tuple[Result, ...]

    @property
    def failures(self) -> list[Result]:
        """The failed checks in running order. The first is the likeliest cause of the rest."""
        return [result for result in self.results if result.status is Status.FAILED]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __getitem__(self, name: str) -> Result:
        return {result.name: result for result in self.results}[name]

    def counts(self) -> dict[str, int]:
        found = Counter(result.status for result in self.results)
        return {status.value: found[status] for status in Status}

    def summary(self) -> str:
        """Returns an explanation of each failure, then one line of totals."""
        failures = self.failures
        # Later tracebacks are mostly the first one again. The JSON keeps them all.
        parts = [result.explain(traceback=result is failures[0]) for result in failures]
        totals = ", ".join(f"{count} {status}" for status, count in self.counts().items() if count)
        seconds = sum(result.seconds for result in self.results)
        verdict = (
            f"device {self.device}, {self.run['profile']} profile: {totals} in {seconds:.1f} s"
        )
        if len(failures) > 1:
            verdict += f"\nFix {failures[0].name} first: later checks build on it."
        return "\n\n".join([*parts, verdict])

    def to_json(self) -> str:
        document = {
            "version": REPORT_VERSION,
            "device": self.device,
            "passed": self.passed,
            "counts": self.counts(),
            "run": self.run,
            "results": [asdict(result) for result in self.results],
        }
        return json.dumps(document, indent=2, default=str) + "\n"

    def __str__(self) -> str:
        width = max(len(result.name) for result in self.results)
        rows = [f"{r.name:<{width}}  {r.status:<14}  {r.detail}".rstrip() for r in self.results]
        return "\n".join([*rows, "", self.summary()])

"""The outcome of a run, as text and as JSON."""

import json
from collections import Counter
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import partial
from textwrap import fill
from typing import Any

from ferrule.conformance.check import Failure, pluralize
from ferrule.core.contract.fused import PORTABLE_NAME

REPORT_VERSION = 1
"""The version of the JSON report. It rises when a field is removed or changes its meaning."""

_fill = partial(fill, width=100, break_long_words=False, break_on_hyphens=False)


def wrap(label: str, text: str, indent: int | None = None) -> str:
    """Wraps text after a label, by default under itself. A no-break space is printed as a space."""
    rest = " " * (len(label) if indent is None else indent)
    lines: list[str] = []
    for line in text.splitlines():
        first = rest if lines else label
        lines.append(_fill(line, initial_indent=first, subsequent_indent=rest))
    return "\n".join(lines).replace("\N{NO-BREAK SPACE}", " ")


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
        lines = [wrap(f"  {label + ':':<14}", text) for label, text in fields.items() if text]
        if traceback and self.failure.traceback:
            lines += [f"  | {line}" for line in self.failure.traceback.splitlines()]
        return "\n".join([f"{self.name} FAILED", *lines])


class OpStatus(StrEnum):
    """What a run showed of one of the backend's own ops."""

    PROVED = "proved"
    FAILED = "failed"
    NEVER_RAN = "never ran"
    UNPROVED = "unproved"
    NOT_SELECTED = "not selected"


@dataclass(frozen=True, slots=True)
class Refusal:
    """One reason for which an op declined, and the number of specs that it declined so."""

    reason: str
    specs: int


@dataclass(frozen=True, slots=True, kw_only=True)
class OpResult:
    """One own op's outcome."""

    kind: str
    name: str
    implementation: str
    """The name of its class."""
    plugin: str
    status: OpStatus
    detail: str
    cases: int
    """The cases of passed checks that called it directly. 0 if only models called it."""
    checks: tuple[str, ...]
    """The passed checks that called it."""
    refusals: tuple[Refusal, ...]

    @property
    def label(self) -> str:
        """Its name, made distinct from that of the portable ops."""
        return f"{self.plugin}'s portable" if self.name == PORTABLE_NAME else self.name

    def describe_cases(self) -> str:
        count = self.cases or f"in models, {pluralize(len(self.checks), 'check')}"
        return f"{self.kind}\N{NO-BREAK SPACE}({count})"


@dataclass(frozen=True, slots=True)
class Report:
    """The results of one run. `str(report)` gives the whole table and the summary."""

    device: str
    run: dict[str, Any]
    """The arguments of the run, and the versions that it ran on."""
    results: tuple[Result, ...]
    ops: tuple[OpResult, ...] = ()
    """The ops of the plugins under test."""
    fallbacks: dict[str, list[str]] = field(default_factory=dict)
    """For each kind of op, the portable or composed ops that served some of its cases."""
    real_models: dict[str, list[str]] = field(default_factory=dict)
    """For some real models, the fallbacks that their start-up would log. Empty after a failure."""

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
        """Returns an explanation of each failure, what was proved, and one line of totals."""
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
        return "\n\n".join([*parts, "\n".join([*self._coverage(), verdict])])

    def _coverage(self) -> list[str]:
        """Returns lines on the precision that ran, and on the ops that did and did not."""
        lines = []
        if dtypes := self.run.get("op_dtypes"):
            meaning = f" ({self.run['precision']})" if self.run["precision"] else ""
            lines += [f"precision: dtype {self.run['dtype']}{meaning}"]
            untried = ", ".join(each for each in self.run["claimed_dtypes"] if each not in dtypes)
            lines += [f"  ops in {', '.join(dtypes)}" + f"; not in {untried}" * bool(untried)]
        lines += self._own_ops()
        by_fallback = _invert(self.fallbacks)
        lines += ["ran on fallbacks:"] * bool(by_fallback)
        lines += [f"  {name}: {', '.join(kinds)}" for name, kinds in by_fallback.items()]
        if self.real_models:
            by_note = _invert(self.real_models)
            none = "" if by_note else f" no own op refuses {' or '.join(self.real_models)}"
            lines += [f"real models, as served:{none}"]
            lines += [f"  {', '.join(models)}: {note}" for note, models in by_note.items()]
        return [wrap("", line, indent=4) for line in lines]

    def _own_ops(self) -> list[str]:
        if not self.ops:
            return [f"own ops: no plugin offers any for {self.device}"] * bool(self.fallbacks)
        judged = [op for op in self.ops if op.status is not OpStatus.NOT_SELECTED]
        proved: dict[str, list[str]] = {}
        notes = []
        for op in judged:
            if op.status is not OpStatus.PROVED:
                notes.append(f"  {op.status}: {op.label} {op.kind}: {op.detail}")
                continue
            group = f"{op.label}, {op.detail}" if op.detail else op.label
            proved.setdefault(group, []).append(op.describe_cases())
            if op.refusals:
                count = pluralize(sum(each.specs for each in op.refusals), "spec")
                reasons = "; ".join(each.reason for each in op.refusals[:3])
                more = "; ..." * (len(op.refusals) > 3)
                notes.append(f"  {op.label} {op.kind} refused {count}: {reasons}{more}")
        counts = [f"{sum(map(len, proved.values()))} of {len(judged)} proved"] * bool(judged)
        if left_out := len(self.ops) - len(judged):
            counts.append(f"{left_out} not selected")
        groups = [f"  {group}: {', '.join(kinds)}" for group, kinds in proved.items()]
        return [f"own ops (cases): {', '.join(counts)}", *groups, *notes]

    def to_json(self) -> str:
        document = {
            "version": REPORT_VERSION,
            "device": self.device,
            "passed": self.passed,
            "counts": self.counts(),
            "run": self.run,
            "results": [asdict(result) for result in self.results],
            "ops": [asdict(op) for op in self.ops],
            "fallbacks": self.fallbacks,
            "real_models": self.real_models,
        }
        return json.dumps(document, indent=2, default=str) + "\n"

    def __str__(self) -> str:
        width = max(len(result.name) for result in self.results)
        rows = [f"{r.name:<{width}}  {r.status:<14}  {r.detail}".rstrip() for r in self.results]
        return "\n".join([*rows, "", self.summary()])


def _invert(lists: dict[str, list[str]]) -> dict[str, list[str]]:
    """Returns, for each item, the keys whose lists have it."""
    items = dict.fromkeys(item for listed in lists.values() for item in listed)
    return {item: [key for key, listed in lists.items() if item in listed] for item in items}

"""The definition of a check, and the exceptions that end one without a pass."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from ferrule.conformance.evidence import Circumstances, Evidence, Finding

if TYPE_CHECKING:
    from ferrule.conformance.backend_under_test import BackendUnderTest

CheckFunction: TypeAlias = Callable[["BackendUnderTest"], str]
"""The body of a check. It returns a few words for the report on what it covered."""


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a check failed. Cases run from small to large, so `case` is the smallest that fails."""

    case: str
    expected: str
    actual: str
    likely_cause: str
    traceback: str | None = None
    """The traceback, if the backend raised an exception."""


class Mismatch(Exception):
    """The backend broke the rule. `cause`, if given, is reported as the likely one."""

    suspects: str | None = None
    """The usual suspects, if they are not those of the check that reports the failure."""

    finding: Finding | None = None
    """What the errors show, once they have been read."""

    def __init__(
        self, expected: str, actual: str, cause: str | None = None, evidence: Evidence | None = None
    ) -> None:
        super().__init__(f"expected {expected}, got {actual}")
        self.expected, self.actual, self.cause = expected, actual, cause
        self.evidence = evidence
        self.circumstances = evidence.circumstances if evidence else Circumstances()


class NotClaimed(Exception):
    """The backend does not offer the feature, and refuses it cleanly."""


class Refused(NotClaimed):
    """The backend declined an op's spec or a model, and gave a reason."""


class NotApplicable(Exception):
    """The rule is about a part that this kind of backend does not have."""


class NotRun(Exception):
    """The rule applies, but this profile or this machine cannot try it."""


WITHOUT_VERDICT = NotClaimed, NotApplicable, NotRun
"""The exceptions that end a check with neither a pass nor a failure."""


def require(holds: object, expected: str, actual: object, cause: str | None = None) -> None:
    """Fails the running check unless `holds` is true."""
    if not holds:
        raise Mismatch(expected, str(actual), cause)


def pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


@contextmanager
def case(description: str, cause: str | None = None) -> Iterator[None]:
    """Adds a description of the current case to any exception. Nested cases are joined.

    Give a `cause` if the case changes one thing about a call that has just passed.
    """
    try:
        yield
    except Exception as error:
        error.add_note(description)
        if isinstance(error, Mismatch):
            error.circumstances.changed = error.circumstances.changed or cause
        raise


@dataclass(frozen=True, slots=True)
class Check:
    """One named check: its rule, the likely cause of a failure, and its function."""

    name: str
    rule: str
    likely_cause: str
    run: CheckFunction

    @property
    def tier(self) -> str:
        return self.name.partition(".")[0]


@dataclass(slots=True)
class Checks:
    """The checks that one module defines, in the order in which they run."""

    tier: str
    registered: list[Check] = field(default_factory=list)

    def add(self, name: str, *, rule: str, cause: str) -> Callable[[CheckFunction], CheckFunction]:
        def register(function: CheckFunction) -> CheckFunction:
            self.registered.append(Check(f"{self.tier}.{name}", rule, cause, function))
            return function

        return register

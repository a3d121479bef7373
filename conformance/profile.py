"""The full and small profiles, which set how many cases each check tries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ferrule.conformance.check import NotRun
from ferrule.core.errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Profile:
    """The sizes of a run, and helpers that choose a check's cases by profile."""

    name: str
    is_full: bool
    max_sequences: int
    context_units: int
    """The longest sequence, in units of `BackendUnderTest.prefix_unit`."""
    output_tokens: int

    def cases(self, always: Sequence[T], in_full: Sequence[T]) -> list[T]:
        return [*always, *in_full] if self.is_full else [*always]

    def pick(self, small: T, full: T) -> T:
        return full if self.is_full else small

    def require_full(self) -> None:
        if not self.is_full:
            raise NotRun("only in the full profile")


PROFILES = {
    "full": Profile("full", is_full=True, max_sequences=6, context_units=12, output_tokens=8),
    "small": Profile("small", is_full=False, max_sequences=4, context_units=4, output_tokens=3),
}


def profile_named(name: str) -> Profile:
    if name not in PROFILES:
        raise ConfigError(f"--profile {name!r} is unknown; choose from {', '.join(PROFILES)}")
    return PROFILES[name]

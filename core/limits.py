"""The limits on the size and shape of one step."""

from dataclasses import dataclass

from ferrule.core.errors import BackendError

UNLIMITED = 2**31 - 1


@dataclass(frozen=True, slots=True)
class StepLimits:
    """A backend's limits on what one step may hold. The user's budgets narrow the first two."""

    max_tokens: int = UNLIMITED
    max_sequences: int = UNLIMITED
    max_prefills: int = UNLIMITED
    """The most prefill chunks in a step."""
    chunk_alignment: int = 1
    """The alignment of prefill chunks: each starts at a position that is a multiple of it."""
    mixed_phases: bool = True
    """Whether one step may hold both prefills and decodes. If not, the two take turns."""

    def __post_init__(self) -> None:
        # With any of these at zero no step could be planned, and the engine would spin.
        for name in ("max_tokens", "max_sequences", "max_prefills", "chunk_alignment"):
            if (value := getattr(self, name)) < 1:
                raise BackendError(f"the step limit {name} is {value}, and must be at least 1")

    @property
    def capacity(self) -> int:
        """The most requests that can run at once, since each needs a token of every decode step."""
        return min(self.max_sequences, self.max_tokens)

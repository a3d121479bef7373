"""The executor runs plans. It is all that the engine knows of a device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from ferrule.core.plan import StepOutput, StepPlan


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """How many KV blocks an executor can hold, and what else its memory goes to."""

    num_blocks: int
    bytes_per_block: int
    other_bytes: dict[str, int] = field(default_factory=dict)
    """For the start-up log, by purpose: "weights", "graphs" and so on."""

    def describe(self, block_size: int) -> str:
        sizes = {**self.other_bytes, "KV": self.num_blocks * self.bytes_per_block}
        listed = ", ".join(f"{purpose} {size / 2**20:,.1f} MiB" for purpose, size in sizes.items())
        return f"{listed} in {self.num_blocks} blocks of {block_size} tokens"


@dataclass(slots=True)
class ExecutorCounters:
    """Steps since warmup that replayed a graph, and steps that had none to replay."""

    graph_replays: int = 0
    graph_misses: int = 0


class PendingStep(ABC):
    """A submitted step. No later step can change its result."""

    @abstractmethod
    def result(self) -> StepOutput:
        """Wait for the step. Called at most once, in the order of submission."""


class Executor(ABC):
    """Start-up calls `load`, `plan_memory`, `allocate` and `warm_up`, once each, in that order."""

    takes_late_masks: bool = False
    """It has `sample`, so steps overlap while a request is constrained. Read after `warm_up`."""

    @abstractmethod
    def load(self) -> None:
        """Put the weights on the device."""

    @abstractmethod
    def plan_memory(self) -> MemoryPlan:
        """Size the KV pool, honouring `num_kv_blocks` and `kv_cache_memory_bytes`."""

    @abstractmethod
    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        """Make block ids 0 to `num_blocks - 1` usable. Both may be lower than were planned."""

    @abstractmethod
    def warm_up(self) -> None:
        """Capture and compile all that serving will need, and leave nothing in flight."""

    @abstractmethod
    def submit(self, plan: StepPlan) -> PendingStep:
        """Launch a step after those already submitted, without waiting for the device."""

    def sample(self, token_masks: tuple[tuple[int, bytes], ...]) -> None:
        """Launch the sampling of the last submitted step, whose plan had `masks_follow`.

        Called before that step's result and the next `submit`, unless the step is abandoned.
        """
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Give back memory and threads. Safe at any point of start-up, and more than once."""

    def describe(self) -> dict[str, str]:
        """Lines for the start-up log, by topic."""
        return {}

    def counters(self) -> ExecutorCounters:
        return ExecutorCounters()

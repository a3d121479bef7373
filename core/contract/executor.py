"""The executor interface, which is all that the engine knows of a device."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from ferrule.core.cache_layout import ONE_GROUP, CacheLayout
from ferrule.core.contract.interface import Interface
from ferrule.core.plan import StepOutput, StepPlan


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """How many KV blocks an executor can hold, and what else its memory goes to."""

    num_blocks: int
    bytes_per_block: int
    """The size of one block over all layers."""
    other_bytes: dict[str, int] = field(default_factory=dict)
    """The other uses of memory, such as "weights" and "graphs", for the start-up log."""
    layout: CacheLayout = ONE_GROUP
    """The cache's groups, and the sizes of their pools in terms of `num_blocks`."""

    def describe(self, block_size: int) -> str:
        sizes = {**self.other_bytes, "KV": self.num_blocks * self.bytes_per_block}
        listed = ", ".join(f"{purpose} {size / 2**20:,.1f} MiB" for purpose, size in sizes.items())
        return f"{listed} in {self.num_blocks} blocks of {block_size} tokens"


@dataclass(slots=True)
class ExecutorCounters:
    """Counts of the steps since warmup that replayed a graph, and of those that found none."""

    graph_replays: int = 0
    graph_misses: int = 0


class PendingStep(ABC):
    """A submitted step whose result is not yet collected. No later step may change that result."""

    @abstractmethod
    def result(self) -> StepOutput:
        """Waits for the step and returns its output. Called at most once, in submission order."""


class Executor(Interface):
    """Holds the model and its KV cache on a device, and runs the steps that the scheduler plans.

    Start-up calls `load`, `plan_memory`, `allocate` and `warm_up` once each, in that order.
    """

    takes_late_masks: bool = False
    """Whether `sample` is implemented, so that steps still overlap during structured output.

    The engine reads it after `warm_up`.
    """

    @abstractmethod
    def load(self) -> None:
        """Loads the weights onto the device."""

    @abstractmethod
    def plan_memory(self) -> MemoryPlan:
        """Sizes the KV cache, honouring `num_kv_blocks` and `kv_cache_memory_bytes`."""

    @abstractmethod
    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        """Allocates the KV cache, with block ids from 0 to `num_blocks - 1`.

        Both arguments may be lower than were planned.
        """

    @abstractmethod
    def warm_up(self) -> None:
        """Captures and compiles all that serving will need, and leaves no work in flight."""

    @abstractmethod
    def submit(self, plan: StepPlan) -> PendingStep:
        """Launches a step after those already submitted, without waiting for the device."""

    def sample(self, token_masks: tuple[tuple[int, bytes], ...]) -> None:
        """Launches the sampling of the last submitted step, whose plan had `masks_follow`.

        `token_masks` is as in `StepPlan`. The call comes before that step's `result` and before the
        next `submit`, unless the step is abandoned.
        """
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Frees memory and stops threads. Must be safe at any point of start-up, and twice."""

    def describe(self) -> dict[str, str]:
        """Returns lines for the start-up log, by topic."""
        return {}

    def counters(self) -> ExecutorCounters:
        return ExecutorCounters()

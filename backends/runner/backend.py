"""The base class of every backend that uses the shared runner."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from ferrule.backends.runner.buckets import decode_buckets
from ferrule.core.config import FloatType
from ferrule.core.contract.backend import Backend, Settings
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import Device, Precision
from ferrule.core.contract.executor import Executor
from ferrule.core.contract.graphs import GraphCapturer, StepShape
from ferrule.core.contract.tuning import TuningContext
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins


class RunnerBackend(Backend):
    """Brings a device and, if it can, a graph capturer. Its ops arrive through the hooks."""

    @abstractmethod
    def create_device(self, rank: int) -> Device[Any]:
        """The place to import the device's runtime. `rank` counts this machine's workers."""

    def create_capturer(self, device: Any) -> GraphCapturer | None:
        """Given what `create_device` made. With None, every step runs eagerly and unpadded."""
        return None

    def create_collectives(self, device: Any) -> Collectives[Any]:
        """Connects the ranks that `placement` describes. Called only for a split model."""
        raise BackendError(f"device {self.name!r} claims collectives, but lacks create_collectives")

    def precision(self) -> Precision:
        """One type throughout: that of `--dtype`, else the checkpoint's.

        If that is not claimed, float32 holds all its values; the first claimed is the last resort.
        """
        dtype, claimed = self.config.dtype, self.capabilities().dtypes
        if dtype == "auto":
            choices: tuple[FloatType, ...] = self.config.spec.dtype, "float32", claimed[0]
            dtype = next(choice for choice in choices if choice in claimed)
        return Precision(dtype, dtype, dtype, self.config.quantization)

    def buckets(self, settings: Settings) -> Sequence[StepShape]:
        """The shapes to capture. A step that none of them holds runs eagerly."""
        return decode_buckets(settings)

    def select(self, buckets: Sequence[StepShape], step: StepShape) -> StepShape | None:
        """The bucket for a step. `buckets` is sorted by tokens, then sequences, then width."""
        first = None
        for bucket in buckets:
            if bucket.holds(step):
                if bucket.decode_only or not step.decode_only:
                    return bucket
                first = first or bucket  # made for prompts, so a last resort for this step
        return first

    def self_checks(self) -> bool:
        """Whether a first start tries each op and the graphs, and passes over any that is wrong."""
        return False

    def tune(self, context: TuningContext) -> Iterator[str]:
        """For `ferrule tune`: find and store the fastest settings. Yields lines for the user."""
        raise ConfigError(f"device {self.name!r} has nothing to tune")

    def create_executor(self, plugins: Plugins, rank: int) -> Executor:
        # Imported late: the runner refers to this class, and discovery should stay light.
        from ferrule.backends.runner.generation import GenerationRunner
        from ferrule.backends.runner.pooling import PoolingRunner

        runner = PoolingRunner if self.config.spec.pooling else GenerationRunner
        return runner(self, plugins, rank)

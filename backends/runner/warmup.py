"""Runs warmup tasks, and gives them their context and the dummy requests that they use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ferrule.backends.runner.memory import explain_oom
from ferrule.core.cache_layout import CacheLayout
from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import Device
from ferrule.core.contract.executor import Executor
from ferrule.core.contract.warmup import WarmupContext, WarmupTask
from ferrule.core.engine import Engine
from ferrule.core.errors import BackendError, FerruleError
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams


class FixedMask:
    """A `Constraint` that costs nothing to compute: its mask is always `byte`, repeated."""

    def __init__(self, vocab_size: int, byte: bytes = b"\xff") -> None:
        self._mask = byte * -(-vocab_size // 8)

    def allowed_tokens(self) -> bytes:
        return self._mask

    def advance(self, token_id: int) -> None:
        pass


@dataclass(frozen=True, slots=True)
class RunnerWarmup:
    """The runner's `WarmupContext`."""

    device: Device[Any]
    settings: Settings
    config: EngineConfig
    executor: Executor
    num_blocks: int
    layout: CacheLayout
    before_requests: Callable[[], None] | None = None
    """Captures the graphs if they are not captured yet, where no step can run without them."""

    def create_engine(self) -> Engine:
        """Creates a temporary engine, so that the one that serves starts with a clean state."""
        if self.before_requests:
            self.before_requests()
        config = self.config.model_copy(update={"enable_prefix_caching": False})
        settings = replace(self.settings, overlap=False)
        return Engine(config, settings, self.executor, self.num_blocks, self.layout)

    def run_requests(self, prompt_lengths: Sequence[int], num_tokens: int = 2) -> None:
        engine, spec = self.create_engine(), self.config.spec
        params, constraint, longest = None, None, self.settings.max_model_len
        if not spec.pooling:
            params = SamplingParams(
                max_tokens=num_tokens,
                ignore_eos=True,
                top_k=50,
                top_p=0.9,
                min_p=0.01,
                repetition_penalty=1.1,
                logit_bias={0: 1},
                logprobs=1,
            )
            constraint, longest = FixedMask(spec.vocab_size), max(1, longest - num_tokens)
        for request_id, length in enumerate(prompt_lengths):
            engine.add(Request(request_id, [0] * min(length, longest), params), constraint)
        while engine.has_work:
            engine.step()


def run_tasks(tasks: Sequence[WarmupTask], context: WarmupContext, memory_advice: str) -> None:
    """Runs the tasks by order and then by name. An error names the task that raised it."""
    for task in sorted(tasks, key=lambda task: (task.order, task.name)):
        try:
            with explain_oom(context.device, f"warming up ({task.name})", memory_advice):
                task.run(context)
        except FerruleError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise BackendError(f"warmup task {task.name!r} failed: {cause}") from error


def run_one_request(context: WarmupContext) -> None:
    """Serves one request, which triggers lazy set-up and makes a broken device fail at start-up."""
    context.run_requests([2])

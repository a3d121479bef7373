"""The executor of a split model. It passes each call on to every rank's own."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

from ferrule.core.contract.executor import Executor, ExecutorCounters, MemoryPlan, PendingStep
from ferrule.core.plan import StepOutput, StepPlan, TokenMasks
from ferrule.distributed.tensor_parallel import messages
from ferrule.distributed.tensor_parallel.group import RankGroup

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _Pending(PendingStep):
    collect: Callable[[], StepOutput]

    def result(self) -> StepOutput:
        return self.collect()


class TensorParallelExecutor(Executor):
    """Takes over a started group, whose processes end when this is closed or dropped."""

    def __init__(self, group: RankGroup) -> None:
        self._group = group
        self._close = weakref.finalize(self, group.close)
        self._steps = count()
        self._description: dict[str, str] = {}
        self._counters = ExecutorCounters()
        self._is_warm = False

    def load(self) -> None:
        first, *others = self._group.call(messages.Load(), "loading the model")
        for other in others:
            for one, another in ((first, other), (other, first)):
                for name in one.failed_plugins.keys() - another.failed_plugins.keys():
                    reason = one.failed_plugins[name]
                    self._group.abort(f"the plugin {name} failed in rank {one.rank} only: {reason}")

    def plan_memory(self) -> MemoryPlan:
        """Block ids are the scheduler's, so every rank must be able to hold them all."""
        answers = self._group.call(messages.PlanMemory(), "planning memory")
        plans = [answer.memory for answer in answers if answer.memory]
        if len({plan.num_blocks for plan in plans}) > 1:
            counts = ", ".join(str(plan.num_blocks) for plan in plans)
            logger.info("the ranks have room for %s KV blocks; all take the least", counts)
        return min(plans, key=lambda plan: plan.num_blocks)

    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        self._group.call(messages.Allocate(num_blocks, max_model_len), "allocating the KV pool")

    def warm_up(self) -> None:
        answers = self._group.call(messages.WarmUp(), "warming up")
        ranks = f"{len(answers)}, and the memory is that of each"
        self._description, self._is_warm = answers[0].description | {"ranks": ranks}, True
        self.takes_late_masks = answers[0].takes_late_masks

    def submit(self, plan: StepPlan) -> PendingStep:
        step = next(self._steps)
        self._group.send(messages.Submit(step, plan))
        return _Pending(partial(self._collect, step))

    def sample(self, token_masks: TokenMasks) -> None:
        self._group.send(messages.Sample(token_masks))

    def close(self) -> None:
        if self._close.detach():
            self._group.close(None if self._is_warm else "node 0 could not start; see its log")

    def describe(self) -> dict[str, str]:
        return self._description

    def counters(self) -> ExecutorCounters:
        return self._counters

    def _collect(self, step: int) -> StepOutput:
        first, *others = self._group.call(messages.Collect(step), "a step")
        for other in others:
            # Each rank feeds its own sample into the next step, which would then be nonsense.
            if other.checksum != first.checksum:
                self._group.abort(
                    f"rank {other.rank} sampled other tokens than rank 0; "
                    "all ranks need the same kind of device and the same kernels"
                )
        assert first.output is not None
        assert first.counters is not None
        self._counters = first.counters
        return first.output

"""The executor of a tensor-parallel engine, which repeats each call on every worker."""

import logging
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import count

from ferrule.core.contract.backend import Backend
from ferrule.core.contract.executor import Executor, ExecutorCounters, MemoryPlan, PendingStep
from ferrule.core.plan import StepOutput, StepPlan, TokenMasks
from ferrule.core.plugins import Plugins
from ferrule.distributed.tensor_parallel import messages
from ferrule.distributed.tensor_parallel.group import OnFailure, WorkerGroup
from ferrule.distributed.tensor_parallel.local_workers import WORKER_MODULE

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class _PendingCollect(PendingStep):
    """A step that the workers run, whose result is collected from them on demand."""

    collect: Callable[[], StepOutput]

    def result(self) -> StepOutput:
        return self.collect()


class TensorParallelExecutor(Executor):
    """Runs a model on worker processes, which end when this is closed or garbage-collected."""

    def __init__(
        self,
        backend: Backend,
        plugins: Plugins,
        on_failure: OnFailure | None = None,
        worker_module: str = WORKER_MODULE,
    ) -> None:
        self._group = WorkerGroup(backend, plugins, on_failure, worker_module)
        self._finalizer = weakref.finalize(self, self._group.close)
        self._steps = count()
        self._description: dict[str, str] = {}
        self._counters = ExecutorCounters()
        self._is_warm = False

    def load(self) -> None:
        first, *others = self._group.collective_rpc(self._group.load_command, "loading the model")
        for other in others:
            for one, another in ((first, other), (other, first)):
                for name in one.failed_plugins.keys() - another.failed_plugins.keys():
                    reason = one.failed_plugins[name]
                    self._group.abort(f"the plugin {name} failed in rank {one.rank} only: {reason}")

    def plan_memory(self) -> MemoryPlan:
        """Returns the smallest of the workers' plans, since each must hold every block."""
        replies = self._group.collective_rpc(messages.PlanMemory(), "planning memory")
        plans = [reply.memory for reply in replies if reply.memory]
        if len({plan.num_blocks for plan in plans}) > 1:
            counts = ", ".join(str(plan.num_blocks) for plan in plans)
            logger.info("the ranks have room for %s KV blocks; all take the least", counts)
        return min(plans, key=lambda plan: plan.num_blocks)

    def allocate(self, num_blocks: int, max_model_len: int) -> None:
        self._group.collective_rpc(
            messages.Allocate(num_blocks, max_model_len), "allocating the KV pool"
        )

    def warm_up(self) -> None:
        replies = self._group.collective_rpc(messages.WarmUp(), "warming up")
        ranks = f"{len(replies)}, and the memory is that of each"
        for reply in replies:  # rank 0's lines, and any topic that only another rank has
            for topic, line in reply.description.items():
                self._description.setdefault(topic, line)
        self._description["ranks"], self._is_warm = ranks, True
        self.takes_late_masks = replies[0].takes_late_masks

    def submit(self, plan: StepPlan) -> PendingStep:
        step = next(self._steps)
        self._group.broadcast(messages.Submit(step, plan))
        return _PendingCollect(partial(self._collect, step))

    def sample(self, token_masks: TokenMasks) -> None:
        self._group.broadcast(messages.Sample(token_masks))

    def close(self) -> None:
        if self._finalizer.detach():
            self._group.close(None if self._is_warm else "node 0 could not start; see its log")

    def describe(self) -> dict[str, str]:
        return self._description

    def counters(self) -> ExecutorCounters:
        return self._counters

    def _collect(self, step: int) -> StepOutput:
        first, *others = self._group.collective_rpc(messages.Collect(step), "a step")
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

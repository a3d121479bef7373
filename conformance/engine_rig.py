"""A started executor that many checks share, because starting one can take long."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.packing import StepRows
from ferrule.conformance.check import Mismatch, NotApplicable, Refused, case, counted, require
from ferrule.conformance.compare import coarsest
from ferrule.conformance.families import reference_for
from ferrule.conformance.watch import Watch, watched
from ferrule.core.config import EngineConfig
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.device import Device, MemoryReading, Precision
from ferrule.core.contract.executor import PendingStep
from ferrule.core.errors import BackendError, ModelError
from ferrule.core.plan import StepPlan, TokenMasks
from ferrule.core.plugins import Plugins


class EngineRig:
    """Goes through start-up as the engine does, and reads the memory between the phases."""

    def __init__(
        self, backend_class: type[Backend], config: EngineConfig, plugins: Plugins
    ) -> None:
        self.config = config
        self.watch = Watch()
        self.backend = watched(backend_class, self.watch)(config)
        self.settings = self.backend.settings
        self.precision = precision = _precision(self.backend)
        self.reference = reference_for(config.spec, precision)
        self.request_ids = count()
        self.late_compilations: list[str] = []
        """Each step since warmup that compiled something."""
        self._readings: list[MemoryReading] = []
        self._holding_slots: set[int] = set()
        self._left_behind: tuple[int, ...] = ()
        with _as_a_refusal():
            self.executor = self.backend.create_executor(plugins, rank=0)
        try:
            with case(f"starting {config.model} in {precision.weights}"):
                self._start()
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        executor, settings = self.executor, self.settings
        with _as_a_refusal():
            executor.load()
        self.plan = executor.plan_memory()
        needed = -(-settings.max_model_len // settings.block_size) * self.config.spec.keeps_kv
        require(
            self.plan.num_blocks >= needed,
            f"a pool of at least {needed} blocks",
            self.plan.describe(settings.block_size),
            "the reserves take all of the memory, or something else holds the device",
        )
        self._read_memory()
        executor.allocate(self.plan.num_blocks, settings.max_model_len)
        self._read_memory()
        executor.warm_up()
        self._read_memory()

    @property
    def device(self) -> Device[Any]:
        if self.watch.device is None:
            raise NotApplicable("the backend brings its own executor")
        return self.watch.device

    def memory_readings(self) -> list[MemoryReading]:
        """After planning, after allocating the pool, and after warmup."""
        if not self._readings:
            raise NotApplicable("the backend brings its own executor")
        return self._readings

    def hand_over(self) -> None:
        """To a new scheduler, which cannot name the requests that the last one left in slots."""
        self._left_behind = tuple(sorted(self._holding_slots))

    def submit(self, plan: StepPlan) -> PendingStep:
        plan = replace(plan, finished=self._left_behind + plan.finished)
        self._left_behind = ()
        self._holding_slots -= {*plan.finished, *plan.preempted}
        self._holding_slots |= {admission.request_id for admission in plan.admitted}
        with self._launching(self.describe(plan)):
            return self.executor.submit(plan)

    def sample(self, token_masks: TokenMasks) -> None:
        with self._launching(f"sampling with {counted(len(token_masks), 'late mask')}"):
            self.executor.sample(token_masks)

    def describe(self, plan: StepPlan) -> str:
        shape = StepRows.of(plan).shape(self.settings.block_size)
        if shape.decode_only:
            return f"a decode step of {shape.sequences}"
        tokens = counted(shape.tokens, "token")
        return f"a prompt step of {tokens} in {counted(shape.sequences, 'sequence')}"

    def count_compilations(self) -> int | None:
        return self.watch.device.count_compilations() if self.watch.device else None

    def require_no_compilation(self) -> None:
        if late := self.late_compilations:
            with case(late[0]):
                cause = "a kernel is specialised on a size or an alignment that warmup did not meet"
                raise Mismatch(
                    "no compilation after warmup", f"some in {counted(len(late), 'step')}", cause
                )

    def close(self) -> None:
        self.executor.close()
        self.watch.held_outputs = None
        gc.collect()  # the next engine needs the memory that any cycle still holds

    @contextmanager
    def _launching(self, description: str) -> Iterator[None]:
        before = self.count_compilations()
        with case(description):
            yield
        # An audit's own downloads may compile.
        if self.count_compilations() != before and self.watch.held_outputs is None:
            self.late_compilations.append(description)

    def _read_memory(self) -> None:
        if self.watch.device is not None:
            self._readings.append(self.watch.device.memory())


@contextmanager
def _as_a_refusal() -> Iterator[None]:
    try:
        yield
    except (BackendError, ModelError) as refusal:
        raise Refused(str(refusal)) from None


def _precision(backend: Backend) -> Precision:
    if isinstance(backend, RunnerBackend):
        return backend.precision()
    config = backend.config
    if config.dtype != "auto":
        return Precision(config.dtype, config.dtype, config.dtype)
    dtype = coarsest(*backend.capabilities().dtypes)  # its own executor may have chosen any
    return Precision("float32", dtype, dtype)

"""Decides whether an op or the graphs may serve: from the cache if it can, and else by trial."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from time import perf_counter
from typing import Any

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.op_table import OpClass, OpTable
from ferrule.backends.runner.self_check.ops import (
    REFERENCE,
    TRIALS,
    OpJudge,
    describe_error,
    tolerance,
)
from ferrule.backends.runner.self_check.rig import disagreement
from ferrule.backends.runner.self_check.verdicts import read_verdict, verdict_path, write_verdict
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import Device, HostArray
from ferrule.core.contract.graphs import GraphCapturer
from ferrule.core.contract.ops import Ops
from ferrule.core.errors import BackendError
from ferrule.core.plugins import Plugins

logger = logging.getLogger(__name__)

_LOGPROB_TOLERANCE = 0.01
"""Logprobs of made-up tokens are near -10, so this is about 0.2."""


class SelfCheck:
    def __init__(
        self,
        backend: RunnerBackend,
        plugins: Plugins,
        device: Device[Any],
        folder: Path,
        collectives: Collectives[Any] | None = None,
    ) -> None:
        self._backend, self._device, self._folder = backend, device, folder
        self._judge = OpJudge(backend, plugins, device, collectives)
        self._setting = f"{device.fingerprint()}; {backend.precision()}; {backend.settings}"
        self._setting += f"; widths {self._judge.widths}"
        self._failed: set[tuple[str, Hashable]] = set()
        self.counts: Counter[str] = Counter()
        self._seconds = 0.0
        self._is_writable = True

    def vet(self, op: OpClass, spec: Hashable, ops: Ops[Any]) -> str | None:
        """Why the op must not serve this spec, if so."""
        # A composite's parts have been tried. But they may be why the op before it failed.
        is_trusted = op.name == REFERENCE or (op.composite and (op.kind, spec) not in self._failed)
        if is_trusted or op.kind not in TRIALS:
            return None
        if reason := self._try(op, spec, ops):
            self._failed.add((op.kind, spec))
        return reason

    def _try(self, op: OpClass, spec: Hashable, ops: Ops[Any]) -> str | None:
        name = f"{op.name} {op.kind}"
        subject = f"{name} ({op.__qualname__}); {spec}; {self._setting}"
        path = verdict_path(self._folder, subject, op, type(self._device))
        if verdict := read_verdict(path):
            return self._count("cached", verdict.failure, path)
        try:
            built = op(spec, ops)  # which vets the ops that it is made of
            began = perf_counter()
            expected = self._judge.expected(op, spec)
            failure, is_lasting = self._attempt(lambda: self._judge.judge(built, ops, expected))
        except Exception as error:
            if not self._device.is_out_of_memory(error):
                raise
            logger.warning("there is no memory for the self-check of %s, so it is unchecked", name)
            return None
        self._seconds += perf_counter() - began
        is_kept = is_lasting and not op.composite  # its parts may be others at the next start
        return self._conclude(name, subject, failure, path if is_kept else None)

    def recall_graph_failure(self, ops: OpTable[Any], capturer: GraphCapturer) -> str | None:
        """Known before any is captured, so that no memory is set aside for them."""
        _, path = self._graph_subject(ops, capturer)
        verdict = read_verdict(path) if path else None
        return self._count("cached", verdict.failure, path) if verdict and verdict.failure else None

    def check_graphs(
        self, ops: OpTable[Any], capturer: GraphCapturer, serve: Callable[[bool], list[HostArray]]
    ) -> str | None:
        """`serve(replays)` runs the same padded steps either way."""
        subject, path = self._graph_subject(ops, capturer)
        if path and (verdict := read_verdict(path)):
            return self._count("cached", verdict.failure, path)
        is_pooling, began = self._backend.config.spec.pooling is not None, perf_counter()
        allowed = tolerance(ops.precision) if is_pooling else _LOGPROB_TOLERANCE
        # Graphs go first, or one that writes no KV would find the eager run's in its place.
        replayed: list[HostArray] = []
        failure, is_lasting = self._attempt(lambda: replayed.extend(serve(True)))
        if failure is None:
            failure = disagreement(replayed, serve(False), allowed)
        self._seconds += perf_counter() - began
        return self._conclude("the graphs", subject, failure, path if is_lasting else None)

    def describe(self) -> str:
        counts = self.counts
        return (
            f"{counts['tried']} tried in {self._seconds:.1f} s, {counts['cached']} known from "
            f"earlier starts, {counts['failed']} failed"
        )

    def _graph_subject(self, ops: OpTable[Any], capturer: GraphCapturer) -> tuple[str, Path | None]:
        """The ranks of a split model run the trial together, so none of them may skip it."""
        subject = f"graphs; {ops.describe()}; {dict(self._backend.config.spec.config)}; "
        subject += self._setting
        classes = type(capturer), type(self._device), type(self._backend), *ops.chosen
        return subject, None if ops.collectives else verdict_path(self._folder, subject, *classes)

    def _attempt(self, trial: Callable[[], str | None]) -> tuple[str | None, bool]:
        """The failure, and whether it lasts. An exception, as from a full disk, may not."""
        try:
            return trial(), True
        except Exception as error:
            if fault := self._device.fault():
                return fault, True
            if self._device.is_out_of_memory(error):
                raise
            logger.debug("a trial of the self-check raised", exc_info=True)
            return describe_error(error), False

    def _conclude(
        self, name: str, subject: str, failure: str | None, path: Path | None
    ) -> str | None:
        if path and not write_verdict(path, subject, failure):
            if self._is_writable:
                advice = "so it runs at every start; see FERRULE_CACHE_DIR"
                logger.warning("the self-check cannot write to %s, %s", self._folder, advice)
            self._is_writable, path = False, None
        if fault := self._device.fault():  # nothing more can run in this process
            advice = "; start again, and it will be left out" if path else ""
            raise BackendError(f"the self-check of {name} ended in a fault ({fault}){advice}")
        return self._count("tried", failure, path)

    def _count(self, source: str, failure: str | None, path: Path | None) -> str | None:
        self.counts.update([source, "failed" if failure else "passed"])
        kept = f"; delete {path} to try it again" if path else ""
        return failure and f"it failed the self-check: {failure}{kept}"

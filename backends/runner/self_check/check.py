"""Decides whether an op or the graphs may be used, from a cached result or by testing them."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ferrule.backends.runner.op_table import OpClass, OpTable
from ferrule.backends.runner.self_check.harness import describe_mismatch
from ferrule.backends.runner.self_check.ops import (
    TRIALS,
    OpChecker,
    describe_error,
    tolerance,
)
from ferrule.backends.runner.self_check.verdicts import read_verdict, verdict_path, write_verdict
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import Device, HostArray
from ferrule.core.contract.fused import PORTABLE_NAME
from ferrule.core.contract.graphs import GraphCapturer
from ferrule.core.contract.ops import Ops
from ferrule.core.errors import BackendError
from ferrule.core.plugins import Plugins

if TYPE_CHECKING:
    from ferrule.backends.runner.backend import RunnerBackend

logger = logging.getLogger(__name__)

_LOGPROB_TOLERANCE = 0.01
"""The relative error allowed in logprobs. Those of random tokens are near -10, so about 0.2."""


class SelfCheck:
    """Runs one engine's self-check, and keeps its verdicts in `folder`."""

    def __init__(
        self,
        backend: "RunnerBackend",
        plugins: Plugins,
        device: Device[Any],
        folder: Path,
        collectives: Collectives[Any] | None = None,
    ) -> None:
        self._backend, self._device, self._folder = backend, device, folder
        self._checker = OpChecker(backend, plugins, device, collectives)
        self._environment = f"{device.fingerprint()}; {backend.precision()}; {backend.settings}"
        self._environment += f"; widths {self._checker.widths}"
        self._failed: set[tuple[str, Hashable]] = set()
        self.counts: Counter[str] = Counter()
        self._seconds = 0.0
        self._is_writable = True

    def check_op(self, op: OpClass, spec: Hashable, ops: Ops[Any]) -> str | None:
        """Returns the reason that the op must not be used for this spec, or None if it may be."""
        # A composite's parts have been tried. But they may be why the op before it failed.
        is_trusted = op.name == PORTABLE_NAME or (
            op.composite and (op.kind, spec) not in self._failed
        )
        if is_trusted or op.kind not in TRIALS:
            return None
        if reason := self._try(op, spec, ops):
            self._failed.add((op.kind, spec))
        return reason

    def _try(self, op: OpClass, spec: Hashable, ops: Ops[Any]) -> str | None:
        name = f"{op.name} {op.kind}"
        subject = f"{name} ({op.__qualname__}); {spec}; {self._environment}"
        path = verdict_path(self._folder, subject, op, type(self._device))
        if verdict := read_verdict(path):
            return self._count("cached", verdict.failure, path)
        try:
            built = op(spec, ops)  # which checks the ops that it is made of
            began = perf_counter()
            expected = self._checker.expected(op, spec)
            failure, is_permanent = self._attempt(lambda: self._checker.check(built, ops, expected))
        except Exception as error:
            if not self._device.is_out_of_memory(error):
                raise
            logger.warning("there is no memory for the self-check of %s, so it is unchecked", name)
            return None
        self._seconds += perf_counter() - began
        is_cached = is_permanent and not op.composite  # its parts may be others at the next start
        return self._record(name, subject, failure, path if is_cached else None)

    def cached_graph_failure(self, ops: OpTable[Any], capturer: GraphCapturer) -> str | None:
        """Returns a graph failure from an earlier start, before memory is reserved for graphs."""
        _, path = self._graph_subject(ops, capturer)
        verdict = read_verdict(path) if path else None
        return self._count("cached", verdict.failure, path) if verdict and verdict.failure else None

    def check_graphs(
        self, ops: OpTable[Any], capturer: GraphCapturer, serve: Callable[[bool], list[HostArray]]
    ) -> str | None:
        """Compares graph replay with eager steps, and returns the failure, if any.

        `serve(replays)` must run the same padded steps either way.
        """
        subject, path = self._graph_subject(ops, capturer)
        if path and (verdict := read_verdict(path)):
            return self._count("cached", verdict.failure, path)
        is_pooling, began = self._backend.config.spec.pooling is not None, perf_counter()
        allowed = tolerance(ops.precision) if is_pooling else _LOGPROB_TOLERANCE
        # Graphs go first, or one that writes no KV would find the eager run's in its place.
        replayed: list[HostArray] = []
        failure, is_permanent = self._attempt(lambda: replayed.extend(serve(True)))
        if failure is None:
            failure = describe_mismatch(replayed, serve(False), allowed)
        self._seconds += perf_counter() - began
        return self._record("the graphs", subject, failure, path if is_permanent else None)

    def describe(self) -> str:
        counts = self.counts
        return (
            f"{counts['tried']} tried in {self._seconds:.1f} s, {counts['cached']} known from "
            f"earlier starts, {counts['failed']} failed"
        )

    def _graph_subject(self, ops: OpTable[Any], capturer: GraphCapturer) -> tuple[str, Path | None]:
        """Returns the description and the cache path of the graphs' verdict.

        There is no path under tensor parallelism, since all ranks must run the trial together.
        """
        subject = f"graphs; {ops.describe()}; {dict(self._backend.config.spec.config)}; "
        subject += self._environment
        classes = type(capturer), type(self._device), type(self._backend), *ops.chosen
        return subject, None if ops.collectives else verdict_path(self._folder, subject, *classes)

    def _attempt(self, trial: Callable[[], str | None]) -> tuple[str | None, bool]:
        """Runs one self-check test, and returns its failure and whether that is permanent.

        An exception is not taken as permanent, since it may come from a full disk, for example.
        """
        try:
            return trial(), True
        except Exception as error:
            if fault := self._device.fault():
                return fault, True
            if self._device.is_out_of_memory(error):
                raise
            logger.debug("a trial of the self-check raised", exc_info=True)
            return describe_error(error), False

    def _record(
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

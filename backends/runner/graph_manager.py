"""Decides at start-up which graphs a worker has, and captures them."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ferrule.backends.runner.buckets import edge_steps
from ferrule.backends.runner.fingerprint import engine_fingerprint
from ferrule.backends.runner.graph_cache import GraphCache
from ferrule.backends.runner.launcher import Capture
from ferrule.backends.runner.loaded_values import LoadedValues
from ferrule.backends.runner.op_graphs import no_capturer_error
from ferrule.backends.runner.op_table import OpClass, OpTable
from ferrule.backends.runner.rank_vote import RankVote
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import Device
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.model import Model
from ferrule.core.errors import BackendError, ConfigError

if TYPE_CHECKING:
    from ferrule.backends.runner.backend import RunnerBackend

logger = logging.getLogger(__name__)


class GraphManager:
    """Holds one worker's capturer and graph cache, and plans its buckets."""

    def __init__(
        self, backend: "RunnerBackend", device: Device[Any], has_decode_steps: bool
    ) -> None:
        self._backend, self._has_decode_steps = backend, has_decode_steps
        self._runs_eagerly, is_off = may_run_eagerly(backend), backend.config.enforce_eager
        self._uses_disk = backend.capabilities().caches_graphs and not is_off
        self.has_fixed_shapes = self._uses_disk or not self._runs_eagerly
        """Whether graphs are fingerprinted, and so need the same shapes at every start."""
        self.capturer = None if is_off else backend.create_capturer(device)
        """None if there are no graphs, or once they are turned off."""
        if not (self.capturer or self._runs_eagerly):
            raise no_capturer_error(backend)
        self._loaded = LoadedValues([])
        self._cache: GraphCache | None = None

    def why_unusable(self, op: OpClass) -> str | None:
        """Returns why an op can run neither in a graph nor outside one, or None."""
        if self._runs_eagerly or self._can_hold(op):
            return None
        return "it reads device memory, which a graph cannot, and there is no eager fallback"

    def disable_for_host_reads(self, ops: OpTable[Any]) -> None:
        if readers := [f"{op.name} {op.kind}" for op in ops.chosen if not self._can_hold(op)]:
            logger.warning("no graphs are captured: %s reads device memory", ", ".join(readers))
            self.capturer = None

    def disable_if(self, failure: str | None, ops: OpTable[Any]) -> None:
        """Turns graphs off if there is a `failure`, or if any other rank has no graphs.

        Tensor-parallel ranks must pad their steps alike, so all keep graphs or none does.
        """
        if RankVote(ops).any(failure is not None or self.capturer is None) and self.capturer:
            failure = failure or "another rank has none"
        if failure:
            logger.warning("no graph is replayed: %s", failure)
            self.capturer = None

    def buckets(self, settings: Settings) -> list[StepShape]:
        """Returns the buckets to capture, sorted."""
        buckets = set(self._backend.buckets(settings)) if self.capturer else set()
        return sorted(each for each in buckets if self._has_decode_steps or not each.decode_only)

    def check_coverage(self, settings: Settings) -> None:
        """Refuses buckets that leave out a step which the scheduler may plan."""
        buckets = self.buckets(settings)
        for step in edge_steps(settings, buckets, self._has_decode_steps):
            if self._backend.select(buckets, step) is None:
                raise self.no_bucket_error(step)

    def no_bucket_error(self, step: StepShape) -> BackendError:
        return BackendError(
            f"device {self._backend.name!r} has no eager fallback, and no bucket holds {step}. "
            "Its `buckets` must hold every step that its `step_limits` and the flags allow"
        )

    @contextmanager
    def loading_weights(self, model: Model[Any], ops: OpTable[Any]) -> Iterator[None]:
        """Notes what the model and its ops keep from the checkpoint, for the fingerprints."""
        self._loaded = LoadedValues([model, *ops.unadapted] if self._uses_disk else [])
        yield
        self._loaded.collect()

    @contextmanager
    def capturing(
        self,
        ops: OpTable[Any],
        parts: Sequence[object],
        settings: Settings,
        pool_sizes: Sequence[int],
    ) -> Iterator[Capture | None]:
        """Yields the function that makes each graph. `parts` is other code that shapes them."""
        if not (self.capturer and self.has_fixed_shapes):
            yield self.capturer.capture if self.capturer else None
            return
        code = [self.capturer, *parts, *self._loaded.classes]
        values = settings, pool_sizes, self._loaded.values
        fingerprint = engine_fingerprint(self._backend, ops, code, values)
        vote = RankVote(ops, None if self._runs_eagerly else self.capturer)
        self._cache = GraphCache(self.capturer, fingerprint, self._uses_disk, vote.any)
        if self._loaded.unhashable:
            self._cache.bypass(
                f"{self._loaded.unhashable} is set while weights load, so a graph may hold them. "
                "Return it among the params, or set it when the op or layer is built"
            )
        yield self._cache.capture
        self._cache.finish()

    def describe(self, buckets: Sequence[StepShape]) -> dict[str, str]:
        """Returns the lines for the start-up log, given the buckets that are replayed."""

        def sizes(decode_only: bool) -> str:
            tokens = {bucket.tokens for bucket in buckets if bucket.decode_only == decode_only}
            return ", ".join(map(str, sorted(tokens)))

        parts = [
            f"decode steps of {sizes(True)} sequences" if sizes(True) else "",
            f"prompt steps of {sizes(False)} tokens" if sizes(False) else "",
        ]
        cache = self._cache.describe() if self._cache else {}
        return {"graphs": "; ".join(filter(None, parts)) or "none", **cache}

    def _can_hold(self, op: OpClass) -> bool:
        return not (op.reads_device and self.capturer and not self.capturer.replays_host_reads)


def may_run_eagerly(backend: "RunnerBackend") -> bool:
    """Whether ops may run outside graphs. `--enforce-eager` overrides a lack of eager fallback."""
    claimed, is_forced = backend.capabilities(), backend.config.enforce_eager
    if not claimed.eager_ops and is_forced:
        raise ConfigError(f"--enforce-eager: device {backend.name!r} runs nothing outside a graph")
    if not claimed.eager_ops and claimed.eager_fallback:
        raise BackendError(f"device {backend.name!r} claims `eager_fallback` without `eager_ops`")
    return claimed.eager_fallback or is_forced

"""Watches the capturer of a backend that compiles ahead of time, and stands in for its cache."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, cast

from ferrule.conformance.check import Mismatch
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.graphs import Graph, GraphCapturer, GraphKey, StepFunction
from ferrule.core.contract.ops import OpT
from ferrule.core.tree import Tree


@dataclass(slots=True)
class CompilerLog:
    """What one start of an engine did with its graphs. The user's cache on disk takes no part."""

    stored: dict[str, bytes] = field(default_factory=dict)
    """The serialised graphs by fingerprint. Hand them to the next start, which loads them."""
    fingerprints: dict[GraphKey, str] = field(default_factory=dict)
    loaded: int = 0
    eager_calls: list[str] = field(default_factory=list)
    """The ops that were called outside a capture and a replay."""
    failure: Mismatch | None = None
    """Why a graph could not be stored or loaded, which a real start would only log."""
    _depth: int = 0

    @contextmanager
    def in_graph(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def note_call(self, op: Any) -> None:
        if not self._depth:
            self.eager_calls.append(f"{op.name} {op.kind}")


def with_compiler_log(backend_class: type[Backend], log: CompilerLog) -> type[Backend]:
    """Returns a subclass of a `RunnerBackend` whose capturer reports to `log`."""

    class Logged(backend_class):  # type: ignore[valid-type,misc]
        def create_capturer(self, device: Any) -> GraphCapturer | None:
            capturer, caches = super().create_capturer(device), self.capabilities().caches_graphs
            return None if capturer is None else _LoggingCapturer(capturer, log, caches)

    return Logged


class _LoggingCapturer(GraphCapturer):
    def __init__(self, capturer: GraphCapturer, log: CompilerLog, caches: bool) -> None:
        self._capturer, self._log, self._caches = capturer, log, caches
        self.replays_host_reads = capturer.replays_host_reads

    def estimate(self, keys: Sequence[GraphKey], step_bytes: int) -> int:
        return self._capturer.estimate(keys, step_bytes)

    def capture(
        self, key: GraphKey, function: StepFunction, params: Tree, state: Tree, inputs: Tree
    ) -> Graph:
        log, graph = self._log, None
        log.fingerprints[key] = key.fingerprint
        with log.in_graph():
            if (data := log.stored.get(key.fingerprint)) is not None:
                with self._noting_failure("`deserialize` to take what `serialize` gave"):
                    graph = self._capturer.deserialize(data, params, state, inputs)
                    log.loaded += 1
            if graph is None:
                graph = self._capturer.capture(key, function, params, state, inputs)
                with self._noting_failure("`serialize` to give bytes or None"):
                    if self._caches and (data := self._capturer.serialize(graph)) is not None:
                        log.stored[key.fingerprint] = bytes(memoryview(data))
        return _LoggingGraph(graph, log)

    def adapt(self, op: OpT) -> OpT:
        return cast(OpT, _LoggingOp(self._capturer.adapt(op), self._log))

    @contextmanager
    def _noting_failure(self, expected: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = "every start will compile this graph again"
            self._log.failure = Mismatch(expected, f"{type(error).__name__}: {error}", cause)


class _LoggingGraph(Graph):
    def __init__(self, graph: Graph, log: CompilerLog) -> None:
        self._graph, self._log = graph, log

    def run(self, params: Tree, state: Tree, inputs: Tree, live_rows: int) -> tuple[Tree, Tree]:
        with self._log.in_graph():
            return self._graph.run(params, state, inputs, live_rows)


class _LoggingOp:
    def __init__(self, op: Any, log: CompilerLog) -> None:
        self._op, self._log = op, log

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def __call__(self, *arguments: Tree, **keywords: Tree) -> Tree:
        self._log.note_call(self._op)
        return self._op(*arguments, **keywords)

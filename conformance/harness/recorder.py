"""Records the device and the graphs that a backend creates for the shared runner."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.check import case
from ferrule.conformance.compare import require_unchanged
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.device import Device
from ferrule.core.contract.graphs import Graph, GraphCapturer, GraphKey, StepFunction
from ferrule.core.contract.ops import OpT
from ferrule.core.tree import Tree


@dataclass(slots=True)
class Recorder:
    """A backend's device and captured graphs. Empty if the backend has its own executor."""

    device: Device[Any] | None = None
    captured: list[GraphKey] = field(default_factory=list)
    replays: Counter[GraphKey] = field(default_factory=Counter)
    held_outputs: dict[GraphKey, tuple[Tree, Tree]] | None = None
    """Each graph's last outputs and a host copy of them. None turns the tracking off."""

    def check_held_outputs(self, key: GraphKey, outputs: Tree) -> None:
        """Checks that the replay of `key` left the outputs of all other graphs unchanged."""
        if self.held_outputs is None or self.device is None:
            return
        for other, (arrays, copy) in self.held_outputs.items():
            if other != key:
                with case(f"{_name(other)}, after a replay of {_name(key)}"):
                    cause = "outputs lie in memory that graphs share; give each graph its own"
                    require_unchanged("output", self.device.download(arrays).wait(), copy, cause)
        self.held_outputs[key] = outputs, self.device.download(outputs).wait()


def _name(key: GraphKey) -> str:
    return f"the {key.function} graph of {key.rows} rows"


def with_recorder(backend_class: type[Backend], recorder: Recorder) -> type[Backend]:
    """Returns a subclass that reports to `recorder`, with no self-check to hide a broken op."""
    if not issubclass(backend_class, RunnerBackend):
        return backend_class

    class Recorded(backend_class):  # type: ignore[valid-type,misc]
        def create_device(self, rank: int) -> Device[Any]:
            device: Device[Any] = super().create_device(rank)
            recorder.device = device
            return device

        def self_checks(self) -> bool:
            return False

        def create_capturer(self, device: Any) -> GraphCapturer | None:
            capturer = super().create_capturer(device)
            return None if capturer is None else _RecordingCapturer(capturer, recorder)

    return Recorded


class _RecordingCapturer(GraphCapturer):
    def __init__(self, capturer: GraphCapturer, recorder: Recorder) -> None:
        self._capturer, self._recorder = capturer, recorder
        self.replays_host_reads = capturer.replays_host_reads

    def estimate(self, keys: Sequence[GraphKey], step_bytes: int) -> int:
        return self._capturer.estimate(keys, step_bytes)

    def capture(
        self, key: GraphKey, function: StepFunction, params: Tree, state: Tree, inputs: Tree
    ) -> Graph:
        self._recorder.captured.append(key)
        with case(f"capturing {_name(key)}"):
            graph = self._capturer.capture(key, function, params, state, inputs)
        return _RecordingGraph(graph, key, self._recorder)

    def adapt(self, op: OpT) -> OpT:
        return self._capturer.adapt(op)


class _RecordingGraph(Graph):
    def __init__(self, graph: Graph, key: GraphKey, recorder: Recorder) -> None:
        self._graph, self._key, self._recorder = graph, key, recorder

    def run(self, params: Tree, state: Tree, inputs: Tree, live_rows: int) -> tuple[Tree, Tree]:
        outputs, state = self._graph.run(params, state, inputs, live_rows)
        self._recorder.replays[self._key] += 1
        self._recorder.check_held_outputs(self._key, outputs)
        return outputs, state

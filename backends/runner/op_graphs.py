"""Calls single ops through graphs, to test them on a device that runs nothing outside one."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from ferrule.core.contract.device import Device
from ferrule.core.contract.graphs import Graph, GraphCapturer, GraphKey, StepFunction
from ferrule.core.contract.ops import OpT
from ferrule.core.contract.sampler import SlotState
from ferrule.core.errors import BackendError
from ferrule.core.tree import Tree, map_leaves

if TYPE_CHECKING:
    from ferrule.backends.runner.backend import RunnerBackend

_is_in_graph = ContextVar("is_in_graph", default=False)


def op_graphs(backend: "RunnerBackend", device: Device[Any]) -> GraphCapturer:
    """Returns a capturer whose `adapt` has each call of an op captured, and then run once."""
    if (capturer := backend.create_capturer(device)) is None:
        raise no_capturer_error(backend)
    return _GraphPerCall(capturer, device)


def no_capturer_error(backend: "RunnerBackend") -> BackendError:
    advice = "; --enforce-eager runs it without them" * backend.capabilities().eager_ops
    return BackendError(
        f"device {backend.name!r} has no eager fallback, so it needs graphs, "
        f"but its `create_capturer` gives None{advice}"
    )


class _GraphPerCall(GraphCapturer):
    def __init__(self, capturer: GraphCapturer, device: Device[Any]) -> None:
        self._capturer, self._device = capturer, device

    def estimate(self, keys: Sequence[GraphKey], step_bytes: int) -> int:
        return self._capturer.estimate(keys, step_bytes)

    def capture(
        self, key: GraphKey, function: StepFunction, params: Tree, state: Tree, inputs: Tree
    ) -> Graph:
        # A capture may run the function, and the sampler would then count each token twice.
        inputs = tuple(self.copy(each) if isinstance(each, SlotState) else each for each in inputs)
        return self._capturer.capture(key, function, params, state, inputs)

    def adapt(self, op: OpT) -> OpT:
        return cast(OpT, _OpInGraph(self._capturer.adapt(op), self))

    def copy(self, state: Tree) -> Tree:
        on_host = self._device.download(state).wait()
        return map_leaves(lambda array: self._device.store(array, array.dtype.name), on_host)


class _OpInGraph:
    """An op whose arguments, state among them, are the inputs of a new graph at each call."""

    def __init__(self, op: Any, capturer: _GraphPerCall) -> None:
        self._op, self._capturer = op, capturer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def __call__(self, *arguments: Tree) -> Tree:
        if _is_in_graph.get():  # it is a part of another op
            return self._op(*arguments)

        def function(params: None, state: None, inputs: Tree) -> tuple[Tree, None]:
            return self._op(*inputs), None

        captured = list(arguments)
        if getattr(self._op, "keeps_state", False):  # a capture may advance the states too
            captured[-2] = self._capturer.copy(arguments[-2])
        key, entered = GraphKey(self._op.kind, rows=2**31 - 1), _is_in_graph.set(True)
        try:
            graph = self._capturer.capture(key, function, None, None, tuple(captured))
            return graph.run(None, None, arguments, key.rows)[0]  # no row is padding
        finally:
            _is_in_graph.reset(entered)

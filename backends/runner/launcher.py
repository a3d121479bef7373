"""Dispatches each step function to its captured graph, or runs it eagerly."""

from collections.abc import Callable
from typing import TypeVar

from ferrule.core.contract.graphs import Graph, GraphKey, StepFunction, StepShape
from ferrule.core.errors import BackendError
from ferrule.core.tree import Tree

Outputs = TypeVar("Outputs")
Capture = Callable[[GraphKey, StepFunction, Tree, Tree, Tree], Graph]


def body_key(shape: StepShape) -> GraphKey:
    return GraphKey("body", shape.tokens, shape)


class Launcher:
    """Runs step functions. It owns the params, the KV cache and the graphs captured over them."""

    def __init__(self, params: Tree, runs_eagerly: bool) -> None:
        self._params, self._runs_eagerly = params, runs_eagerly
        self.kv: tuple[Tree, ...] = ()
        self._graphs: dict[GraphKey | None, Graph] = {}
        self.capture: Capture | None = None
        """Makes the graph of a function that has none yet. It is set only during capture."""
        self.replays = True

    def run(
        self,
        key: GraphKey | None,
        function: Callable[[Tree, Tree, Tree], tuple[Outputs, Tree]],
        state: Tree,
        inputs: Tree,
        live_rows: int,
    ) -> tuple[Outputs, Tree]:
        """Replays the graph for `key`, or calls `function` if there is no such graph or no key."""
        graph = self._graphs.get(key) if self.replays else None
        if graph is None:
            if key is None or self.capture is None:
                if not self._runs_eagerly:
                    raise BackendError(f"there is no graph for {key}, and no eager fallback")
                return function(self._params, state, inputs)
            graph = self._graphs[key] = self.capture(key, function, self._params, state, inputs)
        return graph.run(self._params, state, inputs, live_rows)

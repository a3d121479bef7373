"""Dispatches each step function to its captured graph, or runs it eagerly."""

from collections.abc import Callable
from typing import TypeVar

from ferrule.core.contract.graphs import Graph, GraphCapturer, GraphKey, StepShape
from ferrule.core.tree import Tree

Outputs = TypeVar("Outputs")


def body_key(shape: StepShape) -> GraphKey:
    return GraphKey("body", shape.tokens, shape)


class Launcher:
    """Runs step functions. It owns the params, the KV cache and the graphs captured over them."""

    def __init__(self, params: Tree) -> None:
        self._params = params
        self.kv: tuple[Tree, ...] = ()
        self._graphs: dict[GraphKey | None, Graph] = {}
        self.capturer: GraphCapturer | None = None
        """The capturer for functions that have no graph yet. It is set only during capture."""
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
            if key is None or self.capturer is None:
                return function(self._params, state, inputs)
            graph = self.capturer.capture(key, function, self._params, state, inputs)
            self._graphs[key] = graph
        return graph.run(self._params, state, inputs, live_rows)

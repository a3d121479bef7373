"""Runs a step function from its graph if it has one, and eagerly if not."""

from collections.abc import Callable
from typing import TypeVar

from ferrule.core.contract.graphs import Graph, GraphCapturer, GraphKey, StepShape
from ferrule.core.tree import Tree

Outputs = TypeVar("Outputs")


def body_key(shape: StepShape) -> GraphKey:
    return GraphKey("body", shape.tokens, shape)


class Launcher:
    """Owns the params, the KV and the graphs that were captured over them."""

    def __init__(self, params: Tree) -> None:
        self._params = params
        self.kv: tuple[Tree, ...] = ()
        self._graphs: dict[GraphKey | None, Graph] = {}
        self.capturer: GraphCapturer | None = None
        """While this is set, a function that has no graph yet is captured before it runs."""
        self.replays = True

    def run(
        self,
        key: GraphKey | None,
        function: Callable[[Tree, Tree, Tree], tuple[Outputs, Tree]],
        state: Tree,
        inputs: Tree,
        live_rows: int,
    ) -> tuple[Outputs, Tree]:
        """With no `key`, always eagerly."""
        graph = self._graphs.get(key) if self.replays else None
        if graph is None:
            if key is None or self.capturer is None:
                return function(self._params, state, inputs)
            graph = self.capturer.capture(key, function, self._params, state, inputs)
            self._graphs[key] = graph
        return graph.run(self._params, state, inputs, live_rows)

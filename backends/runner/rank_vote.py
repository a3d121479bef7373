"""Lets tensor-parallel ranks agree on a choice at start-up, through their own all-reduce."""

from typing import Any

import numpy as np

from ferrule.core.collective_tracker import collective_tracker
from ferrule.core.contract.collective_ops import AllReduce
from ferrule.core.contract.graphs import Graph, GraphCapturer, GraphKey
from ferrule.core.contract.ops import Ops
from ferrule.core.tree import Tree


class RankVote:
    """Sums a flag over the ranks: in a graph if there is a `capturer`, and else eagerly."""

    def __init__(self, ops: Ops[Any], capturer: GraphCapturer | None = None) -> None:
        self._ops, self._capturer = ops, capturer
        self._graph: Graph | None = None

    def any(self, flag: bool) -> bool:
        """Whether `flag` is true on any rank. Every rank must call it at the same point."""
        ops = self._ops
        if ops.collectives is None:
            return flag
        vote = ops.device.store(np.array([[flag]], np.float32), ops.precision.activations)
        with collective_tracker:
            if self._capturer is None:
                total = ops.collectives.all_reduce(vote)
            else:
                self._graph = self._graph or self._capture(self._capturer, vote)
                total, _ = self._graph.run(None, None, (vote,), 1)
        return bool(ops.device.download(total).wait().any())

    def _capture(self, capturer: GraphCapturer, vote: Any) -> Graph:
        all_reduce: AllReduce[Any] = self._ops.get(AllReduce)

        def function(params: None, state: None, inputs: Tree) -> tuple[Tree, None]:
            return all_reduce(*inputs), None

        return capturer.capture(GraphKey("vote", 1), function, None, None, (vote,))

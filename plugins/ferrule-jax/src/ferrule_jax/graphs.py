"""Graphs as XLA executables, which are compiled ahead of time and never retrace."""

from collections.abc import Sequence

import jax

from ferrule.backends.sdk import Graph, GraphCapturer, GraphKey, StepFunction, Tree


class XlaGraph(Graph):
    """One compiled executable."""

    def __init__(self, executable: jax.stages.Compiled) -> None:
        self.executable = executable

    def run(self, params: Tree, state: Tree, inputs: Tree, live_rows: int) -> tuple[Tree, Tree]:
        outputs, state = self.executable(params, state, inputs)
        return outputs, state


class XlaCompiler(GraphCapturer):
    """Captures a graph by lowering and compiling its function, with the state donated."""

    def estimate(self, keys: Sequence[GraphKey], step_bytes: int) -> int:
        return 0  # an executable takes its temporaries for each run and keeps no arrays

    def capture(
        self, key: GraphKey, function: StepFunction, params: Tree, state: Tree, inputs: Tree
    ) -> Graph:
        # Donating the state lets XLA update the KV cache in place. Lowering reads only shapes.
        lowered = jax.jit(function, donate_argnums=1).lower(params, state, inputs)
        return XlaGraph(lowered.compile())

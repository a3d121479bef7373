"""Graphs as XLA executables, which are compiled ahead of time and kept on disk."""

import os
import pickle
import re
from collections.abc import Sequence
from typing import Any

import jax
import jaxlib.version
from jax.experimental.serialize_executable import deserialize_and_load, serialize
from jaxlib.xla_client import get_topology_for_devices

from ferrule.backends.sdk import Graph, GraphCapturer, GraphKey, StepFunction, Tree


def describe_compiler(device: Any) -> str:
    """Lists what an executable depends on outside Ferrule. A CPU's topology has its features."""
    versions = jax.__version__, jaxlib.version.__version__, device.client.platform_version
    config = {k: v for k, v in jax.config.values.items() if not re.search("_log_|logging|cache", k)}
    flags = os.getenv("XLA_FLAGS"), os.getenv("LIBTPU_INIT_ARGS"), sorted(config.items())
    return repr((get_topology_for_devices([device]).fingerprint(), versions, flags))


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
        return step_bytes  # for attention's temporaries; an executable keeps no arrays

    def capture(
        self, key: GraphKey, function: StepFunction, params: Tree, state: Tree, inputs: Tree
    ) -> Graph:
        # Donating the state lets XLA update the KV cache in place. Lowering reads only shapes.
        lowered = jax.jit(function, donate_argnums=1).lower(params, state, inputs)
        return XlaGraph(lowered.compile())

    def serialize(self, graph: Graph) -> bytes:
        assert isinstance(graph, XlaGraph)
        return pickle.dumps(serialize(graph.executable))

    def deserialize(self, data: bytes, params: Tree, state: Tree, inputs: Tree) -> Graph:
        # Unpickling runs code. Ferrule reads only files that no other user could have written.
        (code, *trees), device = pickle.loads(data), jax.tree.leaves(inputs)[0].device
        return XlaGraph(deserialize_and_load(code, trees[0], trees[1], device.client, [device]))

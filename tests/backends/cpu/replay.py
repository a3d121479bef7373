"""Runs an op from a CPU graph."""

import torch

from ferrule.backends import sdk
from ferrule.backends.cpu.graphs import CpuCapturer


def replay(device, function, inputs, live_rows):
    """Captures `function(*inputs)`, which must change no state, and then replays it once."""
    capturer = CpuCapturer(device)
    graph = capturer.capture(None, lambda _, state, x: (function(*x), state), None, None, inputs)
    return sdk.map_leaves(torch.clone, graph.run(None, None, inputs, live_rows)[0])

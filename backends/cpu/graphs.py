"""Graphs as recorded kernel calls. Replaying a run of them is one native call."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ferrule.backends.cpu.arena import Arena
from ferrule.backends.cpu.device import CpuDevice, Native, Recording, host_view, matrix, mirror
from ferrule.backends.sdk import (
    BackendError,
    Graph,
    GraphCapturer,
    GraphKey,
    OpT,
    StepFunction,
    Tree,
    leaves,
    map_leaves,
)
from ferrule.backends.sdk_torch import to_numpy


@dataclass(frozen=True, slots=True)
class _PythonStep:
    """Calls an op again, and copies its results to where the recorded kernels look for them."""

    op: Callable[..., Tree]
    arguments: tuple[Tree, ...]
    buffers: list[Tensor | None]
    """None for a result that is state, which the op changes in place."""

    def run(self) -> None:
        for buffer, result in zip(self.buffers, leaves(self.op(*self.arguments)), strict=True):
            if buffer is not None:
                np.copyto(to_numpy(buffer), to_numpy(result))


class _PythonOp:
    """Stands in for an op that is not native. A recording is split at each of its calls."""

    def __init__(self, op: Any, device: CpuDevice) -> None:
        self._op = op
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._op, name)

    def __call__(self, *arguments: Tree) -> Tree:
        recording = self._device.recording
        with self._device.recording_into(None):  # native ops that it calls are its own business
            results = self._op(*arguments)
        if recording is None:
            # Its strides are its own choice, and native ops need dense rows.
            return map_leaves(_with_dense_rows, results)

        arena = recording.arena
        buffers: list[Tensor | None] = []
        state = {id(leaf) for leaf in leaves(arguments) if not arena.owns(leaf)}

        def into_buffer(result: Tensor) -> Tensor:
            if id(result) in state:
                buffers.append(None)
                return result
            buffer = arena.empty(tuple(result.shape), result.dtype).copy_(result)
            buffers.append(arena.alias(buffer))
            return buffer

        results = map_leaves(into_buffer, results)
        recording.steps.append(_PythonStep(self._op, map_leaves(arena.alias, arguments), buffers))
        return results


def _with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if tensor.ndim <= 2 else tensor


class CpuGraph(Graph):
    def __init__(
        self, device: CpuDevice, recording: Recording, inputs: Tree, outputs: Tree
    ) -> None:
        self._library = device.library
        self._kept_alive = recording.arena, recording.tensors
        self._inputs = [host_view(leaf) for leaf in leaves(inputs)]
        self._outputs = outputs
        self._steps: list[bytes | _PythonStep] = []
        for is_native, group in groupby(recording.steps, lambda step: isinstance(step, bytes)):
            steps = list(group)
            self._steps += [b"".join(steps)] if is_native else steps

    def run(self, params: Tree, state: Tree, inputs: Tree, live_rows: int) -> tuple[Tree, Tree]:
        for buffer, leaf in zip(self._inputs, leaves(inputs), strict=True):
            buffer[...] = host_view(leaf)
        for step in self._steps:
            if isinstance(step, bytes):
                self._library.run(step, live_rows)
            else:
                step.run()
        return self._outputs, state


class CpuCapturer(GraphCapturer):
    """All graphs share one arena for intermediates, so inputs and outputs get buffers apart."""

    replays_host_reads = True

    def __init__(self, device: CpuDevice) -> None:
        self._device = device
        self._arena = Arena()
        self.has_python_ops = False

    def estimate(self, keys: Sequence[GraphKey], step_bytes: int) -> int:
        return step_bytes

    def adapt(self, op: OpT) -> OpT:
        if isinstance(op, Native) or op.composite:
            return op
        self.has_python_ops = True
        return cast(OpT, _PythonOp(op, self._device))

    def capture(
        self, key: GraphKey, function: StepFunction, params: Tree, state: Tree, inputs: Tree
    ) -> Graph:
        recording = Recording(self._arena)
        inputs = map_leaves(lambda leaf: mirror(host_view(leaf).copy()), inputs)
        with self._device.recording_into(recording):
            outputs, new_state = function(params, state, inputs)
            outputs = map_leaves(self._copy_out, outputs)
        if any(new is not old for new, old in zip(leaves(new_state), leaves(state), strict=True)):
            raise BackendError("an op returned a copy of its state; it must change it in place")
        return CpuGraph(self._device, recording, inputs, outputs)

    def _copy_out(self, output: Tensor) -> Tensor:
        kept = torch.empty(output.shape, dtype=output.dtype)
        rows = (tensor if tensor.ndim == 2 else tensor[None] for tensor in (kept, output))
        self._device.launch("take_rows", *(word for row in rows for word in matrix(row)), None)
        return mirror(to_numpy(kept))

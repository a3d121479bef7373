"""Host memory and the native threads. Tensors here are only handles: torch computes nothing."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from typing import Any, TypeVar

import torch
from torch import Tensor

from ferrule.backends.cpu.arena import Arena, WeightArena, map_pool
from ferrule.backends.cpu.library import Library
from ferrule.backends.cpu.peaks import measure_peaks
from ferrule.backends.sdk import Download, DType, HostArray, Op, Peaks, Precision, Tree, map_leaves
from ferrule.backends.sdk_torch import TorchDevice, to_numpy, to_tensor, torch_dtype

SpecT = TypeVar("SpecT", bound=Hashable)


@dataclass(slots=True)
class Recording:
    """Encoded kernel calls, with whatever the capturer puts between them."""

    arena: Arena
    steps: list[Any] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    """All that the calls point to, kept alive for as long as they may be replayed."""


def mirror(array: HostArray) -> Tensor:
    """A tensor over `array` that remembers it. Each call into torch costs a step dearly."""
    tensor = to_tensor(array)
    vars(tensor)["mirrored"] = array
    return tensor


def host_view(tensor: Tensor) -> HostArray:
    array: HostArray | None = getattr(tensor, "mirrored", None)
    return to_numpy(tensor) if array is None else array


@dataclass(slots=True)
class _Copied(Download):
    tree: Tree

    def wait(self) -> Tree:
        return self.tree


class CpuDevice(TorchDevice):
    def __init__(self, library: Library) -> None:
        super().__init__("cpu")
        self.library = library
        self.recording: Recording | None = None
        self._weights = WeightArena()
        self._eager_arena = Arena()
        self._uploaded: list[tuple[Tensor, HostArray]] = []

    def describe(self) -> str:
        return f"native {self.library.instruction_set} kernels, {self.library.threads} threads"

    def store(self, array: HostArray, dtype: DType) -> Tensor:
        tensor = self.zeros(array.shape, dtype)
        to_numpy(tensor)[...] = array  # torch would wake its own threads, which then spin
        return tensor

    def pool_zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        """For KV. All but its start is on huge pages, so a short run still takes little memory."""
        num_bytes = prod(shape) * torch_dtype(dtype).itemsize
        return self.adopt(map_pool(num_bytes)).view(torch_dtype(dtype)).view(shape)

    def upload(self, tree: Tree) -> Tree:
        """Into the last upload's tensors where they fit, as they do from one decode to the next."""
        spare, self._uploaded = iter(self._uploaded), []

        def place(array: HostArray) -> Tensor:
            tensor, buffer = next(spare, (None, array))
            if tensor is not None and buffer.shape == array.shape and buffer.dtype is array.dtype:
                buffer[...] = array
            else:
                buffer = array.copy()
                tensor = mirror(buffer)
            self._uploaded.append((tensor, buffer))
            return tensor

        return map_leaves(place, tree)

    def download(self, tree: Tree) -> Download:
        return _Copied(map_leaves(lambda tensor: host_view(tensor).copy(), tree))

    def weight_bytes(self, num_bytes: int) -> Tensor:
        """Zeros for a packed matrix."""
        return self.adopt(self._weights.zeros(num_bytes))

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """For an op's result."""
        return (self.recording.arena if self.recording else self._eager_arena).empty(shape, dtype)

    def launch(self, kernel: str, *arguments: Tensor | int | float | None) -> None:
        """A tensor is passed as its address, so it must be contiguous or come through `matrix`."""
        words = tuple(
            value.data_ptr() if isinstance(value, Tensor) else 0 if value is None else value
            for value in arguments
        )
        call = self.library.encode(kernel, words)
        if self.recording is None:
            self.library.run(call)
            return
        self.recording.steps.append(call)
        self.recording.tensors += [
            value
            for value in arguments
            if isinstance(value, Tensor) and not self.recording.arena.owns(value)
        ]
        # With no live row it costs nothing, and leaves valid token ids for an op in Python.
        self.library.run(call, live_rows=0)

    @contextmanager
    def recording_into(self, recording: Recording | None) -> Iterator[None]:
        previous, self.recording = self.recording, recording
        try:
            yield
        finally:
            self.recording = previous

    def measure_peaks(self, precision: Precision, working_set_bytes: int) -> Peaks:
        return measure_peaks(self.library, working_set_bytes)

    def close(self) -> None:
        self.library.close()
        self._weights, self._eager_arena = WeightArena(), Arena()
        self._uploaded = []


class Native(Op[SpecT, Tensor]):
    """Marks an op whose calls do nothing but `device.empty` and `device.launch`."""

    name = "native"
    device: CpuDevice


def matrix(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    """The arguments for a kernel's `Matrix`."""
    (rows, columns), (row_stride, column_stride) = tensor.shape, tensor.stride()
    if tensor.itemsize != 4 or (column_stride != 1 and columns > 1):
        found = f"{tensor.dtype} with strides {tensor.stride()}"
        raise ValueError(f"native ops need dense rows of 4-byte values, and got {found}")
    return tensor, rows, columns, row_stride

"""A complete `Device` for any library that follows the array API standard."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from timeit import repeat

import numpy as np

from ferrule.backends.host_memory import HeldBytes, map_zeros
from ferrule.core.contract.arrays import Array, ArrayRuntime
from ferrule.core.contract.device import (
    Device,
    Download,
    DType,
    HostArray,
    MemoryReading,
    Peaks,
    Precision,
    numpy_type,
)
from ferrule.core.tree import Tree, map_leaves


@dataclass(frozen=True, slots=True)
class _DeferredDownload(Download):
    snapshots: Tree
    to_host: Callable[[Array], HostArray]

    def wait(self) -> Tree:
        return map_leaves(self.to_host, self.snapshots)


class ArrayDevice(Device[Array]):
    """A `Device` whose arrays are those of an `ArrayRuntime`, in host memory.

    The default `memory` counts only the arrays from `store` and `zeros`. Override it if the library
    replaces them with updated ones, or if the device has its own memory.
    """

    shares_host_memory = True

    def __init__(self, runtime: ArrayRuntime, description: str) -> None:
        self.runtime = runtime
        self._description = description
        self._held_bytes = HeldBytes()

    def array_runtime(self) -> ArrayRuntime:
        return self.runtime

    def describe(self) -> str:
        return self._description

    def to_device(self, array: HostArray) -> Array:
        """Returns a host array's values on the device. The two may share memory."""
        return self.runtime.xp.asarray(array, device=self.runtime.device)

    def snapshot(self, array: Array) -> Array:
        """Returns a copy that later work leaves alone, for `to_host`. It need not wait."""
        return self.runtime.xp.asarray(array, copy=True)

    def to_host(self, array: Array) -> HostArray:
        """Waits for an array, and returns its values on the host. The two may share memory."""
        return np.asarray(array)

    def store(self, array: HostArray, dtype: DType) -> Array:
        return self._hold(array.astype(numpy_type(dtype), order="C"))

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Array:
        element = numpy_type(dtype)
        return self._hold(map_zeros(prod(shape) * element.itemsize).view(element).reshape(shape))

    def upload(self, tree: Tree) -> Tree:
        return map_leaves(self.to_device, tree)

    def download(self, tree: Tree) -> Download:
        return _DeferredDownload(map_leaves(self.snapshot, tree), self.to_host)

    def memory(self) -> MemoryReading:
        return self._held_bytes.reading()

    def measure_peaks(self, precision: Precision, working_set_bytes: int) -> Peaks:
        """Measures the rates that the library's matmul reaches with one row and with many."""
        dtype, linear = precision.activations, self.runtime.compile(self.runtime.linear)
        side = 1024 if self.shares_host_memory else 8192
        rows = max(side, working_set_bytes // (side * numpy_type(dtype).itemsize))
        tall, square, row = (
            self.store(np.broadcast_to(np.float32(1 / side), (count, side)), dtype)
            for count in (rows, side, 1)
        )

        def seconds(work: Callable[[], Array]) -> float:
            return min(repeat(lambda: self.to_host(work()[:1, :1]), number=1))

        return Peaks(
            rows * side * numpy_type(dtype).itemsize / seconds(lambda: linear(row, tall)),
            2 * side**3 / seconds(lambda: linear(square, square)),
        )

    def _hold(self, array: HostArray) -> Array:
        """Moves an array to the device, and counts it as held for as long as it lives."""
        held = self.to_device(array)
        self._held_bytes.track(held, array.nbytes)
        return held

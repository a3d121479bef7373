"""The CUDA `Device`. Its copies are asynchronous, through pinned staging buffers."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor

from ferrule.backends.cuda.runtime import Event, Runtime
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.sdk import (
    Download,
    DType,
    HostArray,
    MemoryReading,
    Tree,
    leaves,
    map_leaves,
    pad,
)
from ferrule.backends.sdk_torch import TorchDevice, to_numpy, to_tensor, torch_dtype

_ALIGNMENT = 16
"""The alignment of uploaded arrays. Triton recompiles a kernel for a less aligned pointer."""
_UPLOAD_TYPES = {np.dtype(np.int32): torch.int32, np.dtype(np.float32): torch.float32}
_MAX_UPLOADED_PADDING = 4096
"""The size up to which uploading an array's padding costs less than starting a second copy."""


def aligned_offsets(arrays: Sequence[Tensor | HostArray]) -> list[int]:
    """Returns each array's offset when they share one buffer of bytes, and then the total size."""
    return [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]


class _PartlyFilledArray(np.ndarray[Any, Any]):
    """An array of which `upload` copies only the first `filled` values."""

    filled: int


def pad_uninitialized(values: HostArray, size: int) -> HostArray:
    """Pads flat `values` to `size` with padding that is not uploaded, and must not be read."""
    if size <= _MAX_UPLOADED_PADDING:
        return pad(values, max(size, 1))
    array = np.empty(size, values.dtype).view(_PartlyFilledArray)
    array[: len(values)], array.filled = values, len(values)
    return array


def _filled_part(array: HostArray) -> HostArray:
    return np.asarray(array)[: array.filled] if isinstance(array, _PartlyFilledArray) else array


class _StagingPool:
    """A pool of pinned buffers. One is reused only after its last copy has finished."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._released: list[tuple[Tensor, Event]] = []

    def acquire(self, num_bytes: int, min_bytes: int) -> Tensor:
        """Returns a free buffer. Pinning is slow, so a new one is sized for later steps too."""
        for index, (buffer, last_copy) in enumerate(self._released):
            if len(buffer) >= num_bytes and last_copy.query():
                return self._released.pop(index)[0]
        return self._runtime.pinned(max(min_bytes, 1 << (num_bytes - 1).bit_length()))

    def release(self, buffer: Tensor, last_copy: Event) -> None:
        self._released.append((buffer, last_copy))


class _CudaDownload(Download):
    """A device-to-host copy on the side stream, into a pinned buffer."""

    def __init__(self, runtime: Runtime, staging: _StagingPool, tree: Tree) -> None:
        # A snapshot on the main stream: a later replay may overwrite `tree` before the copy runs.
        self._snapshot = snapshot = torch.cat(
            [leaf.contiguous().view(-1).view(torch.uint8) for leaf in leaves(tree)]
        )
        self._layout = map_leaves(lambda leaf: leaf.new_empty(leaf.shape, device="cpu"), tree)
        self._staging = staging
        self._buffer: Tensor | None = staging.acquire(len(snapshot), min_bytes=2**14)
        self._copied = runtime.copy_out(self._buffer[: len(snapshot)], snapshot)

    def wait(self) -> Tree:
        arrays = map_leaves(to_numpy, self._layout)
        if self._buffer is not None:
            self._copied.synchronize()
            rest = self._buffer.numpy()
            for array in leaves(arrays):
                array.reshape(-1).view(np.uint8)[:], rest = np.split(rest, [array.nbytes])
            self._staging.release(self._buffer, self._copied)
            self._buffer = None
        return arrays


class CudaDevice(TorchDevice):
    """One GPU, real or emulated: a step makes one pinned upload, and downloads on a side stream."""

    def __init__(
        self, runtime: Runtime, tiles: dict[str, Tiles] | None = None, dependent_launch: bool = True
    ) -> None:
        super().__init__(runtime.torch_device)
        self.tiles = tiles or {}
        self.dependent_launch = dependent_launch and runtime.chip.architecture >= 90
        self.shares_host_memory = False
        self.runtime = runtime
        self._staging = _StagingPool(runtime)

    def describe(self) -> str:
        return self.runtime.chip.description

    def fingerprint(self) -> str:
        libraries = f"Triton {triton.__version__}, {self.runtime.library_versions}"
        choices = self.dependent_launch, sorted(self.tiles.items())
        return f"{super().fingerprint()}, {libraries}; {choices}"

    def store(self, array: HostArray, dtype: DType) -> Tensor:
        # A blocking copy to the GPU would convert on the host, which is many times slower.
        return self.zeros(array.shape, dtype).copy_(to_tensor(array).to(self.torch_device))

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        return self.runtime.zeros(shape, torch_dtype(dtype))

    def upload(self, tree: Tree) -> Tree:
        arrays = leaves(tree)
        # Partly filled arrays go last, so that the first of them travels in one copy with the rest.
        order = sorted(range(len(arrays)), key=lambda i: isinstance(arrays[i], _PartlyFilledArray))
        ordered = [arrays[index] for index in order]
        sent = list(map(_filled_part, ordered))
        sources, targets = aligned_offsets(sent), aligned_offsets(ordered)
        buffer = self._staging.acquire(sources[-1], min_bytes=2**20)
        staged = buffer.numpy()
        for array, offset in zip(sent, sources, strict=False):
            staged[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        on_device = self.runtime.empty((targets[-1],), torch.uint8)
        cuts = [
            i + 1 for i, array in enumerate(ordered[:-1]) if isinstance(array, _PartlyFilledArray)
        ]
        for first, end in pairwise([0, *cuts, len(ordered)]):
            piece = buffer[sources[first] : sources[end]]
            copied = self.runtime.copy_in(on_device.narrow(0, targets[first], len(piece)), piece)
        self._staging.release(buffer, copied)

        typed = {key: on_device.view(to) for key, to in _UPLOAD_TYPES.items()}
        offsets = (target for _, target in sorted(zip(order, targets, strict=False)))

        def view(array: HostArray) -> Tensor:
            start = next(offsets) // 4
            flat = typed[array.dtype][start : start + array.size]
            return flat if array.ndim == 1 else flat.view(array.shape)

        return map_leaves(view, tree)

    def download(self, tree: Tree) -> Download:
        return _CudaDownload(self.runtime, self._staging, tree)

    def memory(self) -> MemoryReading:
        return self.runtime.memory()

    def count_compilations(self) -> int:
        return len(self.runtime.variants)

    def is_out_of_memory(self, error: Exception) -> bool:
        # The driver and cuBLAS allocate for themselves, and fail with plain runtime errors.
        messages = "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
        return super().is_out_of_memory(error) or any(message in str(error) for message in messages)

    def fault(self) -> str | None:
        return self.runtime.fault()

    def close(self) -> None:
        self._staging = _StagingPool(self.runtime)
        self.runtime.close()

"""Copies that never make the host wait: one pinned upload a step, downloads on a side stream."""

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
"""Triton compiles a kernel anew for a pointer that is not aligned to this."""
_UPLOAD_TYPES = {np.dtype(np.int32): torch.int32, np.dtype(np.float32): torch.float32}
_CHEAPER_THAN_A_COPY = 4096
"""Values of padding that cost less to upload than a second copy costs to start."""


def aligned_offsets(arrays: Sequence[Tensor | HostArray]) -> list[int]:
    """Where each array starts when they share a buffer of bytes, and last where the buffer ends."""
    return [0, *accumulate(array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays)]


class _PartlyFilled(np.ndarray[Any, Any]):
    filled: int


def pad_lazily(values: HostArray, size: int) -> HostArray:
    """A flat input of a fixed `size`, for a kernel that reads only `values`. Only they go up."""
    if size <= _CHEAPER_THAN_A_COPY:
        return pad(values, max(size, 1))
    array = np.empty(size, values.dtype).view(_PartlyFilled)
    array[: len(values)], array.filled = values, len(values)
    return array


def _filled(array: HostArray) -> HostArray:
    return np.asarray(array)[: array.filled] if isinstance(array, _PartlyFilled) else array


class _Staging:
    """Pinned buffers. One is lent again only after the copy that it served is done."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._returned: list[tuple[Tensor, Event]] = []

    def take(self, num_bytes: int, smallest: int) -> Tensor:
        """Pinning is slow, so a new buffer is large enough to serve later steps too."""
        for index, (buffer, last_copy) in enumerate(self._returned):
            if len(buffer) >= num_bytes and last_copy.query():
                return self._returned.pop(index)[0]
        return self._runtime.pinned(max(smallest, 1 << (num_bytes - 1).bit_length()))

    def give_back(self, buffer: Tensor, last_copy: Event) -> None:
        self._returned.append((buffer, last_copy))


class _CudaDownload(Download):
    def __init__(self, runtime: Runtime, staging: _Staging, tree: Tree) -> None:
        # A snapshot on the main stream: a later replay may overwrite `tree` before the copy runs.
        self._snapshot = snapshot = torch.cat(
            [leaf.contiguous().view(-1).view(torch.uint8) for leaf in leaves(tree)]
        )
        self._layout = map_leaves(lambda leaf: leaf.new_empty(leaf.shape, device="cpu"), tree)
        self._staging = staging
        self._buffer: Tensor | None = staging.take(len(snapshot), smallest=2**14)
        self._copied = runtime.copy_out(self._buffer[: len(snapshot)], snapshot)

    def wait(self) -> Tree:
        arrays = map_leaves(to_numpy, self._layout)
        if self._buffer is not None:
            self._copied.synchronize()
            rest = self._buffer.numpy()
            for array in leaves(arrays):
                array.reshape(-1).view(np.uint8)[:], rest = np.split(rest, [array.nbytes])
            self._staging.give_back(self._buffer, self._copied)
            self._buffer = None
        return arrays


class CudaDevice(TorchDevice):
    def __init__(
        self, runtime: Runtime, tiles: dict[str, Tiles] | None = None, dependent_launch: bool = True
    ) -> None:
        super().__init__(runtime.torch_device)
        self.tiles = tiles or {}
        self.dependent_launch = dependent_launch and runtime.chip.architecture >= 90
        self.shares_host_memory = False
        self.runtime = runtime
        self._staging = _Staging(runtime)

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
        order = sorted(range(len(arrays)), key=lambda i: isinstance(arrays[i], _PartlyFilled))
        whole = [arrays[index] for index in order]
        sent = list(map(_filled, whole))
        sources, targets = aligned_offsets(sent), aligned_offsets(whole)
        buffer = self._staging.take(sources[-1], smallest=2**20)
        staged = buffer.numpy()
        for array, offset in zip(sent, sources, strict=False):
            staged[offset : offset + array.nbytes] = array.reshape(-1).view(np.uint8)
        landed = self.runtime.empty((targets[-1],), torch.uint8)
        cuts = [i + 1 for i, array in enumerate(whole[:-1]) if isinstance(array, _PartlyFilled)]
        for first, end in pairwise([0, *cuts, len(whole)]):
            run = buffer[sources[first] : sources[end]]
            copied = self.runtime.copy_in(landed.narrow(0, targets[first], len(run)), run)
        self._staging.give_back(buffer, copied)

        typed = {key: landed.view(to) for key, to in _UPLOAD_TYPES.items()}
        places = (target for _, target in sorted(zip(order, targets, strict=False)))

        def view(array: HostArray) -> Tensor:
            start = next(places) // 4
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
        signs = "out of memory", "CUBLAS_STATUS_ALLOC_FAILED"
        return super().is_out_of_memory(error) or any(sign in str(error) for sign in signs)

    def fault(self) -> str | None:
        return self.runtime.fault()

    def close(self) -> None:
        self._staging = _Staging(self.runtime)
        self.runtime.close()

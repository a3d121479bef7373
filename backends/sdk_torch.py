"""What a backend for a torch device imports besides `sdk`. Importing it loads torch."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from math import prod
from time import perf_counter
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ferrule.backends.host_memory import map_zeros, total_and_free_bytes
from ferrule.backends.torch_collectives import HostCollectives, TorchCollectives, open_store
from ferrule.core.contract.device import (
    Device,
    Download,
    DType,
    HostArray,
    MemoryReading,
    Peaks,
    Precision,
)
from ferrule.core.host import usable_cores
from ferrule.core.tree import Tree, map_leaves

__all__ = [
    "HostCollectives",
    "TorchCollectives",
    "TorchDevice",
    "map_zeros",
    "open_store",
    "to_numpy",
    "to_tensor",
    "torch_dtype",
]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype)
    return found


def to_tensor(array: HostArray) -> Tensor:
    """A host tensor over the same memory, bfloat16 included."""
    if not array.flags.writeable:
        array = array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> HostArray:
    """A host tensor's memory as a NumPy array, bfloat16 included."""
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    array: HostArray = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return array


class _FinishedDownload(Download):
    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def wait(self) -> Tree:
        return self._tree


class _PoisonEmpty(TorchFunctionMode):
    """Integers get 0, since a kernel may follow them as indices."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty):
            result.fill_(torch.nan if result.is_floating_point() else 0)
        return result


class TorchDevice(Device[Tensor]):
    """Any torch device, with blocking copies. Override `upload` and `download` to overlap them."""

    def __init__(self, device: str | torch.device) -> None:
        self.torch_device = torch.device(device)
        self.shares_host_memory = self.torch_device.type == "cpu"
        self._held_bytes = 0
        if self.shares_host_memory and torch.get_num_threads() > (cores := usable_cores()):
            torch.set_num_threads(cores)  # torch counts the machine's, whatever the quota

    def describe(self) -> str:
        return f"torch {torch.__version__} on {self.torch_device}"

    def store(self, array: HostArray, dtype: DType) -> Tensor:
        return self.zeros(array.shape, dtype).copy_(to_tensor(array))

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if not self.shares_host_memory:
            return torch.zeros(shape, dtype=torch_dtype(dtype), device=self.torch_device)
        pages = map_zeros(prod(shape) * torch_dtype(dtype).itemsize)
        return self.adopt(pages).view(torch_dtype(dtype)).view(shape)

    def adopt(self, array: HostArray) -> Tensor:
        """A host tensor over `array`'s own memory, which counts as held for as long as it lives."""
        self._count(array.nbytes)
        tensor = to_tensor(array)
        weakref.finalize(tensor.untyped_storage(), self._count, -array.nbytes)
        return tensor

    def upload(self, tree: Tree) -> Tree:
        return map_leaves(lambda array: to_tensor(array).to(self.torch_device), tree)

    def download(self, tree: Tree) -> Download:
        return _FinishedDownload(map_leaves(lambda tensor: to_numpy(tensor.cpu()).copy(), tree))

    def may_have(self, condition: Tensor) -> bool:
        """False only if no element is true. Lets an op skip work, and never stalls a device."""
        return not self.shares_host_memory or bool(condition.any())

    def memory(self) -> MemoryReading:
        if self.shares_host_memory:
            return MemoryReading(*total_and_free_bytes(), self._held_bytes, self._held_bytes)
        accelerator, device = torch.accelerator, self.torch_device
        accelerator.synchronize(device)
        accelerator.empty_cache()
        free, total = accelerator.get_memory_info(device)
        held, peak = accelerator.memory_allocated(device), accelerator.max_memory_allocated(device)
        accelerator.reset_peak_memory_stats(device)
        return MemoryReading(total, free, held, peak)

    def measure_peaks(self, precision: Precision, working_set_bytes: int) -> Peaks:
        """What torch's own copy and matrix product reach."""

        def seconds(work: Callable[[], Tensor]) -> float:
            times = []
            for _ in range(5):
                began = perf_counter()
                work()
                if not self.shares_host_memory:
                    torch.accelerator.synchronize(self.torch_device)
                times.append(perf_counter() - began)
            return min(times)

        source, target = self.zeros((2, working_set_bytes // 8), "float32").fill_(1)
        side = 1024 if self.shares_host_memory else 8192
        square = self.zeros((side, side), precision.activations).normal_()
        return Peaks(
            working_set_bytes / seconds(lambda: target.copy_(source)),
            2 * side**3 / seconds(lambda: square @ square),
        )

    def fingerprint(self) -> str:
        return f"{self.describe()}; torch {torch.__version__}"

    def poisoning(self) -> AbstractContextManager[object]:
        return _PoisonEmpty()

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError | torch.OutOfMemoryError)

    def _count(self, num_bytes: int) -> None:
        self._held_bytes += num_bytes

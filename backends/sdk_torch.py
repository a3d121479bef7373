"""The torch half of the backend SDK: a `Device`, a runtime and collectives. It loads torch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from math import prod
from timeit import repeat
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ferrule.backends.host_memory import HeldBytes, map_zeros
from ferrule.backends.torch_collectives import HostCollectives, TorchCollectives, open_store
from ferrule.backends.torch_runtime import TorchRuntime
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
    "TorchRuntime",
    "map_zeros",
    "open_store",
    "poison",
    "to_numpy",
    "to_tensor",
    "torch_dtype",
]


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype)
    return found


def to_tensor(array: HostArray) -> Tensor:
    """Returns a host tensor over the array's memory, or over a copy if it is read-only."""
    if not array.flags.writeable:
        array = array.copy()
    if array.dtype == ml_dtypes.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_numpy(tensor: Tensor) -> HostArray:
    """Returns a NumPy array over a host tensor's memory, bfloat16 included."""
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    array: HostArray = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return array


class _FinishedDownload(Download):
    def __init__(self, tree: Tree) -> None:
        self._tree = tree

    def wait(self) -> Tree:
        return self._tree


def poison(tensor: Tensor) -> Tensor:
    """Fills a tensor with NaN, or an integer one with 0, since a kernel may use it as indices."""
    return tensor.fill_(torch.nan if tensor.is_floating_point() else 0)


class _PoisonEmpty(TorchFunctionMode):
    """Poisons each tensor that `torch.empty` and its variants return."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        if func in (torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty):
            poison(result)
        return result


class TorchDevice(Device[Tensor]):
    """A complete `Device` for any torch device.

    Its copies block. Override `upload` and `download` to overlap them with compute.
    """

    def __init__(self, device: str | torch.device) -> None:
        self.torch_device = torch.device(device)
        self.shares_host_memory = self.torch_device.type == "cpu"
        self._held_bytes = HeldBytes()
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
        """Returns a host tensor over `array`'s memory, counted as held for as long as it lives."""
        tensor = to_tensor(array)
        self._held_bytes.track(tensor.untyped_storage(), array.nbytes)
        return tensor

    def upload(self, tree: Tree) -> Tree:
        return map_leaves(lambda array: to_tensor(array).to(self.torch_device), tree)

    def download(self, tree: Tree) -> Download:
        return _FinishedDownload(map_leaves(lambda tensor: to_numpy(tensor.cpu()).copy(), tree))

    def may_have(self, condition: Tensor) -> bool:
        """Returns False only if no element of `condition` is true, so that an op can skip work.

        It never stalls a device: unless arrays are in host memory, the answer is always True.
        """
        return not self.shares_host_memory or bool(condition.any())

    def array_runtime(self) -> TorchRuntime:
        return TorchRuntime(self.torch_device, self.may_have)

    def memory(self) -> MemoryReading:
        if self.shares_host_memory:
            return self._held_bytes.reading()
        accelerator, device = torch.accelerator, self.torch_device
        accelerator.synchronize(device)
        accelerator.empty_cache()
        free, total = accelerator.get_memory_info(device)
        held, peak = accelerator.memory_allocated(device), accelerator.max_memory_allocated(device)
        accelerator.reset_peak_memory_stats(device)
        return MemoryReading(total, free, held, peak)

    def measure_peaks(self, precision: Precision, working_set_bytes: int) -> Peaks:
        """Measures the rates that torch's own copy and matmul reach."""

        def seconds(work: Callable[[], Tensor]) -> float:
            def finish() -> None:
                work()
                if not self.shares_host_memory:
                    torch.accelerator.synchronize(self.torch_device)

            return min(repeat(finish, number=1))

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

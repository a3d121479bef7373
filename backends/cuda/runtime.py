"""The interface to CUDA. `driver` implements it on a GPU, and `emulated` on the CPU."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from ferrule.backends.sdk import Collectives, MemoryReading, Placement, Tree
from ferrule.backends.sdk_torch import TorchCollectives

FP8_BLOCK = 128
"""The rows and the inputs of a block of weights with one scale in `Runtime.scaled_matmul`."""


@dataclass(frozen=True, slots=True)
class Chip:
    """The properties of a GPU that the kernels' tiles and grids depend on."""

    description: str
    architecture: int
    """The compute capability times ten: 90 for an H100."""
    multiprocessors: int
    l2_cache_bytes: int = 0

    @property
    def has_large_smem(self) -> bool:
        """Whether it has over 160 KiB of shared memory. Others are taken to have sm_89's 99."""
        return self.architecture in (80, 90, 100, 103)


class Event(Protocol):
    """Marks the end of an asynchronous copy, as `torch.cuda.Event` does."""

    def query(self) -> bool:
        """Returns whether the copy is done."""

    def synchronize(self) -> None:
        """Waits until the copy is done."""


class GraphPool(ABC):
    """A set of graphs that share memory. Any replay function keeps the whole pool alive."""

    @abstractmethod
    def warm_up(self, work: Callable[[], Tree]) -> Tree:
        """Runs `work` on the capture stream, so that capture has nothing left to set up."""

    @abstractmethod
    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Records `work` without running it, and returns a function that replays it.

        What `work` allocates comes from the pool, so a replay of any of its graphs may overwrite
        it.
        """


class StreamCollectives(TorchCollectives):
    """NCCL collectives, which are ordered on the stream and captured in graphs like kernels."""

    def all_reduce_in_place(self, x: Tensor) -> Tensor:
        total = x.contiguous()
        self.issue(lambda: torch.distributed.all_reduce(total))
        return total


class Runtime(ABC):
    """The CUDA calls that the backend makes: memory, copies, launches and graphs.

    Work runs in order on one stream. Only copies to the host use another.
    """

    chip: Chip
    torch_device: torch.device
    variants: set[Hashable]
    """The compiled variants of kernels that have been launched so far."""
    library_versions: str = ""
    """The versions of CUDA and the driver, for the device's fingerprint."""
    cuda_version: tuple[int, ...] = (13, 0)
    """The version of CUDA that torch was built for."""
    torch_version: TorchVersion = torch.__version__

    @property
    def has_fp8(self) -> bool:
        """Whether Triton has the E4M3 type here."""
        return self.chip.architecture >= 89

    @property
    def has_fp8_rows(self) -> bool:
        """Whether `scaled_matmul` takes scales by row.

        Before torch 2.12, sm_89's kernel ignores the current stream, and can hang on another one.
        """
        return self.has_fp8 and (self.chip.architecture > 89 or self.torch_version >= "2.12")

    @property
    def has_fp8_blocks(self) -> bool:
        """Whether `scaled_matmul` also takes scales by block."""
        return self.chip.architecture == 90 and self.cuda_version >= (12, 9)

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.empty(shape, dtype).zero_()

    @abstractmethod
    def pinned(self, num_bytes: int) -> Tensor:
        """Allocates page-locked host bytes, which stay locked until `close`."""

    @abstractmethod
    def copy_in(self, target: Tensor, pinned: Tensor) -> Event:
        """Starts a copy to the device. `pinned` must stay unchanged until the event."""

    @abstractmethod
    def copy_out(self, pinned: Tensor, source: Tensor) -> Event:
        """Starts a copy to the host on a side stream, after the work issued so far.

        The caller must keep `source` alive and unchanged until the event.
        """

    @abstractmethod
    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Launches a Triton kernel, and adds the compiled variant that it used to `variants`."""

    def matmul_to_float32(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns `x @ weight.T` for 16-bit operands, with the float32 sums left unrounded."""
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    def scaled_matmul(self, a: Tensor, b: Tensor, a_scales: Tensor, b_scales: Tensor) -> Tensor:
        """Returns `a @ b` in bfloat16, for scaled E4M3. `emulated/scaled_mm.py` has the rules.

        Each row of `a` and column of `b` has a scale; or each 128 values of a row, and each block.
        """
        return torch._scaled_mm(a, b, a_scales, b_scales, out_dtype=torch.bfloat16)

    @abstractmethod
    def create_graph_pool(self) -> GraphPool: ...

    def connect(self, placement: Placement) -> Collectives[Tensor]:
        return StreamCollectives(placement, self.torch_device)

    @abstractmethod
    def memory(self) -> MemoryReading: ...

    @abstractmethod
    def fault(self) -> str | None:
        """Returns the fatal error after which the GPU can run nothing, or None. Never waits."""

    @abstractmethod
    def close(self) -> None:
        """Frees cached and pinned memory. It never raises, even after a fault."""

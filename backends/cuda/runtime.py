"""All that the backend asks of CUDA. `driver` answers with a GPU, and `emulated` without one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from ferrule.backends.sdk import Collectives, MemoryReading, Placement, Tree
from ferrule.backends.sdk_torch import TorchCollectives


@dataclass(frozen=True, slots=True)
class Chip:
    description: str
    architecture: int
    """The compute capability times ten: 90 for an H100."""
    multiprocessors: int
    cache_bytes: int = 0
    """Of its L2 cache."""


class Event(Protocol):
    def query(self) -> bool:
        """Whether the copy is done."""

    def synchronize(self) -> None:
        """Wait until it is."""


class GraphPool(ABC):
    """Graphs that share memory. A replay keeps its pool alive, and so all of the pool's graphs."""

    @abstractmethod
    def rehearse(self, work: Callable[[], Tree]) -> Tree:
        """Run `work` where it will be captured, so that capture has nothing left to set up."""

    @abstractmethod
    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """Record `work` without running it, and return its replay.

        What `work` allocates comes from the pool, so any of its replays may overwrite that.
        """


class StreamCollectives(TorchCollectives):
    """NCCL. Its calls are work like any other: ordered on the stream, and held by graphs."""

    def all_reduce_in_place(self, x: Tensor) -> Tensor:
        total = x.contiguous()
        self.issue(lambda: torch.distributed.all_reduce(total))
        return total


class Runtime(ABC):
    """Work runs on one stream, in order. Only copies to the host leave it."""

    chip: Chip
    torch_device: torch.device
    variants: set[Hashable]
    library_versions: str = ""
    """Of what runs beneath torch and Triton."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return self.empty(shape, dtype).zero_()

    @abstractmethod
    def pinned(self, num_bytes: int) -> Tensor:
        """Page-locked host bytes, which stay locked until `close`."""

    @abstractmethod
    def copy_in(self, target: Tensor, pinned: Tensor) -> Event:
        """`pinned` must stay as it is until the event."""

    @abstractmethod
    def copy_out(self, pinned: Tensor, source: Tensor) -> Event:
        """On a side stream, after the work so far. Hold `source` unchanged until the event."""

    @abstractmethod
    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        """Run a Triton kernel, and note in `variants` which compilation of it that took."""

    def multiply_into_float32(self, x: Tensor, weight: Tensor) -> Tensor:
        """`x @ weight.T` from 16-bit operands, with the sums left unrounded."""
        return torch.mm(x, weight.T, out_dtype=torch.float32)

    @abstractmethod
    def create_graph_pool(self) -> GraphPool: ...

    def connect(self, placement: Placement) -> Collectives[Tensor]:
        return StreamCollectives(placement, self.torch_device)

    @abstractmethod
    def memory(self) -> MemoryReading: ...

    @abstractmethod
    def fault(self) -> str | None:
        """As `Device.fault`."""

    @abstractmethod
    def close(self) -> None:
        """Give back cached and pinned memory. It never raises, even after a fault."""

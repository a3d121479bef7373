"""A device holds arrays. Work on it happens in the order that it was issued."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeAlias, TypeVar

from numpy.typing import NDArray

from ferrule.core.config import FloatType, Quantization
from ferrule.core.tree import Tree

A = TypeVar("A")
"""The backend's array type. Models and the runner never index it or apply operators to it."""

HostArray: TypeAlias = NDArray[Any]
"""A NumPy array; bfloat16 is that of `ml_dtypes`."""

DType: TypeAlias = FloatType | Literal["int32"]


@dataclass(frozen=True, slots=True)
class Precision:
    """The types of a model's matrices, of the values between its ops, and of its KV cache."""

    weights: FloatType
    activations: FloatType
    kv: FloatType
    quantization: Quantization | None = None
    """If set, ops that multiply by matrices quantise them, each in a scheme of its own."""
    quantizes_inputs: bool = False
    """Whether those ops round each product's input to the same integer type."""
    float32_logits: bool = False
    """Whether a `Linear` with `logits` in its spec returns float32, whatever the other types."""

    def describe(self) -> str:
        rounding = f" (rounded to {self.quantization} in products)" * self.quantizes_inputs
        weights = self.quantization or self.weights
        logits = ", float32 logits" * (self.float32_logits and self.activations != "float32")
        return f"{weights} weights, {self.activations} activations{rounding}, {self.kv} KV{logits}"


@dataclass(frozen=True, slots=True)
class MemoryReading:
    """A device's memory in bytes."""

    total: int
    free: int
    """What this engine could still get; other processes' memory is not free."""
    held: int
    """What this engine's arrays take now."""
    peak: int
    """The most that they took since the previous reading."""
    overhead: int = 0
    """What this engine takes besides its arrays: kernels, graphs and libraries' own buffers."""


@dataclass(frozen=True, slots=True)
class Peaks:
    """The most that a device was measured to do. Benchmarks report shares of these."""

    read_bytes_per_second: float
    flops_per_second: float


class Download(ABC):
    """A copy to the host that is under way."""

    @abstractmethod
    def wait(self) -> Tree:
        """The tree as NumPy arrays, which nothing changes afterwards."""


class Device(ABC, Generic[A]):
    """Moves arrays to and from the device, and reports its memory."""

    shares_host_memory: bool = False
    """If true, the KV pool gets a modest fixed size and the largest step is not measured."""

    @abstractmethod
    def describe(self) -> str:
        """The hardware, for the start-up log."""

    @abstractmethod
    def store(self, array: HostArray, dtype: DType) -> A:
        """A lasting copy on the device, converted to `dtype`."""

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: DType) -> A:
        """A lasting array of zeros."""

    @abstractmethod
    def upload(self, tree: Tree) -> Tree:
        """Start copying a step's contiguous int32 and float32 inputs, which stay unchanged.

        The results need only serve the work that is issued before the next upload.
        """

    @abstractmethod
    def download(self, tree: Tree) -> Download:
        """Start copying arrays as the work issued so far leaves them, whatever is issued later."""

    @abstractmethod
    def memory(self) -> MemoryReading:
        """Wait for the work issued so far, then read."""

    def is_out_of_memory(self, error: Exception) -> bool:
        """Whether `error` is this device's way of saying that an allocation failed."""
        return isinstance(error, MemoryError)

    def measure_peaks(self, precision: Precision, working_set_bytes: int) -> Peaks | None:
        """Time reading a buffer of that size, and multiply-adds. None if there is no way to."""
        return None

    def count_compilations(self) -> int | None:
        """Programs and kernels compiled so far, which serving must not add to. None: uncounted."""
        return None

    def fingerprint(self) -> str:
        """The hardware and its libraries' versions. The self-check runs again when it changes."""
        return self.describe()

    def poisoning(self) -> AbstractContextManager[object]:
        """Within it, arrays that would be uninitialised hold NaN, so an unwritten part shows."""
        return nullcontext()

    def fault(self) -> str | None:
        """The error after which the device can run nothing, if it has had one. It never waits."""
        return None

    def close(self) -> None:
        """Stop whatever the device started, such as threads."""

"""RMS norm and layer norm, each with a form that first adds a residual."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ferrule.core.contract import fused, ops, optional
from ferrule.core.contract.collective_ops import AllGather
from ferrule.core.contract.device import A, HostArray
from ferrule.models.layers.base import Builder, Layer
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows, Shard


@dataclass
class Norm(Layer[A]):
    """The base of the norm layers. Their weights stay in float32, whole on every rank."""

    name: str
    size: int
    eps: float

    op_kinds: ClassVar[tuple[Any, Any]]
    """The norm's op, and the op that fuses it with a residual addition."""

    def build(self, builder: Builder[A]) -> None:
        spec, (plain, adding) = ops.NormSpec(self.size, self.eps), self.op_kinds
        self._device = builder.ops.device
        self._norm: Callable[..., A] = builder.ops.get(plain, spec)
        self._add_norm: Callable[..., tuple[A, A]] = builder.ops.get(adding, spec)

    @abstractmethod
    def read(self, reader: WeightReader) -> list[HostArray]:
        """Reads the float32 vectors that the norm's op takes."""

    def load(self, reader: WeightReader) -> tuple[A, ...]:
        return tuple(self._device.store(vector, "float32") for vector in self.read(reader))

    def __call__(self, params: tuple[A, ...], x: A) -> A:
        return self._norm(*params, x)

    def add(self, params: tuple[A, ...], x: A, residual: A | None) -> tuple[A, A]:
        """Adds the residual, if there is one. Returns the normalised sum, and the sum."""
        if residual is None:
            return self._norm(*params, x), x
        return self._add_norm(*params, x, residual)

    def _read_vectors(self, reader: WeightReader, *names: str) -> list[HostArray]:
        return [reader.read_vector(f"{self.name}.{name}", Shard.whole(self.size)) for name in names]


class RMSNorm(Norm[A]):
    """Root-mean-square normalisation with a learned scale."""

    op_kinds = ops.RMSNorm, fused.AddRMSNorm

    def read(self, reader: WeightReader) -> list[HostArray]:
        return self._read_vectors(reader, "weight")


class CentredRMSNorm(RMSNorm[A]):
    """An RMS norm that scales by one plus its stored weight."""

    def read(self, reader: WeightReader) -> list[HostArray]:
        return [weight + 1 for weight in super().read(reader)]


@dataclass
class ShardedRMSNorm(Layer[A]):
    """An RMS norm of features that the ranks divide between them, in groups that may span ranks."""

    rows: Rows
    """The entries of the norm's weight that this rank has, in the order of its features."""
    eps: float
    num_groups: int = 1

    def build(self, builder: Builder[A]) -> None:
        table, width = builder.ops, len(self.rows.indices)
        rank, ranks = (
            (table.collectives.rank, table.collectives.size) if table.collectives else (0, 1)
        )
        self._device, self._group_size = table.device, width * ranks // self.num_groups
        self._norm: ops.RMSNorm[A] = table.get(
            ops.RMSNorm, ops.NormSpec(self._group_size, self.eps)
        )
        self._multiply: optional.Multiply[A] = table.get(optional.Multiply)
        self._gather: Callable[[A], A] = lambda x: x
        self._take_own: Callable[[A], A] = lambda x: x
        if self.num_groups % ranks:
            own = optional.ColumnRange(rank * width, (rank + 1) * width)
            self._gather = table.get(AllGather, (width,) * ranks)
            self._take_own = table.get(optional.TakeColumns, own)

    def load(self, reader: WeightReader) -> tuple[A, A]:
        module, total, indices = self.rows
        weight = reader.read_vector(f"{module}.weight", Shard.whole(total))[None, indices]
        ones = np.ones(self._group_size, np.float32)
        return self._device.store(ones, "float32"), self._device.store(weight, "float32")

    def __call__(self, params: tuple[A, A], x: A) -> A:
        ones, weight = params
        return self._multiply(self._take_own(self._norm(ones, self._gather(x))), weight)


class LayerNorm(Norm[A]):
    """Layer normalisation with a learned scale and bias."""

    op_kinds = optional.LayerNorm, fused.AddLayerNorm

    def read(self, reader: WeightReader) -> list[HostArray]:
        if f"{self.name}.weight" not in reader and f"{self.name}.gamma" in reader:
            return self._read_vectors(reader, "gamma", "beta")  # as early BERT checkpoints have it
        return self._read_vectors(reader, "weight", "bias")

"""RMS norm and layer norm, each with a form that first adds a residual."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ferrule.core.contract import fused, ops, optional
from ferrule.core.contract.device import A, HostArray
from ferrule.models.layers.base import Builder, Layer
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Shard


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
        whole = Shard.whole(self.size)
        return [reader.read(f"{self.name}.{name}", whole).astype(np.float32) for name in names]


class RMSNorm(Norm[A]):
    """Root-mean-square normalisation with a learned scale."""

    op_kinds = ops.RMSNorm, fused.AddRMSNorm

    def read(self, reader: WeightReader) -> list[HostArray]:
        return self._read_vectors(reader, "weight")


class LayerNorm(Norm[A]):
    """Layer normalisation with a learned scale and bias."""

    op_kinds = optional.LayerNorm, fused.AddLayerNorm

    def read(self, reader: WeightReader) -> list[HostArray]:
        if f"{self.name}.weight" not in reader and f"{self.name}.gamma" in reader:
            return self._read_vectors(reader, "gamma", "beta")  # as early BERT checkpoints have it
        return self._read_vectors(reader, "weight", "bias")

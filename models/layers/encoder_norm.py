"""The norms that only encoders have."""

from dataclasses import dataclass

import numpy as np

from ferrule.core.contract.device import A, HostArray
from ferrule.core.tree import Tree
from ferrule.models.layers.base import Builder, ForwardContext, InputLayer
from ferrule.models.layers.norm import LayerNorm, Norm
from ferrule.models.loader.reader import WeightReader


class BiasFreeLayerNorm(LayerNorm[A]):
    """Layer normalisation with a learned scale and no bias."""

    def read(self, reader: WeightReader) -> list[HostArray]:
        (weight,) = self._read_vectors(reader, "weight")
        return [weight, np.zeros_like(weight)]


def layer_norm(name: str, size: int, eps: float, *, bias: bool) -> LayerNorm[A]:
    return LayerNorm(name, size, eps) if bias else BiasFreeLayerNorm(name, size, eps)


@dataclass
class SkippedNorm(Norm[A]):
    """Stands in for the first norm of the first block, when the embeddings come normalised."""

    name: str = ""
    size: int = 0
    eps: float = 0.0

    def build(self, builder: Builder[A]) -> None:
        pass

    def read(self, reader: WeightReader) -> list[HostArray]:
        return []

    def add(self, params: tuple[A, ...], x: A, residual: A | None) -> tuple[A, A]:
        assert residual is None
        return x, x


@dataclass
class EmbeddingNorm(InputLayer[A]):
    """Normalises the token embeddings."""

    norm: Norm[A]

    def build(self, builder: Builder[A]) -> None:
        self.norm.build(builder)

    def load(self, reader: WeightReader) -> Tree:
        return self.norm.load(reader)

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        return self.norm(params, x)

"""The pooler, which reduces each prompt's hidden states to an embedding or a score."""

from typing import Generic, NamedTuple

import numpy as np

from ferrule.core.config import PoolingSpec
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.model import Weights
from ferrule.core.contract.ops import Linear, LinearSpec, NormSpec, Ops, RMSNorm
from ferrule.core.contract.optional import Activate, ActivateSpec, MeanRows
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.safetensors import SafetensorsWeights
from ferrule.models.loader.shard import Shard


class PoolerParams(NamedTuple, Generic[A]):
    """A pooler's arrays on the device."""

    layers: tuple[Tree, ...]
    unit_scale: A | None


class Pooler(Generic[A]):
    """Averages a span of hidden states, then applies any dense layers and normalisation."""

    def __init__(self, spec: PoolingSpec, hidden_size: int, ops: Ops[A]) -> None:
        self._spec, self._device, self._size = spec, ops.device, hidden_size
        self._mean: MeanRows[A] = ops.get(MeanRows)
        self._layers: list[tuple[Linear[A], Activate[A]]] = []
        for dense in spec.layers:
            if dense.in_features != self._size:
                raise ModelError(f"a Dense module takes {dense.in_features} of {self._size} values")
            linear = LinearSpec(self._size, (dense.out_features,), dense.bias, sensitive=True)
            activation = ActivateSpec(dense.activation)
            self._layers.append((ops.get(Linear, linear), ops.get(Activate, activation)))
            self._size = dense.out_features
        if spec.normalize:
            self._norm: RMSNorm[A] = ops.get(RMSNorm, NormSpec(self._size, eps=1e-24))

    def load(self, weights: Weights) -> PoolerParams[A]:
        layers = []
        for dense, (linear, _) in zip(self._spec.layers, self._layers, strict=True):
            source = SafetensorsWeights(dense.weight_files) if dense.weight_files else weights
            outputs, inputs = Shard.whole(dense.out_features), Shard.whole(dense.in_features)
            tensors = WeightReader(source).read_linear([dense.name], [outputs], inputs, dense.bias)
            layers.append(linear.pack(*tensors))
        scale = np.full(self._size, self._size**-0.5)  # turns a unit RMS into a unit length
        unit_scale = self._device.store(scale, "float32") if self._spec.normalize else None
        return PoolerParams(tuple(layers), unit_scale)

    def spans(self, starts: HostArray, ends: HostArray) -> tuple[HostArray, HostArray]:
        """Returns the span of rows to average, given the span that each prompt has in the step."""
        choices = {"mean": (starts, ends), "cls": (starts, starts + 1), "last": (ends - 1, ends)}
        return choices[self._spec.mode]

    def __call__(self, params: PoolerParams[A], hidden: A, starts: A, ends: A) -> A:
        x = self._mean(hidden, starts, ends)
        for (linear, activate), packed in zip(self._layers, params.layers, strict=True):
            x = activate(*linear(packed, x))
        return x if params.unit_scale is None else self._norm(params.unit_scale, x)

"""The pooler, which reduces each prompt's hidden states to an embedding or to logits."""

from typing import Generic, NamedTuple

import numpy as np

from ferrule.core.config import DenseSpec, PoolingSpec
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.model import Weights
from ferrule.core.contract.ops import Linear, LinearSpec, NormSpec, Ops, RMSNorm
from ferrule.core.contract.optional import Activate, ActivateSpec, LayerNorm, MeanRows
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.models.layers.encoder_norm import layer_norm
from ferrule.models.layers.norm import Norm
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.safetensors import SafetensorsWeights
from ferrule.models.loader.shard import Shard


class PoolerParams(NamedTuple, Generic[A]):
    """A pooler's arrays on the device."""

    layers: tuple[Tree, ...]
    unit_scale: A | None


class _Dense(Generic[A]):
    """A linear layer, its activation and any layer norm. It is whole on every rank."""

    def __init__(self, spec: DenseSpec, ops: Ops[A]) -> None:
        self._spec, self._device = spec, ops.device
        linear = LinearSpec(spec.in_features, (spec.out_features,), spec.bias, sensitive=True)
        self._linear: Linear[A] = ops.get(Linear, linear)
        self._activate: Activate[A] = ops.get(Activate, ActivateSpec(spec.activation))
        if spec.norm:
            norm = NormSpec(spec.out_features, spec.norm_eps)
            self._norm: LayerNorm[A] = ops.get(LayerNorm, norm)

    def load(self, weights: Weights) -> Tree:
        spec, files, vectors = self._spec, self._spec.weight_files, []
        reader = WeightReader(SafetensorsWeights(files) if files else weights)
        outputs, inputs = Shard.whole(spec.out_features), Shard.whole(spec.in_features)
        linear = self._linear.pack(*reader.read_linear([spec.name], [outputs], inputs, spec.bias))
        if spec.norm:
            norm: Norm[A] = layer_norm(spec.norm, outputs.size, spec.norm_eps, bias=spec.norm_bias)
            vectors = norm.read(reader)
        return linear, tuple(self._device.store(vector, "float32") for vector in vectors)

    def __call__(self, params: Tree, x: A) -> A:
        linear, norm = params
        x = self._activate(*self._linear(linear, x))
        return self._norm(norm[0], norm[1], x) if norm else x


class Pooler(Generic[A]):
    """Averages a span of hidden states, then applies any dense layers and normalisation."""

    def __init__(self, spec: PoolingSpec, hidden_size: int, ops: Ops[A]) -> None:
        self._spec, self._device, self._size = spec, ops.device, hidden_size
        self._mean: MeanRows[A] = ops.get(MeanRows)
        self._layers: list[_Dense[A]] = []
        for dense in spec.layers:
            if dense.in_features != self._size:
                raise ModelError(f"a Dense module takes {dense.in_features} of {self._size} values")
            self._layers.append(_Dense(dense, ops))
            self._size = dense.out_features
        if spec.normalize:
            self._norm: RMSNorm[A] = ops.get(RMSNorm, NormSpec(self._size, eps=1e-24))

    def load(self, weights: Weights) -> PoolerParams[A]:
        layers = tuple(layer.load(weights) for layer in self._layers)
        scale = np.full(self._size, self._size**-0.5)  # turns a unit RMS into a unit length
        unit_scale = self._device.store(scale, "float32") if self._spec.normalize else None
        return PoolerParams(layers, unit_scale)

    def spans(self, starts: HostArray, ends: HostArray) -> tuple[HostArray, HostArray]:
        """Returns the span of rows to average, given the span that each prompt has in the step."""
        choices = {"mean": (starts, ends), "cls": (starts, starts + 1), "last": (ends - 1, ends)}
        return choices[self._spec.mode]

    def __call__(self, params: PoolerParams[A], hidden: A, starts: A, ends: A) -> A:
        x = self._mean(hidden, starts, ends)
        for layer, layer_params in zip(self._layers, params.layers, strict=True):
            x = layer(layer_params, x)
        return x if params.unit_scale is None else self._norm(params.unit_scale, x)

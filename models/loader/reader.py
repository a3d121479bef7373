"""The reader through which layers load their weights."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from ferrule.core.contract.device import HostArray
from ferrule.core.contract.model import Weights
from ferrule.core.contract.ops import LinearWeights
from ferrule.models.loader.shard import Shard


class WeightReader:
    """Reads shards of a checkpoint's tensors, by names that are relative to a prefix."""

    def __init__(self, weights: Weights, prefix: str = "") -> None:
        self.weights, self._prefix = weights, prefix

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self.weights

    def under(self, prefix: str) -> Self:
        return type(self)(self.weights, self._prefix + prefix)

    def find(self, prefixes: Sequence[str], name: str) -> Self:
        """Returns a reader under the first prefix that has the tensor `name`, else the first."""
        return self.under(next((each for each in prefixes if each + name in self), prefixes[0]))

    def read(self, name: str, *shards: Shard) -> HostArray:
        """Reads part of a tensor, given one shard for each of its axes."""
        part = tuple(slice(shard.start, shard.stop) for shard in shards)
        return self.weights.read(self._prefix + name, *(shard.total for shard in shards), part=part)

    def read_matrix(self, name: str, outputs: Shard, inputs: Shard) -> HostArray:
        """Reads the weight of a linear layer, as `[out, in]`."""
        return self.read(name, outputs, inputs)

    def read_linear(
        self, names: Sequence[str], outputs: Sequence[Shard], inputs: Shard, bias: bool
    ) -> LinearWeights:
        """Reads linear layers that share an input, stored one per name or stacked under one."""
        if len(names) < len(outputs):
            names, outputs = list(names) * len(outputs), Shard.stacked(outputs)
        named = list(zip(names, outputs, strict=True))
        weights = [self.read_matrix(f"{name}.weight", rows, inputs) for name, rows in named]
        biases = [self.read(f"{name}.bias", rows) for name, rows in named if bias]
        # With sharded inputs the ranks' products are summed, so only the first keeps its bias.
        return LinearWeights(weights, list(map(np.zeros_like, biases)) if inputs.start else biases)

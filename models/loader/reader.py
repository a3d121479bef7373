"""The reader through which layers load their weights."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from ferrule.core.contract.device import HostArray
from ferrule.core.contract.model import Weights
from ferrule.core.contract.ops import LinearWeights
from ferrule.core.contract.quantized import Matrix
from ferrule.core.weight_format import Formats, WeightFormat
from ferrule.models.loader.shard import Rows, Shard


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
        """Reads part of a tensor as floats, given one shard for each of its axes."""
        shape, part = _shape_and_part(shards)
        return self.weights.read(self._prefix + name, *shape, part=part)

    def read_as(self, format: WeightFormat | None, name: str, *shards: Shard) -> Matrix:
        """Reads a matrix, or one of a stack of them, in a format or with None as floats."""
        if format and self.weights.is_quantized(self._prefix + name):
            shape, part = _shape_and_part(shards)
            return self.weights.read_quantized(self._prefix + name, *shape, part=part)
        floats = self.read(name, *shards)
        return self._in_format(format, floats.reshape(floats.shape[-2:]))

    def read_matrix(
        self, name: str, outputs: Shard, inputs: Shard, format: WeightFormat | None = None
    ) -> Matrix:
        """Reads the weight of a linear layer, as `[out, in]`."""
        return self.read_as(format, name, outputs, inputs)

    def read_linear(
        self,
        names: Sequence[str],
        outputs: Sequence[Shard],
        inputs: Shard,
        bias: bool,
        formats: Formats = (),
    ) -> LinearWeights:
        """Reads linear layers that share an input, stored one per name or stacked under one.

        `formats` are those in the spec of the op that is to pack them.
        """
        if len(names) < len(outputs):
            names, outputs = list(names) * len(outputs), Shard.stacked(outputs)
        return self.read_rows(list(map(Rows.of, names, outputs)), inputs, bias, formats)

    def read_rows(
        self, outputs: Sequence[Rows], inputs: Shard, bias: bool, formats: Formats = ()
    ) -> LinearWeights:
        """Like `read_linear`, for layers that take any rows of a module, in any order."""
        weights, biases = [], []
        for rows, format in zip(outputs, formats or [None] * len(outputs), strict=True):
            span = rows.span
            order = rows.indices - span.start
            matrix = self.read_matrix(f"{rows.module}.weight", span, inputs, format)
            weights.append(matrix if (np.diff(order) == 1).all() else matrix[order])
            if bias:
                biases.append(self.read(f"{rows.module}.bias", span)[order])
        # With sharded inputs the ranks' products are summed, so only the first keeps its bias.
        return LinearWeights(weights, list(map(np.zeros_like, biases)) if inputs.start else biases)

    def read_vector(self, name: str, shard: Shard) -> HostArray:
        """Reads part of a vector, as float32."""
        return self.read(name, shard).astype(np.float32)

    def read_transposed(self, format: WeightFormat | None, name: str, *shards: Shard) -> Matrix:
        """Like `read_as`, for a matrix that is stored as `[in, out]` unless it is quantised."""
        if self.weights.is_quantized(self._prefix + name):
            return self.read_as(format, name, *shards)
        *stack, outputs, inputs = shards
        floats = self.read(name, *stack, inputs, outputs)
        return self._in_format(format, floats.reshape(floats.shape[-2:]).T.copy())

    def _in_format(self, format: WeightFormat | None, floats: HostArray) -> Matrix:
        return self.weights.quantize(floats, format) if format else floats


class Conv1DReader(WeightReader):
    """Reads matrices of floats that are stored `[in, out]`, as transformers' `Conv1D` does."""

    def read_matrix(
        self, name: str, outputs: Shard, inputs: Shard, format: WeightFormat | None = None
    ) -> Matrix:
        return self.read_transposed(format, name, outputs, inputs)


def _shape_and_part(shards: Sequence[Shard]) -> tuple[list[int], tuple[slice, ...]]:
    return [each.total for each in shards], tuple(slice(each.start, each.stop) for each in shards)

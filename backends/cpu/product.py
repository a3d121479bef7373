"""Packs matrices into panels and multiplies by them. `native/panels.h` has the layout."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
from torch import Tensor

from ferrule.backends.cpu.device import CpuDevice, matrix
from ferrule.backends.cpu.library import ACTIVATIONS, FLOAT_TYPE_CODES
from ferrule.backends.sdk import Activation, FloatType, HostArray, Quantization
from ferrule.backends.sdk_torch import to_tensor

WeightType = FloatType | Quantization

_ROWS_AT_ONCE = 1024
"""A matrix is converted in pieces, which keeps the peak of memory low."""


class Packed(NamedTuple):
    panels: Tensor
    bias: Tensor | None


class Product:
    """Matrices that share an input, packed one after another or, if `gated`, side by side."""

    def __init__(
        self,
        device: CpuDevice,
        dtype: WeightType,
        depth: int,
        sizes: Sequence[int],
        activation: Activation = "identity",
        gated: bool = False,
    ) -> None:
        self._device = device
        self._dtype = dtype
        self._depth = depth
        self._gated = gated
        self._lanes = lanes = device.library.lanes
        self._outputs = sum(sizes) + -sum(sizes) % (2 * lanes)
        self._first_outputs = [0, lanes] if gated else np.cumsum([0, *sizes[:-1]]).tolist()
        self.type_code = FLOAT_TYPE_CODES[dtype]
        self.activation_code = ACTIVATIONS.index(activation)
        panel_bytes = device.library.panel_bytes(self.type_code, depth)
        self.num_bytes = self._outputs // (2 * lanes) * panel_bytes
        self.columns = self._outputs // 2 if gated else self._outputs
        """Of its result, padded to whole panels."""

    def pack_into(self, panels: Tensor, weights: Sequence[HostArray]) -> None:
        gap = self._lanes if self._gated else 0
        for weight, first in zip(weights, self._first_outputs, strict=True):
            source_type = self._source_type(weight)
            types = self.type_code, FLOAT_TYPE_CODES[source_type]
            for row in range(0, len(weight), _ROWS_AT_ONCE):
                rows = np.ascontiguousarray(weight[row : row + _ROWS_AT_ONCE], source_type)
                place = len(rows), self._depth, first + row * (1 + self._gated), gap
                self._device.launch("pack", panels, to_tensor(rows), *types, *place)

    def _source_type(self, weight: HostArray) -> str:
        """The kernel copies floats as they are, and makes integers of any float type."""
        if not self._dtype.startswith("int"):
            return self._dtype
        return weight.dtype.name if weight.dtype.name in get_args(FloatType) else "float32"

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Packed:
        panels = self._device.weight_bytes(self.num_bytes)
        self.pack_into(panels, weights)
        if not biases:
            return Packed(panels, None)
        packed_bias = np.zeros(self._outputs, np.float32)
        for bias, first in zip(biases, self._first_outputs, strict=True):
            rows = np.arange(len(bias))
            packed_bias[first + rows + (rows - rows % self._lanes) * self._gated] = bias
        return Packed(panels, self._device.store(packed_bias, "float32"))

    def __call__(self, packed: Packed, x: Tensor) -> Tensor:
        out = self._device.empty(x.shape[0], self.columns)
        weights = packed.panels, self.type_code, packed.bias, self.activation_code, self._gated
        self._device.launch("linear", *matrix(out), *matrix(x), *weights)
        return out

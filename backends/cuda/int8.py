"""`--quantization int8`: weights in 8 bits, with activations as they are."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from ferrule.backends.cuda.kernels.linear import multiply_int8, widen_int8
from ferrule.backends.cuda.linear import output_type
from ferrule.backends.cuda.op import TritonOp
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.sdk import HostArray, Linear, LinearSpec, Ops
from ferrule.backends.sdk_torch import to_tensor

_GROUP = 32
"""Inputs that share a scale."""
_DEPTH = 128
_ROWS_AT_ONCE = 4096
_FEW_ROWS = 32
_DENSE_ROWS = 256
"""For more rows, it pays to widen the whole matrix once and give it to cuBLAS."""
# Narrow tiles for a decode step, so that even a small matrix fills the chip.
_FEW = Tiles(16, 16, 1, 2, 3), Tiles(16, 32, 1, 4, 4), Tiles(16, 64, 1, 4, 4)
_MANY = Tiles(64, 64, 1, 4, 3), Tiles(128, 64, 1, 4, 3), Tiles(64, 128, 1, 8, 3)
_WIDENED_COLUMNS = 32


class Quantized(NamedTuple):
    weights: Tensor
    scales: Tensor
    bias: Tensor | None


class TritonInt8Linear(TritonOp[LinearSpec], Linear[Tensor]):
    def __init__(self, spec: LinearSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        shape = f"{spec.in_features} x {sum(spec.out_features)}"
        many = _FEW if self.precision.activations == "float32" else _MANY
        self._few = self.choose_tiles("multiply_int8", shape, _FEW)
        self._many = self.choose_tiles("multiply_int8, many rows", shape, many)

    @classmethod
    def why_unsupported(cls, spec: LinearSpec, ops: Ops[Tensor]) -> str | None:
        return "a small matrix whose errors matter is not quantised" if spec.sensitive else None

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Quantized:
        spec, padding = self.spec, -self.spec.in_features % _DEPTH
        outputs, inputs = sum(spec.out_features), spec.in_features + padding
        whole = self.runtime.zeros((outputs, inputs), torch.int8)
        # In float16, the scale of a group of small weights would underflow.
        scales = self.runtime.zeros((outputs, inputs // _GROUP), torch.bfloat16)
        for weight, first in zip(weights, accumulate([0, *spec.out_features]), strict=False):
            for row in range(0, len(weight), _ROWS_AT_ONCE):
                piece = to_tensor(weight[row : row + _ROWS_AT_ONCE]).to(whole.device).float()
                groups = torch.nn.functional.pad(piece, (0, padding)).unflatten(1, (-1, _GROUP))
                place = slice(first + row, first + row + len(piece))
                scales[place] = groups.abs().amax(2) / 127
                scaled = (groups / scales[place, :, None]).nan_to_num(0)
                whole[place] = scaled.round().clamp(-127, 127).flatten(1)
        if not biases:
            return Quantized(whole, scales, None)
        bias = np.concatenate([part.astype(np.float32) for part in biases])
        return Quantized(whole, scales, self.device.store(bias, "float32"))

    def __call__(self, params: Quantized, x: Tensor) -> tuple[Tensor, ...]:
        # The head's matrix is too large to widen, and it sees few rows.
        is_dense = len(x) > _DENSE_ROWS and not self.spec.logits
        out = self._multiply_dense(params, x) if is_dense else self._multiply(params, x)
        return tuple(out.split(self.spec.out_features, 1))

    def _multiply(self, params: Quantized, x: Tensor) -> Tensor:
        weights, scales, bias = params
        out = self.runtime.empty((len(x), len(weights)), output_type(self, x))
        tiles = self._few if len(x) <= _FEW_ROWS else self._many
        self.launch(
            multiply_int8,
            (cdiv(len(x), tiles.rows), cdiv(len(weights), tiles.columns)),
            *(out, x, weights, scales, scales if bias is None else bias, len(x), x.stride(0)),
            tiles=tiles,
            INPUTS=self.spec.in_features,
            OUTPUTS=len(weights),
            BIAS=bias is not None,
            GROUP=_GROUP,
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
            DEPTH=_DEPTH,
        )
        return out

    def _multiply_dense(self, params: Quantized, x: Tensor) -> Tensor:
        weights, scales, bias = params
        (outputs, padded), matrix = weights.shape, self.runtime.empty(weights.shape, x.dtype)
        self.launch(
            widen_int8,
            (cdiv(outputs, _WIDENED_COLUMNS), padded // _DEPTH),
            *(matrix, weights, scales),
            PADDED=padded,
            OUTPUTS=outputs,
            GROUP=_GROUP,
            COLUMNS=_WIDENED_COLUMNS,
            DEPTH=_DEPTH,
        )
        bias = None if bias is None else bias.to(x.dtype)
        matrix = matrix[:, : x.shape[1]].contiguous()  # a copy only if the rows were padded
        return torch.nn.functional.linear(x.contiguous(), matrix, bias)

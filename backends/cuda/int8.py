"""The `Linear` op of `--quantization int8`: 8-bit weights, with unquantised activations."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from ferrule.backends.cuda.kernels.linear import dequantize_int8, multiply_int8
from ferrule.backends.cuda.linear import output_dtype
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.sdk import HostArray, Linear, LinearSpec, Ops
from ferrule.backends.sdk_torch import to_tensor

_GROUP_SIZE = 32
"""The number of input channels that share a scale."""
_DEPTH = 128
_PACK_CHUNK_ROWS = 4096
_FEW_ROWS = 32
_MAX_FUSED_ROWS = 256
"""The most rows for the fused kernel. For more, dequantising once and using cuBLAS is faster."""
# Narrow tiles for a decode step, so that even a small matrix fills the chip.
_FEW_ROW_TILES = Tiles(16, 16, 1, 2, 3), Tiles(16, 32, 1, 4, 4), Tiles(16, 64, 1, 4, 4)
_MANY_ROW_TILES = Tiles(64, 64, 1, 4, 3), Tiles(128, 64, 1, 4, 3), Tiles(64, 128, 1, 8, 3)
_DEQUANTIZE_COLUMNS = 32


class Int8Weights(NamedTuple):
    """A quantised matrix: int8 `[outputs, padded inputs]`, with a bfloat16 scale for each group."""

    weights: Tensor
    scales: Tensor
    bias: Tensor | None


class TritonInt8Linear(TritonOp[LinearSpec], Linear[Tensor]):
    """A weight-only int8 (W8A16) `Linear`, which quantises its matrices as they load."""

    def __init__(self, spec: LinearSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        shape = f"{spec.in_features} x {sum(spec.out_features)}"
        many = _FEW_ROW_TILES if self.precision.activations == "float32" else _MANY_ROW_TILES
        self._few_row_tiles = self.choose_tiles("multiply_int8", shape, _FEW_ROW_TILES)
        self._many_row_tiles = self.choose_tiles("multiply_int8, many rows", shape, many)

    @classmethod
    def why_unsupported(cls, spec: LinearSpec, ops: Ops[Tensor]) -> str | None:
        return "a small matrix whose errors matter is not quantised" if spec.sensitive else None

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Int8Weights:
        spec, padding = self.spec, -self.spec.in_features % _DEPTH
        outputs, inputs = sum(spec.out_features), spec.in_features + padding
        quantized = self.runtime.zeros((outputs, inputs), torch.int8)
        # In float16, the scale of a group of small weights would underflow.
        scales = self.runtime.zeros((outputs, inputs // _GROUP_SIZE), torch.bfloat16)
        for weight, first in zip(weights, accumulate([0, *spec.out_features]), strict=False):
            for row in range(0, len(weight), _PACK_CHUNK_ROWS):
                chunk = to_tensor(weight[row : row + _PACK_CHUNK_ROWS]).to(quantized.device).float()
                groups = torch.nn.functional.pad(chunk, (0, padding)).unflatten(
                    1, (-1, _GROUP_SIZE)
                )
                chunk_rows = slice(first + row, first + row + len(chunk))
                scales[chunk_rows] = groups.abs().amax(2) / 127
                scaled = (groups / scales[chunk_rows, :, None]).nan_to_num(0)
                quantized[chunk_rows] = scaled.round().clamp(-127, 127).flatten(1)
        if not biases:
            return Int8Weights(quantized, scales, None)
        bias = np.concatenate([part.astype(np.float32) for part in biases])
        return Int8Weights(quantized, scales, self.device.store(bias, "float32"))

    def __call__(self, params: Int8Weights, x: Tensor) -> tuple[Tensor, ...]:
        # The head's matrix is too large to dequantise, and it sees few rows.
        use_cublas = len(x) > _MAX_FUSED_ROWS and not self.spec.logits
        out = (
            self._dequantize_and_matmul(params, x) if use_cublas else self._fused_matmul(params, x)
        )
        return tuple(out.split(self.spec.out_features, 1))

    def _fused_matmul(self, params: Int8Weights, x: Tensor) -> Tensor:
        weights, scales, bias = params
        out = self.runtime.empty((len(x), len(weights)), output_dtype(self, x))
        tiles = self._few_row_tiles if len(x) <= _FEW_ROWS else self._many_row_tiles
        self.launch(
            multiply_int8,
            (cdiv(len(x), tiles.rows), cdiv(len(weights), tiles.columns)),
            *(out, x, weights, scales, scales if bias is None else bias, len(x), x.stride(0)),
            tiles=tiles,
            INPUTS=self.spec.in_features,
            OUTPUTS=len(weights),
            BIAS=bias is not None,
            GROUP=_GROUP_SIZE,
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
            DEPTH=_DEPTH,
        )
        return out

    def _dequantize_and_matmul(self, params: Int8Weights, x: Tensor) -> Tensor:
        weights, scales, bias = params
        (outputs, padded), matrix = weights.shape, self.runtime.empty(weights.shape, x.dtype)
        self.launch(
            dequantize_int8,
            (cdiv(outputs, _DEQUANTIZE_COLUMNS), padded // _DEPTH),
            *(matrix, weights, scales),
            PADDED=padded,
            OUTPUTS=outputs,
            GROUP=_GROUP_SIZE,
            COLUMNS=_DEQUANTIZE_COLUMNS,
            DEPTH=_DEPTH,
        )
        bias = None if bias is None else bias.to(x.dtype)
        matrix = matrix[:, : x.shape[1]].contiguous()  # a copy only if the rows were padded
        return torch.nn.functional.linear(x.contiguous(), matrix, bias)

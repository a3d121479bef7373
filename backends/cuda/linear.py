"""`--quantization int8`: weights in 8 bits, with activations as they are."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv

from ferrule.backends.cuda.kernels.linear import multiply_int8
from ferrule.backends.cuda.ops import TritonOp
from ferrule.backends.sdk import HostArray, Linear, LinearSpec, Ops
from ferrule.backends.sdk_torch import to_tensor

_GROUP = 32
"""Inputs that share a scale."""
_DEPTH = 128
_FEW_ROWS = 32
_ROWS_AT_ONCE = 4096


class Quantized(NamedTuple):
    weights: Tensor
    scales: Tensor
    bias: Tensor | None


class TritonInt8Linear(TritonOp[LinearSpec], Linear[Tensor]):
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
        weights, scales, bias = params
        out = self.runtime.empty((len(x), len(weights)), x.dtype)
        # Narrow tiles for a decode step, so that even a small matrix fills the chip.
        rows, columns = (16, 16) if len(x) <= _FEW_ROWS or x.itemsize == 4 else (64, 64)
        self.runtime.launch(
            multiply_int8,
            (cdiv(len(x), rows), cdiv(len(weights), columns)),
            *(out, x, weights, scales, scales if bias is None else bias, len(x), x.stride(0)),
            INPUTS=self.spec.in_features,
            OUTPUTS=len(weights),
            BIAS=bias is not None,
            GROUP=_GROUP,
            ROWS=rows,
            COLUMNS=columns,
            DEPTH=_DEPTH,
            num_warps=2 if columns == 16 else 4,
        )
        return tuple(out.split(self.spec.out_features, 1))

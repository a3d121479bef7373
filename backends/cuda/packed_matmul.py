"""The product of activations and a quantised matrix, by the kernel that suits the rows."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.fp8_matmul import multiply_in_fp8, tensor_core_scales
from ferrule.backends.cuda.kernels import quantized as kernels
from ferrule.backends.cuda.packing import Layout, PackedMatrix, allocate_matrix, write_matrix
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.sdk import HostArray, Matrix, QuantizedMatrix, WeightFormat

FEW_ROWS = 16
"""The most rows for the narrow tiles."""
MAX_FUSED_ROWS = 64
"""The most rows for the fused kernel. For more, dequantising once and using cuBLAS is faster."""

_FEW_ROW_TILES = Tiles(16, 64, 64, 4, 4), Tiles(16, 64, 128, 4, 4), Tiles(16, 128, 128, 8, 3)
_MANY_ROW_TILES = Tiles(64, 64, 64, 4, 3), Tiles(64, 128, 64, 8, 3), Tiles(64, 64, 128, 4, 3)
SHALLOW_TILES = Tiles(32, 128, 64, 16, 2), Tiles(16, 32, 32, 4, 2)
"""The tiles for float32, which uses no tensor cores, and for groups of under 8."""
_DEQUANTIZED_PER_PROGRAM = 4096
_SUMS_PER_PROGRAM = 512
# Split-K. Decoding weights is slow, so an SM needs several programs to hide it behind.
_PROGRAMS_PER_SM = 8
_MAX_SPLITS = 8
_MIN_SPLIT_DEPTH = 512


class PackedWeights(NamedTuple):
    """One or more quantised matrices stacked along their outputs, and their stacked bias."""

    matrix: PackedMatrix
    bias: Tensor | None = None
    fp8_scales: Tensor | None = None
    """The matrix's `tensor_core_scales`."""


def needs_shallow_tiles(op: TritonOp[Any], layout: Layout) -> bool:
    return op.precision.activations == "float32" or layout.span < 8


def fit_depth(candidates: Sequence[Tiles], layout: Layout) -> list[Tiles]:
    """Returns the tiles, each no deeper than the matrix, or than 64 words of its codes."""
    most = min(next_power_of_2(layout.padded), 64 * layout.per_word)
    return [replace(tiles, depth=min(tiles.depth, most)) for tiles in candidates]


def dequantize(
    op: TritonOp[Any], matrix: PackedMatrix, layout: Layout, ids: Tensor | None = None
) -> Tensor:
    """Returns the rows that `ids` lists, or all of them, in the type of the activations."""
    rows = len(matrix.codes if ids is None else ids)
    out = op.runtime.empty((rows, layout.inputs), getattr(torch, op.precision.activations))
    depth = min(next_power_of_2(layout.padded), 512)
    columns = _DEQUANTIZED_PER_PROGRAM // depth
    op.launch(
        kernels.dequantize_rows,
        (cdiv(rows, columns), cdiv(layout.inputs, depth)),
        *(out, matrix, ids, rows),
        LAYOUT=layout,
        COLUMNS=columns,
        DEPTH=depth,
    )
    return out


class PackedMatmul:
    """Packs and multiplies by one shape of quantised matrix, for `op`.

    With a `gate`, the matrix is a gate matrix and an up matrix, each of half the `outputs`. An LM
    head is never dequantised whole, being too large, and its inputs are never rounded.
    """

    def __init__(
        self,
        op: TritonOp[Any],
        format: WeightFormat,
        outputs: int,
        inputs: int,
        *,
        gate: str = "",
        is_head: bool = False,
    ) -> None:
        self._op, self._format, self._outputs = op, format, outputs
        self._gate, self._is_head = gate, is_head
        self.layout = layout = Layout.of(format, inputs)
        shape = f"{inputs} x {outputs}, {format.describe()}"
        few: Sequence[Tiles] = _FEW_ROW_TILES
        many: Sequence[Tiles] = _MANY_ROW_TILES
        if needs_shallow_tiles(op, layout):
            few = many = list(SHALLOW_TILES)
        self._few_row_tiles = op.choose_tiles("multiply_packed", shape, fit_depth(few, layout))
        self._many_row_tiles = op.choose_tiles(
            "multiply_packed, many rows", shape, fit_depth(many, layout)
        )
        self.has_gemv = layout.span >= 8 and not op.is_cautious
        if self.has_gemv:
            kernel = "multiply_packed_vector, gated" if gate else "multiply_packed_vector"
            self._gemv_tiles = op.choose_tiles(kernel, shape, self._gemv_candidates())

    def allocate(self) -> PackedWeights:
        """Returns a matrix of zeros."""
        sizes = self._outputs, self.layout.inputs
        return PackedWeights(allocate_matrix(self._op.runtime, self._format, *sizes))

    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray]) -> PackedWeights:
        op, matrix, bias, fp8_scales = self._op, self.allocate().matrix, None, None
        for part, first in zip(weights, accumulate(map(len, weights), initial=0), strict=False):
            write_matrix(matrix, first, part)
        if biases:
            stacked = np.concatenate([part.astype(np.float32) for part in biases])
            bias = op.device.store(stacked, op.precision.activations)
        if isinstance(weights[0], QuantizedMatrix) and not self._is_head:
            fp8_scales = tensor_core_scales(op, weights)
        return PackedWeights(matrix, bias, fp8_scales)

    def __call__(self, weights: PackedWeights, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns `[rows, outputs]`. For one row with `has_gemv`, any gate is already applied."""
        matrix, bias, fp8_scales = weights
        if matrix.order is not None:
            x, matrix = x.index_select(1, matrix.order[0]), matrix._replace(order=None)
        if len(x) == 1 and self.has_gemv:
            return self._gemv(x, matrix, bias, dtype)
        if fp8_scales is not None:
            out = multiply_in_fp8(self._op, x, matrix, fp8_scales)
            return out if bias is None else out.add_(bias)
        if len(x) > MAX_FUSED_ROWS and not self._is_head:
            floats = dequantize(self._op, matrix, self.layout)
            return functional.linear(x.contiguous(), floats, bias)
        return self._gemm(x, matrix, bias, dtype)

    def _gemv_candidates(self) -> list[Tiles]:
        """Returns tiles in which each thread loads 16 bytes from each of a few rows at a time."""
        layout = self.layout
        warp_depth = 32 * 4 * layout.per_word

        def tiles_for(rows: int, warps: int) -> Tiles:
            depth = min(next_power_of_2(layout.padded), warps * warp_depth)
            rows *= min(8, max(1, warp_depth // depth))  # a short row leaves threads for more
            used: Any = max(1, depth // warp_depth)
            return Tiles(columns=rows // (2 if self._gate else 1), depth=depth, warps=used)

        # More rows share the cost of loading the inputs, until their scales fill the registers.
        first, second = (4, 8) if layout.high_bits or layout.span < 16 else (8, 4)
        return [tiles_for(rows, warps) for warps in (4, 2, 8) for rows in (first, second)]

    def _gemv(
        self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        outputs, tiles = self._outputs // (2 if self._gate else 1), self._gemv_tiles
        out = self._op.runtime.empty((1, outputs), dtype)
        self._op.launch(
            kernels.multiply_packed_vector,
            (cdiv(outputs, tiles.columns),),
            *(out, x, matrix, bias),
            tiles=tiles,
            LAYOUT=self.layout,
            OUTPUTS=outputs,
            GATE=self._gate,
            COLUMNS=tiles.columns,
            DEPTH=tiles.depth,
        )
        return out

    def _split_depth(self, tiles: Tiles) -> int:
        """Returns the inputs that one program multiplies. Fewer give more programs."""
        op, inputs = self._op, self.layout.inputs
        programs = _PROGRAMS_PER_SM * op.runtime.chip.multiprocessors
        wanted = 1 if op.is_cautious else max(1, programs // cdiv(self._outputs, tiles.columns))
        splits = min(wanted, _MAX_SPLITS, cdiv(inputs, _MIN_SPLIT_DEPTH))
        return int(cdiv(inputs, splits * tiles.depth) * tiles.depth)

    def _gemm(
        self, x: Tensor, matrix: PackedMatrix, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        op, architecture = self._op, self._op.runtime.chip.architecture
        out = op.runtime.empty((len(x), self._outputs), dtype)
        tiles = self._few_row_tiles if len(x) <= FEW_ROWS else self._many_row_tiles
        split_depth = self._split_depth(tiles)
        splits = cdiv(self.layout.inputs, split_depth)
        partials = op.runtime.empty((splits, *out.shape), torch.float32) if splits > 1 else out
        op.launch(
            kernels.multiply_packed,
            (cdiv(len(x), tiles.rows) * cdiv(self._outputs, tiles.columns), splits),
            *(partials, x, matrix, None if splits > 1 else bias, len(x), x.stride(0)),
            tiles=tiles,
            LAYOUT=self.layout,
            OUTPUTS=self._outputs,
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
            DEPTH=tiles.depth,
            SPLIT_DEPTH=split_depth,
            # Unless it is given a limit, these chips' assemblers spill to save a few registers.
            **{"maxnreg": 255} if architecture == 89 or architecture >= 100 else {},
        )
        if splits > 1:
            op.launch(
                kernels.sum_splits,
                (len(x), cdiv(self._outputs, _SUMS_PER_PROGRAM)),
                *(out, partials, bias, len(x)),
                OUTPUTS=self._outputs,
                SPLITS=splits,
                WIDTH=_SUMS_PER_PROGRAM,
            )
        return out

"""The native ops that treat each row separately, such as norms, rope and gathers."""

from typing import Any

import torch
from torch import Tensor

from ferrule.backends.cpu.device import NativeOp, matrix_args, optional_matrix_args
from ferrule.backends.cpu.library import ACTIVATIONS
from ferrule.backends.sdk import (
    Activate,
    ActivateSpec,
    Activation,
    Add,
    AddLayerNorm,
    AddRMSNorm,
    ColumnRange,
    FillTokens,
    GatedActivation,
    LayerNorm,
    MeanRows,
    Multiply,
    NormSpec,
    Op,
    PutSparseRows,
    RMSNorm,
    Rope,
    SparseRows,
    TakeColumns,
    TakeRows,
)


def _norm(op: NativeOp[NormSpec], weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    out, spec = op.device.empty(*x.shape), op.spec
    op.device.launch(
        "norm", *matrix_args(out), *matrix_args(x), weight, bias, spec.size, float(spec.eps)
    )
    return out


def _add_norm(
    op: NativeOp[NormSpec], weight: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor
) -> tuple[Tensor, Tensor]:
    out, total = op.device.empty(*x.shape), op.device.empty(*x.shape)
    matrices = *matrix_args(out), *matrix_args(total), *matrix_args(x), *matrix_args(residual)
    op.device.launch("add_norm", *matrices, weight, bias, float(op.spec.eps))
    return out, total


def _activate(op: NativeOp[Any], spec: ActivateSpec, x: Tensor, up: Tensor | None) -> Tensor:
    out, factors = op.device.empty(*x.shape), optional_matrix_args(up)
    settings = ACTIVATIONS.index(spec.function), float(spec.inner), float(spec.outer)
    op.device.launch("activate", *matrix_args(out), *matrix_args(x), *factors, *settings)
    return out


class NativeRMSNorm(NativeOp[NormSpec], RMSNorm[Tensor]):
    """RMS norm, on the `norm` kernel with no bias."""

    def __call__(self, weight: Tensor, x: Tensor) -> Tensor:
        return _norm(self, weight, None, x)


class NativeLayerNorm(NativeOp[NormSpec], LayerNorm[Tensor]):
    """Layer norm, on the `norm` kernel."""

    def __call__(self, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return _norm(self, weight, bias, x)


class NativeAddRMSNorm(NativeOp[NormSpec], AddRMSNorm[Tensor]):
    """The residual add and RMS norm in one pass."""

    def __call__(self, weight: Tensor, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return _add_norm(self, weight, None, x, residual)


class NativeAddLayerNorm(NativeOp[NormSpec], AddLayerNorm[Tensor]):
    """The residual add and layer norm in one pass."""

    def __call__(
        self, weight: Tensor, bias: Tensor, x: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        return _add_norm(self, weight, bias, x, residual)


class NativeAdd(NativeOp[None], Add[Tensor]):
    """Addition, on the `add_norm` kernel with no norm."""

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        total = matrix_args(self.device.empty(*x.shape))
        self.device.launch(
            "add_norm", *total, *total, *matrix_args(x), *matrix_args(y), None, None, 0.0
        )
        return total[0]


class NativeActivate(NativeOp[ActivateSpec], Activate[Tensor]):
    """An activation function with input and output scales."""

    def __call__(self, x: Tensor) -> Tensor:
        return _activate(self, self.spec, x, None)


class NativeGatedActivation(NativeOp[Activation], GatedActivation[Tensor]):
    """The gated activation on its own, for a gate and an up matrix that cannot share a matmul."""

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return _activate(self, ActivateSpec(self.spec), gate, up)


class NativeMultiply(NativeOp[None], Multiply[Tensor]):
    """An elementwise product, with `y` broadcast over the rows or the columns."""

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.device.empty(*x.shape)
        self.device.launch("multiply", *matrix_args(out), *matrix_args(x), *matrix_args(y))
        return out


class NativeTakeColumns(NativeOp[ColumnRange], TakeColumns[Tensor]):
    """A view of some columns, which needs no kernel."""

    def __call__(self, x: Tensor) -> Tensor:
        return x[:, self.spec.start : self.spec.stop]


class NativeRope(NativeOp[int], Rope[Tensor]):
    """Rope on its own, for an attention op that does not fuse it."""

    def __call__(self, table: Tensor, positions: Tensor, x: Tensor) -> Tensor:
        out = self.device.empty(*x.shape)
        self.device.launch("rope", *matrix_args(out), *matrix_args(x), table, positions, self.spec)
        return out


class NativeMeanRows(NativeOp[None], MeanRows[Tensor]):
    """Mean pooling over spans of rows."""

    def __call__(self, x: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        out = self.device.empty(starts.shape[0], x.shape[1])
        self.device.launch("mean_rows", *matrix_args(out), *matrix_args(x), starts, ends)
        return out


class NativeTakeRows(NativeOp[None], TakeRows[Tensor]):
    """A gather of rows."""

    def __call__(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self.device.empty(indices.shape[0], x.shape[1])
        self.device.launch("take_rows", *matrix_args(out), *matrix_args(x), indices)
        return out


class NativePutSparseRows(NativeOp[int], PutSparseRows[Tensor]):
    """Rewrites rows of the sampler's state in one kernel."""

    def __call__(self, table: Tensor, rows: SparseRows[Tensor]) -> Tensor:
        arrays = rows.slots, rows.masks, *(rows.entries or (None, None, None))
        counts = rows.slots.shape[0], rows.entries[0].shape[0] if rows.entries else 0
        self.device.launch("put_sparse_rows", *matrix_args(table), *arrays, *counts)
        return table


class NativeFillTokens(NativeOp[None], FillTokens[Tensor]):
    """Replaces placeholder ids with the last sampled tokens."""

    def __call__(self, token_ids: Tensor, last_tokens: Tensor) -> Tensor:
        out = self.device.empty(*token_ids.shape, dtype=torch.int32)
        self.device.launch("fill_tokens", out, token_ids, last_tokens, token_ids.shape[0])
        return out


OPS: list[type[Op[Any, Any]]] = [
    NativeRMSNorm,
    NativeLayerNorm,
    NativeAddRMSNorm,
    NativeAddLayerNorm,
    NativeAdd,
    NativeActivate,
    NativeGatedActivation,
    NativeMultiply,
    NativeTakeColumns,
    NativeRope,
    NativeMeanRows,
    NativeTakeRows,
    NativePutSparseRows,
    NativeFillTokens,
]

"""Ops that work on one row at a time."""

from typing import Any

import torch
from torch import Tensor

from ferrule.backends.cpu.device import Native, matrix
from ferrule.backends.cpu.library import ACTIVATIONS
from ferrule.backends.sdk import (
    Activate,
    ActivateSpec,
    Add,
    AddLayerNorm,
    AddRMSNorm,
    FillTokens,
    LayerNorm,
    MeanRows,
    NormSpec,
    Op,
    PutSparseRows,
    RMSNorm,
    Rope,
    SparseRows,
    TakeRows,
    map_leaves,
)
from ferrule.backends.sdk_torch import to_tensor


def _norm(op: Native[NormSpec], weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    out, spec = op.device.empty(*x.shape), op.spec
    op.device.launch("norm", *matrix(out), *matrix(x), weight, bias, spec.size, float(spec.eps))
    return out


def _add_norm(
    op: Native[NormSpec], weight: Tensor, bias: Tensor | None, x: Tensor, residual: Tensor
) -> tuple[Tensor, Tensor]:
    out, total = op.device.empty(*x.shape), op.device.empty(*x.shape)
    matrices = *matrix(out), *matrix(total), *matrix(x), *matrix(residual)
    op.device.launch("add_norm", *matrices, weight, bias, float(op.spec.eps))
    return out, total


class NativeRMSNorm(Native[NormSpec], RMSNorm[Tensor]):
    def __call__(self, weight: Tensor, x: Tensor) -> Tensor:
        return _norm(self, weight, None, x)


class NativeLayerNorm(Native[NormSpec], LayerNorm[Tensor]):
    def __call__(self, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return _norm(self, weight, bias, x)


class NativeAddRMSNorm(Native[NormSpec], AddRMSNorm[Tensor]):
    def __call__(self, weight: Tensor, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        return _add_norm(self, weight, None, x, residual)


class NativeAddLayerNorm(Native[NormSpec], AddLayerNorm[Tensor]):
    def __call__(
        self, weight: Tensor, bias: Tensor, x: Tensor, residual: Tensor
    ) -> tuple[Tensor, Tensor]:
        return _add_norm(self, weight, bias, x, residual)


class NativeAdd(Native[None], Add[Tensor]):
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        total = matrix(self.device.empty(*x.shape))
        self.device.launch("add_norm", *total, *total, *matrix(x), *matrix(y), None, None, 0.0)
        return total[0]


class NativeActivate(Native[ActivateSpec], Activate[Tensor]):
    def __call__(self, x: Tensor) -> Tensor:
        out, spec = self.device.empty(*x.shape), self.spec
        settings = ACTIVATIONS.index(spec.function), float(spec.inner), float(spec.outer)
        self.device.launch("activate", *matrix(out), *matrix(x), *settings)
        return out


class NativeRope(Native[int], Rope[Tensor]):
    def __call__(self, table: Tensor, positions: Tensor, x: Tensor) -> Tensor:
        out = self.device.empty(*x.shape)
        self.device.launch("rope", *matrix(out), *matrix(x), table, positions, self.spec)
        return out


class NativeMeanRows(Native[None], MeanRows[Tensor]):
    def __call__(self, x: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        out = self.device.empty(starts.shape[0], x.shape[1])
        self.device.launch("mean_rows", *matrix(out), *matrix(x), starts, ends)
        return out


class NativeTakeRows(Native[None], TakeRows[Tensor]):
    def __call__(self, x: Tensor, indices: Tensor) -> Tensor:
        out = self.device.empty(indices.shape[0], x.shape[1])
        self.device.launch("take_rows", *matrix(out), *matrix(x), indices)
        return out


class NativePutSparseRows(Native[int], PutSparseRows[Tensor]):
    def __call__(self, table: Tensor, rows: SparseRows) -> Tensor:
        arrays, counts = map_leaves(to_tensor, rows), (len(rows.slots), len(rows.entry_slots))
        self.device.launch("put_sparse_rows", *matrix(table), *arrays, *counts)
        return table


class NativeFillTokens(Native[None], FillTokens[Tensor]):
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
    NativeRope,
    NativeMeanRows,
    NativeTakeRows,
    NativePutSparseRows,
    NativeFillTokens,
]

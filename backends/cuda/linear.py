"""The unquantised matmul ops. One row uses a Triton GEMV, and more use cuBLAS."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.kernels.linear import multiply_vector
from ferrule.backends.cuda.kernels.rowwise import ACTIVATIONS
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.sdk import (
    Embedding,
    GatedActivation,
    GatedMLP,
    GatedMLPSpec,
    HostArray,
    Linear,
    LinearSpec,
    Ops,
    Tree,
)
from ferrule.backends.sdk_torch import to_tensor


class DenseWeights(NamedTuple):
    """One or more matrices stacked along their outputs, and their stacked bias."""

    weight: Tensor
    """The stacked matrix, `[outputs, inputs]`."""
    bias: Tensor | None


def _stack(op: TritonOp[Any], parts: Sequence[HostArray]) -> Tensor:
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    stacked = op.device.zeros(shape, op.precision.activations)
    for part, first in zip(parts, accumulate(map(len, parts), initial=0), strict=False):
        stacked[first : first + len(part)].copy_(to_tensor(part).to(stacked.device))
    return stacked


def _pack(
    op: TritonOp[Any], weights: Sequence[HostArray], biases: Sequence[HostArray]
) -> DenseWeights:
    return DenseWeights(_stack(op, weights), _stack(op, biases) if biases else None)


def _gemv_tiles(op: TritonOp[Any], inputs: int, outputs: int, *, gated: bool) -> Tiles:
    def tiles_for(num_weights: int, max_depth: int, warps: Any) -> Tiles:
        depth = min(next_power_of_2(inputs), max_depth)
        return Tiles(columns=num_weights // depth // (1 + gated), depth=depth, warps=warps)

    candidates = [
        *(tiles_for(4096, 1024, 4), tiles_for(4096, 512, 4), tiles_for(8192, 2048, 8)),
        *(tiles_for(2048, 1024, 4), Tiles(library=True)),
    ]
    if inputs >= 2048 and not gated:  # few programs, so each needs more loads in flight
        candidates.insert(0, tiles_for(8192, 2048, 4))
    kernel = "multiply_vector, gated" if gated else "multiply_vector"
    return op.choose_tiles(kernel, f"{inputs} x {outputs}", candidates, Tiles(library=True))


def _gemv(
    op: TritonOp[Any], tiles: Tiles, out: Tensor, x: Tensor, matrix: DenseWeights, gate: str = ""
) -> None:
    weight, bias = matrix
    op.launch(
        multiply_vector,
        (cdiv(out.shape[1], tiles.columns),),
        *(out, x, weight, weight if bias is None else bias),
        tiles=tiles,
        INPUTS=x.shape[1],
        OUTPUTS=out.shape[1],
        BIAS=bias is not None,
        GATE=gate,
        COLUMNS=tiles.columns,
        DEPTH=tiles.depth,
    )


def output_dtype(op: TritonOp[LinearSpec], x: Tensor) -> torch.dtype:
    return torch.float32 if op.spec.logits and op.precision.float32_logits else x.dtype


class TritonLinear(TritonOp[LinearSpec], Linear[Tensor]):
    """A `Linear` that stacks its matrices into one matmul."""

    def __init__(self, spec: LinearSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._tiles = _gemv_tiles(self, spec.in_features, sum(spec.out_features), gated=False)

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> DenseWeights:
        return _pack(self, weights, biases)

    def __call__(self, params: DenseWeights, x: Tensor) -> tuple[Tensor, ...]:
        dtype = output_dtype(self, x)
        if len(x) == 1 and not self._tiles.library:
            out = self.runtime.empty((1, len(params.weight)), dtype)
            _gemv(self, self._tiles, out, x, params)
        elif dtype == x.dtype:
            out = functional.linear(x.contiguous(), *params)
        else:
            out = self.runtime.matmul_to_float32(x, params.weight)
            out = out if params.bias is None else out.add_(params.bias)
        return tuple(out.split(self.spec.out_features, 1))


class TritonGatedMLP(TritonOp[GatedMLPSpec], GatedMLP[Tensor]):
    """A gated MLP. For one row, the gate and up matmuls and the activation are one launch."""

    def __init__(self, spec: GatedMLPSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        hidden, inner = spec.hidden_size, spec.intermediate_size
        self._tiles = _gemv_tiles(self, hidden, inner, gated=True)
        self._activation: GatedActivation[Tensor] = ops.get(GatedActivation, spec.activation)
        self._down: Linear[Tensor] = ops.get(Linear, LinearSpec(inner, (hidden,), spec.bias))

    @classmethod
    def why_unsupported(cls, spec: GatedMLPSpec, ops: Ops[Tensor]) -> str | None:
        return None if spec.activation in ACTIVATIONS else f"it has no {spec.activation}"

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Tree:
        return _pack(self, weights[:2], biases[:2]), self._down.pack(weights[2:], biases[2:])

    def __call__(self, params: Tree, x: Tensor) -> Tensor:
        gate_up, down = params
        if len(x) == 1 and not self._tiles.library:
            inner = self.runtime.empty((1, self.spec.intermediate_size), x.dtype)
            _gemv(self, self._tiles, inner, x, gate_up, self.spec.activation)
        else:
            inner = self._activation(*functional.linear(x.contiguous(), *gate_up).chunk(2, 1))
        return self._down(down, inner)[0]


class TiedEmbedding(Embedding[Tensor]):
    """torch's embedding lookup, which can share the matrix of a tied `TritonLinear` head."""

    name = "torch"
    priority = -5

    def pack(self, table: HostArray) -> Tree:
        return self.device.store(table, self.precision.activations)

    def share(self, head: Linear[Tensor], head_params: Tree) -> Tree | None:
        return head_params.weight if isinstance(head, TritonLinear) else None

    def __call__(self, params: Tree, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, params)

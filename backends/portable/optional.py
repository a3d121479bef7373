"""The ops that only some models need, in plain torch."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.backends.portable.ops import ACTIVATIONS, Portable, linear
from ferrule.backends.sdk import (
    Activate,
    Experts,
    HostArray,
    LayerNorm,
    LocalTokens,
    MeanRows,
    Op,
    PackedAttention,
    StepShape,
    Tree,
    pad,
)
from ferrule.backends.sdk_torch import TorchDevice


class PortableLayerNorm(Portable, LayerNorm[Tensor]):
    """The reference `LayerNorm`, computed in float32."""

    def __call__(self, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return functional.layer_norm(x.float(), x.shape[1:], weight, bias, self.spec.eps).type_as(x)


class PortableActivate(Portable, Activate[Tensor]):
    """The reference `Activate`."""

    def __call__(self, x: Tensor) -> Tensor:
        spec, function = self.spec, ACTIVATIONS[self.spec.function]
        if spec.inner == spec.outer == 1:
            return function(x)
        return (spec.outer * function(spec.inner * x.float())).type_as(x)


class PortableExperts(Portable, Experts[Tensor]):
    """The reference MoE layer. An expert runs on every row, since a gather needs a host sync."""

    device: TorchDevice

    def pack(self, experts: Iterable[Sequence[HostArray]]) -> Tree:
        store, dtype = self.device.store, self.precision.activations
        return tuple(tuple(store(matrix, dtype) for matrix in expert) for expert in experts)

    def __call__(self, params: Tree, x: Tensor, router_logits: Tensor) -> Tensor:
        logits = router_logits.float()
        best = logits.argsort(descending=True, stable=True)[:, : self.spec.top_k]
        chosen = torch.zeros_like(logits, dtype=torch.bool).scatter(1, best, True)
        competing = logits.masked_fill(~chosen, -torch.inf) if self.spec.renormalize else logits
        weights, out = competing.softmax(1), torch.zeros_like(x, dtype=torch.float32)
        for index, (gate, up, down) in enumerate(params):
            if self.device.may_have(chosen[:, index]):
                y = linear(ACTIVATIONS[self.spec.activation](linear(x, gate)) * linear(x, up), down)
                out = torch.where(chosen[:, index, None], out + y * weights[:, index, None], out)
        return out.type_as(x)


class PortablePackedAttention(Portable, PackedAttention[Tensor]):
    """The reference encoder attention: torch's SDPA on one sequence at a time."""

    reads_device = True

    def prepare(self, query_starts: HostArray, shape: StepShape) -> Tree:
        return pad(query_starts, shape.sequences + 1, fill=query_starts[-1])

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, meta: Tensor) -> Tensor:
        out = q.new_zeros(q.shape)
        heads = [x.unflatten(1, (-1, self.spec.head_size)).transpose(0, 1) for x in (q, k, v)]
        for start, end in pairwise(meta.tolist()):
            if start < end:
                query, key, value = (x[None, :, start:end] for x in heads)
                attended = functional.scaled_dot_product_attention(
                    query, key, value, scale=self.spec.scale
                )
                # torch takes a short row of NaN scores for a masked one, and gives it zeros.
                attended = attended.where(query.isfinite() & key.isfinite(), torch.nan)
                out[start:end] = attended[0].transpose(0, 1).flatten(1)
        return out


class PortableMeanRows(Portable, MeanRows[Tensor]):
    """The reference `MeanRows`, as one matmul by a mask of the spans."""

    def __call__(self, x: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        rows, wide = torch.arange(len(x), device=x.device), x.float()
        inside = (starts[:, None] <= rows) & (rows < ends[:, None])
        # A row that has overflowed must spoil its own span and, though 0 * inf is NaN, no other.
        has_overflow = (inside & ~wide.isfinite().all(1)).any(1, keepdim=True)
        means = inside.float() @ wide.nan_to_num(0, 0, 0) / (ends - starts)[:, None]
        return means.masked_fill(has_overflow, torch.nan).type_as(x)


class PortableLocalTokens(Portable, LocalTokens[Tensor]):
    """The reference `LocalTokens`."""

    def __call__(self, token_ids: Tensor) -> Tensor:
        local = token_ids - self.spec.first
        return local.masked_fill((local < 0) | (local >= self.spec.count), self.spec.count)


OPS: list[type[Op[Any, Any]]] = [
    PortableLayerNorm,
    PortableActivate,
    PortableExperts,
    PortablePackedAttention,
    PortableMeanRows,
    PortableLocalTokens,
]

"""The ops for which torch has a kernel that is much faster than the portable body."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.backends.portable.base import Portable
from ferrule.backends.sdk import HostArray, LayerNorm, PackedAttention, StepShape, Tree, pad


class TorchLayerNorm(Portable, LayerNorm[Tensor]):
    """torch's fused layer norm, in float32."""

    def __call__(self, weight: Tensor, bias: Tensor, x: Tensor) -> Tensor:
        return functional.layer_norm(x.float(), x.shape[1:], weight, bias, self.spec.eps).type_as(x)


class TorchPackedAttention(Portable, PackedAttention[Tensor]):
    """Encoder attention as torch's SDPA, on one sequence at a time."""

    reads_device = True
    extras = frozenset({"radius", "relative_bias"})

    def prepare(self, query_starts: HostArray, shape: StepShape) -> Tree:
        return pad(query_starts, shape.sequences + 1, fill=query_starts[-1])

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, meta: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        out = q.new_zeros(q.shape)
        heads = [x.unflatten(1, (-1, self.spec.head_size)).transpose(0, 1) for x in (q, k, v)]
        for start, end in pairwise(meta.tolist()):
            if start < end:
                query, key, value = (x[None, :, start:end] for x in heads)
                attended = functional.scaled_dot_product_attention(
                    query, key, value, self._mask(query, bias), scale=self.spec.scale
                )
                # torch takes a short row of NaN scores for a masked one, and gives it zeros.
                attended = attended.where(query.isfinite() & key.isfinite(), torch.nan)
                out[start:end] = attended[0].transpose(0, 1).flatten(1)
        return out

    def _mask(self, query: Tensor, bias: Tensor | None) -> Tensor | None:
        """Returns what to add to one sequence's scores, if anything."""
        radius, reach = self.spec.radius, self.spec.bias_radius
        if radius is None and bias is None:
            return None
        positions = torch.arange(query.shape[2], device=query.device)
        distances = positions - positions[:, None]
        mask = (
            query.new_zeros(()) if bias is None else bias[:, distances.clip(-reach, reach) + reach]
        )
        return mask if radius is None else mask.where(distances.abs() <= radius, -torch.inf)


OPS: list[type[Portable]] = [TorchLayerNorm, TorchPackedAttention]

"""The ops for which torch has a kernel that is much faster than the portable body."""

from functools import partial
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.backends.portable.base import LOCAL_TILE_SIZE, Portable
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
                attended = self._attend(query, key, value, bias)
                # torch takes a short row of NaN scores for a masked one, and gives it zeros.
                attended = attended.where(query.isfinite() & key.isfinite(), torch.nan)
                out[start:end] = attended[0].transpose(0, 1).flatten(1)
        return out

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> Tensor:
        """Attends within one sequence. A mask is quadratic in size, so it is made in tiles."""
        spec, length = self.spec, query.shape[2]
        attend = partial(functional.scaled_dot_product_attention, scale=spec.scale)
        if spec.radius is None and bias is None:
            return attend(query, key, value)
        if bias is not None:  # some of torch's kernels want it in the queries' type
            query, key, value = query.float(), key.float(), value.float()
        radius = length if spec.radius is None else spec.radius
        positions, tiles = torch.arange(length, device=query.device), []
        for start in range(0, length, LOCAL_TILE_SIZE):
            own = slice(start, start + LOCAL_TILE_SIZE)
            seen = slice(max(0, start - radius), own.stop + radius)
            distances = positions[seen] - positions[own, None]
            mask = distances.abs() <= radius
            if bias is not None:
                reach = spec.bias_radius
                mask = bias[:, distances.clip(-reach, reach) + reach].where(mask, -torch.inf)
            tiles.append(attend(query[:, :, own], key[:, :, seen], value[:, :, seen], mask))
        return torch.cat(tiles, 2)


OPS: list[type[Portable]] = [TorchLayerNorm, TorchPackedAttention]

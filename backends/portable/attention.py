"""Paged attention in plain torch, one sequence at a time. It is the reference to read first."""

import torch
from torch import Tensor

from ferrule.backends.portable.ops import Portable
from ferrule.backends.sdk import AttentionBatch, PagedMeta, Tree, UnfusedAttention
from ferrule.backends.sdk_torch import torch_dtype

_MAX_SCORES = 2**24
"""The most attention scores held at once. Queries are tiled, so memory is not quadratic."""


class PortableAttention(Portable, UnfusedAttention[Tensor]):
    """The reference attention, which loops over sequences on the host.

    Keys and values are each `[slots, kv_heads, head_size]`, with a spare last slot for padding.
    """

    reads_device = True
    extras = frozenset({"softcap"})

    def bytes_per_block(self) -> int:
        spec, itemsize = self.spec, torch_dtype(self.precision.kv).itemsize
        return 2 * spec.block_size * spec.num_kv_heads * spec.head_size * itemsize

    def allocate(self, num_blocks: int) -> Tree:
        shape = (num_blocks * self.spec.block_size + 1, self.spec.num_kv_heads, self.spec.head_size)
        return tuple(self.device.zeros(shape, self.precision.kv) for _ in "kv")

    def prepare(self, batch: AttentionBatch) -> Tree:
        return batch.padded(padding_slot=-1)  # as an index, the spare slot at the end

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, kv: Tree, meta: PagedMeta[Tensor]
    ) -> tuple[Tensor, Tree]:
        heads = (-1, self.spec.head_size)
        for cache, new in zip(kv, (k, v), strict=True):
            cache[meta.kv_slots] = new.unflatten(1, heads).to(cache.dtype)

        queries = q.unflatten(1, heads)
        out = torch.zeros_like(queries)
        starts, lengths = meta.query_starts.tolist(), meta.lengths.tolist()
        for index, length in enumerate(lengths):
            tile_size = max(1, _MAX_SCORES // max(1, length * self.spec.num_heads))
            for start in range(starts[index], starts[index + 1], tile_size):
                end = min(start + tile_size, starts[index + 1])
                num_visible = length - (starts[index + 1] - end)
                table = meta.block_tables[index]
                out[start:end] = self._attend_tile(queries[start:end], kv, table, num_visible)
        return out.flatten(1), kv

    def _attend_tile(self, queries: Tensor, kv: Tree, table: Tensor, length: int) -> Tensor:
        """Attends with `queries` that stand at the last positions before `length`."""
        spec, first_query = self.spec, length - len(queries)
        window = spec.window or length
        positions = torch.arange(max(0, first_query - window + 1), length, device=table.device)
        slots = table[positions // spec.block_size] * spec.block_size + positions % spec.block_size
        distance = positions[-len(queries) :, None] - positions
        visible = (distance >= 0) & (distance < window)
        keys, values = (cache[slots].float() for cache in kv)
        grouped = queries.float().unflatten(1, (spec.num_kv_heads, spec.group_size))
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
        if spec.softcap:
            scores = spec.softcap * (scores / spec.softcap).tanh()
        weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2)

"""A correct paged attention in plain torch, cut into small methods that a fault can replace."""

import torch

from ferrule.backends.sdk import UnfusedAttention
from ferrule.backends.sdk_torch import torch_dtype

QUERY_TILE = 256


class PlainAttention(UnfusedAttention):
    """Keys and values are each `[slots, kv_heads, head_size]`. Padding goes to a spare slot."""

    reads_device = True
    extras = frozenset({"softcap"})

    def bytes_per_block(self):
        spec, itemsize = self.spec, torch_dtype(self.precision.kv).itemsize
        return 2 * spec.block_size * spec.num_kv_heads * spec.head_size * itemsize

    def allocate(self, num_blocks):
        shape = (num_blocks * self.spec.block_size + 1, self.spec.num_kv_heads, self.spec.head_size)
        return tuple(self.device.zeros(shape, self.precision.kv) for _ in "kv")

    def attend(self, q, k, v, kv, meta):
        q, k, v = (x.unflatten(1, (-1, self.spec.head_size)) for x in (q, k, v))
        self.write(k, v, kv, meta.kv_slots)
        out = torch.zeros_like(q)
        starts = meta.query_starts.tolist()
        for index, length in enumerate(meta.lengths.tolist()):
            rows = slice(starts[index], starts[index + 1])
            if rows.stop > rows.start:
                out[rows] = self.sequence(q[rows], kv, meta.block_tables[index], length)
        return out.flatten(1), kv

    def write(self, k, v, kv, slots):
        for cache, new in zip(kv, (k, v), strict=True):
            cache[slots] = new.to(cache.dtype)

    def sequence(self, q, kv, table, length):
        """Attends with the queries that stand at the last positions before `length`."""
        positions = torch.arange(length - len(q), length)
        tiles = zip(q.split(QUERY_TILE), positions.split(QUERY_TILE), strict=True)
        return torch.cat([self.tile(*tile, kv, table) for tile in tiles])

    def tile(self, q, query_positions, kv, table):
        positions = self.key_positions(int(query_positions[0]), int(query_positions[-1]))
        keys, values = (cache[self.slots(table, positions)].float() for cache in kv)
        grouped = q.float().unflatten(1, (self.spec.num_kv_heads, -1))
        scores = self.scores(grouped, keys)
        hidden = ~self.visible(query_positions[:, None] - positions)
        return self.mix(scores.masked_fill(hidden, -torch.inf), values).flatten(1, 2)

    def key_positions(self, first_query, last_query):
        window = self.spec.window or last_query + 1
        return torch.arange(max(0, first_query - window + 1), last_query + 1)

    def slots(self, table, positions):
        size = self.spec.block_size
        return table[positions // size].long() * size + positions % size

    def scores(self, grouped, keys):
        scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * self.spec.scale
        cap = self.spec.softcap
        return cap * (scores / cap).tanh() if cap else scores

    def visible(self, distance):
        return (distance >= 0) & (distance < (self.spec.window or torch.inf))

    def mix(self, scores, values):
        return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values)

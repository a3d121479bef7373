"""Paged attention on torch's FlexAttention."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention

from ferrule.backends.sdk import PagedMeta, Tree, UnfusedAttention
from ferrule.backends.sdk_torch import torch_dtype

_COMPILER = "eager"
"""The `torch.compile` backend. "eager" only traces, so it is quick and needs no C++ compiler."""
_QUERIES_PER_CALL = 128
"""The most queries in one call, which bounds the scores that are held at once."""


class FlexAttention(UnfusedAttention[Tensor]):
    """Paged attention that gathers each sequence's keys and calls FlexAttention.

    The KV cache is `[2, kv_heads, slots, head_size]`. Padding's slot, -1, is a spare at the end.
    """

    name = "flex"
    allows_freed_blocks = True
    priority = -200  # below the portable fallback: installing this changes no default
    reads_device = True

    def bytes_per_block(self) -> int:
        spec, itemsize = self.spec, torch_dtype(self.precision.kv).itemsize
        return 2 * spec.num_kv_heads * spec.block_size * spec.head_size * itemsize

    def allocate(self, num_blocks: int) -> Tree:
        spec = self.spec
        shape = (2, spec.num_kv_heads, num_blocks * spec.block_size + 1, spec.head_size)
        return self.device.zeros(shape, self.precision.kv)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, kv: Tensor, meta: PagedMeta[Tensor]
    ) -> tuple[Tensor, Tensor]:
        def by_head(x: Tensor) -> Tensor:
            return x.reshape(len(x), -1, self.spec.head_size).transpose(0, 1)

        kv[:, :, meta.kv_slots] = torch.stack([by_head(k), by_head(v)]).to(kv.dtype)

        out = q.new_zeros(q.shape)
        starts, lengths = meta.query_starts.tolist(), meta.lengths.tolist()
        for index, length in enumerate(lengths):
            for start in range(starts[index], starts[index + 1], _QUERIES_PER_CALL):
                end = min(start + _QUERIES_PER_CALL, starts[index + 1])
                num_visible = length - (starts[index + 1] - end)
                slots = self._visible_slots(meta.block_tables[index], end - start, num_visible)
                attended = self._attend_to(by_head(q[start:end]), *kv.index_select(2, slots))
                by_head(out[start:end]).copy_(attended)
        return out, kv

    def _visible_slots(self, table: Tensor, num_queries: int, length: int) -> Tensor:
        """Returns the KV slots that the queries ending at `length` see. None is unwritten."""
        size, window = self.spec.block_size, self.spec.window or length
        first = max(0, length - num_queries - window + 1)
        positions = torch.arange(first, length, device=table.device)
        return table[positions // size] * size + positions % size

    def _attend_to(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attends on `[heads, tokens, head_size]` arrays. The queries align with the last keys."""
        q, k, v = (_contiguous_batch(x) for x in (queries, keys, values))
        q *= self.spec.scale
        if q.shape[2] == 1:  # nothing to mask, and torch would compile a size of 1 apart
            out = scaled_dot_product_attention(q, k, v, scale=1, enable_gqa=True)[0]
            # torch gives zeros for a short row of NaN scores, which would hide an overflow.
            return out.where(q.isfinite().all() & k.isfinite().all(), torch.nan)
        for x in (q, k, v):
            torch._dynamo.mark_dynamic(x, 2)
        query_offset = torch.tensor(k.shape[2] - q.shape[2], device=q.device)
        window = torch.tensor(self.spec.window or k.shape[2], device=q.device)
        compiled = _compiled(self.spec.num_heads, self.spec.num_kv_heads, self.spec.head_size)
        return compiled(q, k, v, query_offset, window)[0]


def _contiguous_batch(x: Tensor) -> Tensor:
    """Copies `x` into a float32 batch of one, since the compiled function guards on strides."""
    return x.new_empty((1, *x.shape), dtype=torch.float32).copy_(x)


@cache
def _compiled(*head_sizes: int) -> Callable[..., Tensor]:
    """Compiles attention for one head geometry, so that each has its own recompile limit."""
    compile_isolated = partial(torch.compile, isolate_recompiles=True)
    return compile_isolated(_windowed_causal, fullgraph=True, dynamic=False, backend=_COMPILER)


def _windowed_causal(
    q: Tensor, k: Tensor, v: Tensor, query_offset: Tensor, window: Tensor
) -> Tensor:
    """Causal attention with a window. `query_offset` keys precede the first query's own."""

    def mask(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        distance = query + query_offset - key
        return torch.where((distance >= 0) & (distance < window), score, -torch.inf)

    return flex_attention(q, k, v, score_mod=mask, scale=1.0, enable_gqa=True)

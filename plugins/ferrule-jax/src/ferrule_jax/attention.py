"""Paged attention for static shapes: equal tiles of queries, and an online softmax."""

from functools import partial
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ferrule.backends.sdk import (
    AttentionBatch,
    AttentionSpec,
    FloatType,
    HostArray,
    Tree,
    UnfusedAttention,
    pad,
)
from ferrule_jax.ops import Jax, einsum_f32

A = TypeVar("A")

_KEYS_PER_PASS = 128
_OUT_OF_RANGE = 2**31 - 1
"""The KV slot of a padding token. XLA drops the write, so the cache needs no scratch block."""


class TiledMeta(NamedTuple, Generic[A]):
    """A step's attention metadata, as int32. A tile holds consecutive queries of one sequence."""

    positions: A
    """Each token's position in its sequence, `[tokens]`."""
    kv_slots: A
    """Where each token's key and value are written, `[tokens]`."""
    tiled_indices: A
    """Each token's index in the flattened tiles, `[tokens]`."""
    tile_tokens: A
    """The token at each index of the tiles, `[tiles, tile_size]`."""
    tile_positions: A
    """Each query's position, `[tiles, tile_size]`. Padding has -1, and so sees nothing."""
    tile_tables: A
    """The block table of each tile's sequence, `[tiles, table_width]`."""


class JaxAttention(Jax, UnfusedAttention[Array]):
    """Paged attention in `jax.numpy`.

    The KV cache is `[blocks, block_size, kv_heads, 2 * head_size]`: each key beside its value.
    """

    extras = frozenset({"softcap"})

    def bytes_per_block(self) -> int:
        spec, itemsize = self.spec, jnp.dtype(self.precision.kv).itemsize
        return spec.block_size * spec.num_kv_heads * 2 * spec.head_size * itemsize

    def allocate(self, num_blocks: int) -> Tree:
        shape = (num_blocks, self.spec.block_size, self.spec.num_kv_heads, 2 * self.spec.head_size)
        cache = self.device.zeros(shape, self.precision.kv)
        # XLA's CPU compiler updates a bfloat16 array by widening all of it, so keep the bare bits.
        return cache.view(jnp.uint16) if self.precision.kv == "bfloat16" else cache

    def prepare(self, batch: AttentionBatch) -> TiledMeta[HostArray]:
        shape, layout = batch.shape, batch.layout
        # However the tokens are split among the sequences, this pads them less than twofold.
        tile_size = -(-shape.tokens // shape.sequences)
        num_tiles = (shape.tokens + shape.sequences * (tile_size - 1)) // tile_size

        counts = np.diff(layout.query_starts)
        tiles = -(-counts // tile_size)
        tokens = np.arange(len(layout.positions), dtype=np.int32)
        first_indices = (tiles.cumsum(dtype=np.int32) - tiles) * tile_size
        tiled_indices = tokens + np.repeat(first_indices - layout.query_starts[:-1], counts)

        def tiled(values: HostArray, fill: int) -> HostArray:
            grid = np.full((num_tiles, tile_size), fill, np.int32)
            grid.flat[tiled_indices] = values
            return grid

        return TiledMeta(
            positions=pad(layout.positions, shape.tokens),
            kv_slots=pad(layout.kv_slots, shape.tokens, fill=_OUT_OF_RANGE),
            tiled_indices=pad(tiled_indices, shape.tokens),
            tile_tokens=tiled(tokens, fill=0),
            tile_positions=tiled(layout.positions, fill=-1),
            tile_tables=pad(layout.block_tables.repeat(tiles, 0), num_tiles, shape.table_width),
        )

    def attend(self, q: Array, k: Array, v: Array, kv: Tree, meta: Tree) -> tuple[Array, Tree]:
        out, kv = _write_and_attend(q, k, v, kv, meta, self.spec, self.precision.kv)
        return out, kv


@partial(jax.jit, static_argnames=("spec", "dtype"), donate_argnames="cache")
def _write_and_attend(
    q: Array,
    k: Array,
    v: Array,
    cache: Array,
    meta: TiledMeta[Array],
    spec: AttentionSpec,
    dtype: FloatType,
) -> tuple[Array, Array]:
    heads = (len(q), spec.num_kv_heads, -1)
    entries = jnp.concatenate([k.reshape(heads), v.reshape(heads)], axis=2).astype(dtype)
    blocks, offsets = jnp.divmod(meta.kv_slots, spec.block_size)
    cache = cache.at[blocks, offsets].set(entries.view(cache.dtype), mode="drop")

    queries = q.reshape(*heads, spec.head_size)[meta.tile_tokens]
    out = _attend_tiles(queries, cache, meta, spec, dtype)
    return out.reshape(-1, q.shape[1])[meta.tiled_indices].astype(q.dtype), cache


def _attend_tiles(
    queries: Array, cache: Array, meta: TiledMeta[Array], spec: AttentionSpec, dtype: FloatType
) -> Array:
    """Attends with each tile of queries, looping over only the blocks that are in use.

    Subscripts: t tile, q query, h KV head, g head of its group, k key, d feature.
    """
    blocks_per_pass = -(-_KEYS_PER_PASS // spec.block_size)
    last = meta.tile_positions  # [t, q]: the range of positions that each query sees
    first = jnp.maximum(last - spec.window + 1, 0) if spec.window else jnp.zeros_like(last)
    first_blocks = first[:, :1] // spec.block_size
    num_passes = (last // spec.block_size - first_blocks).max() // blocks_per_pass + 1

    def one_pass(index: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        maximum, total, acc = state
        start = first_blocks + index * blocks_per_pass
        columns = start + jnp.arange(blocks_per_pass)
        entries = cache[jnp.take_along_axis(meta.tile_tables, columns, axis=1, mode="clip")]
        entries = lax.collapse(entries, 1, 3).view(dtype).astype(queries.dtype)
        positions = (start * spec.block_size + jnp.arange(entries.shape[1]))[:, None]
        visible = (first[..., None] <= positions) & (positions <= last[..., None])  # [t, q, k]
        # A weight of zero would not cancel the NaN that an unwritten slot may hold.
        keys, values = jnp.split(jnp.where(visible.any(1)[..., None, None], entries, 0), 2, axis=3)

        scores = einsum_f32("tqhgd,tkhd->thqgk", queries, keys) * spec.scale
        scores = spec.softcap * jnp.tanh(scores / spec.softcap) if spec.softcap else scores
        scores = jnp.where(visible[:, None, :, None], scores, -jnp.inf)
        new_max = jnp.maximum(maximum, scores.max(4, keepdims=True))
        weights, alpha = jnp.exp(scores - new_max), jnp.exp(maximum - new_max)
        update = einsum_f32("thqgk,tkhd->thqgd", weights.astype(values.dtype), values)
        return new_max, total * alpha + weights.sum(4, keepdims=True), acc * alpha + update

    acc = jnp.zeros_like(queries.swapaxes(1, 2), jnp.float32)
    total = acc[..., :1]
    state = (total + np.finfo(np.float32).min, total, acc)
    _, total, acc = lax.fori_loop(0, num_passes, one_pass, state)
    out: Array = acc / jnp.maximum(total, 1)  # a total is 0 for padding, else at least 1
    return out.swapaxes(1, 2)

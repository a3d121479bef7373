"""Paged attention over the array API, in two forms that share a KV layout.

    PortableAttention   reads the lengths on the host, and touches only each sequence's own keys
    StaticAttention     reads nothing, so that it can be traced, and pads to the step's shape

In shapes, t is a tile of queries, q a query in it, h a KV head, g a query head of its group, k a
key and d a feature.
"""

from itertools import pairwise
from math import inf
from typing import NamedTuple

import numpy as np

from ferrule.backends.portable import fp8
from ferrule.backends.portable.base import FLOAT32_MAX, MAX_SCORES, Portable, compiled
from ferrule.backends.sdk import (
    Array,
    AttentionBatch,
    AttentionSpec,
    DType,
    HostArray,
    Ops,
    Tree,
    UnfusedAttention,
    numpy_type,
    pad,
)

_MAX_TILE_SIZE = 256
"""The most queries that `PortableAttention` scores at once. Each tile skips the keys after it."""
_KEYS_PER_LOOP = 128
"""The keys in each turn of a traced loop. A short sequence pays for a whole turn."""


class PagedAttention(Portable, UnfusedAttention[Array]):
    """The KV cache, `[blocks, block_size, h, 2 * d]`, with each key beside its value.

    In FP8 it is a pair: the packed codes, and the scales. Padding has the slot -1, which falls in a
    spare last block.
    """

    extras = frozenset({"softcap", "fp8_kv", "sinks"})
    allows_freed_blocks = True

    def __init__(self, spec: AttentionSpec, ops: Ops[Array], values: slice | None = None) -> None:
        """`values` is where in an entry its value lies, if that is not after its key."""
        super().__init__(spec, ops)
        self._values = values or slice(spec.head_size, 2 * spec.head_size)
        self._value_size = self._values.stop - self._values.start
        self._entry_size = max(spec.head_size, self._values.stop)

    def attend(self, q: Array, k: Array, v: Array, kv: Tree, meta: Tree) -> tuple[Array, Tree]:
        return self.attend_with_sinks(q, k, v, kv, meta, None)

    def bytes_per_block(self) -> int:
        spec = self.spec
        entry = sum(width * numpy_type(dtype).itemsize for width, dtype in self._entry_layout())
        size: int = spec.block_size * spec.num_kv_heads * entry
        return size

    def allocate(self, num_blocks: int) -> Tree:
        shape = num_blocks + 1, self.spec.block_size, self.spec.num_kv_heads
        parts = [self.device.zeros((*shape, width), dtype) for width, dtype in self._entry_layout()]
        return tuple(parts) if self._is_fp8 else self.runtime.as_cache(*parts)

    @property
    def _is_fp8(self) -> bool:
        return bool(self.spec.kv_cache_type == "fp8")

    def _entry_layout(self) -> list[tuple[int, DType]]:
        """Returns the width and the type of one key and value in each of the cache's arrays."""
        width = self._entry_size
        if self._is_fp8:
            return [(width // 4, "int32"), (2, "float32")]
        return [(width, self.precision.kv)]

    def _write(self, k: Array, v: Array, kv: Tree, slots: Array) -> Tree:
        xp, size, heads = self.xp, self.spec.block_size, (k.shape[0], self.spec.num_kv_heads, -1)
        entries = xp.concat([xp.reshape(k, heads), xp.reshape(v, heads)], axis=2)
        runtime, where = self.runtime, (slots // size, slots % size)
        if self._is_fp8:
            parts = zip(kv, fp8.quantize(runtime, entries), strict=True)
            return tuple(runtime.scatter(table, where, part) for table, part in parts)
        return runtime.scatter(kv, where, runtime.cast(entries, kv.dtype))

    def _read(self, kv: Tree, block_ids: Array) -> Array:
        """Returns the blocks' keys and values, `[ids, block_size, h, 2 * d]`, for a `cast`."""
        if self._is_fp8:
            return fp8.dequantize(self.runtime, *(self.runtime.take(x, block_ids) for x in kv))
        return self.runtime.take(kv, block_ids)

    def _scores(self, queries: Array, keys: Array) -> Array:
        scores, cap = self.runtime.matmul(queries, keys.mT) * self.spec.scale, self.spec.softcap
        return cap * self.xp.tanh(scores / cap) if cap else scores


class PortableAttention(PagedAttention):
    """Paged attention that loops over sequences on the host. It is the one to read first."""

    reads_device = True

    def attend_with_sinks(
        self, q: Array, k: Array, v: Array, kv: Tree, meta: Tree, sinks: Array | None
    ) -> tuple[Array, Tree]:
        starts, lengths = self.device.download((meta.query_starts, meta.lengths)).wait()
        return self._attend(q, k, v, kv, meta, sinks, starts.tolist(), lengths.tolist())

    @compiled(state=3)
    def _attend(
        self,
        q: Array,
        k: Array,
        v: Array,
        kv: Tree,
        meta: Tree,
        sinks: Array | None,
        starts: list[int],
        ends: list[int],
    ) -> tuple[Array, Tree]:
        xp, spec = self.xp, self.spec
        kv = self._write(k, v, kv, meta.kv_slots)
        grouped = xp.reshape(q, (q.shape[0], spec.num_kv_heads, spec.group_size, -1))
        queries = xp.permute_dims(self._float32(grouped), (1, 0, 2, 3))  # [h, tokens, g, d]
        tiles = []
        for index, (start, end) in enumerate(pairwise(starts)):
            if start < end:
                table = meta.block_tables[index, :]
                own = queries[:, start:end, ...]
                tiles += self._attend_sequence(own, kv, table, ends[index], sinks)
        if starts[-1] < q.shape[0]:
            tiles.append(xp.zeros_like(queries[:, starts[-1] :, :, : self._value_size]))
        out = xp.permute_dims(xp.concat(tiles, axis=1), (1, 0, 2, 3))
        return self.runtime.cast(xp.reshape(out, (q.shape[0], -1)), q.dtype), kv

    def _attend_sequence(
        self, queries: Array, kv: Tree, table: Array, length: int, sinks: Array | None
    ) -> list[Array]:
        """Attends with `queries` at the last positions before `length`, and returns its tiles."""
        xp, runtime, spec = self.xp, self.runtime, self.spec
        heads, count, group, size = queries.shape
        window, first_query = spec.window or length, length - count
        first_block = max(0, first_query - window + 1) // spec.block_size
        blocks = self._read(kv, table[first_block : -(-length // spec.block_size)])
        entries = xp.permute_dims(xp.reshape(blocks, (-1, heads, self._entry_size)), (1, 0, 2))
        entries, origin = self._float32(entries), first_block * spec.block_size

        tiles, tile_size = [], max(1, min(_MAX_TILE_SIZE, MAX_SCORES // (length * spec.num_heads)))
        for start, end in pairwise([*range(first_query, length, tile_size), length]):
            # Slicing leaves out the unwritten slots, whose NaN a mask would not remove.
            seen = slice(max(0, start - window + 1) - origin, end - origin)
            tile = queries[:, start - first_query : end - first_query, ...]
            scores = self._scores(xp.reshape(tile, (heads, -1, size)), entries[:, seen, :size])
            if end - start > 1:
                positions = runtime.arange(seen.stop - seen.start)
                own = positions[start - end :, None, None]
                visible = (positions <= own) & (positions > own - window)  # [q, 1, k]
                by_query = xp.reshape(scores, (heads, end - start, group, -1))
                scores = xp.reshape(xp.where(visible, by_query, -inf), scores.shape)
            if sinks is not None:  # one more score for each row, which has no value
                each = xp.broadcast_to(xp.reshape(sinks, (heads, 1, group)), tile.shape[:3])
                scores = xp.concat([scores, xp.reshape(each, (heads, -1, 1))], axis=2)
            weights = runtime.softmax(scores)[..., : seen.stop - seen.start]
            out = runtime.matmul(weights, entries[:, seen, self._values])
            tiles.append(xp.reshape(out, (*tile.shape[:3], -1)))
        return tiles


class TiledMeta(NamedTuple):
    """A step's metadata for `StaticAttention`. A tile has consecutive queries of one sequence."""

    positions: Array
    """Each token's position in its sequence, `[tokens]`."""
    kv_slots: Array
    """Where each token's key and value are written, `[tokens]`."""
    tiled_indices: Array
    """Each token's index in the flattened tiles, `[tokens]`. -1 for padding."""
    tile_tokens: Array
    """The token at each index of the flattened tiles, `[t * q]`."""
    tile_positions: Array
    """Each query's position, `[t, q]`. Padding has -1, and so sees nothing."""
    tile_tables: Array
    """The block table of each tile's sequence, `[t, table_width]`."""


_SoftmaxState = tuple[Array, Array, Array]
"""For each query, the highest score so far, the sum of weights, and the weighted values."""


class StaticAttention(PagedAttention):
    """Paged attention with static shapes: equal tiles of queries, and an online softmax."""

    def prepare(self, batch: AttentionBatch) -> TiledMeta:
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
            flat = np.full(num_tiles * tile_size, fill, np.int32)
            flat[tiled_indices] = values
            return flat

        return TiledMeta(
            positions=pad(layout.positions, shape.tokens),
            kv_slots=pad(layout.kv_slots, shape.tokens, fill=-1),
            tiled_indices=pad(tiled_indices, shape.tokens, fill=-1),
            tile_tokens=tiled(tokens, fill=0),
            tile_positions=tiled(layout.positions, fill=-1).reshape(num_tiles, tile_size),
            tile_tables=pad(layout.block_tables.repeat(tiles, 0), num_tiles, shape.table_width),
        )

    @compiled(state=3)
    def attend_with_sinks(
        self, q: Array, k: Array, v: Array, kv: Tree, meta: Tree, sinks: Array | None
    ) -> tuple[Array, Tree]:
        xp, runtime, spec = self.xp, self.runtime, self.spec
        kv = self._write(k, v, kv, meta.kv_slots)
        (t, tile_size), h, g = meta.tile_positions.shape, spec.num_kv_heads, spec.group_size
        tiles = xp.reshape(runtime.take(q, meta.tile_tokens), (t, tile_size, h, g, -1))
        out = self._attend_tiles(xp.permute_dims(tiles, (0, 2, 1, 3, 4)), kv, meta, sinks)
        out = xp.reshape(xp.permute_dims(out, (0, 2, 1, 3, 4)), (t * tile_size, -1))
        is_padding = meta.tiled_indices < 0
        out = runtime.take(out, xp.where(is_padding, 0, meta.tiled_indices))
        return runtime.cast(xp.where(is_padding[:, None], 0.0, out), q.dtype), kv

    def _attend_tiles(
        self, queries: Array, kv: Tree, meta: TiledMeta, sinks: Array | None
    ) -> Array:
        """Attends with `[t, h, q, g, d]` queries, in passes over a few blocks of each table."""
        xp, runtime, spec = self.xp, self.runtime, self.spec
        (t, h, q, g, d), width = queries.shape, meta.tile_tables.shape[1]
        last = meta.tile_positions  # [t, q]: each query sees the positions from `first` to `last`
        first = last - (spec.window or width * spec.block_size) + 1
        first_blocks = xp.where(first[:, :1] < 0, 0, first[:, :1]) // spec.block_size
        max_blocks = min(width, (spec.window + q) // spec.block_size + 2) if spec.window else width
        max_keys = _KEYS_PER_LOOP if runtime.fori_loop else MAX_SCORES // (t * h * max(q * g, d))
        pass_blocks = min(max_blocks, -(-max(1, max_keys) // spec.block_size))

        def one_pass(index: Array, state: _SoftmaxState) -> _SoftmaxState:
            maximum, total, acc = state
            start = first_blocks + index * pass_blocks
            columns = start + runtime.arange(pass_blocks)
            ids = meta.tile_tables[
                runtime.arange(t)[:, None], xp.where(columns < width, columns, 0)
            ]
            entries = xp.reshape(
                self._read(kv, xp.reshape(ids, (-1,))), (t, -1, h, self._entry_size)
            )
            positions = (start * spec.block_size + runtime.arange(entries.shape[1]))[:, None, :]
            visible = (first[..., None] <= positions) & (positions <= last[..., None])  # [t, q, k]
            # A weight of zero would not cancel the NaN that an unwritten slot may hold.
            is_used = xp.any(visible, axis=1)[..., None, None]
            entries = xp.where(is_used, runtime.cast(entries, queries.dtype), 0)
            entries = xp.permute_dims(entries, (0, 2, 1, 3))  # [t, h, k, 2 * d]

            scores = self._scores(xp.reshape(queries, (t, h, q * g, d)), entries[..., :d])
            scores = xp.reshape(scores, (t, h, q, g, -1))
            scores = xp.where(visible[:, None, :, None, :], scores, -inf)
            new_maximum = xp.maximum(maximum, xp.max(scores, axis=4, keepdims=True))
            weights, decay = xp.exp(scores - new_maximum), xp.exp(maximum - new_maximum)
            update = runtime.matmul(
                xp.reshape(weights, (t, h, q * g, -1)), entries[..., self._values]
            )
            total = total * decay + xp.sum(weights, axis=4, keepdims=True)
            return new_maximum, total, acc * decay + xp.reshape(update, acc.shape)

        acc = xp.zeros_like(queries[..., : self._value_size], dtype=xp.float32)
        zeros = acc[..., :1]
        state = (zeros - FLOAT32_MAX, zeros, acc)
        if sinks is not None:  # the softmax starts with that one score, which has no value
            state = (zeros + xp.reshape(sinks, (h, 1, g, 1)), zeros + 1, acc)
        if runtime.fori_loop:
            num_passes = xp.max(last // spec.block_size - first_blocks) // pass_blocks + 1
            state = runtime.fori_loop(0, num_passes, one_pass, state)
        else:
            for index in range(-(-max_blocks // pass_blocks)):
                state = one_pass(index, state)
        _, total, acc = state
        return acc / total  # NaN for a tile's padding, which no token takes

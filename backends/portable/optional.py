"""The ops that only some models need, over the array API."""

from itertools import pairwise
from math import inf, nan

import numpy as np

from ferrule.backends.portable.base import LOCAL_TILE_SIZE, MAX_SCORES, Portable, compiled
from ferrule.backends.sdk import (
    Activate,
    Array,
    HostArray,
    LayerNorm,
    LocalTokens,
    MeanRows,
    Multiply,
    PackedAttention,
    StepShape,
    TakeColumns,
    Tree,
    pad,
)


class PortableLayerNorm(Portable, LayerNorm[Array]):
    """The portable `LayerNorm`, computed in float32."""

    @compiled()
    def __call__(self, weight: Array, bias: Array, x: Array) -> Array:
        wide, size = self._float32(x), x.shape[1]
        centred = wide - self._sum_rows(wide) / size
        scale = (self._sum_rows(centred * centred) / size + self.spec.eps) ** -0.5
        return self.runtime.cast(centred * scale * weight + bias, x.dtype)


class PortableActivate(Portable, Activate[Array]):
    """The portable `Activate`."""

    @compiled()
    def __call__(self, x: Array) -> Array:
        spec, runtime = self.spec, self.runtime
        if spec.inner == spec.outer == 1:
            return runtime.activate(spec.function, x)
        activated = runtime.activate(spec.function, spec.inner * self._float32(x))
        return runtime.cast(spec.outer * activated, x.dtype)


class PortableMultiply(Portable, Multiply[Array]):
    """The portable `Multiply`."""

    @compiled()
    def __call__(self, x: Array, y: Array) -> Array:
        return self.runtime.cast(self._float32(x) * self._float32(y), x.dtype)


class PortableTakeColumns(Portable, TakeColumns[Array]):
    """The portable `TakeColumns`."""

    @compiled()
    def __call__(self, x: Array) -> Array:
        return x[:, self.spec.start : self.spec.stop]


class PortablePackedAttention(Portable, PackedAttention[Array]):
    """The portable encoder attention, which scores all pairs of tokens and masks the strangers."""

    extras = frozenset({"radius", "relative_bias"})

    def prepare(self, query_starts: HostArray, shape: StepShape) -> Tree:
        """Returns the sequence of each token. Padding is a sequence of its own."""
        sequences = np.arange(len(query_starts) - 1, dtype=np.int32).repeat(np.diff(query_starts))
        return pad(sequences, shape.tokens, fill=-1)

    @compiled()
    def __call__(
        self, q: Array, k: Array, v: Array, meta: Array, bias: Array | None = None
    ) -> Array:
        xp, runtime, spec, tokens = self.xp, self.runtime, self.spec, q.shape[0]
        # An overflow must spoil its own sequence and, though 0 * inf is NaN, no other.
        is_finite = xp.isfinite(v)
        has_overflow = ~xp.all(is_finite, axis=1)
        queries, keys, values = (  # [heads, tokens, head_size]
            xp.permute_dims(xp.reshape(x, (tokens, spec.num_heads, -1)), (1, 0, 2))
            for x in (q, k, xp.where(is_finite, v, 0))
        )
        radius, tile_size, tiles = tokens, max(1, MAX_SCORES // (tokens * spec.num_heads)), []
        if spec.radius is not None:
            radius, tile_size = spec.radius, min(tile_size, LOCAL_TILE_SIZE)
        for start, end in pairwise([*range(0, tokens, tile_size), tokens]):
            seen = slice(max(0, start - radius), min(end + radius, tokens))
            visible = meta[start:end, None] == meta[seen]
            scores = runtime.matmul(queries[:, start:end, :], keys[:, seen, :].mT) * spec.scale
            distances = runtime.arange(tokens)[seen] - runtime.arange(tokens)[start:end, None]
            if spec.radius is not None:
                visible = visible & (xp.abs(distances) <= radius)
            if bias is not None:
                reach = spec.bias_radius
                columns = self._clip(distances, -reach, reach) + reach
                scores = scores + bias[runtime.arange(spec.num_heads)[:, None, None], columns]
            out = runtime.matmul(
                runtime.softmax(xp.where(visible, scores, -inf)), values[:, seen, :]
            )
            is_spoiled = xp.any(visible & has_overflow[seen], axis=1, keepdims=True)
            tiles.append(xp.where(is_spoiled, nan, out))
        out = xp.reshape(xp.permute_dims(xp.concat(tiles, axis=1), (1, 0, 2)), q.shape)
        return runtime.cast(xp.where(meta[:, None] < 0, 0.0, out), q.dtype)


class PortableMeanRows(Portable, MeanRows[Array]):
    """The portable `MeanRows`, as one matmul by a mask of the spans."""

    @compiled()
    def __call__(self, x: Array, starts: Array, ends: Array) -> Array:
        xp, rows, wide = self.xp, self.runtime.arange(x.shape[0]), self._float32(x)
        inside = (starts[:, None] <= rows) & (rows < ends[:, None])
        # A row that has overflowed must spoil its own span and, though 0 * inf is NaN, no other.
        is_finite = xp.isfinite(wide)
        is_spoiled = xp.any(inside & ~xp.all(is_finite, axis=1), axis=1, keepdims=True)
        sums = self.runtime.matmul(self._float32(inside), xp.where(is_finite, wide, 0.0))
        means = sums / self._float32(ends - starts)[:, None]
        return self.runtime.cast(xp.where(is_spoiled, nan, means), x.dtype)


class PortableLocalTokens(Portable, LocalTokens[Array]):
    """The portable `LocalTokens`."""

    @compiled()
    def __call__(self, token_ids: Array) -> Array:
        local = token_ids - self.spec.first
        return self.xp.where((local < 0) | (local >= self.spec.count), self.spec.count, local)


OPS: list[type[Portable]] = [
    PortableLayerNorm,
    PortableActivate,
    PortableMultiply,
    PortableTakeColumns,
    PortablePackedAttention,
    PortableMeanRows,
    PortableLocalTokens,
]

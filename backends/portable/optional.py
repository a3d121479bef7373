"""The ops that only some models need, over the array API."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import pairwise
from math import inf, nan

import numpy as np

from ferrule.backends.portable.base import MAX_SCORES, Portable, compiled
from ferrule.backends.sdk import (
    Activate,
    Array,
    Experts,
    HostArray,
    LayerNorm,
    LocalTokens,
    MeanRows,
    PackedAttention,
    StepShape,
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


class PortableExperts(Portable, Experts[Array]):
    """The portable MoE layer. An expert runs on every row, so that shapes are static."""

    def pack(self, experts: Iterable[Sequence[HostArray]]) -> Tree:
        store, dtype = self.device.store, self.precision.activations
        return tuple(tuple(store(matrix, dtype) for matrix in expert) for expert in experts)

    @compiled()
    def __call__(self, params: Tree, x: Array, router_logits: Array) -> Array:
        xp, runtime, logits = self.xp, self.runtime, self._float32(router_logits)
        chosen = self._choose(logits)
        weights = runtime.softmax(
            xp.where(chosen, logits, -inf) if self.spec.renormalize else logits
        )

        def is_chosen(index: int) -> Array:
            return chosen[:, index]

        def add_expert(index: int, out: Array) -> Array:
            gate, up, down = params[index]
            inner = runtime.activate(self.spec.activation, runtime.linear(x, gate))
            y = self._float32(runtime.linear(inner * runtime.linear(x, up), down))
            column = slice(index, index + 1)
            return xp.where(chosen[:, column], out + y * weights[:, column], out)

        out = xp.zeros_like(x, dtype=xp.float32)
        for index in range(self.spec.num_experts):
            out = runtime.when(partial(is_chosen, index), partial(add_expert, index, out), out)
        return runtime.cast(out, x.dtype)

    def _choose(self, logits: Array) -> Array:
        """Marks each row's `top_k` experts. `argmax` settles ties, as not every sort is stable."""
        xp, experts = self.xp, self.runtime.arange(self.spec.num_experts)
        chosen = experts < 0
        for _ in range(self.spec.top_k):
            best = xp.argmax(xp.where(chosen, -inf, logits), axis=1, keepdims=True)
            chosen = chosen | (experts == best)
        return chosen


class PortablePackedAttention(Portable, PackedAttention[Array]):
    """The portable encoder attention, which scores all pairs of tokens and masks the strangers."""

    def prepare(self, query_starts: HostArray, shape: StepShape) -> Tree:
        """Returns the sequence of each token. Padding is a sequence of its own."""
        sequences = np.arange(len(query_starts) - 1, dtype=np.int32).repeat(np.diff(query_starts))
        return pad(sequences, shape.tokens, fill=-1)

    @compiled()
    def __call__(self, q: Array, k: Array, v: Array, meta: Array) -> Array:
        xp, runtime, spec, tokens = self.xp, self.runtime, self.spec, q.shape[0]
        # An overflow must spoil its own sequence and, though 0 * inf is NaN, no other.
        is_finite = xp.isfinite(v)
        has_overflow = ~xp.all(is_finite, axis=1)
        queries, keys, values = (  # [heads, tokens, head_size]
            xp.permute_dims(xp.reshape(x, (tokens, spec.num_heads, -1)), (1, 0, 2))
            for x in (q, k, xp.where(is_finite, v, 0))
        )
        tile_size, tiles = max(1, MAX_SCORES // (tokens * spec.num_heads)), []
        for start, end in pairwise([*range(0, tokens, tile_size), tokens]):
            visible = meta[start:end, None] == meta
            scores = runtime.matmul(queries[:, start:end, :], keys.mT) * spec.scale
            out = runtime.matmul(runtime.softmax(xp.where(visible, scores, -inf)), values)
            is_spoiled = xp.any(visible & has_overflow, axis=1, keepdims=True)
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
    PortableExperts,
    PortablePackedAttention,
    PortableMeanRows,
    PortableLocalTokens,
]

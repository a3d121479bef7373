"""Paged attention and experts on MLX's own kernels. Every other op is the portable one."""

from functools import partial
from itertools import pairwise

import mlx.core as mx
import numpy as np

from ferrule.backends import sdk
from ferrule.backends.sdk import Array, Tree
from ferrule_mlx import MAX_KEYS


class MlxAttention(sdk.UnfusedAttention[Array]):
    """Gathers from a `[slots, heads, head_size]` cache, whose last slot is for padding."""

    name = "mlx"
    allows_freed_blocks = True
    device: sdk.ArrayDevice

    def bytes_per_block(self) -> int:
        spec, itemsize = self.spec, sdk.numpy_type(self.precision.kv).itemsize
        return 2 * spec.block_size * spec.num_kv_heads * spec.head_size * itemsize

    def allocate(self, num_blocks: int) -> Tree:
        shape = (num_blocks * self.spec.block_size + 1, self.spec.num_kv_heads, self.spec.head_size)
        return tuple(self.device.zeros(shape, self.precision.kv) for _ in "kv")

    def attend(self, q: Array, k: Array, v: Array, kv: Tree, meta: Tree) -> tuple[Array, Tree]:
        spec, scatter, tables = self.spec, self.device.runtime.scatter, meta.block_tables
        q, k, v = (x.reshape(len(x), -1, spec.head_size) for x in (q, k, v))
        kv = scatter(kv[0], (meta.kv_slots,), k), scatter(kv[1], (meta.kv_slots,), v)
        span = min(spec.window or 2**31, tables.shape[1] * spec.block_size)
        if len(q) == len(tables) and len(q) * span <= MAX_KEYS:
            # Counting back and stopping at 0 reads no unwritten slot, whose NaN a mask would keep.
            seen = meta.positions[:, None] - mx.arange(span)
            tables = tables[(mx.arange(len(q))[:, None] >= meta.query_starts[1:-1]).sum(1)]
            out = self._sdpa(q[:, None], kv, tables, mx.maximum(seen, 0), seen[:, None, None] >= 0)
            return mx.where(meta.kv_slots[:, None] < 0, 0, out), kv
        # No graph holds such a step, and reading arrays that were just uploaded waits for nothing.
        starts, lengths, out = meta.query_starts.tolist(), meta.lengths.tolist(), []
        for row, (start, end) in enumerate(pairwise(starts[: np.count_nonzero(lengths) + 1])):
            seen = mx.arange(max(0, lengths[row] - (end - start) + 1 - span), lengths[row])
            out.append(self._sdpa(q[None, start:end], kv, tables[row, None], seen[None], "causal"))
        return mx.concat([*out, mx.zeros_like(q[starts[-1] :]).flatten(1)]), kv

    def _sdpa(self, q: Array, kv: Tree, tables: Array, seen: Array, mask: Array) -> Array:
        """Attends with `[rows, queries, heads, head_size]` to each row's `seen` positions."""
        spec, size, heads = self.spec, self.spec.block_size, self.spec.num_kv_heads
        slots = mx.take_along_axis(tables, seen // size, 1) * size + seen % size
        k, v = (x.flatten(0, 1)[slots[:, None] * heads + mx.arange(heads)[:, None]] for x in kv)
        # Where MLX has no fused kernel, it would round the scores to the queries' type.
        is_fused = mx.default_device() == mx.gpu and spec.head_size in (64, 128)
        queries = q.swapaxes(1, 2).astype(q.dtype if is_fused else mx.float32)
        attend = partial(mx.fast.scaled_dot_product_attention, window_size=spec.window or -1)
        out = attend(queries, k, v, scale=spec.scale, mask=mask)
        return out.swapaxes(1, 2).flatten(0, 1).flatten(1).astype(q.dtype)


class MlxExperts(sdk.RoutedExperts[Array]):
    """Sorts rows by expert, and multiplies each by its own experts alone."""

    name = "mlx"
    device: sdk.ArrayDevice

    def pack(self, experts: Tree) -> Tree:  # on the CPU, `gather_mm` takes only float32
        dtype = self.precision.weights if mx.default_device() == mx.gpu else "float32"
        return tuple(  # the matrices, then the biases
            tuple(self.device.store(np.stack(kind), dtype) for kind in zip(*each, strict=True))
            for each in zip(*experts, strict=True)
        )

    def __call__(self, params: Tree, x: Array, routing: sdk.Routing[Array]) -> Array:
        spec, (stacks, biases), chosen = self.spec, params, routing.expert_ids.flatten()
        order = mx.argsort(chosen)
        rows, ids = x[order // spec.top_k][:, None], chosen[order]

        def linear(rows: Array, kind: int) -> Array:
            y = mx.gather_mm(rows, stacks[kind].mT, rhs_indices=ids, sorted_indices=len(ids) >= 64)
            return y + biases[kind][ids][:, None] if biases else y

        gate = linear(rows, 0)
        up = linear(rows, 1) if spec.gated else gate
        if clamp := spec.clamp:
            gate, up = mx.minimum(gate, clamp.limit), mx.clip(up, -clamp.limit, clamp.limit)
            inner = gate * mx.sigmoid(clamp.alpha * gate) * (up + 1)
        else:
            inner = self.device.runtime.activate(spec.activation, gate) * up
        results = linear(inner, -1)[mx.argsort(order)].reshape(len(x), spec.top_k, -1)
        return (routing.weights[..., None] * results).sum(1).astype(x.dtype)

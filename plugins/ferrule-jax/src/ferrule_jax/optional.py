"""The ops that only some models need. A port can start without this file."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ferrule.backends.sdk import (
    Activate,
    Experts,
    HostArray,
    LayerNorm,
    MeanRows,
    Op,
    PackedAttention,
    StepShape,
    Tree,
    pad,
)
from ferrule_jax.ops import ACTIVATIONS, Jax, einsum_f32


class JaxLayerNorm(Jax, LayerNorm[Array]):
    """`LayerNorm`, computed in float32."""

    def __call__(self, weight: Array, bias: Array, x: Array) -> Array:
        wide = x.astype(jnp.float32)
        scale = lax.rsqrt(wide.var(1, keepdims=True) + self.spec.eps)
        return ((wide - wide.mean(1, keepdims=True)) * scale * weight + bias).astype(x.dtype)


class JaxActivate(Jax, Activate[Array]):
    """`Activate`, computed in float32."""

    def __call__(self, x: Array) -> Array:
        spec, function = self.spec, ACTIVATIONS[self.spec.function]
        return (spec.outer * function(spec.inner * x.astype(jnp.float32))).astype(x.dtype)


class JaxExperts(Jax, Experts[Array]):
    """An MoE layer that sorts rows by expert and multiplies with `lax.ragged_dot`."""

    def pack(self, experts: Iterable[Sequence[HostArray]]) -> Tree:
        kinds = zip(*experts, strict=True)
        return tuple(self.device.store(np.stack(k).mT, self.precision.weights) for k in kinds)

    def __call__(self, params: Tree, x: Array, router_logits: Array) -> Array:
        spec, (gate, up, down), logits = self.spec, params, router_logits.astype(jnp.float32)
        chosen = lax.top_k(logits, spec.top_k)[1]
        topk_weights = jnp.take_along_axis(jax.nn.softmax(logits), chosen, 1)
        topk_weights = (
            topk_weights / topk_weights.sum(1, keepdims=True) if spec.renormalize else topk_weights
        )
        order = chosen.ravel().argsort()
        sizes = jnp.bincount(chosen.ravel(), length=spec.num_experts)

        def grouped_matmul(rows: Array, weights: Array) -> Array:
            return lax.ragged_dot(rows.astype(x.dtype), weights, sizes, "highest", jnp.float32)

        rows = x[order // spec.top_k]
        inner = ACTIVATIONS[spec.activation](grouped_matmul(rows, gate)) * grouped_matmul(rows, up)
        results = grouped_matmul(inner, down)[order.argsort()].reshape(*chosen.shape, -1)
        return einsum_f32("rk,rkf->rf", topk_weights, results).astype(x.dtype)


class JaxPackedAttention(Jax, PackedAttention[Array]):
    """Encoder attention that scores all pairs of the step's tokens, and masks other sequences."""

    def prepare(self, query_starts: HostArray, shape: StepShape) -> Tree:
        owners = np.arange(len(query_starts) - 1, dtype=np.int32).repeat(np.diff(query_starts))
        return pad(owners, shape.tokens, fill=-1)

    def __call__(self, q: Array, k: Array, v: Array, meta: Array) -> Array:
        queries, keys, values = (x.reshape(len(x), self.spec.num_heads, -1) for x in (q, k, v))
        scores = einsum_f32("qhd,khd->hqk", queries, keys) * self.spec.scale
        visible = meta[:, None] == meta
        weights = jax.nn.softmax(scores, where=visible).astype(v.dtype)
        # An overflow must spoil its own sequence and, though 0 * inf is NaN, no other.
        has_overflow = (visible & ~jnp.isfinite(v).all(1)).any(1, keepdims=True) & (
            meta[:, None] >= 0
        )
        out = einsum_f32("hqk,khd->qhd", weights, jnp.nan_to_num(values))
        return jnp.where(has_overflow, jnp.nan, out.reshape(q.shape)).astype(q.dtype)


class JaxMeanRows(Jax, MeanRows[Array]):
    """Mean pooling, as a masked sum."""

    def __call__(self, x: Array, starts: Array, ends: Array) -> Array:
        rows = jnp.arange(len(x))
        inside = (starts[:, None] <= rows) & (rows < ends[:, None])
        sums = jnp.where(inside[..., None], x, 0).sum(1, jnp.float32)
        return (sums / (ends - starts)[:, None]).astype(x.dtype)


OPS: list[type[Op[Any, Any]]] = [
    JaxLayerNorm,
    JaxActivate,
    JaxExperts,
    JaxPackedAttention,
    JaxMeanRows,
]

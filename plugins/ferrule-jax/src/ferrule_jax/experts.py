"""An MoE layer that multiplies each row by its own experts alone, unlike the portable one."""

from collections.abc import Iterable, Sequence
from functools import partial

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ferrule.backends.sdk import Experts, HostArray, Tree
from ferrule_jax.runtime import JaxRuntime


class JaxExperts(Experts[Array]):
    """Sorts rows by expert, and multiplies with `lax.ragged_dot`."""

    name = "jax"

    def pack(self, experts: Iterable[Sequence[HostArray]]) -> Tree:
        kinds = zip(*experts, strict=True)
        return tuple(self.device.store(np.stack(k).mT, self.precision.weights) for k in kinds)

    @partial(jax.jit, static_argnums=0)
    def __call__(self, params: Tree, x: Array, router_logits: Array) -> Array:
        spec, (gate, up, down), logits = self.spec, params, router_logits.astype(jnp.float32)
        chosen = lax.top_k(logits, spec.top_k)[1]
        weights = jnp.take_along_axis(jax.nn.softmax(logits), chosen, 1)
        weights = weights / weights.sum(1, keepdims=True) if spec.renormalize else weights
        order = chosen.ravel().argsort()
        sizes = jnp.bincount(chosen.ravel(), length=spec.num_experts)

        def grouped_matmul(rows: Array, matrices: Array) -> Array:
            return lax.ragged_dot(rows.astype(x.dtype), matrices, sizes, "highest", jnp.float32)

        rows = x[order // spec.top_k]
        gated = JaxRuntime().activate(spec.activation, grouped_matmul(rows, gate))
        results = grouped_matmul(gated * grouped_matmul(rows, up), down)[order.argsort()]
        return (weights[..., None] * results.reshape(*chosen.shape, -1)).sum(1).astype(x.dtype)

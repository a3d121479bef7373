"""MoE experts that multiply each row by its own experts alone, unlike the portable ones."""

from collections.abc import Iterable
from functools import partial

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ferrule.backends.sdk import LinearWeights, RoutedExperts, Routing, Tree
from ferrule_jax.runtime import JaxRuntime


class JaxExperts(RoutedExperts[Array]):
    """Sorts rows by expert, and multiplies with `lax.ragged_dot`."""

    name = "jax"

    def pack(self, experts: Iterable[LinearWeights]) -> Tree:
        store = self.device.store
        weights, biases = (zip(*each, strict=True) for each in zip(*experts, strict=True))
        stacks = tuple(store(np.stack(kind).mT, self.precision.weights) for kind in weights)
        return stacks, tuple(store(np.stack(kind), "float32") for kind in biases)

    @partial(jax.jit, static_argnums=0)
    def __call__(self, params: Tree, x: Array, routing: Routing[Array]) -> Array:
        spec, (stacks, biases), ids = self.spec, params, routing.expert_ids.ravel()
        order, sizes = ids.argsort(), jnp.bincount(ids, length=spec.num_experts)

        def linear(rows: Array, kind: int) -> Array:
            y = lax.ragged_dot(rows.astype(x.dtype), stacks[kind], sizes, "highest", jnp.float32)
            return y + biases[kind][ids[order]] if biases else y

        rows = x[order // spec.top_k]
        gate = linear(rows, 0)
        up = linear(rows, 1) if spec.gated else gate
        if clamp := spec.clamp:
            gate, up = gate.clip(max=clamp.limit), up.clip(-clamp.limit, clamp.limit)
            inner = gate * jax.nn.sigmoid(clamp.alpha * gate) * (up + 1)
        else:
            inner = JaxRuntime().activate(spec.activation, gate) * up
        results = linear(inner, -1)[order.argsort()].reshape(len(x), spec.top_k, -1)
        return (routing.weights[..., None] * results).sum(1).astype(x.dtype)

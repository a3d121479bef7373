"""The primitive ops on JAX. Their arithmetic is jitted, so all layers share one trace."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from ferrule.backends.sdk import (
    Activation,
    Add,
    Embedding,
    GatedActivation,
    HostArray,
    Linear,
    Op,
    RMSNorm,
    Rope,
    TakeRows,
    Tree,
)

ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "tanh": jnp.tanh,
    "sigmoid": jax.nn.sigmoid,
    "identity": jnp.asarray,
}


class Jax:
    """A mixin that gives this plugin's ops their name."""

    name = "jax"


def einsum_f32(subscripts: str, x: Array, y: Array) -> Array:
    """An einsum that sums in float32. At its default precision, XLA may round the operands."""
    return jnp.einsum(subscripts, x, y, precision="highest", preferred_element_type=jnp.float32)


@partial(jax.jit, static_argnames="sizes")
def _linear(weight: Array, bias: Array | None, x: Array, sizes: tuple[int, ...]) -> Sequence[Array]:
    y = einsum_f32("ri,oi->ro", x, weight)
    y = y if bias is None else y + bias
    return jnp.split(y.astype(x.dtype), list(accumulate(sizes[:-1])), axis=1)


@partial(jax.jit, static_argnames=("size", "eps"))
def _rms_norm(weight: Array, x: Array, size: int, eps: float) -> Array:
    groups = x.astype(jnp.float32).reshape(-1, size)
    scale = jax.lax.rsqrt(jnp.square(groups).mean(1, keepdims=True) + eps)
    return (groups * scale * weight).reshape(x.shape).astype(x.dtype)


@jax.jit
def _rope(table: Array, positions: Array, x: Array) -> Array:
    cos, sin = jnp.split(table[positions, None], 2, axis=2)
    first, second = jnp.split(x.reshape(len(x), -1, table.shape[1]), 2, axis=2)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)
    return rotated.reshape(x.shape).astype(x.dtype)


@partial(jax.jit, static_argnames="function")
def _gated(gate: Array, up: Array, function: Activation) -> Array:
    return (ACTIVATIONS[function](gate.astype(jnp.float32)) * up).astype(up.dtype)


@jax.jit
def _take_rows(x: Array, indices: Array) -> Array:
    return x[indices]


class JaxLinear(Jax, Linear[Array]):
    """A `Linear` that stacks its matrices into one matmul."""

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Tree:
        def stack(parts: Sequence[HostArray]) -> Array:
            dtype = self.precision.weights
            return self.device.store(np.concatenate([part.astype(dtype) for part in parts]), dtype)

        return stack(weights), stack(biases) if biases else None

    def __call__(self, params: Tree, x: Array) -> tuple[Array, ...]:
        weight, bias = params
        return tuple(_linear(weight, bias, x, self.spec.out_features))


class JaxEmbedding(Jax, Embedding[Array]):
    """An `Embedding` that can share a tied `JaxLinear`'s matrix."""

    def pack(self, table: HostArray) -> Tree:
        return self.device.store(table, self.precision.weights)

    def share(self, head: Linear[Array], head_params: Tree) -> Tree | None:
        return head_params[0] if isinstance(head, JaxLinear) else None

    def __call__(self, params: Tree, token_ids: Array) -> Array:
        rows: Array = _take_rows(params, token_ids)
        return rows.astype(self.precision.activations)


class JaxRMSNorm(Jax, RMSNorm[Array]):
    """`RMSNorm`, computed in float32."""

    def __call__(self, weight: Array, x: Array) -> Array:
        normalised: Array = _rms_norm(weight, x, self.spec.size, self.spec.eps)
        return normalised


class JaxRope(Jax, Rope[Array]):
    """`Rope`, computed in float32."""

    def __call__(self, table: Array, positions: Array, x: Array) -> Array:
        rotated: Array = _rope(table, positions, x)
        return rotated


class JaxGatedActivation(Jax, GatedActivation[Array]):
    """`GatedActivation`, computed in float32."""

    def __call__(self, gate: Array, up: Array) -> Array:
        gated: Array = _gated(gate, up, self.spec)
        return gated


class JaxAdd(Jax, Add[Array]):
    """`Add`, as JAX's own addition."""

    def __call__(self, x: Array, y: Array) -> Array:
        return x + y


class JaxTakeRows(Jax, TakeRows[Array]):
    """`TakeRows`, as a jitted gather."""

    def __call__(self, x: Array, indices: Array) -> Array:
        rows: Array = _take_rows(x, indices)
        return rows


OPS: list[type[Op[Any, Any]]] = [
    JaxLinear,
    JaxEmbedding,
    JaxRMSNorm,
    JaxRope,
    JaxGatedActivation,
    JaxAdd,
    JaxTakeRows,
]

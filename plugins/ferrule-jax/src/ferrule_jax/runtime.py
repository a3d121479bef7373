"""JAX as an `ArrayRuntime`, which gives the device every portable op and attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import Array, lax
from jax import numpy as jnp

from ferrule.backends.sdk import ArrayRuntime

# At its default precision, XLA may round float32 operands.
_einsum = partial(jnp.einsum, precision="highest", preferred_element_type=jnp.float32)


class JaxRuntime(ArrayRuntime):
    """`jax.numpy`, with XLA's control flow and top-k."""

    xp = jnp
    is_traced = True
    fori_loop = staticmethod(lax.fori_loop)

    def scatter(self, table: Array, indices: tuple[Array, ...], values: Array) -> Array:
        return table.at[indices].set(values)

    def as_cache(self, zeros: Array) -> Array:
        # XLA's CPU compiler updates a bfloat16 array by widening all of it, so keep the bare bits.
        return zeros.view(jnp.uint16) if zeros.dtype == jnp.bfloat16 else zeros

    def cast(self, x: Array, dtype: Any) -> Array:
        x = x.view(jnp.bfloat16) if x.dtype == jnp.uint16 else x
        return x.astype(jnp.bfloat16).view(dtype) if dtype == jnp.uint16 else x.astype(dtype)

    def take(self, x: Array, indices: Array) -> Array:
        return x[indices]  # `jnp.take` would also fill in what is out of range

    def matmul(self, x: Array, y: Array) -> Array:
        return _einsum("...ik,...kj->...ij", x.astype(y.dtype), y)

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        y = _einsum("ri,oi->ro", x, weight)  # for one row, XLA is slower with `weight.T`
        return (y if bias is None else y + bias).astype(x.dtype)

    def top_k(self, x: Array, k: int) -> Array:
        return lax.top_k(x, k)[1]

    def when(self, condition: Any, compute: Callable[[], Array], otherwise: Array) -> Any:
        return lax.cond(condition().any(), compute, lambda: otherwise)

    def compile(self, function: Any, state: int | None = None) -> Any:
        """Jits an op, so that all layers share one trace of it."""
        return jax.jit(function, donate_argnums=state)

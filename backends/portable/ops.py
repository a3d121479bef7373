"""The primitive ops over the array API. None reads a value on the host, so graphs can hold them."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from ferrule.backends.portable.base import Portable, compiled
from ferrule.backends.sdk import (
    Add,
    Array,
    Embedding,
    GatedActivation,
    HostArray,
    Linear,
    RMSNorm,
    Rope,
    TakeRows,
    Tree,
)

_WIDENED_ROWS = 8192
"""The rows of a matrix that are converted to float32 at a time, which bounds memory."""


class PortableLinear(Portable, Linear[Array]):
    """The portable `Linear`, which stacks its matrices into one matmul."""

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Tree:
        return self._stack(weights), self._stack(biases) if biases else None

    @compiled()
    def __call__(self, params: Tree, x: Array) -> tuple[Array, ...]:
        in_float32 = self.spec.logits and self.precision.float32_logits
        y = self._in_float32(x, *params) if in_float32 else self.runtime.linear(x, *params)
        if len(self.spec.out_features) == 1:
            return (y,)
        edges = pairwise(accumulate(self.spec.out_features, initial=0))
        return tuple(y[:, start:end] for start, end in edges)

    def _in_float32(self, x: Array, weight: Array, bias: Array | None) -> Array:
        edges = pairwise([*range(0, weight.shape[0], _WIDENED_ROWS), weight.shape[0]])
        parts = [self.runtime.matmul(x, weight[start:end, :].T) for start, end in edges]
        y = self.xp.concat(parts, axis=1)
        return y if bias is None else y + self._float32(bias)

    def _stack(self, parts: Sequence[HostArray]) -> Array:
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        stacked = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self.device.store(stacked, self.precision.activations)  # a matmul has one type


class PortableEmbedding(Portable, Embedding[Array]):
    """The portable `Embedding`, which can share a tied `PortableLinear`'s matrix."""

    def pack(self, table: HostArray) -> Tree:
        return self.device.store(table, self.precision.activations)

    def share(self, head: Linear[Array], head_params: Tree) -> Tree | None:
        return head_params[0] if isinstance(head, PortableLinear) else None

    @compiled()
    def __call__(self, params: Tree, token_ids: Array) -> Array:
        return self.runtime.take(params, token_ids)


class PortableRMSNorm(Portable, RMSNorm[Array]):
    """The portable `RMSNorm`, computed in float32."""

    @compiled()
    def __call__(self, weight: Array, x: Array) -> Array:
        xp = self.xp
        groups = xp.reshape(self._float32(x), (-1, self.spec.size))
        scale = (xp.mean(groups * groups, axis=1, keepdims=True) + self.spec.eps) ** -0.5
        return self.runtime.cast(xp.reshape(groups * scale * weight, x.shape), x.dtype)


class PortableRope(Portable, Rope[Array]):
    """The portable `Rope`, computed in float32."""

    @compiled()
    def __call__(self, table: Array, positions: Array, x: Array) -> Array:
        xp, half = self.xp, self.spec // 2
        angles = self.runtime.take(table, positions)[:, None, :]
        heads = xp.reshape(self._float32(x), (x.shape[0], -1, self.spec))
        cos, sin = angles[..., :half], angles[..., half:]
        first, second = heads[..., :half], heads[..., half:]
        rotated = xp.concat([first * cos - second * sin, second * cos + first * sin], axis=2)
        return self.runtime.cast(xp.reshape(rotated, x.shape), x.dtype)


class PortableGatedActivation(Portable, GatedActivation[Array]):
    """The portable `GatedActivation`."""

    @compiled()
    def __call__(self, gate: Array, up: Array) -> Array:
        return self.runtime.activate(self.spec, gate) * up


class PortableAdd(Portable, Add[Array]):
    """The portable `Add`."""

    @compiled()
    def __call__(self, x: Array, y: Array) -> Array:
        return x + y


class PortableTakeRows(Portable, TakeRows[Array]):
    """The portable `TakeRows`."""

    @compiled()
    def __call__(self, x: Array, indices: Array) -> Array:
        return self.runtime.take(x, indices)


OPS: list[type[Portable]] = [
    PortableLinear,
    PortableEmbedding,
    PortableRMSNorm,
    PortableRope,
    PortableGatedActivation,
    PortableAdd,
    PortableTakeRows,
]

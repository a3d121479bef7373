"""The primitive ops in plain torch. None reads a value on the host, so graphs can hold them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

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

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear` on a contiguous input: with AMX, torch reads past a bfloat16 slice."""
    return functional.linear(x.contiguous(), weight, bias)


def _linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Multiplies in float32, converting the matrix a piece at a time to bound memory."""
    x = x.float()
    out = torch.cat([linear(x, part.float()) for part in weight.split(8192)], 1)
    return out if bias is None else out + bias


class Portable:
    """A mixin that gives the portable ops their name and their fallback priority."""

    name = "portable"
    priority = -100


class PortableLinear(Portable, Linear[Tensor]):
    """The reference `Linear`, which stacks its matrices into one matmul."""

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Tree:
        return self._stack(weights), self._stack(biases) if biases else None

    def __call__(self, params: Tree, x: Tensor) -> tuple[Tensor, ...]:
        in_float32 = self.spec.logits and self.precision.float32_logits
        out = _linear_in_float32(x, *params) if in_float32 else linear(x, *params)
        outputs: tuple[Tensor, ...] = out.split(self.spec.out_features, 1)
        return outputs

    def _stack(self, parts: Sequence[HostArray]) -> Tensor:
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        stacked = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self.device.store(stacked, self.precision.activations)  # torch wants one type


class PortableEmbedding(Portable, Embedding[Tensor]):
    """The reference `Embedding`, which can share a tied `PortableLinear`'s matrix."""

    def pack(self, table: HostArray) -> Tree:
        return self.device.store(table, self.precision.activations)

    def share(self, head: Linear[Tensor], head_params: Tree) -> Tree | None:
        return head_params[0] if isinstance(head, PortableLinear) else None

    def __call__(self, params: Tree, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, params)


class PortableRMSNorm(Portable, RMSNorm[Tensor]):
    """The reference `RMSNorm`, computed in float32."""

    def __call__(self, weight: Tensor, x: Tensor) -> Tensor:
        groups = x.float().unflatten(1, (-1, self.spec.size))
        scale = torch.rsqrt(groups.square().mean(-1, keepdim=True) + self.spec.eps)
        normalised: Tensor = groups * scale * weight
        return normalised.flatten(1).to(x.dtype)


class PortableRope(Portable, Rope[Tensor]):
    """The reference `Rope`, computed in float32."""

    def __call__(self, table: Tensor, positions: Tensor, x: Tensor) -> Tensor:
        cos, sin = table.index_select(0, positions)[:, None].chunk(2, -1)
        first, second = x.float().unflatten(1, (-1, self.spec)).chunk(2, -1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.flatten(1).to(x.dtype)


class PortableGatedActivation(Portable, GatedActivation[Tensor]):
    """The reference `GatedActivation`."""

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return ACTIVATIONS[self.spec](gate) * up


class PortableAdd(Portable, Add[Tensor]):
    """The reference `Add`."""

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class PortableTakeRows(Portable, TakeRows[Tensor]):
    """The reference `TakeRows`."""

    def __call__(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices)


OPS: list[type[Op[Any, Any]]] = [
    PortableLinear,
    PortableEmbedding,
    PortableRMSNorm,
    PortableRope,
    PortableGatedActivation,
    PortableAdd,
    PortableTakeRows,
]

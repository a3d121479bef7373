"""The model's ops in plain torch. None reads a value on the host, so any graph can hold them."""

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
    """On a chip with AMX, torch's bfloat16 product reads past the columns of a sliced input."""
    return functional.linear(x.contiguous(), weight, bias)


def _linear_in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Widens the matrix a part at a time, which bounds the memory that it takes."""
    x = x.float()
    product = torch.cat([linear(x, part.float()) for part in weight.split(8192)], 1)
    return product if bias is None else product + bias


class Portable:
    name = "portable"
    priority = -100


class PortableLinear(Portable, Linear[Tensor]):
    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Tree:
        return self._stack(weights), self._stack(biases) if biases else None

    def __call__(self, params: Tree, x: Tensor) -> tuple[Tensor, ...]:
        is_widened = self.spec.logits and self.precision.float32_logits
        product = _linear_in_float32(x, *params) if is_widened else linear(x, *params)
        outputs: tuple[Tensor, ...] = product.split(self.spec.out_features, 1)
        return outputs

    def _stack(self, parts: Sequence[HostArray]) -> Tensor:
        if len({part.dtype for part in parts}) > 1:
            parts = [part.astype(np.float32) for part in parts]
        stacked = parts[0] if len(parts) == 1 else np.concatenate(parts)
        return self.device.store(stacked, self.precision.activations)  # torch wants one type


class PortableEmbedding(Portable, Embedding[Tensor]):
    def pack(self, table: HostArray) -> Tree:
        return self.device.store(table, self.precision.activations)

    def share(self, head: Linear[Tensor], head_params: Tree) -> Tree | None:
        return head_params[0] if isinstance(head, PortableLinear) else None

    def __call__(self, params: Tree, token_ids: Tensor) -> Tensor:
        return functional.embedding(token_ids, params)


class PortableRMSNorm(Portable, RMSNorm[Tensor]):
    def __call__(self, weight: Tensor, x: Tensor) -> Tensor:
        runs = x.float().unflatten(1, (-1, self.spec.size))
        scale = torch.rsqrt(runs.square().mean(-1, keepdim=True) + self.spec.eps)
        normalised: Tensor = runs * scale * weight
        return normalised.flatten(1).to(x.dtype)


class PortableRope(Portable, Rope[Tensor]):
    def __call__(self, table: Tensor, positions: Tensor, x: Tensor) -> Tensor:
        cos, sin = table.index_select(0, positions)[:, None].chunk(2, -1)
        first, second = x.float().unflatten(1, (-1, self.spec)).chunk(2, -1)
        rotated = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
        return rotated.flatten(1).to(x.dtype)


class PortableGatedActivation(Portable, GatedActivation[Tensor]):
    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        return ACTIVATIONS[self.spec](gate) * up


class PortableAdd(Portable, Add[Tensor]):
    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        return x + y


class PortableTakeRows(Portable, TakeRows[Tensor]):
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

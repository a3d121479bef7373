"""torch as an `ArrayRuntime`, with its own kernels where they beat the standard's functions."""

from collections.abc import Callable
from functools import partial

import torch
from array_api_compat import torch as namespace
from torch import Tensor
from torch.nn import functional

from ferrule.core.config import Activation
from ferrule.core.contract.arrays import ArrayRuntime

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "identity": torch.clone,
}


class TorchRuntime(ArrayRuntime):
    """The portable ops' view of one torch device.

    `may_have` decides what `when` skips. By default nothing, since reading would stall the device.
    """

    xp = namespace

    def __init__(
        self,
        device: torch.device,
        may_have: Callable[[Tensor], bool] = lambda _: True,
        *,
        is_traced: bool = False,
    ) -> None:
        self.device, self._may_have, self.is_traced = device, may_have, is_traced

    def scatter(self, table: Tensor, indices: tuple[Tensor, ...], values: Tensor) -> Tensor:
        return table.index_put_(indices, values)

    def take(self, x: Tensor, indices: Tensor) -> Tensor:
        return x.index_select(0, indices)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        # With AMX, torch reads past the end of a bfloat16 slice.
        return functional.linear(x.contiguous(), weight, bias)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def activate(self, function: Activation, x: Tensor) -> Tensor:
        kernel = _ACTIVATIONS.get(function)
        return kernel(x) if kernel else super().activate(function, x)

    def top_k(self, x: Tensor, k: int) -> Tensor:
        return x.topk(k, 1).indices

    def when(
        self, condition: Callable[[], Tensor], compute: Callable[[], Tensor], otherwise: Tensor
    ) -> Tensor:
        return compute() if self.is_traced or self._may_have(condition()) else otherwise

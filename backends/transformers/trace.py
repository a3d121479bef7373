"""Traces a forward pass of a hollow model, at a cost that does not grow with its matrices."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ferrule.backends.transformers.packed import use_of

_DEVIATION = 3.0
"""The spread of made-up activations. Attention scores are then large enough to show a soft cap."""
_TOLERANCE = 2e-4
_PRODUCTS = torch.matmul, torch.mm, torch.bmm, Tensor.matmul, Tensor.__matmul__


class Record(NamedTuple):
    """A tensor of a forward pass, and the name of the weight or stage that received it."""

    name: str
    values: Tensor


class Trace(TorchFunctionMode):
    """Records the input of each product with a weight, and makes up the output from a seed.

    Two traces thus agree at a weight exactly if the code since the previous weights computed the
    same. Rounding does not build up over the layers, and a router picks the same experts in both.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._names = {_address(weight): name for name, weight in weights.items()}
        self._generator = torch.Generator().manual_seed(0)
        self.records: list[Record] = []
        self.uses: dict[str, set[str]] = defaultdict(set)
        """What was done with each parameter, in the words of `use_of`."""

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for index, each in enumerate((*args, *kwargs.values())):
            for tensor in each if isinstance(each, list | tuple) else (each,):
                if name := self._name(tensor):
                    self.uses[name].add(use_of(func, args, kwargs, index))
        operands: tuple[Any, ...] = (*args, None, None, None)
        x, weight = operands[1:3] if func is torch.addmm else operands[:2]
        if (name := self._name(weight)) is None or not isinstance(x, Tensor) or self._name(x):
            return func(*args, **kwargs)
        if func is functional.embedding:
            shape, x = (*x.shape, weight.shape[-1]), x[..., None]
        elif func is functional.linear:
            shape = *x.shape[:-1], weight.shape[0]
        elif func is torch.addmm or (func in _PRODUCTS and x.ndim >= weight.ndim > 1):
            shape = *x.shape[:-1], weight.shape[-1]
        else:
            return func(*args, **kwargs)
        self.records.append(Record(name, x.flatten(0, -2).clone() if x.ndim > 1 else x.clone()))
        return _DEVIATION * torch.randn(shape, generator=self._generator)

    def _name(self, value: object) -> str | None:
        """Returns the name of the parameter that `value` is, or is a view of."""
        return self._names.get(_address(value)) if isinstance(value, Tensor) else None


def first_difference(expected: list[Record], found: list[Record]) -> str | None:
    """Returns the name of the first record at which two traces part, or None if they agree."""
    for (name, values), other in zip(expected, found, strict=False):
        if name != other.name or values.shape != other.values.shape:
            return name
        if not values.numel():
            continue
        allowed = _TOLERANCE * values.abs().max() if values.is_floating_point() else 0
        if not (values - other.values).abs().max() <= allowed:  # NaN differs too
            return name
    return None if len(expected) == len(found) else "the last layer"


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()

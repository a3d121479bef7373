"""Stand-ins for weights, which send torch's `linear` and `embedding` to Ferrule's ops."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ferrule.backends.sdk_torch import to_numpy, torch_dtype
from ferrule.core.contract.ops import Embedding, EmbeddingSpec, Linear, LinearSpec, Ops
from ferrule.core.tree import Tree

_ATTRIBUTES = Tensor.dtype, Tensor.device, Tensor.shape


def use_of(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], index: int) -> str:
    """Names what a torch function does with the weight that is its argument number `index`."""
    if getattr(func, "__self__", None) in _ATTRIBUTES:
        return "attribute"
    if index == 1 and len(args) > 1 and func is functional.linear:
        return "linear"
    if index == 1 and func is functional.embedding and kwargs.get("max_norm") is None:
        return "embedding"
    if index == 0 and func is Tensor.__getitem__ and args[0].ndim == 3:
        is_one = isinstance(args[1], int) or (isinstance(args[1], Tensor) and not args[1].ndim)
        return "expert" if is_one else "other"
    return "other"


@dataclass(frozen=True, slots=True)
class PackedWeight:
    """A matrix that only Ferrule's ops can read. Any other use of it raises an error."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    linear: tuple[Linear[Tensor], Tree] | None
    embedding: tuple[Embedding[Tensor], Tree] | None

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear:
            return _linear(*args, **kwargs or {})
        if func is functional.embedding:
            ids, (op, params) = args[0], args[1].embedding
            return op(params, ids.flatten().int()).unflatten(0, ids.shape).contiguous()
        return NotImplemented


@dataclass(frozen=True, slots=True)
class PackedExperts:
    """A stack of matrices, from which the model's code takes one at a time."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    experts: list[PackedWeight]

    def __getitem__(self, index: int | Tensor) -> PackedWeight:
        return self.experts[index]


class Packer:
    """The ops for one weight, which are looked up before it is read."""

    def __init__(
        self, ops: Ops[Tensor], shape: Sequence[int], uses: Collection[str], is_head: bool
    ) -> None:
        rows, columns = shape[-2:]
        self._dtype = torch_dtype(ops.precision.activations)
        self._linear: Linear[Tensor] | None = None
        self._embedding: Embedding[Tensor] | None = None
        if "linear" in uses:
            self._linear = ops.get(Linear, LinearSpec(columns, (rows,), logits=is_head))
        if "embedding" in uses:
            self._embedding = ops.get(Embedding, EmbeddingSpec(rows, columns))

    @staticmethod
    def fits(shape: Sequence[int], uses: set[str]) -> bool:
        """Whether a stand-in can serve all that the model's code does with a weight."""
        served = {2: {"linear", "embedding"}, 3: {"expert", "linear"}}.get(len(shape), set())
        return bool(uses & (served - {"expert"})) and uses <= served | {"attribute"}

    def pack(self, weight: Tensor, device: torch.device) -> PackedWeight | PackedExperts:
        if weight.ndim == 3:
            experts = [self._pack_matrix(matrix, device) for matrix in weight]
            return PackedExperts(weight.shape, self._dtype, device, experts)
        return self._pack_matrix(weight, device)

    def _pack_matrix(self, weight: Tensor, device: torch.device) -> PackedWeight:
        matrix = to_numpy(weight.contiguous())
        linear = (self._linear, self._linear.pack([matrix])) if self._linear else None
        embedding = None
        if op := self._embedding:
            shared = op.share(*linear) if linear else None
            embedding = op, op.pack(matrix) if shared is None else shared
        return PackedWeight(weight.shape, self._dtype, device, linear, embedding)


def _linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    assert weight.linear
    (op, params), shape = weight.linear, (*x.shape[:-1], weight.shape[0])
    if not x.numel():  # an expert that no token chose
        return x.new_zeros(shape)
    (out,) = op(params, x.reshape(-1, x.shape[-1]).to(weight.dtype).contiguous())
    out = out if bias is None else out + bias
    return (out if op.spec.logits else out.to(x.dtype)).contiguous().view(shape)

"""Ops on packed weights."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ferrule.backends.cpu.device import Native, matrix
from ferrule.backends.cpu.product import Packed, Product
from ferrule.backends.sdk import (
    MLP,
    Embedding,
    EmbeddingSpec,
    Experts,
    ExpertsSpec,
    GatedMLP,
    GatedMLPSpec,
    HostArray,
    Linear,
    LinearSpec,
    MLPSpec,
    Op,
    Ops,
    Tree,
)


class NativeLinear(Native[LinearSpec], Linear[Tensor]):
    def __init__(self, spec: LinearSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        precision = replace(self.precision, quantization=None) if spec.sensitive else self.precision
        self._product = Product(self.device, precision, spec.in_features, spec.out_features)

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Packed:
        return self._product.pack(weights, biases)

    def __call__(self, params: Packed, x: Tensor) -> tuple[Tensor, ...]:
        out, sizes = self._product(params, x), self.spec.out_features
        return tuple(out.split_with_sizes([*sizes, out.shape[1] - sum(sizes)], 1)[:-1])


class _TwoProducts(Native[Any]):
    """The activation is applied as the first product ends, so its inputs are never stored."""

    gated: bool

    def __init__(self, spec: MLPSpec | GatedMLPSpec | ExpertsSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        hidden, inner, precision = spec.hidden_size, spec.intermediate_size, ops.precision
        sizes = (inner, inner) if self.gated else (inner,)
        self._up = Product(self.device, precision, hidden, sizes, spec.activation, self.gated)
        self._down = Product(self.device, precision, inner, (hidden,))


class _FeedForward(_TwoProducts):
    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Tree:
        return self._up.pack(weights[:-1], biases[:-1]), self._down.pack(weights[-1:], biases[-1:])

    def __call__(self, params: Tree, x: Tensor) -> Tensor:
        up, down = params
        inner = self._up(up, x)[:, : self.spec.intermediate_size]
        return self._down(down, inner)[:, : self.spec.hidden_size]


class NativeMLP(_FeedForward, MLP[Tensor]):
    gated = False


class NativeGatedMLP(_FeedForward, GatedMLP[Tensor]):
    gated = True


class NativeExperts(_TwoProducts, Experts[Tensor]):
    gated = True

    def pack(self, experts: Iterable[Sequence[HostArray]]) -> Tree:
        count = self.spec.num_experts
        ups, downs = (
            self.device.weight_bytes(count * product.num_bytes).view(count, -1)
            for product in (self._up, self._down)
        )
        for up, down, matrices in zip(ups, downs, experts, strict=True):
            self._up.pack_into(up, matrices[:2])
            self._down.pack_into(down, matrices[2:])
        return ups, downs

    def __call__(self, params: Tree, x: Tensor, router_logits: Tensor) -> Tensor:
        spec, up, down = self.spec, self._up, self._down
        widths = spec.hidden_size, spec.hidden_size, up.columns, down.columns
        out, *scratch = (self.device.empty(x.shape[0], width) for width in widths)
        self.device.launch(
            "experts",
            *(word for each in (out, x, router_logits, *scratch) for word in matrix(each)),
            *(*params, up.num_bytes, down.num_bytes, up.activation_code),
            *(spec.intermediate_size, spec.top_k, spec.renormalize),
        )
        return out


class NativeEmbedding(Native[EmbeddingSpec], Embedding[Tensor]):
    """Its table is packed like a head, so that a tied one is stored once."""

    def __init__(self, spec: EmbeddingSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._product = Product(self.device, self.precision, spec.hidden_size, (spec.vocab_size,))

    def pack(self, table: HostArray) -> Tensor:
        return self._product.pack([table]).panels

    def share(self, head: Linear[Tensor], head_params: Tree) -> Tree | None:
        is_alike = isinstance(head, NativeLinear) and not head.spec.sensitive
        return head_params.panels if is_alike else None

    def __call__(self, params: Tensor, token_ids: Tensor) -> Tensor:
        out = self.device.empty(token_ids.shape[0], self.spec.hidden_size)
        self.device.launch("embed", *matrix(out), params, token_ids)
        return out


OPS: list[type[Op[Any, Any]]] = [
    NativeLinear,
    NativeMLP,
    NativeGatedMLP,
    NativeExperts,
    NativeEmbedding,
]

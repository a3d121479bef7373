"""The native ops on packed weights: linear layers, MLPs, MoE and embeddings."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from ferrule.backends.cpu.device import NativeOp, matrix_args
from ferrule.backends.cpu.matmul import PackedMatmul, PackedWeights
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


class NativeLinear(NativeOp[LinearSpec], Linear[Tensor]):
    """A `Linear` that packs its matrices into one matmul."""

    def __init__(self, spec: LinearSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        precision = replace(self.precision, quantization=None) if spec.sensitive else self.precision
        self._matmul = PackedMatmul(self.device, precision, spec.in_features, spec.out_features)

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> PackedWeights:
        return self._matmul.pack(weights, biases)

    def __call__(self, params: PackedWeights, x: Tensor) -> tuple[Tensor, ...]:
        out, sizes = self._matmul(params, x), self.spec.out_features
        return tuple(out.split_with_sizes([*sizes, out.shape[1] - sum(sizes)], 1)[:-1])


class _UpDownMatmuls(NativeOp[Any]):
    """An MLP's two matmuls, with the activation fused into the end of the first."""

    gated: bool

    def __init__(self, spec: MLPSpec | GatedMLPSpec | ExpertsSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        hidden, inner, precision = spec.hidden_size, spec.intermediate_size, ops.precision
        sizes = (inner, inner) if self.gated else (inner,)
        self._up = PackedMatmul(self.device, precision, hidden, sizes, spec.activation, self.gated)
        self._down = PackedMatmul(self.device, precision, inner, (hidden,))


class _MLPBase(_UpDownMatmuls):
    """Packs and runs an MLP, gated or not."""

    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Tree:
        return self._up.pack(weights[:-1], biases[:-1]), self._down.pack(weights[-1:], biases[-1:])

    def __call__(self, params: Tree, x: Tensor) -> Tensor:
        up, down = params
        inner = self._up(up, x)[:, : self.spec.intermediate_size]
        return self._down(down, inner)[:, : self.spec.hidden_size]


class NativeMLP(_MLPBase, MLP[Tensor]):
    """An MLP in two kernel calls."""

    gated = False


class NativeGatedMLP(_MLPBase, GatedMLP[Tensor]):
    """A gated MLP in two kernel calls: gate and up share one matmul."""

    gated = True


class NativeExperts(_UpDownMatmuls, Experts[Tensor]):
    """An MoE layer in one kernel call. Each expert multiplies only the rows routed to it."""

    gated = True

    def pack(self, experts: Iterable[Sequence[HostArray]]) -> Tree:
        count = self.spec.num_experts
        ups, downs = (
            self.device.allocate_weights(count * matmul.num_bytes).view(count, -1)
            for matmul in (self._up, self._down)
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
            *(word for each in (out, x, router_logits, *scratch) for word in matrix_args(each)),
            *(*params, up.num_bytes, down.num_bytes, up.activation_code),
            *(spec.intermediate_size, spec.top_k, spec.renormalize),
        )
        return out


class NativeEmbedding(NativeOp[EmbeddingSpec], Embedding[Tensor]):
    """An embedding whose table is packed like an LM head, so that a tied one is stored once."""

    def __init__(self, spec: EmbeddingSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._matmul = PackedMatmul(
            self.device, self.precision, spec.hidden_size, (spec.vocab_size,)
        )

    def pack(self, table: HostArray) -> Tensor:
        return self._matmul.pack([table]).panels

    def share(self, head: Linear[Tensor], head_params: Tree) -> Tree | None:
        has_same_layout = isinstance(head, NativeLinear) and not head.spec.sensitive
        return head_params.panels if has_same_layout else None

    def __call__(self, params: Tensor, token_ids: Tensor) -> Tensor:
        out = self.device.empty(token_ids.shape[0], self.spec.hidden_size)
        self.device.launch("embed", *matrix_args(out), params, token_ids)
        return out


OPS: list[type[Op[Any, Any]]] = [
    NativeLinear,
    NativeMLP,
    NativeGatedMLP,
    NativeExperts,
    NativeEmbedding,
]

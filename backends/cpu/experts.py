"""The native ops of a mixture-of-experts (MoE) layer: the router and the experts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ferrule.backends.cpu.device import NativeOp, matrix_args
from ferrule.backends.cpu.library import ACTIVATIONS
from ferrule.backends.cpu.linear import matmul_for, quantized_variant
from ferrule.backends.cpu.matmul import PackedWeights, PanelMatmul, stack_args
from ferrule.backends.sdk import (
    LinearWeights,
    Op,
    Ops,
    RoutedExperts,
    RoutedExpertsSpec,
    Router,
    RouterParams,
    RouterSpec,
    Routing,
    fusable_runs,
)

_ROWS_PER_PASS = 1024
"""Bounds the experts' scratch, which has `top_k` results for each row."""


class NativeRouter(NativeOp[RouterSpec], Router[Tensor]):
    """A `Router` in one kernel call."""

    def __call__(self, params: RouterParams[Tensor], logits: Tensor) -> Routing[Tensor]:
        spec, shape = self.spec, (logits.shape[0], self.spec.top_k)
        ids, weights = self.device.empty(*shape, dtype=torch.int32), self.device.empty(*shape)
        self.device.launch(
            "router",
            *(ids, weights, *matrix_args(logits), params.choice_bias, params.scales),
            *(spec.top_k, spec.scoring == "sigmoid", spec.renormalize),
            *(spec.num_groups, spec.top_groups, float(spec.eps)),
        )
        return Routing(ids, weights)


class NativeRoutedExperts(NativeOp[RoutedExpertsSpec], RoutedExperts[Tensor]):
    """All the experts in one kernel call. Each multiplies only the rows routed to it."""

    def __init__(self, spec: RoutedExpertsSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        hidden, inner, formats = spec.hidden_size, spec.intermediate_size, spec.formats
        self._is_fused = spec.gated and spec.clamp is None and len(fusable_runs(formats[:2])) < 2
        self._matmuls: list[tuple[PanelMatmul, slice]]
        """Each matmul, and which of an expert's matrices it takes."""
        if self._is_fused:
            both = matmul_for(self, formats[:2], hidden, (inner, inner), gated=True)
            self._matmuls = [(both, slice(0, 2))]
        else:
            firsts = (slice(index, index + 1) for index in range(1 + spec.gated))
            self._matmuls = [(matmul_for(self, formats[s], hidden, (inner,)), s) for s in firsts]
        self._matmuls.append((matmul_for(self, formats[-1:], inner, (hidden,)), slice(-1, None)))

    def pack(self, experts: Iterable[LinearWeights]) -> tuple[PackedWeights, ...]:
        count = self.spec.num_experts
        stacks = tuple(matmul.allocate_stack(count, self.spec.bias) for matmul, _ in self._matmuls)
        for index, (matrices, biases) in zip(range(count), experts, strict=True):
            for stack, (matmul, taken) in zip(stacks, self._matmuls, strict=True):
                matmul.pack_into(stack.panels[index], matrices[taken])
                if stack.bias is not None:
                    matmul.pack_bias_into(stack.bias[index], biases[taken])
        return stacks

    def __call__(
        self, params: tuple[PackedWeights, ...], x: Tensor, routing: Routing[Tensor]
    ) -> Tensor:
        spec, (first, _), (last, _) = self.spec, self._matmuls[0], self._matmuls[-1]
        gates, *ups, downs = params
        rows, clamp = x.shape[0], spec.clamp
        out = self.device.empty(rows, last.columns)
        widths = first.columns, first.columns if ups else 1, last.columns
        scratch = [self.device.empty(min(rows, _ROWS_PER_PASS) * spec.top_k, w) for w in widths]
        self.device.launch(
            "routed_experts",
            *(word for each in (out, x, *scratch) for word in matrix_args(each)),
            *(routing.expert_ids, routing.weights),
            *(*stack_args(gates), *stack_args(ups[0] if ups else None), *stack_args(downs)),
            *(spec.num_experts, spec.top_k, spec.intermediate_size),
            *(ACTIVATIONS.index(spec.activation), self._is_fused),
            *((True, float(clamp.limit), float(clamp.alpha)) if clamp else (False, 0.0, 0.0)),
        )
        return out[:, : spec.hidden_size]


OPS: list[type[Op[Any, Any]]] = [
    NativeRouter,
    NativeRoutedExperts,
    quantized_variant(NativeRoutedExperts),
]

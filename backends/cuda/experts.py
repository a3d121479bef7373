"""The mixture of experts: route, group, two grouped products and a weighted sum."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.kernels import experts as kernels
from ferrule.backends.cuda.kernels.rows import ACTIVATIONS
from ferrule.backends.cuda.op import TritonOp
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.sdk import (
    ConfigError,
    Experts,
    ExpertsSpec,
    GatedActivation,
    HostArray,
    Ops,
    Tree,
)
from ferrule.backends.sdk_torch import to_tensor

CROWD = 16
"""A step with more rows than this for each expert is bound by products, and not by memory."""
_WIDTH = 1024
_SPARSE = Tiles(16, 64, 64, 4, 3), Tiles(16, 32, 128, 4, 3), Tiles(16, 64, 128, 4, 2)
_CROWDED = Tiles(64, 64, 64, 4, 3), Tiles(64, 128, 64, 4, 2), Tiles(128, 64, 64, 8, 3)
_FLOAT32 = Tiles(16, 64, 16, 4, 3), Tiles(16, 32, 32, 4, 3)
_GROUPED_PRODUCT_CHIPS = 90, 100
"""On others, and in any type but bfloat16, torch reads the groups' sizes on the host."""


class _Routing(NamedTuple):
    shares: Tensor
    """[choices]: each one's weight."""
    places: Tensor
    """[choices]: where each stands once they are sorted by expert."""
    sources: Tensor
    """[choices]: the row at each place."""
    ends: Tensor
    """[experts]: where each one's places end."""


class TritonExperts(TritonOp[ExpertsSpec], Experts[Tensor]):
    def __init__(self, spec: ExpertsSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        if self.precision.quantization:  # they are nearly all of such a model
            raise ConfigError("--quantization: this device cannot quantise a mixture of experts")
        dtype, hidden, inner = self.precision.activations, spec.hidden_size, spec.intermediate_size
        self._has_grouped_product = (
            dtype == "bfloat16"
            and self.runtime.chip.architecture in _GROUPED_PRODUCT_CHIPS
            and hidden % 8 == inner % 8 == 0  # it wants rows aligned to 16 bytes
            and spec.num_experts < 1024
            and not self.is_cautious
        )
        sparse, crowded = (_FLOAT32, _FLOAT32) if dtype == "float32" else (_SPARSE, _CROWDED)
        shape = f"{spec.num_experts} experts of {hidden} x {inner}"
        self._sparse = self.choose_tiles("multiply_groups", shape, sparse)
        if self._has_grouped_product:
            self._activation: GatedActivation[Tensor] = ops.get(GatedActivation, spec.activation)
        else:
            self._crowded = self.choose_tiles("multiply_groups, crowded", shape, crowded)

    @classmethod
    def why_unsupported(cls, spec: ExpertsSpec, ops: Ops[Tensor]) -> str | None:
        return None if spec.activation in ACTIVATIONS else f"it has no {spec.activation}"

    def pack(self, experts: Iterable[Sequence[HostArray]]) -> Tree:
        spec, dtype = self.spec, self.precision.activations
        count, hidden, inner = spec.num_experts, spec.hidden_size, spec.intermediate_size
        gate_ups = self.device.zeros((count, 2, inner, hidden), dtype)
        downs = self.device.zeros((count, hidden, inner), dtype)
        for gate_up, down, matrices in zip(gate_ups, downs, experts, strict=True):
            for target, matrix in zip((*gate_up, down), matrices, strict=True):
                target.copy_(to_tensor(matrix))
        return gate_ups, downs

    def __call__(self, params: Tree, x: Tensor, router_logits: Tensor) -> Tensor:
        spec, (gate_ups, downs) = self.spec, params
        routing = self._route(router_logits)
        # Warmup meets both cases: it runs the smallest step and the largest.
        is_crowded = len(routing.places) > CROWD * spec.num_experts
        if is_crowded and self._has_grouped_product:
            multiply = partial(torch.nn.functional.grouped_mm, offs=routing.ends)
            both = multiply(x.index_select(0, routing.sources), gate_ups.flatten(1, 2).mT)
            results = multiply(self._activation(*both.chunk(2, 1)), downs.mT)
        else:
            tiles = self._crowded if is_crowded else self._sparse
            inner = self._multiply(x, gate_ups, routing, tiles, spec.activation)
            results = self._multiply(inner, downs, routing, tiles)
        out = self.runtime.empty(x.shape, x.dtype)
        self.launch(
            kernels.sum_choices,
            (len(x), cdiv(spec.hidden_size, _WIDTH)),
            *(out, results, routing.places, routing.shares),
            SIZE=spec.hidden_size,
            TOP_K=spec.top_k,
            WIDTH=_WIDTH,
        )
        return out

    def _route(self, logits: Tensor) -> _Routing:
        spec, empty, choices = self.spec, self.runtime.empty, len(logits) * self.spec.top_k
        experts, sources, places = (empty((choices,), torch.int32) for _ in range(3))
        shares, ends = empty((choices,), torch.float32), empty((spec.num_experts,), torch.int32)
        width = next_power_of_2(spec.num_experts)
        rows = max(1, _WIDTH // 2 // width)
        self.launch(
            kernels.route,
            (cdiv(len(logits), rows),),
            *(experts, shares, logits, logits.stride(0), len(logits)),
            EXPERTS=spec.num_experts,
            TOP_K=spec.top_k,
            RENORMALIZE=spec.renormalize,
            ROWS=rows,
            WIDTH=width,
        )
        arguments = sources, places, ends, experts, choices
        self.launch(kernels.group, (spec.num_experts,), *arguments, TOP_K=spec.top_k, WIDTH=_WIDTH)
        return _Routing(shares, places, sources, ends)

    def _multiply(
        self, x: Tensor, weights: Tensor, routing: _Routing, tiles: Tiles, gate: str = ""
    ) -> Tensor:
        outputs, inputs = weights.shape[-2:]
        out = self.runtime.empty((len(routing.places), outputs), x.dtype)
        self.launch(
            kernels.multiply_groups,
            (cdiv(outputs, tiles.columns), self.spec.num_experts),
            *(out, x, x.stride(0), weights, routing.sources, routing.ends),
            tiles=tiles,
            INPUTS=inputs,
            OUTPUTS=outputs,
            GATE=gate,
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
            DEPTH=tiles.depth,
        )
        return out

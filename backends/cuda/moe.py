"""The MoE ops: the router, and experts that sort by expert, multiply twice and sum."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.kernels import moe as kernels
from ferrule.backends.cuda.kernels.router import route
from ferrule.backends.cuda.kernels.rowwise import ACTIVATIONS
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.sdk import (
    LinearWeights,
    Matrix,
    Ops,
    RoutedExperts,
    RoutedExpertsSpec,
    Router,
    RouterParams,
    RouterSpec,
    Routing,
    Tree,
)
from ferrule.backends.sdk_torch import to_tensor

CROWDED_ROWS = 16
"""The rows per expert above which a step is "crowded": bound by compute, not by memory."""
_VALUES_PER_PROGRAM = 1024
_SPARSE = Tiles(16, 32, 128, 2, 5), Tiles(16, 64, 128, 4, 3), Tiles(16, 64, 64, 4, 3)
_CROWDED = Tiles(64, 64, 64, 4, 3), Tiles(64, 128, 64, 4, 2), Tiles(128, 64, 64, 8, 3)
_FLOAT32 = Tiles(16, 64, 16, 4, 3), Tiles(16, 32, 32, 4, 3)
_GROUPED_MM_CHIPS = 90, 100
"""The chips on which torch's bfloat16 `grouped_mm` needs no host sync. Other types always do."""


class TritonRouter(TritonOp[RouterSpec], Router[Tensor]):
    """The `Router`, in one launch."""

    def __call__(self, params: RouterParams[Tensor], logits: Tensor) -> Routing[Tensor]:
        spec, empty, shape = self.spec, self.runtime.empty, (len(logits), self.spec.top_k)
        routing = Routing(empty(shape, torch.int32), empty(shape, torch.float32))
        groups = next_power_of_2(spec.num_groups)
        size = next_power_of_2(spec.num_experts // spec.num_groups)
        rows = max(1, _VALUES_PER_PROGRAM // 2 // (groups * size))
        self.launch(
            route,
            (cdiv(len(logits), rows),),
            *(routing.expert_ids, routing.weights, logits, params.choice_bias, params.scales),
            *(logits.stride(0), len(logits), float(spec.eps)),
            EXPERTS=spec.num_experts,
            TOP_K=spec.top_k,
            SCORING=spec.scoring,
            RENORMALIZE=spec.renormalize,
            GROUPS=spec.num_groups,
            TOP_GROUPS=spec.top_groups,
            ROWS=rows,
            PADDED_GROUPS=groups,
            PADDED_SIZE=size,
        )
        return routing


class SortedChoices(NamedTuple):
    """A step's choices of experts. A choice is one of a row's `top_k`, in row-major order."""

    expert_ids: Tensor
    """The expert of each choice, `[rows, top_k]`."""
    sorted_indices: Tensor
    """The index of each choice once they are sorted by expert, `[choices]`."""
    source_rows: Tensor
    """The input row of each sorted choice, `[choices]`."""
    expert_ends: Tensor
    """Where each expert's sorted choices end, `[experts]`."""


class ExpertWeights(NamedTuple):
    """All of a layer's experts. Their first matrices are gate and up, or up alone."""

    matrices: Tree
    first_bias: Tensor | None = None
    """`[experts, first matrices, intermediate_size]`."""
    down_bias: Tensor | None = None
    """`[experts, hidden_size]`."""


class SortingExperts(TritonOp[RoutedExpertsSpec], RoutedExperts[Tensor]):
    """A base for experts. It sorts the choices on the device, so that CUDA graphs can hold it."""

    @classmethod
    def why_unsupported(cls, spec: RoutedExpertsSpec, ops: Ops[Tensor]) -> str | None:
        return None if spec.activation in ACTIVATIONS else f"it has no {spec.activation}"

    @abstractmethod
    def allocate_matrices(self) -> Tree:
        """Returns all the experts' matrices, as zeros."""

    @abstractmethod
    def write_expert(self, stacks: Tree, index: int, matrices: Iterable[Matrix]) -> None:
        """Writes one expert's matrices into what `allocate_matrices` returned."""

    @abstractmethod
    def run_experts(
        self, params: ExpertWeights, x: Tensor, choices: SortedChoices, is_crowded: bool
    ) -> Tensor:
        """Returns each sorted choice's output before its down bias, `[choices, hidden_size]`."""

    def allocate(self) -> ExpertWeights:
        """Returns all the experts' weights, as zeros."""
        spec, zeros = self.spec, partial(self.device.zeros, dtype=self.precision.activations)
        shapes = (1 + spec.gated, spec.intermediate_size), (spec.hidden_size,)
        biases = [zeros((spec.num_experts, *shape)) for shape in shapes if spec.bias]
        return ExpertWeights(self.allocate_matrices(), *biases)

    def pack(self, experts: Iterable[LinearWeights]) -> ExpertWeights:
        stacks, first_bias, down_bias = params = self.allocate()
        for index, (matrices, biases) in zip(range(self.spec.num_experts), experts, strict=True):
            self.write_expert(stacks, index, matrices)
            if first_bias is not None and down_bias is not None:
                for target, bias in zip(
                    (*first_bias[index], down_bias[index]), biases, strict=True
                ):
                    target.copy_(to_tensor(bias))
        return params

    def __call__(self, params: ExpertWeights, x: Tensor, routing: Routing[Tensor]) -> Tensor:
        spec, choices = self.spec, self._sort(routing.expert_ids.contiguous())
        # Warmup meets both cases: it runs the smallest step and the largest.
        is_crowded = len(choices.sorted_indices) > CROWDED_ROWS * spec.num_experts
        results = self.run_experts(params, x, choices, is_crowded)
        out = self.runtime.empty(x.shape, x.dtype)
        self.launch(
            kernels.sum_choices,
            (len(x), cdiv(spec.hidden_size, _VALUES_PER_PROGRAM)),
            *(out, results, params.down_bias, choices, routing.weights.contiguous()),
            SIZE=spec.hidden_size,
            TOP_K=spec.top_k,
            WIDTH=_VALUES_PER_PROGRAM,
        )
        return out

    def grouped_matmul(
        self,
        kernel: Any,
        x: Tensor,
        weights: tuple[Any, ...],
        choices: SortedChoices,
        tiles: Tiles,
        *,
        is_down: bool,
        **constants: Any,
    ) -> Tensor:
        """Multiplies by the first matrices, with their bias and the activation, or by the downs."""
        spec, count = self.spec, len(choices.sorted_indices)
        outputs = spec.hidden_size if is_down else spec.intermediate_size
        out = self.runtime.empty((count, outputs), x.dtype)
        self.launch(
            kernel,
            (cdiv(outputs, tiles.columns), min(count, spec.num_experts)),
            *(out, x, x.stride(0), *weights, choices),
            tiles=tiles,
            EXPERTS=spec.num_experts,
            OUTPUTS=outputs,
            GATE="" if is_down else spec.activation,
            GATED=spec.gated and not is_down,
            CLAMP=None if is_down else spec.clamp,
            ROWS=tiles.rows,
            COLUMNS=tiles.columns,
            DEPTH=tiles.depth,
            **constants,
        )
        return out

    def _sort(self, expert_ids: Tensor) -> SortedChoices:
        spec, count = self.spec, expert_ids.numel()
        sizes = count, count, spec.num_experts
        choices = SortedChoices(expert_ids, *(self.runtime.empty((n,), torch.int32) for n in sizes))
        self.launch(
            kernels.sort_by_expert,
            (spec.num_experts,),
            *(choices, count),
            TOP_K=spec.top_k,
            WIDTH=_VALUES_PER_PROGRAM,
        )
        return choices


def describe_experts(spec: RoutedExpertsSpec) -> str:
    """Returns the experts' shape, as the tile table's keys have it."""
    shape = f"{spec.num_experts} experts of {spec.hidden_size} x {spec.intermediate_size}"
    return shape if spec.gated else f"{shape}, ungated"


class TritonExperts(SortingExperts):
    """Experts whose matrices are floats."""

    def __init__(self, spec: RoutedExpertsSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        dtype, hidden, inner = self.precision.activations, spec.hidden_size, spec.intermediate_size
        self._has_grouped_mm = (
            dtype == "bfloat16"
            and self.runtime.chip.architecture in _GROUPED_MM_CHIPS
            and hidden % 8 == inner % 8 == 0  # it wants rows aligned to 16 bytes
            and spec.num_experts < 1024
            and not self.is_cautious
        )
        sparse, crowded = (_FLOAT32, _FLOAT32) if dtype == "float32" else (_SPARSE, _CROWDED)
        shape = describe_experts(spec)
        self._sparse = self.choose_tiles("multiply_groups", shape, sparse)
        if not self._has_grouped_mm:
            self._crowded = self.choose_tiles("multiply_groups, crowded", shape, crowded)

    def allocate_matrices(self) -> Tree:
        spec, dtype = self.spec, self.precision.activations
        count, hidden, inner = spec.num_experts, spec.hidden_size, spec.intermediate_size
        firsts = self.device.zeros((count, 1 + spec.gated, inner, hidden), dtype)
        return firsts, self.device.zeros((count, hidden, inner), dtype)

    def write_expert(self, stacks: Tree, index: int, matrices: Iterable[Any]) -> None:
        firsts, downs = stacks
        for target, matrix in zip((*firsts[index], downs[index]), matrices, strict=True):
            target.copy_(to_tensor(matrix))

    def run_experts(
        self, params: ExpertWeights, x: Tensor, choices: SortedChoices, is_crowded: bool
    ) -> Tensor:
        (firsts, downs), bias = params.matrices, params.first_bias
        if is_crowded and self._has_grouped_mm:
            library = partial(torch.nn.functional.grouped_mm, offs=choices.expert_ends)
            products = library(x.index_select(0, choices.source_rows), firsts.flatten(1, 2).mT)
            return library(self._activate(products, bias, choices), downs.mT)
        tiles = self._crowded if is_crowded else self._sparse
        multiply = partial(self.grouped_matmul, kernels.multiply_groups)
        inner = multiply(x, (firsts, bias), choices, tiles, is_down=False, INPUTS=x.shape[1])
        return multiply(inner, (downs, None), choices, tiles, is_down=True, INPUTS=inner.shape[1])

    def _activate(self, products: Tensor, bias: Tensor | None, choices: SortedChoices) -> Tensor:
        spec, size = self.spec, self.spec.intermediate_size
        out = self.runtime.empty((len(products), size), products.dtype)
        self.launch(
            kernels.activate_choices,
            (len(products), cdiv(size, _VALUES_PER_PROGRAM)),
            *(out, products, bias, choices),
            OUTPUTS=size,
            GATE=spec.activation,
            GATED=spec.gated,
            CLAMP=spec.clamp,
            WIDTH=_VALUES_PER_PROGRAM,
        )
        return out

"""The ops that keep quantised matrices packed, and their variants for `--quantization int8`."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from ferrule.backends.cuda.kernels.quantized import multiply_packed_groups
from ferrule.backends.cuda.kernels.rowwise import ACTIVATIONS
from ferrule.backends.cuda.linear import TritonLinear, output_dtype
from ferrule.backends.cuda.moe import (
    ExpertWeights,
    SortedChoices,
    SortingExperts,
    describe_experts,
)
from ferrule.backends.cuda.packed_matmul import (
    SHALLOW_TILES,
    PackedMatmul,
    PackedWeights,
    dequantize,
    fit_depth,
    needs_shallow_tiles,
)
from ferrule.backends.cuda.packing import (
    INT8_FORMAT,
    Layout,
    PackedMatrix,
    allocate_matrix,
    write_matrix,
)
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp, cautious_variant
from ferrule.backends.sdk import (
    Embedding,
    EmbeddingSpec,
    GatedActivation,
    GatedMLP,
    GatedMLPSpec,
    HostArray,
    Linear,
    LinearSpec,
    Matrix,
    Ops,
    RoutedExpertsSpec,
    Tree,
    WeightFormat,
)

_FEATURES = frozenset(
    {"int4", "int5", "int6", "int8", "fp4", "fp8", "zeros", "mins", "super_scales", "permuted"}
)
_SPARSE = Tiles(16, 32, 256, 4, 3), Tiles(16, 16, 256, 4, 3), Tiles(16, 64, 128, 4, 3)
_SPARSE_SM90 = Tiles(16, 64, 128, 4, 4), Tiles(16, 32, 256, 4, 3), Tiles(16, 64, 64, 4, 4)
"""On an H200 the first ran batches 1.4 to 1.7 times as fast as the second, and one row 0.75."""
_CROWDED = Tiles(64, 64, 64, 4, 3), Tiles(128, 64, 64, 4, 3), Tiles(64, 64, 128, 4, 2)


def _format(spec: Any, index: int = 0) -> WeightFormat:
    """Returns the format of a matrix. An op that is given floats quantises them to int8."""
    format: WeightFormat = spec.formats[index] if spec.formats else INT8_FORMAT
    return format


class QuantizedLinear(TritonOp[LinearSpec], Linear[Tensor]):
    """A `Linear` that stacks its quantised matrices into one matmul."""

    format_features = _FEATURES

    def __init__(self, spec: LinearSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        sizes = sum(spec.out_features), spec.in_features
        self.matmul = PackedMatmul(self, _format(spec), *sizes, is_head=spec.logits)

    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray] = ()) -> PackedWeights:
        return self.matmul.pack(weights, biases)

    def __call__(self, params: PackedWeights, x: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.matmul(params, x, output_dtype(self, x)).split(self.spec.out_features, 1))


def _down_spec(spec: GatedMLPSpec) -> LinearSpec:
    hidden, inner = spec.hidden_size, spec.intermediate_size
    return LinearSpec(inner, (hidden,), spec.bias, formats=spec.formats[2:])


class QuantizedGatedMLP(TritonOp[GatedMLPSpec], GatedMLP[Tensor]):
    """A quantised gated MLP. For one row, gate, up and the activation are one launch."""

    format_features = _FEATURES

    def __init__(self, spec: GatedMLPSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        sizes = 2 * spec.intermediate_size, spec.hidden_size
        self.matmul = PackedMatmul(self, _format(spec), *sizes, gate=spec.activation)
        self._activation: GatedActivation[Tensor] = ops.get(GatedActivation, spec.activation)
        self._down: Linear[Tensor] = ops.get(Linear, _down_spec(spec))

    @classmethod
    def why_unsupported(cls, spec: GatedMLPSpec, ops: Ops[Tensor]) -> str | None:
        if spec.activation not in ACTIVATIONS:
            return f"it has no {spec.activation}"
        return None if ops.find(Linear, _down_spec(spec)) else "no linear op takes its down matrix"

    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray] = ()) -> Tree:
        return self.matmul.pack(weights[:2], biases[:2]), self._down.pack(weights[2:], biases[2:])

    def __call__(self, params: Tree, x: Tensor) -> Tensor:
        gate_up, down = params
        inner = self.matmul(gate_up, x, x.dtype)
        if len(x) > 1 or not self.matmul.has_gemv:
            inner = self._activation(*inner.chunk(2, 1))
        return self._down(down, inner)[0]


class QuantizedExperts(SortingExperts):
    """Experts whose grouped matmuls dequantise as they load, at any number of rows."""

    format_features = _FEATURES

    def __init__(self, spec: RoutedExpertsSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        hidden, inner = spec.hidden_size, spec.intermediate_size
        self._shapes = [(inner, hidden)] * (1 + spec.gated) + [(hidden, inner)]
        self._formats = [_format(spec, index) for index in range(len(self._shapes))]
        self._layouts = list(map(Layout.of, self._formats, (size for _, size in self._shapes)))
        is_shallow = any(needs_shallow_tiles(self, layout) for layout in self._layouts)
        deep = _SPARSE_SM90 if self.runtime.chip.architecture == 90 else _SPARSE
        sparse, crowded = (SHALLOW_TILES, SHALLOW_TILES) if is_shallow else (deep, _CROWDED)
        formats = " and ".join(dict.fromkeys(format.describe() for format in self._formats))
        shape = f"{describe_experts(spec)}, {formats}"
        self._sparse = self.choose_tiles("multiply_packed_groups", shape, sparse)
        self._crowded = self.choose_tiles("multiply_packed_groups, crowded", shape, crowded)

    def allocate_matrices(self) -> tuple[PackedMatrix, ...]:
        return tuple(
            allocate_matrix(self.runtime, format, *shape, count=self.spec.num_experts)
            for format, shape in zip(self._formats, self._shapes, strict=True)
        )

    def write_expert(self, stacks: Tree, index: int, matrices: Iterable[Matrix]) -> None:
        for stack, matrix in zip(stacks, matrices, strict=True):
            write_matrix(stack, index * len(matrix), matrix)

    def run_experts(
        self, params: ExpertWeights, x: Tensor, choices: SortedChoices, is_crowded: bool
    ) -> Tensor:
        def multiply(x: Tensor, part: slice, bias: Tensor | None, is_down: bool) -> Tensor:
            stacks, layouts = params.matrices[part], self._layouts[part]
            (tiles,) = fit_depth([self._crowded if is_crowded else self._sparse], layouts[0])
            return self.grouped_matmul(
                multiply_packed_groups,
                x,
                (stacks[0], stacks[-1], bias),
                choices,
                tiles,
                is_down=is_down,
                LAYOUT=layouts[0],
                UP_LAYOUT=layouts[-1],
            )

        inner = multiply(x, slice(-1), params.first_bias, is_down=False)
        return multiply(inner, slice(-1, None), None, is_down=True)


class QuantizedEmbedding(TritonOp[EmbeddingSpec], Embedding[Tensor]):
    """An embedding that dequantises the rows that it looks up, and can share a tied head's."""

    format_features = _FEATURES

    def __init__(self, spec: EmbeddingSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._layout = Layout.of(_format(spec), spec.hidden_size)

    def pack(self, table: Matrix) -> PackedMatrix:
        packed = allocate_matrix(self.runtime, _format(self.spec), *table.shape)
        write_matrix(packed, 0, table)
        return packed

    def share(self, head: Linear[Tensor], head_params: Tree) -> Tree | None:
        is_alike = isinstance(head, QuantizedLinear) and head.spec.formats == self.spec.formats
        return head_params.matrix if is_alike else None

    def __call__(self, params: PackedMatrix, token_ids: Tensor) -> Tensor:
        return dequantize(self, params, self._layout, token_ids)


class Int8Linear(QuantizedLinear):
    """The `Linear` of `--quantization int8`, which is given floats and quantises them."""

    format_features = frozenset()

    def __new__(cls, spec: LinearSpec, ops: Ops[Tensor]) -> Any:
        # A refusal would be logged as a fallback, and a router is meant to stay in floats.
        if spec.sensitive:
            return (cautious_variant(TritonLinear) if cls.is_cautious else TritonLinear)(spec, ops)
        return super().__new__(cls)


class Int8GatedMLP(QuantizedGatedMLP):
    """The `GatedMLP` of `--quantization int8`."""

    format_features = frozenset()


class Int8Experts(QuantizedExperts):
    """The `RoutedExperts` of `--quantization int8`."""

    format_features = frozenset()

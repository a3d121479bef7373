"""Checks the ops that keep matrices in a `WeightFormat`, against the dequantized weights."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, zip_longest
from typing import Any
from zlib import crc32

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.compare import (
    FP8_MLP_MEAN_ERROR,
    OP_TOLERANCE,
    input_rounding,
    op_tolerance,
)
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import ops as reference
from ferrule.conformance.reference.quantized import weights_of
from ferrule.conformance.schemes import Scheme, Schemes, formats_in
from ferrule.conformance.tiers.ops.declared_formats import ROUND_SIZE, Declared, declared_schemes
from ferrule.conformance.tiers.ops.experts import (
    CLAMP,
    ExpertsCase,
    experts_layer,
    routed_experts_layer,
)
from ferrule.conformance.tiers.ops.linear import EmbeddingCase, embedding_layer, pack_copies
from ferrule.conformance.tiers.ops.mlps import MLPCase, mlp_layer
from ferrule.conformance.tiers.ops.rowwise import (
    Layer,
    put_inputs,
    require_same_bits,
    try_every_way,
    try_layer,
    varied_rows,
)
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import Experts, RoutedExperts
from ferrule.core.contract.fused import MLP, GatedMLP
from ferrule.core.contract.ops import Embedding, Linear, LinearSpec, Op
from ferrule.core.tree import Tree, leaves

checks = Checks("ops")

_DECODING = (
    "codes are unpacked in the wrong order, a level, a zero point or a min's sign is wrong, a "
    "scale is taken from another group or row, the order of the inputs is ignored, or a short last "
    "group is lost"
)
_MIXED_UP = f"one expert's scales or order serve all, or one matrix's format does; or {_DECODING}"
_SHORT_GROUPS = 352, 200
"""Widths that end inside a group: of 64 or more, and of any size."""
_EVERY_PATH = 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 257, 513
"""Row counts on both sides of where kernels change from one path to another."""
_PARTS: dict[type, type[Op[Any, Any]]] = {GatedMLP: Linear, MLP: Linear, Experts: RoutedExperts}
"""The op to which each composed one passes its matrices."""


@dataclass(frozen=True, slots=True)
class QuantizedCase:
    """One packed layer, and the row counts with which it is called."""

    schemes: Schemes
    rows: Sequence[int]
    inputs: int = ROUND_SIZE
    outputs: tuple[int, ...] = (ROUND_SIZE,)
    """Those of a `Linear`'s matrices, or else an MLP's inner size or a table's rows."""
    bias: bool = False
    head: bool = False
    """Whether a `Linear` is the LM head, or an `Embedding` is tied to it."""
    experts: int = 0
    """Those with a bias are clamped, as gpt-oss's are, and those with two schemes have no gate."""
    every_way: bool = False

    def __str__(self) -> str:
        names = " + ".join(dict.fromkeys(str(each or "floats") for each in self.schemes))
        notes = ", with bias" * self.bias + ", a head" * self.head
        notes += f", {self.experts} experts" * bool(self.experts)
        notes += ", ungated" * (self.experts > 0 and len(self.schemes) == 2)
        return f"{names}; {self.inputs} into {list(self.outputs)}{notes}"


_Builder = Callable[[OpHarness, QuantizedCase], Layer]
_Lister = Callable[[Declared, bool], Iterator[QuantizedCase]]
"""Lists a check's cases, given whether to add the full profile's."""


def _sweep(
    target: BackendUnderTest, kind: type[Op[Any, Any]], cases: _Lister, build: _Builder
) -> str:
    most_rows, seen = target.backend.step_limits().max_tokens, set()

    def listed(harness: OpHarness) -> list[QuantizedCase]:
        declared = declared_schemes(target, harness, kind)
        if kind in _PARTS and not declared.schemes:
            leading = declared_schemes(target, harness, _PARTS[kind]).leading[:2]
            declared = Declared(leading, leading, leading[:1])
        precision = harness.precision  # dtypes may differ only in what these ops do not see
        key = precision.activations, precision.rounds_packed_inputs, tuple(declared.accepted)
        is_full = target.profile.is_full and key not in seen
        if key in seen:
            declared = Declared(declared.leading, declared.leading, [])
        seen.add(key)
        return [
            replace(each, rows=sorted({min(rows, most_rows) for rows in each.rows}))
            for each in cases(declared, is_full)
        ]

    def attempt(harness: OpHarness, each: QuantizedCase) -> None:
        harness.rng = np.random.default_rng(crc32(str(each).encode()))  # whatever ran before it
        formats = formats_in(each.schemes)
        harness.tolerance = op_tolerance(harness.precision, kind.kind, formats)
        rounding = input_rounding(harness.precision, formats)
        harness.is_coarse = bool(rounding - {"int16"}) or not all(formats)
        layer = build(harness, each)
        results = []
        for rows in each.rows:
            with case(f"{rows} x {each.inputs}"):
                try_layer(harness, replace(layer, inputs=[x[:rows] for x in layer.inputs]))
                results.append(leaves(harness.get(harness.last_results)))
        if target.capabilities.batch_invariant:
            require_same_bits(each.rows, results)
        if kind is Linear and rounding and all(formats):
            _try_signs(harness, layer)
        elif "fp8" in rounding and kind in (*_PARTS, RoutedExperts):
            _require_mean_error(results[-1], leaves(layer.definition(*layer.inputs)))
        if each.every_way:
            try_every_way(harness, partial(build, harness, each))
            _try_non_finite(harness, layer)

    sizes = {"max_num_batched_tokens": min(max(_EVERY_PATH) * 8, most_rows)}
    return target.sweep(kind, listed, attempt, None, **sizes)


def _try_signs(harness: OpHarness, layer: Layer) -> None:
    """Rounding changes no input of 1, 0 or -1, so these show what its tolerance would hide."""
    x = np.sign(layer.inputs[0])
    x[1:2], x[2:3] = 1, -1  # with the extreme codes, the largest sums that there are
    # An input's scale may be kept in 16 bits.
    tolerance = max(OP_TOLERANCE[harness.precision.activations], OP_TOLERANCE["float16"])
    with case("inputs of 1, 0 and -1, which need no rounding"):
        try_layer(harness, replace(layer, inputs=[x], tolerance=tolerance))


def _require_mean_error(results: list[HostArray], expected: list[HostArray]) -> None:
    """An MLP's inner values must be rounded whatever its inputs, but the errors average out."""
    (actual,), (wanted,) = results, expected
    squares = np.square(actual - wanted, dtype=np.float64).sum(1)
    energies = np.square(wanted, dtype=np.float64).sum(1)
    error = np.sqrt(np.mean(squares[energies > 0] / energies[energies > 0]))
    bound = f"a root mean square error of at most {FP8_MLP_MEAN_ERROR:.0%}"
    require(error <= FP8_MLP_MEAN_ERROR, bound, f"{error:.0%}")


def _try_non_finite(harness: OpHarness, layer: Layer) -> None:
    x, *others = (each.copy() for each in layer.inputs)
    if x.dtype.kind != "f" or len(x) < 3:
        return
    x[0, 5], x[-1, -1] = np.nan, np.inf
    arrays, _ = put_inputs(harness, replace(layer, inputs=[x, *others]))
    results = leaves(harness.call(layer.run, layer.params, *arrays))
    expected = leaves(layer.definition(*(each[1:-1] for each in layer.inputs)))
    spread = "a scale for the inputs is shared by several rows"
    with case("one NaN in the first row, and one infinity in the last", spread):
        for actual, wanted in zip(results, expected, strict=True):
            is_finite = np.isfinite(actual[[0, -1]].astype(np.float32)).all(axis=1)
            cause = "rounding the inputs loses them, so a request that must fail goes on"
            require(not is_finite.any(), "results that are not finite", "finite ones", cause)
            harness.require_activations("result", actual[1:-1], wanted, layer.dtype)


def _linear_layer(harness: OpHarness, each: QuantizedCase) -> Layer:
    formats = formats_in(each.schemes)
    spec = LinearSpec(each.inputs, each.outputs, each.bias, logits=each.head, formats=formats)
    op: Linear[Any] = harness.op(Linear, spec)
    shapes = [(size, each.inputs) for size in each.outputs]
    matrices = harness.checkpoint(*shapes, schemes=each.schemes)
    weights = list(map(weights_of, matrices))
    biases = harness.checkpoint(*((size,) for size in each.outputs if each.bias))

    def definition(x: HostArray) -> Tree:
        return tuple(reference.linear(x, *pair) for pair in zip_longest(weights, biases))

    return Layer(
        op,
        definition,
        [varied_rows(harness, max(each.rows), each.inputs)],
        pack_copies(op, matrices, biases),
        dtype=harness.logits_type if each.head else None,
        width=sum(each.outputs),
    )


def _stacked(scheme: Scheme, *outputs: int) -> dict[str, Any]:
    """Returns the fields for matrices that one op takes together. A permuted one is alone."""
    outputs = outputs[:1] if scheme.format.permuted else outputs
    return {"schemes": [scheme] * len(outputs), "outputs": outputs}


def _linear_cases(declared: Declared, is_full: bool) -> Iterator[QuantizedCase]:
    for scheme in declared.schemes:
        rows = (1, 2, 9, 35, 131) if is_full else (1, 9)
        yield QuantizedCase([scheme], rows, 2 * ROUND_SIZE, (ROUND_SIZE if is_full else 128,))
        for width in _SHORT_GROUPS:
            ragged = _stacked(scheme, 50, 19, 19)
            yield QuantizedCase(rows=rows if is_full else [3], inputs=width, bias=True, **ragged)
    for scheme in declared.leading:
        qkv = _stacked(scheme, 128, 64, 64)
        yield QuantizedCase(rows=[9 if is_full else 3], bias=True, every_way=True, **qkv)
        yield QuantizedCase(rows=_EVERY_PATH if is_full else [2, 131], bias=True, **qkv)
        yield QuantizedCase([scheme], [1, 3], outputs=(259,), head=True)
        if is_full:
            yield QuantizedCase(rows=[17], inputs=352, every_way=True, **_stacked(scheme, 37, 21))
            yield QuantizedCase([scheme], [1, 5, 67], 14_336, (64,))
            yield QuantizedCase([scheme], [1, 5, 67], outputs=(4224,), bias=True)
            yield QuantizedCase([scheme], [2051], outputs=(128,))
    if declared.accepted:
        first, last = declared.accepted[0], declared.accepted[-1]
        yield QuantizedCase([first, last, None], [3], outputs=(128, 128, 64), bias=True)
        if is_full:
            yield QuantizedCase([first], [2], outputs=(65_664,), head=True)


@checks.add(
    "quantized-linear",
    rule="in each format that it declares, a Linear gives the product with the dequantized weights",
    cause=_DECODING,
)
def linear(target: BackendUnderTest) -> str:
    return _sweep(target, Linear, _linear_cases, _linear_layer)


def _mixed(declared: Declared, ups: int) -> Iterator[Schemes]:
    """Yields schemes in which the down matrix differs from the others, as in most GGUF files."""
    stackable = [each for each in declared.accepted if not each.format.permuted]
    for up, down in pairwise(stackable):
        yield [*[up] * ups, down]


def _mlp_cases(declared: Declared, is_full: bool, *, ups: int) -> Iterator[QuantizedCase]:
    for scheme in declared.schemes:
        yield QuantizedCase([scheme] * (ups + 1), (1, 9, 35) if is_full else [3], bias=not is_full)
    for scheme in declared.leading if is_full else ():
        schemes = [scheme] * (ups + 1)
        yield QuantizedCase(schemes, [1, 9], 352, (160,), bias=True)
        yield QuantizedCase(schemes, [1, 9], 200, (75,), bias=True)
        yield QuantizedCase(schemes, _EVERY_PATH, bias=True)
    for scheme in declared.leading[:1] if is_full else ():
        yield QuantizedCase([scheme] * (ups + 1), [1, 5], outputs=(4352,))
    mixed = list(_mixed(declared, ups))
    for differing in mixed[::3] if is_full else mixed[:1]:
        yield QuantizedCase(differing, [1, 9], bias=True)
    for scheme in declared.leading[:1]:
        yield QuantizedCase([scheme] * (ups + 1), [9 if is_full else 3], bias=True, every_way=True)


def _mlp_layer(harness: OpHarness, each: QuantizedCase, *, gated: bool) -> Layer:
    sizes = max(each.rows), each.inputs, each.outputs[0]
    mlp = MLPCase(*sizes, "silu" if gated else "gelu", each.bias)
    return mlp_layer(harness, mlp, gated=gated, schemes=each.schemes)


@checks.add(
    "quantized-gated-mlp",
    rule="a GatedMLP of quantized matrices gives what the dequantized ones do",
    cause=f"the down matrix is read in the format of the others; or {_DECODING}",
)
def gated_mlp(target: BackendUnderTest) -> str:
    return _sweep(target, GatedMLP, partial(_mlp_cases, ups=2), partial(_mlp_layer, gated=True))


@checks.add(
    "quantized-mlp",
    rule="an MLP of quantized matrices gives what the dequantized ones do",
    cause=f"the down matrix is read in the format of the other; or {_DECODING}",
)
def mlp(target: BackendUnderTest) -> str:
    return _sweep(target, MLP, partial(_mlp_cases, ups=1), partial(_mlp_layer, gated=False))


def _experts_cases(declared: Declared, is_full: bool) -> Iterator[QuantizedCase]:
    moe = partial(QuantizedCase, experts=2)
    for scheme in declared.schemes:
        yield moe([scheme] * 3, (1, 9, 35) if is_full else [3])
    for scheme in declared.leading:
        yield moe([scheme] * 3, [1, 9], 352, (96,), experts=3)
        if is_full:
            yield moe([scheme] * 3, [1, 9], 200, (75,), experts=3)
            yield moe([scheme] * 3, _EVERY_PATH, experts=4)
    for scheme in declared.leading[:1]:
        yield moe([scheme] * 3, [9 if is_full else 3], every_way=True)
        if is_full:
            yield moe([scheme] * 3, [1, 33], outputs=(128,), experts=33)
    mixed = list(_mixed(declared, 2))
    mixed += [[up, down, up] for up, _, down in mixed]
    for schemes in mixed[::5] if is_full else mixed[-1:]:
        yield moe(schemes, [1, 9])


def _experts_layer(harness: OpHarness, each: QuantizedCase) -> Layer:
    moe = ExpertsCase(max(each.rows), each.inputs, each.outputs[0], each.experts, top_k=2)
    return experts_layer(harness, moe, each.schemes)


def _routed_cases(declared: Declared, is_full: bool) -> Iterator[QuantizedCase]:
    yield from _experts_cases(declared, is_full)
    for scheme in declared.leading:
        rows = (1, 9, 35) if is_full else [3]
        yield QuantizedCase([scheme] * 3, rows, bias=True, experts=3)
        yield QuantizedCase([scheme] * 2, rows, experts=3)


def _routed_layer(harness: OpHarness, each: QuantizedCase) -> Layer:
    moe = ExpertsCase(max(each.rows), each.inputs, each.outputs[0], each.experts, top_k=2)
    if each.bias:
        moe = replace(moe, bias=True, clamp=CLAMP)
    elif len(each.schemes) == 2:
        moe = replace(moe, function="relu", gated=False)
    return routed_experts_layer(harness, moe, each.schemes)


@checks.add(
    "quantized-routed-experts",
    rule="RoutedExperts of quantized matrices give what the dequantized ones do",
    cause=_MIXED_UP,
)
def routed_experts(target: BackendUnderTest) -> str:
    return _sweep(target, RoutedExperts, _routed_cases, _routed_layer)


@checks.add(
    "quantized-experts",
    rule="Experts of quantized matrices give what the dequantized ones do",
    cause=_MIXED_UP,
)
def experts(target: BackendUnderTest) -> str:
    return _sweep(target, Experts, _experts_cases, _experts_layer)


def _embedding_cases(declared: Declared, is_full: bool) -> Iterator[QuantizedCase]:
    for scheme in declared.schemes:
        yield QuantizedCase([scheme], [1, 35], 2 * ROUND_SIZE, (64,))
        if is_full:
            yield QuantizedCase([scheme], [35], 200, (259,), head=True)
    for scheme in declared.leading:
        yield QuantizedCase([scheme], [35], outputs=(259,), head=True)
        yield QuantizedCase([scheme], [9 if is_full else 3], 352, (37,), every_way=True)
    for scheme in declared.leading[:1] if is_full else ():
        yield QuantizedCase([scheme], [513], outputs=(65_664,))


def _embedding_layer(harness: OpHarness, each: QuantizedCase) -> Layer:
    table = EmbeddingCase(max(each.rows), each.outputs[0], each.inputs, each.head)
    return embedding_layer(harness, table, each.schemes)


@checks.add(
    "quantized-embedding",
    rule="an Embedding of a quantized table gives its dequantized rows, also from a tied head's",
    cause=f"`share` accepted a layout that is not its own; or {_DECODING}",
)
def embedding(target: BackendUnderTest) -> str:
    return _sweep(target, Embedding, _embedding_cases, _embedding_layer)

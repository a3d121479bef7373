"""Tolerances for each float type, and comparisons that report where and how values differ."""

import numpy as np

from ferrule.conformance.check import Mismatch, require
from ferrule.conformance.evidence import Evidence
from ferrule.core.config import FloatType, Quantization
from ferrule.core.contract.device import HostArray, Precision, numpy_type
from ferrule.core.contract.fused import MLP, GatedMLP
from ferrule.core.contract.ops import Embedding, Linear
from ferrule.core.contract.optional import Experts
from ferrule.core.tree import Tree, leaves

FLOAT_TYPES: tuple[FloatType, ...] = ("float32", "float16", "bfloat16")
"""The float types, from the most precise to the least."""

OP_TOLERANCE: dict[FloatType, float] = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3.2e-2}
"""An op's allowed error, relative to the value plus its row's RMS. In 16 bits, 8 roundings."""

QUANTIZED_TOLERANCE: dict[Quantization, float] = {"int8": 5e-2, "int16": 1e-3}
"""The allowed error of a quantized product, on the same scale as `OP_TOLERANCE`."""

LOGPROB_TOLERANCE: dict[FloatType, float] = {"float32": 2e-4, "float16": 2.5e-2, "bfloat16": 0.2}
"""The allowed absolute error of a seeded model's logprob."""

QUANTIZED_LOGPROB_TOLERANCE: dict[Quantization, float] = {"int8": 0.4, "int16": 2.5e-2}
"""The same, if the model's products are quantized."""

PRODUCTS = {Linear.kind: 1, Embedding.kind: 1, MLP.kind: 2, GatedMLP.kind: 2, Experts.kind: 2}
"""The kinds of op that may quantize their matrices, and how many each applies in a row."""


def op_tolerance(precision: Precision, kind: str) -> float:
    """Returns the allowed error of an op of this kind, given what it may quantize."""
    quantized = QUANTIZED_TOLERANCE[precision.quantization] if precision.quantization else 0
    return max(OP_TOLERANCE[precision.activations], PRODUCTS.get(kind, 0) * quantized)


def logprob_tolerance(precision: Precision) -> float:
    quantized = QUANTIZED_LOGPROB_TOLERANCE[precision.quantization] if precision.quantization else 0
    return max(LOGPROB_TOLERANCE[coarsest(precision.activations, precision.kv)], quantized)


def coarsest(*dtypes: FloatType) -> FloatType:
    return max(dtypes, key=FLOAT_TYPES.index)


def rounded(values: HostArray, dtype: FloatType) -> HostArray:
    """Rounds values to `dtype`, and returns them as float64."""
    return values.astype(numpy_type(dtype)).astype(np.float64)


def exact_normal(rng: np.random.Generator, *shape: int, std: float = 1.0) -> HostArray:
    """Returns normal random float32 values that all three float types represent exactly."""
    values = rounded(rng.normal(0, std, shape), "bfloat16")
    return np.where(abs(values) < 2**-14, 0, values).astype(np.float32)


def require_close(
    what: str, actual: HostArray, expected: HostArray, tolerance: float, cause: str | None = None
) -> None:
    require(actual.shape == expected.shape, f"{what} of shape {expected.shape}", actual.shape)
    typical = np.sqrt(np.mean(np.square(expected, dtype=np.float64), -1, keepdims=True))
    allowed = tolerance * (abs(expected) + typical)
    wrong = ~(abs(actual.astype(np.float64) - expected) <= allowed)  # so that NaN is wrong
    if wrong.any():
        first = _first(wrong)
        raise Mismatch(
            f"{what}{list(first)} = {expected[first]:.7g} ± {allowed[first]:.2g}",
            f"{float(actual[first]):.7g}; {wrong.sum()} of {wrong.size} values are off",
            cause,
            Evidence(actual, expected, wrong, tolerance),
        )


def require_equal(
    what: str, actual: HostArray, expected: HostArray, cause: str | None = None
) -> None:
    """Requires equal shapes and values. NaN counts as equal to NaN."""
    require(actual.shape == expected.shape, f"{what} of shape {expected.shape}", actual.shape)
    wrong = differs(actual, expected)
    if wrong.any():
        first = _first(wrong)
        raise Mismatch(
            f"{what}{list(first)} = {expected[first]}",
            f"{actual[first]}; {wrong.sum()} of {wrong.size} values differ",
            cause,
            Evidence(actual, expected, wrong, tolerance=0),
        )


def require_unchanged(what: str, after: Tree, before: Tree, cause: str) -> None:
    for index, (new, old) in enumerate(zip(leaves(after), leaves(before), strict=True)):
        require_equal(f"{what} {index} left as it was: ", new, old, cause)


def differs(first: HostArray, second: HostArray) -> HostArray:
    unequal: HostArray = (first != second) & ((first == first) | (second == second))
    return unequal


def _first(mask: HostArray) -> tuple[int, ...]:
    return tuple(int(index) for index in np.unravel_index(mask.argmax(), mask.shape))

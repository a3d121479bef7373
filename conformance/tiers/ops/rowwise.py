"""Tries an op that maps arrays to arrays: its inputs, and the ways in which it is called."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import case, pluralize, require
from ferrule.conformance.compare import require_equal, require_unchanged
from ferrule.conformance.harness.ops import REUSED_BUFFER, OpHarness
from ferrule.conformance.tiers.ops.sizes import Case, Cases, sweep
from ferrule.core.config import FloatType
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.ops import Op
from ferrule.core.tree import Tree, leaves

_SPECIAL_ROWS = 8
_STATEFUL = "the first call passed, so the op keeps something from an earlier call or `pack`"
_STALE = "the first call passed, so the op keeps a layer's params, or reads what it never wrote"
_NEIGHBOURS = "these rows passed beside finite ones, so a row reads others, if only to scale by 0"
_STRIDED = "a row stride is taken for the width, or columns beyond the width are read"
_SLICED_ROWS = 129, 257, 513, 2049
_JUDGED_VALUES = 2**21
"""Of a rowwise layer that is several times larger, only about this many values are compared."""


@dataclass(frozen=True, slots=True)
class Layer:
    """An op with one layer's params, inputs for it, and what it must compute."""

    run: Callable[..., Tree]
    """Called as `run(params, *inputs)`, on the device."""
    definition: Callable[..., Tree]
    """Called as `definition(*inputs)`, on the host."""
    inputs: Sequence[HostArray]
    params: Tree = None
    is_rowwise: bool = True
    """Whether each row of the results comes from that row of the inputs alone."""
    dtype: FloatType | None = None
    tolerance: float | None = None
    """With `dtype`, what the results are held to if not to the harness's own."""
    width: int = 0
    """The widest row that the layer computes, if it may be wider than the inputs."""
    float32_inputs: Sequence[int] = ()
    """The indices of the inputs that are dense float32 in any precision."""
    in_order: Callable[[Tree], Tree] = lambda results: results
    """Sorts the results on the host, if the op may give them in any order."""


def varied_rows(
    harness: OpHarness, rows: int, features: int, large: float = 2**9, tiny: float = 2**-9
) -> HostArray:
    """Returns random rows, of which the first few each have values that kernels get wrong.

    At the default sizes, row 1's squares overflow float16, and a norm's epsilon dominates row 2's.
    """
    x = harness.values(rows, features)
    x[1:2] *= large
    x[2:3] = np.where(x[2:3] < 0, -tiny, tiny)
    x[3:4], x[4:5], x[5:6] = -abs(x[3:4]), abs(x[4:5]), 0
    if features <= 2048:  # in a longer float32 sum, an outlier rightly absorbs the other terms
        x[6:7, features // 3] = 4 * large
    if harness.precision.activations != "float16":
        x[7:8] *= large**2
    return x


def sweep_layers(
    target: BackendUnderTest,
    kind: type[Op[Any, Any]],
    cases: Cases[Case],
    build: Callable[[OpHarness, Case], Layer],
) -> str:
    """Tries a layer for each case. The basic and varied cases are called in every way."""
    return sweep(target, kind, cases, partial(attempt_layer, build))


def attempt_layer(
    build: Callable[[OpHarness, Case], Layer], harness: OpHarness, each: Case, every_way: bool
) -> None:
    if every_way:
        try_every_way(harness, partial(build, harness, each))
    else:
        try_layer(harness, layer := build(harness, each))
        # Making a slice takes a square matrix, so only narrow inputs are cut.
        if each.rows in _SLICED_ROWS and all(x[0].size <= 256 for x in layer.inputs):
            _try_sliced(harness, layer)


def try_every_way(harness: OpHarness, build: Callable[[], Layer]) -> None:
    """Calls an op as a model would: for two layers, on slices, and on many rows and then one."""
    layer = build()
    try_layer(harness, layer)
    held, rows = harness.last_results, len(layer.inputs[0])
    at_first = harness.get(held)
    other = build()
    with case("on new inputs, after another layer's weights were packed", _STATEFUL):
        try_layer(harness, replace(layer, inputs=other.inputs))
    with (
        case("with that other layer's params, and NaN in new arrays", _STALE),
        harness.device.poisoning(),
    ):
        try_layer(harness, other)
    if layer.is_rowwise and rows > 2:
        with case("between rows of NaN", _NEIGHBOURS):
            try_layer(harness, layer, poisoned=True)
        with case("after a call with NaN", _STATEFUL):
            try_layer(harness, layer)
    if rows > 1:
        _try_sliced(harness, layer)
    if layer.is_rowwise and rows > _SPECIAL_ROWS:
        for row in range(_SPECIAL_ROWS):
            with case(f"row {row} alone, after more rows"):
                alone = replace(layer, inputs=[x[row : row + 1] for x in layer.inputs])
                try_layer(harness, alone)
                if row == 0:
                    _try_sliced(harness, alone)
    require_unchanged("the first call's result", harness.get(held), at_first, REUSED_BUFFER)


def _try_sliced(harness: OpHarness, layer: Layer) -> None:
    with case("inputs cut from wider arrays, between columns of NaN", _STRIDED):
        try_layer(harness, layer, sliced=True)


def _judged_rows(layer: Layer) -> slice:
    """Returns all rows, or evenly spaced ones up to the last if all would take too long."""
    rows, width = len(layer.inputs[0]), max(layer.width, layer.inputs[0][0].size)
    stride = rows * width // _JUDGED_VALUES | 1 if layer.is_rowwise else 1
    return slice((rows - 1) % stride, None, stride) if stride > 1 else slice(None)


def put_inputs(
    harness: OpHarness, layer: Layer, *, sliced: bool = False, poisoned: bool = False
) -> tuple[tuple[Any, ...], Tree]:
    """Returns the layer's inputs on the device, and the guards around those that are slices."""
    placed: list[tuple[Any, Tree]] = []
    for index, x in enumerate(layer.inputs):
        if poisoned and x.dtype.kind == "f":
            x = x.copy()
            x[[0, -1]] = np.nan
        if index in layer.float32_inputs:
            placed.append((harness.put(x, "float32"), None))
        elif sliced and x.dtype.kind == "f":
            placed.append(harness.put_between_guards(x))
        else:
            placed.append((harness.put(x), None))
    arrays, guards = zip(*placed, strict=True)
    return arrays, guards


def try_layer(
    harness: OpHarness, layer: Layer, *, sliced: bool = False, poisoned: bool = False
) -> None:
    """Calls the op once, and compares its results with the definition.

    With `sliced` its inputs are column slices, and with `poisoned` their outer rows are NaN.
    """
    # NaN replaces rows and adds none, so that a compiling backend meets no new shape.
    judged = slice(1, -1) if poisoned else _judged_rows(layer)
    expected = leaves(layer.definition(*(x[judged] for x in layer.inputs)))
    arrays, guards = put_inputs(harness, layer, sliced=sliced, poisoned=poisoned)
    results = leaves(layer.in_order(harness.call(layer.run, layer.params, *arrays, guards=guards)))
    require(len(results) == len(expected), f"{len(expected)} results", len(results))
    for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
        what = f"result {index}" + f"[{judged.start}::{judged.step}]" * bool(judged.step)
        if wanted.dtype.kind == "i":
            require(actual.dtype == np.int32, f"{what} of type int32", actual.dtype)
            require_equal(what, actual[judged], wanted)
        else:
            harness.require_activations(what, actual[judged], wanted, layer.dtype, layer.tolerance)


def require_same_bits(counts: Sequence[int], results: Sequence[list[HostArray]]) -> None:
    """Given the results for the first few rows at each of `counts`, compares their bits."""
    cause = "`batch_invariant` is claimed, but the number of rows decides a sum's order or a scale"
    for (few, expected), (more, actual) in pairwise(zip(counts, results, strict=True)):
        with case(f"{pluralize(few, 'row')} alone, and as the first of {more}"):
            for wanted, found in zip(expected, actual, strict=True):
                require_equal("the same result", found[:few], wanted, cause)

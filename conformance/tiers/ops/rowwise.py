"""Test cases and a checking helper for ops that treat each row separately."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import case, require
from ferrule.conformance.harness.ops import OpHarness
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray
from ferrule.core.tree import Tree, leaves


@dataclass(frozen=True, slots=True)
class Shape:
    """The size of a test input."""

    rows: int
    features: int

    def __str__(self) -> str:
        return f"{self.rows} x {self.features}"


def shapes(target: BackendUnderTest) -> list[Shape]:
    """Returns input sizes on and off the multiples that kernels tile by."""
    larger = [Shape(5, 128), Shape(17, 100), Shape(67, 576)]
    return target.profile.cases([Shape(1, 64), Shape(3, 38)], larger)


@dataclass(frozen=True, slots=True)
class ActivationCase:
    """The size of a test input, and the activation function to apply."""

    rows: int
    features: int
    function: Activation

    def __str__(self) -> str:
        return f"{self.rows} x {self.features}, {self.function}"


def activations(target: BackendUnderTest, default: Activation) -> list[ActivationCase]:
    """Returns every shape with the default function, then the other functions at one shape."""
    others = [name for name in get_args(Activation) if name != default]
    others = target.profile.pick([name for name in others if name.startswith("gelu")], others)
    sized = [ActivationCase(shape.rows, shape.features, default) for shape in shapes(target)]
    return sized + [ActivationCase(3, 38, function) for function in others]


def mixed_magnitudes(harness: OpHarness, shape: Shape) -> HostArray:
    """Returns random rows. Row 1's squares overflow float16, and epsilon dominates row 2's."""
    x = harness.random(shape.rows, shape.features)
    x[1:2] *= 2**9
    x[2:3] = np.sign(x[2:3]) * 2**-9
    return x


def try_rows(
    harness: OpHarness,
    run: Callable[..., Tree],
    definition: Callable[..., Tree],
    *inputs: HostArray,
    params: Tree = None,
    sliced: bool = True,
) -> None:
    """Compares `run(params, *inputs)` with `definition`: plain, sliced and between NaN rows."""
    expected = leaves(definition(*inputs))

    def attempt(arrays: list[Any], guards: Tree = None, rows: slice = slice(None)) -> None:
        results = leaves(harness.call(run, params, *arrays, guards=guards))
        require(len(results) == len(expected), f"{len(expected)} results", len(results))
        for index, (actual, wanted) in enumerate(zip(results, expected, strict=True)):
            harness.require_activations(f"result {index}", actual[rows], wanted[rows])

    attempt([harness.put(x) for x in inputs])
    if len(inputs[0]) == 1:
        return
    if sliced:
        with case("inputs cut from wider arrays, between columns of NaN"):
            arrays, guards = zip(*map(harness.put_between_guards, inputs), strict=True)
            attempt(list(arrays), guards)
    with case("between rows of NaN"):
        # Row counts stay the same, so that a compiling backend meets no new shape.
        poisoned = [x.copy() for x in inputs]
        for x in poisoned:
            x[[0, -1]] = np.nan
        attempt([harness.put(x) for x in poisoned], rows=slice(1, -1))

"""Runs a backend's ops one at a time, without a model."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.op_table import OpTable
from ferrule.conformance.check import Refused, require
from ferrule.conformance.compare import (
    OP_TOLERANCE,
    exact_normal,
    numpy_type,
    require_close,
    require_unchanged,
)
from ferrule.core.contract.device import Device, DType, HostArray
from ferrule.core.contract.ops import Linear, LinearSpec, OpT
from ferrule.core.errors import BackendError
from ferrule.core.plugins import Plugins
from ferrule.core.tree import Tree

_GUARD_COLUMNS = 64


class OpHarness:
    """A backend's device and ops at one precision, with helpers to call and check them.

    Arrays stay opaque: only the device or an op creates them, and only `download` reads them.
    """

    def __init__(self, backend: RunnerBackend, plugins: Plugins) -> None:
        self.backend = backend
        self.precision = backend.precision()
        self.tolerance = OP_TOLERANCE[self.precision.activations]
        # The device comes first, as in the runner: it may decide how the ops' runtime is imported.
        self.device: Device[Any] = backend.create_device(rank=0)
        offered, attention = plugins.ops(backend), backend.config.attention_backend
        self.ops = OpTable(self.device, self.precision, offered, attention_name=attention)
        self.rng = np.random.default_rng(0)

    def op(self, kind: type[OpT], spec: Hashable = None) -> OpT:
        try:
            return self.ops.get(kind, spec)
        except BackendError as error:
            raise Refused(str(error)) from None

    def random(self, *shape: int, std: float = 1.0) -> HostArray:
        return exact_normal(self.rng, *shape, std=std)

    def put(self, array: HostArray, dtype: DType | None = None) -> Any:
        """Copies an array to the device: integers as int32, floats as activations by default."""
        if array.dtype.kind == "i":
            return self.device.store(array.astype(np.int32), "int32")
        return self.device.store(array.astype(np.float32), dtype or self.precision.activations)

    def get(self, tree: Tree) -> Tree:
        """Copies a tree of arrays to the host."""
        return self.device.download(tree).wait()

    def put_between_guards(self, array: HostArray) -> tuple[Any, tuple[Any, Any]]:
        """Returns `array` on the device as a column slice, and the NaN arrays on either side.

        The three are the outputs of one linear op, which is how a model gets column slices.
        """
        width = array.shape[1]
        widths = (_GUARD_COLUMNS, width, _GUARD_COLUMNS)
        spec = LinearSpec(width, widths, bias=True, sensitive=True)  # so that it is not quantised
        linear: Linear[Any] = self.op(Linear, spec)
        nothing = np.zeros((_GUARD_COLUMNS, width), np.float32)
        guard = np.full(_GUARD_COLUMNS, np.nan, np.float32)
        params = linear.pack(
            [nothing, np.eye(width, dtype=np.float32), nothing],
            [guard, np.zeros(width, np.float32), guard],
        )
        left, middle, right = linear(params, self.put(array))
        return middle, (left, right)

    def call(self, op: Callable[..., Tree], *arguments: Tree, guards: Tree = None) -> Tree:
        """Calls an op, checks that arguments and guards are unchanged, and downloads results."""
        before = self.get((arguments, guards))
        results = self.get(op(*arguments))
        after = self.get((arguments, guards))
        in_place = "the op works in place; only `state` may be changed"
        require_unchanged("argument array", after[0], before[0], in_place)
        require_unchanged("guard array", after[1], before[1], "the op writes out of bounds")
        return results

    def require_activations(self, what: str, actual: HostArray, expected: HostArray) -> None:
        dtype = numpy_type(self.precision.activations)
        cause = "the result was not cast to `precision.activations`"
        require(actual.dtype == dtype, f"{what} of type {dtype}", actual.dtype, cause)
        require_close(what, actual, expected, self.tolerance)

"""What all portable ops share: their name, their priority, and the device's array runtime."""

import weakref
from collections.abc import Callable
from functools import partial, wraps
from math import isqrt
from typing import Any, TypeVar, cast

import numpy as np
from array_api_compat import is_torch_array

from ferrule.backends.sdk import Array, ArrayRuntime, Device, Op, Ops

Method = TypeVar("Method", bound=Callable[..., Any])

FLOAT32_MAX = float(np.finfo(np.float32).max)
MAX_SCORES = 2**24
"""The most attention scores held at once, so that memory is not quadratic in the length."""
LOCAL_TILE_SIZE = 256
"""The queries that an encoder scores at once, if a radius spares each tile most of the keys."""


def find_runtime(device: Device[Any]) -> ArrayRuntime | None:
    """Returns the device's runtime. A device of torch tensors need not name one."""
    runtime = device.array_runtime()
    if runtime is None and is_torch_array(sample := device.zeros((1,), "int32")):
        from ferrule.backends.sdk_torch import TorchRuntime

        return TorchRuntime(sample.device)
    return runtime


class Portable(Op[Any, Array]):
    """The base of the portable ops.

    They keep to what MLX, JAX and NumPy all do alike. So they use no 64-bit type, mix no integers
    with floats, and pass no scalar to `maximum`, for which torch would copy from the host.
    """

    name = "portable"
    priority = -100

    def __init__(self, spec: Any, ops: Ops[Array]) -> None:
        super().__init__(spec, ops)
        runtime = find_runtime(ops.device)
        assert runtime is not None
        self.runtime, self.xp = runtime, runtime.xp
        self._compiles = type(runtime).compile is not ArrayRuntime.compile
        self._compiled: dict[Callable[..., Any], Callable[..., Any]] = {}

    @classmethod
    def why_unsupported(cls, spec: Any, ops: Ops[Array]) -> str | None:
        runtime = find_runtime(ops.device)
        if runtime is None:
            return "the device has no array_runtime"
        return "it cannot be traced" if cls.reads_device and runtime.is_traced else None

    def _float32(self, x: Array) -> Array:
        return self.runtime.cast(x, self.xp.float32)

    def _int32(self, x: Array) -> Array:
        return self.runtime.cast(x, self.xp.int32)

    def _clip(self, x: Array, low: float, high: float) -> Array:
        return self.xp.where(x < low, low, self.xp.where(x > high, high, x))

    def _sum_rows(self, x: Array) -> Array:
        """Sums to `[rows, 1]` in two levels: a library's running sum loses a long row's tail."""
        xp, (rows, width), group = self.xp, x.shape, isqrt(x.shape[1])
        odd = width % group
        totals = xp.sum(xp.reshape(x[:, odd:], (rows, -1, group)), axis=2)
        return xp.sum(xp.concat([x[:, :odd], totals], axis=1), axis=1, keepdims=True)


def compiled(*, state: int | None = None) -> Callable[[Method], Method]:
    """Makes a method of arrays run through `ArrayRuntime.compile`, with the same `state`."""

    def decorate(method: Method) -> Method:
        @wraps(method)
        def call(self: Portable, *arguments: Any) -> Any:
            if not self._compiles:  # torch.compile could not trace what follows
                return method(self, *arguments)
            if method not in self._compiled:
                # A weak reference, or the cycle would keep the op's device alive.
                bound = partial(method, weakref.proxy(self))
                self._compiled[method] = self.runtime.compile(bound, state)
            return self._compiled[method](*arguments)

        return cast(Method, call)

    return decorate

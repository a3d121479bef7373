"""The interface between an array library and the portable ops, which are written once over it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from math import pi, sqrt
from typing import Any, TypeAlias, TypeVar

from ferrule.core.config import Activation

Array: TypeAlias = Any
"""An array of the runtime's own type, with the operators and indexing of the array API standard."""

Function = TypeVar("Function", bound=Callable[..., Any])


class ArrayRuntime(ABC):
    """An array library, as the portable ops see it. A device that has one gets every op.

    A subclass must set `xp` and write `scatter`. Each other method has a default in terms of the
    standard: override those that the library spells differently or does faster.
    """

    xp: Any
    """The library's namespace, which follows the array API standard of 2024.12."""
    device: Any = None
    """The `device` argument for functions that create arrays. None is the library's default."""
    is_traced: bool = False
    """Whether a compiler traces the ops, so that they may not read the values of arrays."""
    fori_loop: Callable[..., Any] | None = None
    """A traced loop with a run-time bound: `fori_loop(0, count, body, state)`, as in JAX.

    With it, attention visits only the blocks in use. Without it, all of a bucket's block table.
    """

    @abstractmethod
    def scatter(self, table: Array, indices: tuple[Array, ...], values: Array) -> Array:
        """Does NumPy's `table[indices] = values`, in place or not, and returns the table.

        `indices` has an int32 array for each leading axis, in which -1 is the last entry. `values`
        has the table's type, and is broadcast. Where an index repeats, any of its values may win.
        """

    def cast(self, x: Array, dtype: Any) -> Array:
        """Converts `x` to one of the namespace's types. It may return `x` itself."""
        return x if x.dtype == dtype else self.xp.astype(x, dtype)

    def as_cache(self, zeros: Array) -> Array:
        """Returns a new KV cache in the type to keep it in. Values go in and out through `cast`."""
        return zeros

    def arange(self, stop: int) -> Array:
        """Returns the int32 numbers from 0 up to `stop`, on the device."""
        return self.xp.arange(stop, dtype=self.xp.int32, device=self.device)

    def take(self, x: Array, indices: Array) -> Array:
        """Gathers along the first axis. `indices` is an int32 vector, and all are in range."""
        return self.xp.take(x, indices, axis=0)

    def matmul(self, x: Array, y: Array) -> Array:
        """Returns `x @ y`, summed and returned in float32. It may round `x` to the type of `y`."""
        return self.cast(x, self.xp.float32) @ self.cast(y, self.xp.float32)

    def linear(self, x: Array, weight: Array, bias: Array | None = None) -> Array:
        """Returns `x @ weight.T + bias`, summed in float32. All have the same type."""
        y = self.matmul(x, weight.T)
        return self.cast(y if bias is None else y + self.cast(bias, y.dtype), x.dtype)

    def softmax(self, x: Array) -> Array:
        """Returns the softmax of a float32 array along its last axis."""
        weights = self.xp.exp(x - self.xp.max(x, axis=-1, keepdims=True))
        return weights / self.xp.sum(weights, axis=-1, keepdims=True)

    def activate(self, function: Activation, x: Array) -> Array:
        """Applies an activation function in float32, and returns a new array of the type of `x`."""
        wide = self.cast(x, self.xp.float32)
        return self.cast(_ACTIVATIONS[function](self.xp, wide), x.dtype)

    def top_k(self, x: Array, k: int) -> Array:
        """Returns the column indices of each row's `k` largest values, from the largest down."""
        if k == 1:  # every step asks for this, and it needs no sort
            return self.xp.argmax(x, axis=1, keepdims=True)
        return self.xp.argsort(-x, axis=1)[:, :k]

    def when(
        self, condition: Callable[[], Array], compute: Callable[[], Array], otherwise: Array
    ) -> Array:
        """Returns `compute()`, which it may skip for `otherwise` if all of `condition()` is false.

        Either will do in that case, so skipping is only a saving. `condition` is a function so
        that a runtime can leave it out, or run it where reading it stalls nothing.
        """
        return compute() if self.is_traced or self.xp.any(condition()) else otherwise

    def compile(self, function: Function, state: int | None = None) -> Function:
        """Wraps the body of each portable op, a pure function of trees of arrays, such as in a JIT.

        `state` is the position of an argument that the function updates, and that may be donated.
        """
        return function


def _sigmoid(xp: Any, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _normal_cdf(xp: Any, x: Array) -> Array:
    """Abramowitz and Stegun's formula 26.2.17, good to 7.5e-8. The standard has no `erf`."""
    t = 1 / (1 + 0.2316419 * xp.abs(x))
    series = 1.330274429
    for coefficient in -1.821255978, 1.781477937, -0.356563782, 0.319381530:
        series = series * t + coefficient
    tail = xp.exp(-0.5 * x * x) / sqrt(2 * pi) * series * t
    return xp.where(x < 0, tail, 1 - tail)


_ACTIVATIONS: dict[Activation, Callable[[Any, Array], Array]] = {
    "silu": lambda xp, x: x * _sigmoid(xp, x),
    "gelu": lambda xp, x: x * _normal_cdf(xp, x),
    "gelu_tanh": lambda xp, x: x * _sigmoid(xp, sqrt(8 / pi) * (x + 0.044715 * x * x * x)),
    "relu": lambda xp, x: xp.where(x < 0, 0.0, x),
    "tanh": lambda xp, x: xp.tanh(x),
    "sigmoid": _sigmoid,
    "identity": lambda xp, x: x * 1,
}

"""Ops that only some models need. A backend that lacks one refuses those models, and no others."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.ops import Activation, NormSpec, Op
from ferrule.core.tree import Tree


class LayerNorm(Op[NormSpec, A]):
    """Normalises each row to a mean of 0 and a variance of 1, then scales and shifts it.

    `weight` and `bias` are float32 `[size]`.
    """

    kind = "layer_norm"

    @abstractmethod
    def __call__(self, weight: A, bias: A, x: A) -> A: ...


@dataclass(frozen=True, slots=True)
class ActivateSpec:
    """An activation function, with factors for its input (`inner`) and its output (`outer`)."""

    function: Activation
    inner: float = 1.0
    outer: float = 1.0


class Activate(Op[ActivateSpec, A]):
    """Computes `outer * function(inner * x)`, which also serves for scaling and soft-capping."""

    kind = "activate"

    @abstractmethod
    def __call__(self, x: A) -> A: ...


class Multiply(Op[None, A]):
    """Computes `x * y` in float32, and returns it in the type of `x`.

    `y` has that type or float32, and is `[rows, features]`, `[rows, 1]` or `[1, features]`.
    """

    kind = "multiply"

    @abstractmethod
    def __call__(self, x: A, y: A) -> A: ...


@dataclass(frozen=True, slots=True)
class ColumnRange:
    """The columns from `start` up to `stop`."""

    start: int
    stop: int


class TakeColumns(Op[ColumnRange, A]):
    """Returns `x[:, start:stop]`, which may be a view."""

    kind = "take_columns"

    @abstractmethod
    def __call__(self, x: A) -> A: ...


@dataclass(frozen=True, slots=True, kw_only=True)
class PackedAttentionSpec:
    """The heads and the score scale of an encoder's attention layer."""

    num_heads: int
    head_size: int
    scale: float
    radius: int | None = None
    """How many positions a token sees on each side of its own. None for all."""
    bias_radius: int | None = None
    """The distance `R` up to which a relative position has a bias of its own. None for no bias."""

    @property
    def extras(self) -> frozenset[str]:
        """The optional features in use, which an op must list in `PackedAttention.extras`."""
        features = {"radius": self.radius, "relative_bias": self.bias_radius}
        return frozenset(name for name, value in features.items() if value is not None)


class PackedAttention(Op[PackedAttentionSpec, A]):
    """Bidirectional attention over sequences packed end to end, for encoders.

    It has no rope and no cache, and each token sees all of its own sequence. The outputs of padding
    tokens must be finite.
    """

    kind = "packed_attention"
    extras: ClassVar[frozenset[str]] = frozenset()
    """The optional features of the spec that this op implements. It is skipped for any other."""

    @abstractmethod
    def prepare(self, query_starts: HostArray, shape: StepShape) -> Tree:
        """Builds a step's `meta`: NumPy arrays whose shapes depend on `shape` alone.

        `query_starts` is unpadded int32 `[sequences + 1]`: where each sequence's tokens begin.
        """

    @abstractmethod
    def __call__(self, q: A, k: A, v: A, meta: Tree) -> A:
        """Returns the attention output. It, `q`, `k` and `v` are `[tokens, heads * head_size]`.

        With a `bias_radius`, there is a fifth argument of float32 `[heads, 2 * R + 1]`. Query `i`
        adds `bias[head, clip(j - i, -R, R) + R]` to its scaled score for key `j`.
        """


class MeanRows(Op[None, A]):
    """Mean pooling: output row `i` is the mean of `x[starts[i]:ends[i]]`, summed in float32.

    No span is empty.
    """

    kind = "mean_rows"

    @abstractmethod
    def __call__(self, x: A, starts: A, ends: A) -> A: ...


@dataclass(frozen=True, slots=True)
class TokenRange:
    """The token ids in one rank's shard of the vocabulary."""

    first: int
    count: int


class LocalTokens(Op[TokenRange, A]):
    """Maps token ids into a vocabulary shard: `id - first` inside it, and `count` outside."""

    kind = "local_tokens"

    @abstractmethod
    def __call__(self, token_ids: A) -> A: ...

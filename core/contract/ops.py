"""The primitive ops that models are written over. Each kind is an abstract class and a spec.

Activations are `[rows, features]`, and may be column slices of a wider array. An op is built once
for each distinct spec and holds no weights: `pack` turns host arrays into any tree that the op
likes, which comes back as the `params` of each call. An op changes no argument except state.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from ferrule.core.config import Activation as Activation
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import A, Device, HostArray, Precision
from ferrule.core.contract.quantized import Matrix
from ferrule.core.tree import Tree
from ferrule.core.weight_format import Formats

SpecT = TypeVar("SpecT", bound=Hashable)
OpT = TypeVar("OpT", bound="Op[Any, Any]")


class Ops(ABC, Generic[A]):
    """The table that chooses, at load, an implementation of each op for the engine's device."""

    device: Device[A]
    precision: Precision
    collectives: Collectives[A] | None = None
    """The collectives between tensor-parallel ranks. None without tensor parallelism."""

    @abstractmethod
    def get(self, kind: type[OpT], spec: Hashable = None) -> OpT:
        """Returns the highest-priority implementation of `kind` that supports `spec`."""

    def find(self, kind: type[OpT], spec: Hashable = None) -> OpT | None:
        """Like `get`, for an op that the caller can do without: None if none supports `spec`."""
        return None


class Op(ABC, Generic[SpecT, A]):
    """One implementation of one kind of op, built for one spec: its frozen, hashable settings."""

    kind: ClassVar[str]
    """The name of the kind, such as "linear". Its abstract class sets it."""
    name: ClassVar[str]
    """The name of the implementation, as the start-up log shows it."""
    priority: ClassVar[int] = 0
    """The op's precedence among implementations of its kind: the highest is chosen.

    Fallbacks, which a backend's own ops should beat, are negative.
    """
    composite: ClassVar[bool] = False
    """Whether the op does nothing but call other ops."""
    reads_device: ClassVar[bool] = False
    """Whether the op reads array values on the host, which most kinds of graph cannot replay."""
    format_features: ClassVar[frozenset[str]] = frozenset()
    """What the op implements of `WeightFormat.features`, such as "int4" and "zeros".

    An op that lists any is given only quantised matrices, and one that lists none only floats.
    """

    def __init__(self, spec: SpecT, ops: Ops[A]) -> None:
        self.spec = spec
        self.device = ops.device
        self.precision = ops.precision

    @classmethod
    def why_unsupported(cls, spec: SpecT, ops: Ops[A]) -> str | None:
        """Returns the reason why this op cannot serve `spec`, for the log, or None if it can."""
        return None


@dataclass(frozen=True, slots=True)
class LinearSpec:
    """The shapes and the role of the matrices of a `Linear`."""

    in_features: int
    out_features: tuple[int, ...]
    """The output size of each of the matrices that share the input."""
    bias: bool = False
    sensitive: bool = False
    """Whether the layer must never be quantised, being small and sensitive like an MoE router."""
    logits: bool = False
    """Whether it is an LM head or a router, and so returns float32 under `float32_logits`."""
    formats: Formats = ()
    """The format of each matrix, if they are quantised. A backend's op gets one `fusable_runs`."""


class LinearWeights(NamedTuple):
    """The matrices and biases of linear layers, as the arguments of an op's `pack`."""

    weights: list[Matrix]
    biases: list[HostArray]


class Linear(Op[LinearSpec, A]):
    """Computes `x @ weight.T + bias` for several weights that share an input, such as Q, K and V.

    The op decides whether to fuse them into one matmul.
    """

    kind = "linear"

    @abstractmethod
    def pack(self, weights: Sequence[Matrix], biases: Sequence[HostArray] = ()) -> Tree:
        """Packs `[out, in]` weights and their `[out]` biases as `params`. Floats have any type."""

    @abstractmethod
    def __call__(self, params: Tree, x: A) -> tuple[A, ...]:
        """Returns a `[rows, out]` array for each weight, given `x` of `[rows, in_features]`."""


@dataclass(frozen=True, slots=True)
class EmbeddingSpec:
    """The shape of an embedding table."""

    vocab_size: int
    hidden_size: int
    formats: Formats = ()
    """The table's format, if it is quantised."""


class Embedding(Op[EmbeddingSpec, A]):
    """Looks up rows of an embedding table by int32 token id."""

    kind = "embedding"

    @abstractmethod
    def pack(self, table: Matrix) -> Tree:
        """Packs a `[vocab_size, hidden_size]` table as `params`."""

    def share(self, head: Linear[A], head_params: Tree) -> Tree | None:
        """Returns `params` that reuse a tied LM head's weight, or None if it cannot read that."""
        return None

    @abstractmethod
    def __call__(self, params: Tree, token_ids: A) -> A: ...


@dataclass(frozen=True, slots=True)
class NormSpec:
    """The number of features that are normalised together, and the epsilon."""

    size: int
    eps: float


class RMSNorm(Op[NormSpec, A]):
    """RMS-normalises each group of `size` features (a row, or a head), then scales by `weight`.

    `weight` is a plain float32 array `[size]`.
    """

    kind = "rms_norm"

    @abstractmethod
    def __call__(self, weight: A, x: A) -> A: ...


class Rope(Op[int, A]):
    """Applies rotary position embeddings in the NeoX layout. The spec is the head size.

    Feature `i` of each head is rotated with feature `i + head_size / 2`. `table` is float32
    `[positions, head_size]`: each angle's cosine, then each one's sine.
    """

    kind = "rope"

    @abstractmethod
    def __call__(self, table: A, positions: A, x: A) -> A: ...


class GatedActivation(Op[Activation, A]):
    """Computes `activation(gate) * up`. The spec names the activation."""

    kind = "gated_activation"

    @abstractmethod
    def __call__(self, gate: A, up: A) -> A: ...


class Add(Op[None, A]):
    """Adds two arrays of the same shape."""

    kind = "add"

    @abstractmethod
    def __call__(self, x: A, y: A) -> A: ...


class TakeRows(Op[None, A]):
    """Gathers rows: `x[indices]`, for int32 indices."""

    kind = "take_rows"

    @abstractmethod
    def __call__(self, x: A, indices: A) -> A: ...

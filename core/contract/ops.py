"""The ops that models are written over. Each kind is an abstract class and a frozen spec.

Activations are `[rows, features]`, and may be column slices of a wider array. An op is built once
for each distinct spec and holds no weights: `pack` turns host arrays into whatever tree the op
likes, which comes back as the `params` of each call. An op changes no argument except state.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeVar

from ferrule.core.config import Activation as Activation
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import A, Device, HostArray, Precision
from ferrule.core.tree import Tree

SpecT = TypeVar("SpecT", bound=Hashable)
OpT = TypeVar("OpT", bound="Op[Any, Any]")


class Ops(ABC, Generic[A]):
    """Looks up, at load, the implementation of each op for the engine's device."""

    device: Device[A]
    precision: Precision
    collectives: Collectives[A] | None = None
    """None unless the model is split across ranks."""

    @abstractmethod
    def get(self, kind: type[OpT], spec: Hashable = None) -> OpT:
        """The implementation of `kind` with the highest priority that supports `spec`."""


class Op(ABC, Generic[SpecT, A]):
    """One implementation of one kind of op."""

    kind: ClassVar[str]
    name: ClassVar[str]
    """Of the implementation, as the start-up log shows it."""
    priority: ClassVar[int] = 0
    """The highest wins. Fallbacks, which every backend's own ops should beat, are negative."""
    composite: ClassVar[bool] = False
    """It does nothing but call other ops."""
    reads_device: ClassVar[bool] = False
    """It reads array values on the host, which most kinds of graph cannot replay."""

    def __init__(self, spec: SpecT, ops: Ops[A]) -> None:
        self.spec = spec
        self.device = ops.device
        self.precision = ops.precision

    @classmethod
    def why_unsupported(cls, spec: SpecT, ops: Ops[A]) -> str | None:
        """None if this implementation can serve `spec`, else the reason for the start-up log."""
        return None


@dataclass(frozen=True, slots=True)
class LinearSpec:
    in_features: int
    out_features: tuple[int, ...]
    """One entry for each of the matrices that share the input."""
    bias: bool = False
    sensitive: bool = False
    """It is small and its errors matter, as a router's do, so it is never quantised."""
    logits: bool = False
    """It is a model's head, so its results are float32 if `precision.float32_logits` says so."""


class Linear(Op[LinearSpec, A]):
    """`x @ weight.T + bias` for several weights at once. Fusing them is the op's business."""

    kind = "linear"

    @abstractmethod
    def pack(self, weights: Sequence[HostArray], biases: Sequence[HostArray] = ()) -> Tree:
        """`weights` are `[out, in]`, of any float type."""

    @abstractmethod
    def __call__(self, params: Tree, x: A) -> tuple[A, ...]: ...


@dataclass(frozen=True, slots=True)
class EmbeddingSpec:
    vocab_size: int
    hidden_size: int


class Embedding(Op[EmbeddingSpec, A]):
    """Rows of a table, by int32 token id."""

    kind = "embedding"

    @abstractmethod
    def pack(self, table: HostArray) -> Tree: ...

    def share(self, head: Linear[A], head_params: Tree) -> Tree | None:
        """Params that reuse a tied head's packed weight, or None if its layout is foreign."""
        return None

    @abstractmethod
    def __call__(self, params: Tree, token_ids: A) -> A: ...


@dataclass(frozen=True, slots=True)
class NormSpec:
    size: int
    eps: float


class RMSNorm(Op[NormSpec, A]):
    """Normalises each run of `size` features (a row, or a head), then scales by `weight`.

    `weight` is a plain float32 array `[size]`.
    """

    kind = "rms_norm"

    @abstractmethod
    def __call__(self, weight: A, x: A) -> A: ...


class Rope(Op[int, A]):
    """Rotates feature `i` of each head with feature `i + head_size / 2`. The spec is the head size.

    `table` is float32 `[positions, head_size]`: each angle's cosine, then each one's sine.
    """

    kind = "rope"

    @abstractmethod
    def __call__(self, table: A, positions: A, x: A) -> A: ...


class GatedActivation(Op[Activation, A]):
    """`activation(gate) * up`."""

    kind = "gated_activation"

    @abstractmethod
    def __call__(self, gate: A, up: A) -> A: ...


class Add(Op[None, A]):
    kind = "add"

    @abstractmethod
    def __call__(self, x: A, y: A) -> A: ...


class TakeRows(Op[None, A]):
    """`x[indices]`, for int32 indices."""

    kind = "take_rows"

    @abstractmethod
    def __call__(self, x: A, indices: A) -> A: ...

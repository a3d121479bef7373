"""Recurrent ops, which keep one state of fixed size for each sequence in place of its KV.

States live in a pool of blocks, one state to a block. In a step, each sequence reads one block and
writes another or the same, and may leave a snapshot in a third, for the prefix cache:

    source ──> token, token ──┬──> token, token ──> target
                              └──> snapshot
"""

from abc import abstractmethod
from dataclasses import dataclass
from math import inf
from typing import ClassVar, Generic, Literal, NamedTuple

from ferrule.core.contract.attention import pad
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.ops import Activation, Op, SpecT
from ferrule.core.tree import Tree

L2_NORM_EPS = 1e-6
"""What the delta rule adds to a query's or a key's sum of squares before it takes the root."""


class StateMeta(NamedTuple, Generic[A]):
    """A step's metadata for recurrent ops: int32 arrays, `[sequences]` but for the first.

    A block that one sequence writes is neither read nor written by another in that step.
    """

    query_starts: A
    """Where each sequence's tokens begin, `[sequences + 1]`. A padding sequence has no tokens."""
    sources: A
    """The block with the state before the sequence's tokens, or -1 to start from zeros."""
    targets: A
    """The block for the state after its tokens. It may hold anything before. -1 for padding."""
    snapshots: A
    """The block for the state after the first `snapshot_lengths` of its tokens, or -1 for none."""
    snapshot_lengths: A
    """From 1 to all of the sequence's tokens in the step, or 0 with no snapshot."""


@dataclass(frozen=True, slots=True)
class StateBatch:
    """A step's unpadded `StateMeta` on the host, and the shape to pad it to."""

    shape: StepShape
    layout: StateMeta[HostArray]

    def padded(self) -> StateMeta[HostArray]:
        """Returns the layout padded to `shape`."""
        layout, count = self.layout, self.shape.sequences
        return StateMeta(
            query_starts=pad(layout.query_starts, count + 1, fill=layout.query_starts[-1]),
            sources=pad(layout.sources, count, fill=-1),
            targets=pad(layout.targets, count, fill=-1),
            snapshots=pad(layout.snapshots, count, fill=-1),
            snapshot_lengths=pad(layout.snapshot_lengths, count),
        )


class RecurrentOp(Op[SpecT, A]):
    """The base of the ops that keep a state for each sequence. The op decides the state's layout.

    Padding must change no block that the scheduler can hand out, and its outputs must be finite.
    """

    keeps_state: ClassVar[bool] = True

    @abstractmethod
    def bytes_per_block(self) -> int:
        """Returns the size of one sequence's state in one layer."""

    @abstractmethod
    def allocate(self, num_blocks: int) -> Tree:
        """Allocates one layer's states, with any scratch space that padding writes to."""

    def prepare(self, batch: StateBatch) -> Tree:
        """Builds a step's `meta`: NumPy arrays whose shapes depend on `batch.shape` alone."""
        return batch.padded()


@dataclass(frozen=True, slots=True, kw_only=True)
class ShortConvSpec:
    """The sizes and the activation of a `ShortConv`."""

    channels: int
    kernel_size: int
    """The number of tokens that an output sees, its own included. At least 2."""
    activation: Activation = "identity"


class ShortConvParams(NamedTuple, Generic[A]):
    """A convolution's float32 arrays."""

    weight: A
    """`[kernel_size, channels]`. The last row multiplies the token's own input."""
    bias: A
    """`[channels]`."""


class ShortConv(RecurrentOp[ShortConvSpec, A]):
    """A causal convolution of each channel over a few tokens, and then an activation.

    Its state is a sequence's last `kernel_size - 1` inputs.
    """

    kind = "short_conv"

    @abstractmethod
    def __call__(self, params: ShortConvParams[A], x: A, state: Tree, meta: Tree) -> tuple[A, Tree]:
        """Returns the output, `[tokens, channels]` like `x`, and the updated states."""


@dataclass(frozen=True, slots=True, kw_only=True)
class LinearAttentionSpec:
    """The rule and the heads of a `LinearAttention`.

    Value head `h` reads the query and the key of key head `h // group_size`.
    """

    rule: Literal["gated_delta", "mamba2"]
    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    dt_limits: tuple[float, float] = (0.0, inf)

    @property
    def group_size(self) -> int:
        """The number of value heads that share a key head."""
        return self.num_value_heads // self.num_key_heads

    @property
    def widths(self) -> tuple[int, int, int]:
        """The columns that the queries, the keys and the values take in the op's input."""
        keys = self.num_key_heads * self.key_size
        return keys, keys, self.num_value_heads * self.value_size


class LinearAttentionParams(NamedTuple, Generic[A]):
    """A `LinearAttention`'s float32 vectors, `[num_value_heads]`."""

    decay_rate: A
    """Positive: `exp(A_log)` of a checkpoint."""
    dt_bias: A
    skip: A | None = None
    """Mamba2's `D`. None for the delta rule."""


class LinearAttention(RecurrentOp[LinearAttentionSpec, A]):
    """The gated delta rule, or Mamba2's scan, in which `C`, `B` and `x` are `q`, `k` and `v`.

    Each value head keeps a float32 matrix `S`, `[key_size, value_size]`. For each token:

        dt = clip(softplus(a + dt_bias), *dt_limits)
        S *= exp(-decay_rate * dt)
        gated_delta:  S += outer(k, sigmoid(b) * (v - k @ S));  out = q @ S
        mamba2:       S += outer(k, dt * v);                    out = q @ S + skip * v

    The delta rule first scales `k` to a length of 1, and `q` to one of `key_size ** -0.5`.
    """

    kind = "linear_attention"

    @abstractmethod
    def __call__(
        self, params: LinearAttentionParams[A], qkv: A, a: A, b: A | None, state: Tree, meta: Tree
    ) -> tuple[A, Tree]:
        """Returns the output, `[tokens, num_value_heads * value_size]`, and the updated states.

        `qkv` has the spec's `widths` side by side. `a` and `b` are `[tokens, num_value_heads]`, and
        `b` is None for Mamba2.
        """

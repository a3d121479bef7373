"""Paged attention: the only op that touches the KV cache, and the owner of its layout."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple

import numpy as np

from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.ops import NormSpec, Op, Ops, RMSNorm, Rope
from ferrule.core.tree import Tree


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    """Causal attention with rope. Query head `h` reads KV head `h // group_size`."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    block_size: int
    window: int | None = None
    """A token sees this many positions, its own included."""
    qk_norm_eps: float | None = None
    """If set, each query and key head is RMS-normalised before rope."""
    softcap: float | None = None
    """If set, each scaled score `s` becomes `softcap * tanh(s / softcap)`. An extra."""

    @property
    def extras(self) -> frozenset[str]:
        """The fields in use that an implementation must list in its own `extras`."""
        return frozenset({"softcap"} if self.softcap else ())

    @property
    def group_size(self) -> int:
        return self.num_heads // self.num_kv_heads


class AttentionParams(NamedTuple, Generic[A]):
    """Float32 arrays as `Rope` and `RMSNorm` take them."""

    rope_table: A
    q_norm: A | None = None
    k_norm: A | None = None


class PagedMeta(NamedTuple, Generic[A]):
    """A step's layout as int32 arrays, padded to its shape."""

    positions: A
    """[tokens]; 0 for padding."""
    kv_slots: A
    """[tokens]: `block * block_size + offset`; `padding_slot` for padding."""
    query_starts: A
    """[sequences + 1]: where each sequence's tokens begin. A padding sequence has none."""
    lengths: A
    """[sequences]: positions in the cache after this step; 0 for padding."""
    block_tables: A
    """[sequences, table_width]. Entries past a sequence's length are valid ids, but not its own."""


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """A step's layout on the host: the unpadded fields of `PagedMeta`, and the shape to pad to."""

    shape: StepShape
    layout: PagedMeta[HostArray]

    def padded(self, padding_slot: int) -> PagedMeta[HostArray]:
        tokens, sequences, layout = self.shape.tokens, self.shape.sequences, self.layout
        return PagedMeta(
            positions=pad(layout.positions, tokens),
            kv_slots=pad(layout.kv_slots, tokens, fill=padding_slot),
            query_starts=pad(layout.query_starts, sequences + 1, fill=len(layout.positions)),
            lengths=pad(layout.lengths, sequences),
            block_tables=pad(layout.block_tables, sequences, self.shape.table_width),
        )


def pad(array: HostArray, *shape: int, fill: int = 0) -> HostArray:
    """`array` in the leading corner of an array of `shape`."""
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    if fill:
        padded.fill(fill)
    padded[tuple(map(slice, array.shape))] = array
    return padded


class Attention(Op[AttentionSpec, A]):
    """Applies QK-norm and rope, writes all of a step's keys and values, then attends.

    Padding tokens must change no block that the scheduler can hand out, and their outputs must be
    finite. Slots past a sequence's length may hold anything, NaN included.
    """

    kind = "attention"
    extras: ClassVar[frozenset[str]] = frozenset()
    """The optional fields of the spec that it honours. So a new one is never silently ignored."""

    @abstractmethod
    def bytes_per_block(self) -> int:
        """For one layer."""

    @abstractmethod
    def allocate(self, num_blocks: int) -> Tree:
        """One layer's storage, with whatever scratch its padding writes need."""

    def prepare(self, batch: AttentionBatch) -> Tree:
        """The `meta` of a step, as NumPy arrays whose shapes depend on `batch.shape` alone.

        Runs outside any graph, once for all layers with this spec. The default marks padding with
        slot -1, which must be skipped: as an index it would wrap to a live slot.
        """
        return batch.padded(padding_slot=-1)

    @abstractmethod
    def __call__(
        self, params: AttentionParams[A], q: A, k: A, v: A, kv: Tree, meta: Tree
    ) -> tuple[A, Tree]:
        """`q`, `k` and `v` are `[tokens, heads * head_size]`. Returns the output and the KV."""


class UnfusedAttention(Attention[A]):
    """Leaves QK-norm and rope to the device's own ops. Its `meta` must have `positions`."""

    def __init__(self, spec: AttentionSpec, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        self._rope: Rope[A] = ops.get(Rope, spec.head_size)
        if spec.qk_norm_eps is not None:
            self._norm: RMSNorm[A] = ops.get(RMSNorm, NormSpec(spec.head_size, spec.qk_norm_eps))

    def __call__(
        self, params: AttentionParams[A], q: A, k: A, v: A, kv: Tree, meta: Tree
    ) -> tuple[A, Tree]:
        if params.q_norm is not None and params.k_norm is not None:
            q, k = self._norm(params.q_norm, q), self._norm(params.k_norm, k)
        q = self._rope(params.rope_table, meta.positions, q)
        k = self._rope(params.rope_table, meta.positions, k)
        return self.attend(q, k, v, kv, meta)

    @abstractmethod
    def attend(self, q: A, k: A, v: A, kv: Tree, meta: Tree) -> tuple[A, Tree]:
        """Write `k` and `v` to the cache, then attend."""

"""The paged attention op, which alone reads and writes the KV cache and decides its layout."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple

import numpy as np

from ferrule.core.block_sizes import ANY_BLOCK_SIZE
from ferrule.core.config import KVCacheType
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.ops import NormSpec, Op, Ops, RMSNorm, Rope
from ferrule.core.tree import Tree


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionSpec:
    """The static settings of one causal attention layer with rope.

    Heads are grouped as in GQA: query head `h` reads KV head `h // group_size`.
    """

    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float
    """The factor that multiplies each query-key score."""
    block_size: int
    """The number of tokens in a KV cache block."""
    window: int | None = None
    """The sliding window: how many positions a token sees, its own included. None for all."""
    qk_norm_eps: float | None = None
    """The epsilon of an RMS norm on each query and key head before rope. None for no norm."""
    softcap: float | None = None
    """The soft cap: each scaled score `s` becomes `softcap * tanh(s / softcap)`.

    None for no cap. Only an op that lists "softcap" in `Attention.extras` is given one.
    """
    kv_cache_type: KVCacheType | None = None
    """The type to hold keys and values in, in place of `precision.kv`.

    "fp8" is E4M3 with a scale for each key and each value, and is given only to an op that lists
    "fp8_kv" in `Attention.extras`.
    """
    sinks: bool = False
    """Whether each head has a sink: one more score in its softmax, which has no value.

    Only an op that lists "sinks" in `Attention.extras` is given them.
    """

    @property
    def extras(self) -> frozenset[str]:
        """The optional features in use, which an op must list in `Attention.extras`."""
        is_fp8 = self.kv_cache_type == "fp8"
        features = {"softcap": self.softcap, "fp8_kv": is_fp8, "sinks": self.sinks}
        return frozenset(name for name, is_used in features.items() if is_used)

    @property
    def group_size(self) -> int:
        """The number of query heads that share a KV head."""
        return self.num_heads // self.num_kv_heads


class AttentionParams(NamedTuple, Generic[A]):
    """One attention layer's float32 arrays, in the form that `Rope` and `RMSNorm` take."""

    rope_table: A
    """The cosines and then the sines for each position, `[positions, head_size]`."""
    q_norm: A | None = None
    """The weight of the query norm, `[head_size]`. None without `qk_norm_eps`."""
    k_norm: A | None = None
    """The weight of the key norm, `[head_size]`. None without `qk_norm_eps`."""
    sinks: A | None = None
    """Each query head's sink, `[num_heads]`, neither scaled nor capped. None without `sinks`."""


class PagedMeta(NamedTuple, Generic[A]):
    """Attention metadata: int32 arrays that place a step's tokens in the paged KV cache.

    Each array is padded to the step's `StepShape`.
    """

    positions: A
    """Each token's position in its sequence, `[tokens]`. 0 for padding."""
    kv_slots: A
    """The slot mapping: where each token's key and value are written, `[tokens]`.

    An entry is `block * block_size + offset`, or `padding_slot` for padding.
    """
    query_starts: A
    """Where each sequence's tokens begin, `[sequences + 1]`. A padding sequence has no tokens."""
    lengths: A
    """Each sequence's cached positions after this step, `[sequences]`. 0 for padding."""
    block_tables: A
    """Each sequence's block ids, `[sequences, table_width]`.

    Entries past a sequence's length are valid ids, but of blocks that it does not own. For
    those behind a window, see `Attention.allows_freed_blocks`.
    """


@dataclass(frozen=True, slots=True)
class AttentionBatch:
    """A step's unpadded `PagedMeta` on the host, and the shape to pad it to."""

    shape: StepShape
    layout: PagedMeta[HostArray]

    def padded(self, padding_slot: int) -> PagedMeta[HostArray]:
        """Returns the layout padded to `shape`, with `padding_slot` as the padding's KV slot."""
        tokens, sequences, layout = self.shape.tokens, self.shape.sequences, self.layout
        return PagedMeta(
            positions=pad(layout.positions, tokens),
            kv_slots=pad(layout.kv_slots, tokens, fill=padding_slot),
            query_starts=pad(layout.query_starts, sequences + 1, fill=len(layout.positions)),
            lengths=pad(layout.lengths, sequences),
            block_tables=pad(layout.block_tables, sequences, self.shape.table_width),
        )


def pad(array: HostArray, *shape: int, fill: int = 0) -> HostArray:
    """Pads the end of each axis of `array` with `fill`, up to `shape`.

    An array that already has that shape is returned as it is, not copied.
    """
    if array.shape == shape:
        return array
    padded = np.zeros(shape, array.dtype)
    if fill:
        padded.fill(fill)
    padded[tuple(map(slice, array.shape))] = array
    return padded


class Attention(Op[AttentionSpec, A]):
    """Paged attention: applies QK-norm and rope, writes the step's KV, and then attends.

    All of a step's keys and values must be written before any is read, because a sequence may read
    a block that another fills in the same step. Padding tokens must change no block that the
    scheduler can hand out, and their outputs must be finite. KV slots past a sequence's length may
    hold anything, NaN included.
    """

    kind = "attention"
    extras: ClassVar[frozenset[str]] = frozenset()
    """The optional features of `AttentionSpec` that this op implements, such as "softcap".

    The op is skipped for a spec that uses any other, so a new feature is never silently ignored.
    """
    block_sizes: ClassVar[Sequence[int]] = ANY_BLOCK_SIZE
    """The block sizes that this op supports. It is skipped for any other."""
    allows_freed_blocks: ClassVar[bool] = False
    """Whether a block table may repeat a later, full block in its entries behind the window.

    If so, layers with a window give those blocks up, and may share their arrays with other layers.
    """

    @abstractmethod
    def bytes_per_block(self) -> int:
        """Returns the size of one KV cache block of one layer."""

    @abstractmethod
    def allocate(self, num_blocks: int) -> Tree:
        """Allocates one layer's KV cache, with any scratch space that padding tokens write to."""

    def prepare(self, batch: AttentionBatch) -> Tree:
        """Builds a step's `meta`: NumPy arrays whose shapes depend on `batch.shape` alone.

        It runs outside any graph, once for all layers with this spec. The default gives padding the
        KV slot -1, which the op must skip: used as an index, it would wrap around to a live slot.
        """
        return batch.padded(padding_slot=-1)

    @abstractmethod
    def __call__(
        self, params: AttentionParams[A], q: A, k: A, v: A, kv: Tree, meta: Tree
    ) -> tuple[A, Tree]:
        """Runs one layer's attention, and returns the output and the updated KV cache.

        `q` and the output are `[tokens, num_heads * head_size]`. `k` and `v` are `[tokens,
        num_kv_heads * head_size]`. `kv` comes from `allocate`, and `meta` from `prepare`.
        """


class UnfusedAttention(Attention[A]):
    """A base for attention ops that leave QK-norm and rope to the `RMSNorm` and `Rope` ops.

    A subclass implements `attend`, and its `meta` must have `positions`.
    """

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
        if params.sinks is not None:
            return self.attend_with_sinks(q, k, v, kv, meta, params.sinks)
        return self.attend(q, k, v, kv, meta)

    @abstractmethod
    def attend(self, q: A, k: A, v: A, kv: Tree, meta: Tree) -> tuple[A, Tree]:
        """Writes `k` and `v` to the cache, attends, and returns the output and the cache."""

    def attend_with_sinks(self, q: A, k: A, v: A, kv: Tree, meta: Tree, sinks: A) -> tuple[A, Tree]:
        """Like `attend`, for an op that lists "sinks" in `extras`."""
        raise NotImplementedError

"""Bidirectional attention, for encoders."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.model import TokenBatch
from ferrule.core.contract.ops import Rope
from ferrule.core.contract.optional import PackedAttention, PackedAttentionSpec
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.models.layers.attention import AttentionBase
from ferrule.models.layers.base import Builder, ForwardContext
from ferrule.models.layers.positions import padded_positions
from ferrule.models.layers.rope import LongRotaryEmbedding, RotaryEmbedding
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Shard


@dataclass(kw_only=True)
class RelativeBias:
    """A learned bias on each head's scores, by the distance from the query to the key, as in T5.

    Each direction has half of the buckets. Half of those hold one distance each, and the rest
    widen geometrically up to `max_distance`.
    """

    name: str
    """The table's module, which all blocks share. So it is relative to one of `prefixes`."""
    prefixes: tuple[str, ...]
    num_buckets: int
    max_distance: int

    def read(self, reader: WeightReader, heads: Shard) -> HostArray:
        """Returns the bias at each distance, as `[heads, 2 * max_distance + 1]`."""
        name = f"{self.name}.weight"
        model = WeightReader(reader.weights).find(self.prefixes, name)
        table = model.read(name, Shard.whole(self.num_buckets), heads)
        return np.ascontiguousarray(table[self._buckets()].T, np.float32)

    def _buckets(self) -> HostArray:
        offsets = np.arange(-self.max_distance, self.max_distance + 1)
        distances, per_side, exact = abs(offsets), self.num_buckets // 2, self.num_buckets // 4
        # Base 2 is exact at the powers of two, where buckets begin.
        growth = np.log2(np.maximum(distances / exact, 1)) / np.log2(self.max_distance / exact)
        far = np.minimum(exact + (growth * (per_side - exact)).astype(int), per_side - 1)
        buckets: HostArray = np.where(distances < exact, distances, far) + per_side * (offsets > 0)
        return buckets


@dataclass(kw_only=True)
class EncoderAttention(AttentionBase[A]):
    """Bidirectional attention within each sequence of a packed batch. It has no cache."""

    rope: RotaryEmbedding[A] | None = None
    radius: int | None = None
    """How many positions a token sees on each side of its own. None for all."""
    relative_bias: RelativeBias | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.rope, LongRotaryEmbedding):
            raise ModelError("longrope is not supported in an encoder")

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        ops, self._device = builder.ops, builder.ops.device
        self._heads = Shard.for_rank(ops, self.num_heads)
        spec = PackedAttentionSpec(
            num_heads=self._heads.size,
            head_size=self.head_size,
            scale=self.head_size**-0.5,
            radius=self.radius,
            bias_radius=self.relative_bias.max_distance if self.relative_bias else None,
        )
        self._attention: PackedAttention[A] = ops.get(PackedAttention, spec)
        self._meta = builder.add_input(spec, self._prepare)
        if self.rope:
            self.rope.build(builder)
            self._rotate: Rope[A] = ops.get(Rope, self.head_size)
            self._positions = builder.add_input("positions", padded_positions)

    def load(self, reader: WeightReader) -> Tree:
        qkv, out = super().load(reader)
        if not self.relative_bias:
            return qkv, out
        return qkv, out, self._device.store(self.relative_bias.read(reader, self._heads), "float32")

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        qkv, out, *bias = params  # an op without the "relative_bias" extra may not take one
        q, k, v = self._qkv(qkv, x)
        if self.rope:
            table, positions = self.rope.table(context), context.inputs[self._positions]
            q, k = self._rotate(table, positions, q), self._rotate(table, positions, k)
        x = self._attention(q, k, v, context.inputs[self._meta], *bias)
        return self._all_reduce(*self._out(out, x))

    def _prepare(self, batch: TokenBatch) -> Tree:
        return self._attention.prepare(batch.attention.layout.query_starts, batch.attention.shape)


def multi_head_attention(
    hidden_size: int, num_heads: int, *, bias: bool, **fields: Any
) -> EncoderAttention[A]:
    """Makes the usual encoder attention: heads that divide the width, each with its own KV."""
    return EncoderAttention(
        hidden_size=hidden_size,
        num_heads=num_heads,
        num_kv_heads=num_heads,
        head_size=hidden_size // num_heads,
        qkv_bias=bias,
        out_bias=bias,
        **fields,
    )

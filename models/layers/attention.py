"""Attention mixers with their projections, sharded across tensor-parallel ranks by head."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, TypeVar

import numpy as np

from ferrule.core.contract.attention import Attention, AttentionParams, AttentionSpec
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.ops import GatedActivation, Linear, LinearSpec, LinearWeights
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.core.weight_format import Formats
from ferrule.models.layers.base import Builder, ForwardContext, Mixer, check_positive
from ferrule.models.layers.norm import Norm
from ferrule.models.layers.rope import RotaryEmbedding
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows, Shard, head_parallel_sizes

AttentionT = TypeVar("AttentionT", bound="SelfAttention[Any]")


@dataclass(kw_only=True)
class AttentionBase(Mixer[A]):
    """The QKV and output projections that every kind of attention has."""

    hidden_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    qkv_bias: bool = False
    out_bias: bool = False
    qkv_names: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    """The modules of the three projections, or the one module that stores them stacked."""
    out_name: str = "self_attn.o_proj"

    def __post_init__(self) -> None:
        heads, kv_heads = self.num_heads, self.num_kv_heads
        check_positive(num_heads=heads, num_kv_heads=kv_heads, head_size=self.head_size)
        if heads % kv_heads:
            raise ModelError(
                f"num_attention_heads ({heads}) is not a multiple of "
                f"num_key_value_heads ({kv_heads})"
            )

    @property
    def active_weights(self) -> int:
        return 2 * self.hidden_size * (self.num_heads + self.num_kv_heads) * self.head_size

    @property
    def tensor_parallel_sizes(self) -> set[int]:
        return head_parallel_sizes(self.num_heads, self.num_kv_heads)

    def shard(self, builder: Builder[A]) -> tuple[LinearSpec, LinearSpec]:
        """Picks this rank's heads, and returns the specs of the QKV and output projections."""
        ops, hidden = builder.ops, self.hidden_size
        self._q = Shard.for_rank(ops, self.num_heads, self.head_size)
        self._kv = Shard.for_rank(ops, self.num_kv_heads, self.head_size)
        widths = tuple(len(rows.indices) for rows in self.qkv_rows())
        qkv = LinearSpec(hidden, widths, self.qkv_bias)
        return qkv, LinearSpec(self._q.size, (hidden,), self.out_bias)

    def qkv_rows(self) -> list[Rows]:
        """Returns the rows of each output of the first projection, on this rank."""
        names, shards = self.qkv_names, [self._q, self._kv, self._kv]
        if len(names) == 1:
            names, shards = names * 3, Shard.stacked(shards)
        return list(map(Rows.of, names, shards))

    def qkv_formats(self, builder: Builder[A]) -> Formats:
        return tuple(builder.format_of(f"{rows.module}.weight") for rows in self.qkv_rows())

    def build(self, builder: Builder[A]) -> None:
        qkv, out = self.shard(builder)
        out_format = builder.format_of(f"{self.out_name}.weight", inputs=self._q)
        self._qkv: Linear[A] = builder.matrix_op(Linear, qkv, self.qkv_formats(builder))
        self._out: Linear[A] = builder.matrix_op(Linear, out, (out_format,))
        self._all_reduce = builder.all_reduce()

    def read_projections(
        self, reader: WeightReader, qkv_formats: Formats = (), out_formats: Formats = ()
    ) -> tuple[LinearWeights, LinearWeights]:
        hidden = Shard.whole(self.hidden_size)
        qkv = reader.read_rows(self.qkv_rows(), hidden, self.qkv_bias, qkv_formats)
        return qkv, reader.read_linear(
            [self.out_name], [hidden], self._q, self.out_bias, out_formats
        )

    def load(self, reader: WeightReader) -> Tree:
        qkv, out = self.read_projections(reader, self._qkv.spec.formats, self._out.spec.formats)
        return self._qkv.pack(*qkv), self._out.pack(*out)


@dataclass(kw_only=True)
class SelfAttention(AttentionBase[A]):
    """Causal grouped-query attention over a paged KV cache."""

    rope: RotaryEmbedding[A]
    scale: float | None = None
    """The factor on the scores. The default is the inverse square root of the head size."""
    window: int | None = None
    softcap: float | None = None
    qk_norms: tuple[Norm[A], ...] = ()
    """The RMS norms of each query head and each key head, which the attention op applies."""
    sinks_name: str | None = None
    """The tensor that holds a sink for each head, if there is one."""

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        self.rope.build(builder)
        if self.qk_norms and not self.rope.is_fused:  # the norms would follow the rotation
            raise ModelError(f"longrope needs --max-model-len {builder.spec.short_context} here")
        self._device = builder.ops.device
        self._attention: Attention[A] = builder.ops.get(Attention, self.attention_spec(builder))
        self._cache = self._add_cache(builder)

    def qkv_rows(self) -> list[Rows]:
        q, k, v = super().qkv_rows()
        return [self._rotated(q), self._rotated(k), v]

    def attention_spec(self, builder: Builder[A]) -> AttentionSpec:
        return AttentionSpec(
            num_heads=self._q.size // self.head_size,
            num_kv_heads=self._kv.size // self.head_size,
            head_size=self.head_size,
            scale=self.head_size**-0.5 if self.scale is None else self.scale,
            block_size=builder.settings.block_size,
            window=self.window,
            qk_norm_eps=self.qk_norms[0].eps if self.qk_norms else None,
            softcap=self.softcap,
            kv_cache_type=builder.settings.kv_cache_type,
            sinks=self.sinks_name is not None,
        )

    def read_qk_norms(self, reader: WeightReader) -> list[HostArray]:
        return [self.rope.permute(weight) for norm in self.qk_norms for weight in norm.read(reader)]

    def load(self, reader: WeightReader) -> Tree:
        qkv, out = super().load(reader)
        vectors = dict(zip(("q_norm", "k_norm"), self.read_qk_norms(reader), strict=False))
        if self.sinks_name:
            heads = Shard(*(each // self.head_size for each in self._q))
            vectors["sinks"] = reader.read_vector(self.sinks_name, heads)
        return qkv, out, {name: self._device.store(v, "float32") for name, v in vectors.items()}

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        qkv, out, vectors = params
        x = self.attend(vectors, self._qkv(qkv, x), context)
        return self._all_reduce(*self._out(out, x))

    def attend(self, vectors: Tree, projected: Sequence[A], context: ForwardContext[A]) -> A:
        """Attends with the first projection's outputs. `vectors` go into `AttentionParams`."""
        return self._attend_in(self._cache, vectors, projected, context)

    def _attend_in(
        self, cache: int, vectors: Tree, projected: Sequence[A], context: ForwardContext[A]
    ) -> A:
        (q, k, v), kv = projected, context.kv
        q, k, rope_table = self.rope(q, k, context)
        params = AttentionParams(rope_table, **vectors)
        x, kv[cache] = self._attention(params, q, k, v, kv[cache], context.metas[cache])
        return x

    def _add_cache(self, builder: Builder[A]) -> int:
        return builder.add_cache(self._attention)

    def _rotated(self, rows: Rows) -> Rows:
        """Puts the rows of queries or keys in the order in which rope pairs them."""
        return rows._replace(indices=self.rope.permute(rows.indices))


class GatedAttention(SelfAttention[A]):
    """Attention with a sigmoid gate on its output. In `q_proj`, each head's gate follows it."""

    @property
    def active_weights(self) -> int:
        return super().active_weights + self.hidden_size * self.num_heads * self.head_size

    def qkv_rows(self) -> list[Rows]:
        (q, k, v), total = super().qkv_rows(), 2 * self._q.total
        queries, gates = np.arange(total).reshape(-1, 2, self.head_size).swapaxes(0, 1)
        gate = Rows(q.module, total, self._q.of(gates.ravel()))
        return [Rows(q.module, total, queries.ravel()[q.indices]), k, v, gate]

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        self._gate: GatedActivation[A] = builder.ops.get(GatedActivation, "sigmoid")

    def attend(self, vectors: Tree, projected: Sequence[A], context: ForwardContext[A]) -> A:
        *qkv, gate = projected
        return self._gate(gate, super().attend(vectors, qkv, context))


def as_kind(kind: type[AttentionT], attention: SelfAttention[Any], **changes: Any) -> AttentionT:
    """Makes an attention layer of a subclass, with the settings of another and some changes."""
    return kind(
        **{each.name: getattr(attention, each.name) for each in fields(attention)} | changes
    )

"""Attention mixers with their projections, sharded across tensor-parallel ranks by head."""

from dataclasses import dataclass

from ferrule.core.contract.attention import Attention, AttentionParams, AttentionSpec
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.ops import Linear, LinearSpec, LinearWeights
from ferrule.core.contract.quantized import Matrix
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.core.weight_format import Formats
from ferrule.models.layers.base import Builder, ForwardContext, Mixer, check_positive
from ferrule.models.layers.norm import Norm
from ferrule.models.layers.rope import RotaryEmbedding
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Shard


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
        # A rank takes whole query heads, and whole KV heads or a copy of one.
        heads, kv_heads = self.num_heads, self.num_kv_heads
        divisors = (size for size in range(1, heads + 1) if heads % size == 0)
        return {size for size in divisors if kv_heads % size == 0 or size % kv_heads == 0}

    def shard(self, builder: Builder[A]) -> tuple[LinearSpec, LinearSpec]:
        """Picks this rank's heads, and returns the specs of the QKV and output projections."""
        ops, hidden = builder.ops, self.hidden_size
        self._q = q = Shard.for_rank(ops, self.num_heads, self.head_size)
        self._kv = kv = Shard.for_rank(ops, self.num_kv_heads, self.head_size)
        qkv = LinearSpec(hidden, (q.size, kv.size, kv.size), self.qkv_bias)
        return qkv, LinearSpec(q.size, (hidden,), self.out_bias)

    def qkv_formats(self, builder: Builder[A]) -> Formats:
        formats = tuple(builder.format_of(f"{name}.weight") for name in self.qkv_names)
        return formats * (3 // len(formats))

    def build(self, builder: Builder[A]) -> None:
        qkv, out = self.shard(builder)
        out_format = builder.format_of(f"{self.out_name}.weight", inputs=self._q)
        self._qkv: Linear[A] = builder.matrix_op(Linear, qkv, self.qkv_formats(builder))
        self._out: Linear[A] = builder.matrix_op(Linear, out, (out_format,))
        self._all_reduce = builder.all_reduce()

    def read_projections(
        self, reader: WeightReader, qkv_formats: Formats = (), out_formats: Formats = ()
    ) -> tuple[LinearWeights, LinearWeights]:
        hidden, shards = Shard.whole(self.hidden_size), (self._q, self._kv, self._kv)
        qkv = reader.read_linear(self.qkv_names, shards, hidden, self.qkv_bias, qkv_formats)
        for arrays in qkv:  # the weights, then the biases
            arrays[:2] = map(self._permute_qk, arrays[:2])
        return qkv, reader.read_linear(
            [self.out_name], [hidden], self._q, self.out_bias, out_formats
        )

    def load(self, reader: WeightReader) -> Tree:
        qkv, out = self.read_projections(reader, self._qkv.spec.formats, self._out.spec.formats)
        return self._qkv.pack(*qkv), self._out.pack(*out)

    def _permute_qk(self, array: Matrix) -> Matrix:
        return array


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

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        self.rope.build(builder)
        if self.qk_norms and not self.rope.is_fused:  # the norms would follow the rotation
            raise ModelError(f"longrope needs --max-model-len {builder.spec.short_context} here")
        self._device = builder.ops.device
        self._attention: Attention[A] = builder.ops.get(Attention, self.attention_spec(builder))
        self._cache = builder.add_cache(self._attention)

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
        )

    def read_qk_norms(self, reader: WeightReader) -> list[HostArray]:
        return [weight for norm in self.qk_norms for weight in norm.read(reader)]

    def load(self, reader: WeightReader) -> Tree:
        qkv, out = super().load(reader)
        weights = self.read_qk_norms(reader)
        return qkv, out, tuple(self._device.store(weight, "float32") for weight in weights)

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        (qkv, out, qk_norms), kv, cache = params, context.kv, self._cache
        q, k, v = self._qkv(qkv, x)
        q, k, rope_table = self.rope(q, k, context)
        x, kv[cache] = self._attention(
            AttentionParams(rope_table, *qk_norms), q, k, v, kv[cache], context.metas[cache]
        )
        return self._all_reduce(*self._out(out, x))

    def _permute_qk(self, array: Matrix) -> Matrix:
        return self.rope.permute(array)

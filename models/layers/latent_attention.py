"""Multi-head latent attention (MLA), as DeepSeek-V3 has it.

x ─> q_a_proj, norm, q_b_proj ─┬─ plain part ─> keys' half of kv_b_proj ─┐
                               └─ rope ──────────────────────────────────┤
x ─> kv_a_proj_with_mqa ─┬─ norm ─> latent ─┬─> cache ─────────────> attention
                         └─ rope ───────────┘                            │
                                 o_proj <─ values' half of kv_b_proj <───┘
"""

from dataclasses import dataclass

import numpy as np

from ferrule.core.contract import latent
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.latent import HeadLinear, HeadLinearSpec, LatentAttentionSpec
from ferrule.core.contract.ops import Rope
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree
from ferrule.models.layers.base import Builder, ForwardContext, Mixer, check_positive
from ferrule.models.layers.norm import RMSNorm
from ferrule.models.layers.positions import padded_positions
from ferrule.models.layers.rope import QueryScale, RotaryEmbedding
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows, Shard, head_parallel_sizes

_NORM_EPS = 1e-6
"""The epsilon of the two inner norms, which the config does not set."""


@dataclass(kw_only=True)
class LatentAttention(Mixer[A]):
    """Causal attention that caches a latent of each token. Every rank keeps all of the cache."""

    hidden_size: int
    num_heads: int
    query_rank: int | None
    """The size of the queries' own latent. None if they come straight from the input."""
    latent_size: int
    plain_size: int
    rope_size: int
    """The features of a query or key head that rope leaves alone, and those that it turns."""
    value_size: int
    scale: float
    rope: RotaryEmbedding[A]
    is_interleaved: bool
    """Whether rope pairs neighbouring features, and not the two halves."""
    bias: bool = False
    query_scale: QueryScale[A] | None = None

    def __post_init__(self) -> None:
        check_positive(num_heads=self.num_heads, kv_lora_rank=self.latent_size)
        check_positive(qk_nope_head_dim=self.plain_size, v_head_dim=self.value_size)
        if self.bias and not self.query_rank:
            raise ModelError("attention_bias is not supported without a q_lora_rank")
        self._kv_norm = RMSNorm[A]("self_attn.kv_a_layernorm", self.latent_size, _NORM_EPS)
        self._q_norm = RMSNorm[A]("self_attn.q_a_layernorm", self.query_rank or 0, _NORM_EPS)

    @property
    def active_weights(self) -> int:
        hidden, rank, heads = self.hidden_size, self.query_rank, self.num_heads
        queries = heads * (self.plain_size + self.rope_size)
        expansion = heads * (self.plain_size + self.value_size) * self.latent_size
        others = hidden * (self.latent_size + self.rope_size + heads * self.value_size) + expansion
        return others + (rank * (hidden + queries) if rank else hidden * queries)

    @property
    def tensor_parallel_sizes(self) -> set[int]:
        return head_parallel_sizes(self.num_heads, 1)

    def build(self, builder: Builder[A]) -> None:
        ops, self._heads = builder.ops, Shard.for_rank(builder.ops, self.num_heads)
        heads, size = self._heads.size, self.latent_size
        self._build_projections(builder)
        self.rope.build(builder)
        if not self.rope.is_fused:
            raise ModelError(f"longrope needs --max-model-len {builder.spec.short_context} here")
        if self.query_scale:
            self.query_scale.build(builder)
        self._rotate: Rope[A] = ops.get(Rope, self.rope_size)
        self._positions = builder.add_input("positions", padded_positions)
        absorb = HeadLinearSpec(num_heads=heads, in_features=self.plain_size, out_features=size)
        expand = HeadLinearSpec(num_heads=heads, in_features=size, out_features=self.value_size)
        self._absorb: HeadLinear[A] = ops.get(HeadLinear, absorb)
        self._expand: HeadLinear[A] = ops.get(HeadLinear, expand)
        spec = LatentAttentionSpec(
            num_heads=heads,
            latent_size=size,
            rope_size=self.rope_size,
            scale=self.scale,
            block_size=builder.settings.block_size,
        )
        self._attention: latent.LatentAttention[A] = ops.get(latent.LatentAttention, spec)
        self._cache = builder.add_cache(self._attention)
        self._all_reduce = builder.all_reduce()

    def load(self, reader: WeightReader) -> Tree:
        rows = Shard(*(each * (self.plain_size + self.value_size) for each in self._heads))
        both = reader.read("self_attn.kv_b_proj.weight", rows, Shard.whole(self.latent_size))
        keys, values = np.split(
            both.reshape(self._heads.size, -1, self.latent_size), [self.plain_size], 1
        )
        return {
            "down": self._down.load(reader),
            "q_norm": self._q_norm.load(reader) if self._q_up else None,
            "q_up": self._q_up.load(reader) if self._q_up else None,
            "kv_norm": self._kv_norm.load(reader),
            "absorb": self._absorb.pack(keys.mT.copy()),
            "expand": self._expand.pack(values.copy()),
            "out": self._out.load(reader),
        }

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        *queries, kv_latent, k_rope = self._down(params["down"], x)
        if self._q_up:
            queries = [*self._q_up(params["q_up"], self._q_norm(params["q_norm"], *queries))]
        if self.query_scale:
            queries = [self.query_scale(part, context) for part in queries]
        (q_plain, q_rope), kv, cache = queries, context.kv, self._cache
        table, positions = self.rope.table(context), context.inputs[self._positions]
        x, kv[cache] = self._attention(
            self._absorb(params["absorb"], q_plain),
            self._rotate(table, positions, q_rope),
            self._kv_norm(params["kv_norm"], kv_latent),
            self._rotate(table, positions, k_rope),
            kv[cache],
            context.metas[cache],
        )
        return self._all_reduce(*self._out(params["out"], self._expand(params["expand"], x)))

    def _build_projections(self, builder: Builder[A]) -> None:
        hidden, rank = Shard.whole(self.hidden_size), self.query_rank
        keys = self._split("kv_a_proj_with_mqa", Shard.whole(1), self.latent_size)
        queries = self._split("q_b_proj" if rank else "q_proj", self._heads, self.plain_size)
        self._q_up = None
        if rank:
            self._q_norm.build(builder)
            self._q_up = builder.linear(queries, Shard.whole(rank))
            queries = [Rows.of("self_attn.q_a_proj", Shard.whole(rank))]
        self._down = builder.linear([*queries, *keys], hidden, self.bias)
        self._kv_norm.build(builder)
        values = Shard.for_rank(builder.ops, self.num_heads, self.value_size)
        self._out = builder.linear([Rows.of("self_attn.o_proj", hidden)], values, self.bias)

    def _split(self, name: str, heads: Shard, plain_size: int) -> list[Rows]:
        """Returns some heads' rows that rope leaves alone, and those that it turns."""
        total = heads.total * (plain_size + self.rope_size)
        rows: HostArray = heads.of(np.arange(total).reshape(heads.total, -1))
        plain, turned = rows[:, :plain_size], rows[:, plain_size:]
        if self.is_interleaved:
            turned = np.hstack([turned[:, ::2], turned[:, 1::2]])
        return [Rows(f"self_attn.{name}", total, part.ravel()) for part in (plain, turned)]

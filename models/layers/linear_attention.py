"""The gated delta net and Mamba2: mixers that keep a state of fixed size in place of KV.

x ─┬─> q, k, v ─> short convolution ─> linear attention ─> norm and gate ─> out_proj
   ├─> a, b ───────────────────────────────────┘                 │
   └─> z ────────────────────────────────────────────────────────┘
"""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ferrule.core.config import Activation
from ferrule.core.contract.device import A, HostArray
from ferrule.core.contract.ops import GatedActivation
from ferrule.core.contract.recurrent import (
    LinearAttention,
    LinearAttentionParams,
    LinearAttentionSpec,
)
from ferrule.core.errors import ModelError
from ferrule.core.tree import Tree, map_leaves
from ferrule.models.layers.base import Builder, ForwardContext, Mixer, check_positive
from ferrule.models.layers.norm import RMSNorm, ShardedRMSNorm
from ferrule.models.layers.short_conv import CausalConv, check_kernel_size
from ferrule.models.loader.reader import WeightReader
from ferrule.models.loader.shard import Rows, Shard, head_parallel_sizes


class _Layout(NamedTuple):
    """Where a checkpoint has each part, for all the heads."""

    qkv: Rows
    channels: Rows
    """The convolution's channel for each row of `qkv`."""
    z: Rows
    rates: list[Rows]
    """`a`, and `b` if the rule has one."""


def _runs(*sizes: int, repeats: int = 1) -> list[HostArray]:
    """Returns the rows of each part of a matrix in which the parts follow in turn, once or more."""
    rows = np.arange(repeats * sum(sizes)).reshape(repeats, -1)
    return [part.ravel() for part in np.split(rows, np.cumsum(sizes[:-1]), axis=1)]


@dataclass(kw_only=True)
class LinearAttentionMixer(Mixer[A]):
    """What the two mixers share. Ranks divide the heads, as they do those of attention."""

    name: str
    hidden_size: int
    heads: LinearAttentionSpec
    """The rule and all the heads, of which a rank has some."""
    kernel_size: int
    activation: Activation
    eps: float
    bias: bool = False
    conv_bias: bool = False

    def __post_init__(self) -> None:
        heads = self.heads
        check_positive(key_heads=heads.num_key_heads, value_heads=heads.num_value_heads)
        check_positive(key_size=heads.key_size, value_size=heads.value_size)
        check_kernel_size(self.kernel_size)
        if heads.num_value_heads % heads.num_key_heads:
            counts = f"{heads.num_value_heads} heads and {heads.num_key_heads} groups of them"
            raise ModelError(f"config.json gives a recurrent layer {counts}")

    @property
    def active_weights(self) -> int:
        widths, rates = self.heads.widths, sum(len(rows.indices) for rows in self._layout().rates)
        return self.hidden_size * (sum(widths) + 2 * widths[-1] + rates)

    @property
    def tensor_parallel_sizes(self) -> set[int]:
        return head_parallel_sizes(self.heads.num_value_heads, self.heads.num_key_heads)

    def build(self, builder: Builder[A]) -> None:
        ops, heads, layout = builder.ops, self.heads, self._layout()
        builder, hidden = builder.under(f"{self.name}."), Shard.whole(self.hidden_size)
        keys = Shard.for_rank(ops, heads.num_key_heads, heads.key_size)
        values = Shard.for_rank(ops, heads.num_value_heads, heads.value_size)
        self._own_heads = Shard.for_rank(ops, heads.num_value_heads)

        def own(rows: Rows, *shards: Shard) -> Rows:
            parts = [shard.of(rows.indices) for shard in Shard.stacked(shards)]
            return rows._replace(indices=np.concatenate(parts))

        qkv, channels = (own(rows, keys, keys, values) for rows in (layout.qkv, layout.channels))
        self._in = builder.linear([qkv, own(layout.z, values)], hidden, self.bias)
        rates = [own(rows, self._own_heads) for rows in layout.rates]
        self._rates = builder.linear(rates, hidden, self.bias, sensitive=True)
        self._conv = CausalConv[A](channels, self.kernel_size, self.conv_bias, self.activation)
        self._conv.build(builder)
        key_heads = keys.size // heads.key_size
        spec = replace(heads, num_key_heads=key_heads, num_value_heads=self._own_heads.size)
        self._op: LinearAttention[A] = ops.get(LinearAttention, spec)
        self._cache = builder.add_cache(self._op)
        self._norm = self._make_norm(values)
        self._norm.build(builder)
        self._gate: GatedActivation[A] = ops.get(GatedActivation, "silu")
        self._out = builder.linear([Rows.of("out_proj", hidden)], values, self.bias)
        self._device, self._all_reduce = ops.device, builder.all_reduce()

    def load(self, reader: WeightReader) -> Tree:
        reader, heads = reader.under(f"{self.name}."), self._own_heads
        vectors = LinearAttentionParams(
            decay_rate=np.exp(reader.read_vector("A_log", heads)),
            dt_bias=reader.read_vector("dt_bias", heads),
            skip=reader.read_vector("D", heads) if self.heads.rule == "mamba2" else None,
        )
        parts = self._in, self._rates, self._conv, self._norm, self._out
        stored = map_leaves(lambda vector: self._device.store(vector, "float32"), vectors)
        return stored, *(part.load(reader) for part in parts)

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        (vectors, first, rates, conv, norm, out), states, cache = params, context.kv, self._cache
        (qkv, z), (a, *b) = self._in(first, x), self._rates(rates, x)
        qkv = self._conv(conv, qkv, context)
        x, states[cache] = self._op(
            vectors, qkv, a, b[0] if b else None, states[cache], context.metas[cache]
        )
        return self._all_reduce(*self._out(out, self._norm_and_gate(norm, x, z)))

    @abstractmethod
    def _layout(self) -> _Layout: ...

    @abstractmethod
    def _make_norm(self, values: Shard) -> RMSNorm[A] | ShardedRMSNorm[A]: ...

    @abstractmethod
    def _norm_and_gate(self, norm: Tree, x: A, z: A) -> A: ...


@dataclass(kw_only=True)
class GatedDeltaNet(LinearAttentionMixer[A]):
    """The gated delta net, which normalises each head and then gates it."""

    is_packed_by_head: bool = False
    """Whether two modules hold all the projections, key head after key head, as in Qwen3-Next."""

    def _layout(self) -> _Layout:
        heads, (width, _, values) = self.heads, self.heads.widths
        channels = Rows.of("conv1d", Shard.whole(2 * width + values))
        if not self.is_packed_by_head:
            z, every = Rows.of("in_proj_z", Shard.whole(values)), Shard.whole(heads.num_value_heads)
            rates = [Rows.of("in_proj_a", every), Rows.of("in_proj_b", every)]
            return _Layout(channels._replace(module="in_proj_qkv"), channels, z, rates)
        count, group = heads.num_key_heads, heads.group_size
        *qkv, gates = _runs(*[heads.key_size] * 2, *[group * heads.value_size] * 2, repeats=count)
        total, (b, a) = 2 * (width + values), _runs(group, group, repeats=count)
        rates = [Rows("in_proj_ba", 2 * heads.num_value_heads, each) for each in (a, b)]
        packed = Rows("in_proj_qkvz", total, np.concatenate(qkv))
        return _Layout(packed, channels, packed._replace(indices=gates), rates)

    def _make_norm(self, values: Shard) -> RMSNorm[A]:
        return RMSNorm("norm", self.heads.value_size, self.eps)

    def _norm_and_gate(self, norm: Tree, x: A, z: A) -> A:
        return self._gate(z, self._norm(norm, x))


class Mamba2(LinearAttentionMixer[A]):
    """Mamba2, which gates first and then normalises each group of heads."""

    def _layout(self) -> _Layout:
        width, _, values = self.heads.widths
        z, x, b, c, dt = _runs(values, values, width, width, self.heads.num_value_heads)
        qkv = Rows("in_proj", int(dt[-1]) + 1, np.concatenate([c, b, x]))
        channels = Rows("conv1d", len(qkv.indices), qkv.indices - values)
        return _Layout(qkv, channels, qkv._replace(indices=z), [qkv._replace(indices=dt)])

    def _make_norm(self, values: Shard) -> ShardedRMSNorm[A]:
        return ShardedRMSNorm(Rows.of("norm", values), self.eps, self.heads.num_key_heads)

    def _norm_and_gate(self, norm: Tree, x: A, z: A) -> A:
        return self._norm(norm, self._gate(z, x))

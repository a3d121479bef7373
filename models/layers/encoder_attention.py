"""Bidirectional attention, for encoders."""

from ferrule.core.contract.device import A
from ferrule.core.contract.model import TokenBatch
from ferrule.core.contract.optional import PackedAttention, PackedAttentionSpec
from ferrule.core.tree import Tree
from ferrule.models.layers.attention import AttentionBase
from ferrule.models.layers.base import Builder, ForwardContext


class EncoderAttention(AttentionBase[A]):
    """Bidirectional attention within each sequence of a packed batch. It has no cache."""

    def build(self, builder: Builder[A]) -> None:
        super().build(builder)
        size = self.head_size
        spec = PackedAttentionSpec(num_heads=self._q.size // size, head_size=size, scale=size**-0.5)
        self._attention: PackedAttention[A] = builder.ops.get(PackedAttention, spec)
        self._meta = builder.add_input(spec, self._prepare)

    def __call__(self, params: Tree, x: A, context: ForwardContext[A]) -> A:
        qkv, out = params
        q, k, v = self._qkv(qkv, x)
        x = self._attention(q, k, v, context.inputs[self._meta])
        return self._all_reduce(*self._out(out, x))

    def _prepare(self, batch: TokenBatch) -> Tree:
        return self._attention.prepare(batch.attention.layout.query_starts, batch.attention.shape)

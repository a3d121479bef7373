"""Latent attention over the array API: the portable attention, with values inside the keys."""

from typing import Any, ClassVar

from ferrule.backends.portable.attention import PagedAttention, PortableAttention, StaticAttention
from ferrule.backends.portable.base import Portable, compiled
from ferrule.backends.sdk import (
    Array,
    AttentionBatch,
    AttentionSpec,
    HeadLinear,
    HostArray,
    LatentAttention,
    LatentAttentionSpec,
    Ops,
    Tree,
)


class _Latent(Portable, LatentAttention[Array]):
    """Attention with one KV head whose entries hold only a key."""

    attention_class: ClassVar[type[PagedAttention]]

    def __init__(self, spec: LatentAttentionSpec, ops: Ops[Array]) -> None:
        super().__init__(spec, ops)
        one_head = AttentionSpec(
            num_heads=spec.num_heads,
            num_kv_heads=1,
            head_size=spec.latent_size + spec.rope_size,
            scale=spec.scale,
            block_size=spec.block_size,
        )
        self._attention = self.attention_class(one_head, ops, values=slice(0, spec.latent_size))

    def bytes_per_block(self) -> int:
        return self._attention.bytes_per_block()

    def allocate(self, num_blocks: int) -> Tree:
        return self._attention.allocate(num_blocks)

    def prepare(self, batch: AttentionBatch) -> Tree:
        return self._attention.prepare(batch)

    def __call__(
        self, q_latent: Array, q_rope: Array, latent: Array, k_rope: Array, kv: Tree, meta: Tree
    ) -> tuple[Array, Tree]:
        xp, tokens = self.xp, latent.shape[0]
        heads = [xp.reshape(x, (tokens, self.spec.num_heads, -1)) for x in (q_latent, q_rope)]
        q = xp.reshape(xp.concat(heads, axis=2), (tokens, -1))
        return self._attention.attend(q, latent, k_rope, kv, meta)  # it stores the two side by side


class PortableLatentAttention(_Latent):
    """Latent attention that loops over sequences on the host."""

    attention_class = PortableAttention
    reads_device = True


class StaticLatentAttention(_Latent):
    """Latent attention with static shapes."""

    attention_class = StaticAttention


class PortableHeadLinear(Portable, HeadLinear[Array]):
    """The portable `HeadLinear`, as one batched matmul."""

    def pack(self, weights: HostArray) -> Any:
        return self.device.store(weights.mT.copy(), self.precision.activations)

    @compiled()
    def __call__(self, params: Array, x: Array) -> Array:
        xp, rows = self.xp, x.shape[0]
        heads = xp.permute_dims(xp.reshape(x, (rows, self.spec.num_heads, -1)), (1, 0, 2))
        y = xp.permute_dims(self.runtime.matmul(heads, params), (1, 0, 2))
        return self.runtime.cast(xp.reshape(y, (rows, -1)), x.dtype)


OPS: list[type[Portable]] = [PortableLatentAttention, StaticLatentAttention, PortableHeadLinear]

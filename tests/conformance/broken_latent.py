"""Broken ops of latent attention, each with one mistake that a kernel is likely to make."""

from dataclasses import replace

from ferrule.backends.portable.latent import PortableHeadLinear, PortableLatentAttention
from tests.conformance.faults import caught_by


@caught_by("ops.head-linear")
class HeadsAndRowsChangePlaces(PortableHeadLinear):
    def __call__(self, params, x):
        return (x.reshape(self.spec.num_heads, len(x), -1) @ params).reshape(len(x), -1)


@caught_by("ops.latent-attention")
class ScaleIsTakenFromTheKeySize(PortableLatentAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, scale=(spec.latent_size + spec.rope_size) ** -0.5), ops)


@caught_by("ops.latent-attention")
class LatentPaddingWritesTheLastBlock(PortableLatentAttention):
    def allocate(self, num_blocks):
        return super().allocate(num_blocks - 1)


@caught_by("ops.latent-attention")
class RopeKeyIsTakenToBeDense(PortableLatentAttention):
    def __call__(self, q_latent, q_rope, latent, k_rope, kv, meta):
        k_rope = k_rope.as_strided(k_rope.shape, (k_rope.shape[1], 1))
        return super().__call__(q_latent, q_rope, latent, k_rope, kv, meta)

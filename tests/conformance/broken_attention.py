"""Broken paged attentions, each with one mistake that a kernel is likely to make."""

from dataclasses import replace

import torch

from tests.conformance.faults import caught_by
from tests.conformance.plain_attention import PlainAttention


@caught_by("attention.causal")
class ScaleIsAssumed(PlainAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, scale=spec.head_size**-0.5), ops)


@caught_by("attention.grouped-heads")
class KvHeadByRemainder(PlainAttention):
    def sequence(self, q, *rest):
        order = torch.arange(self.spec.num_heads).view(self.spec.group_size, -1).T.flatten()
        return super().sequence(q[:, order], *rest)[:, order.argsort()]


@caught_by("attention.windows")
class WindowIsOneTooLong(PlainAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, window=spec.window and spec.window + 1), ops)


@caught_by("attention.softcap")
class SoftcapIsClaimedAndIgnored(PlainAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, softcap=None), ops)


@caught_by("attention.chunks")
class PromptsSkipTheCache(PlainAttention):
    def sequence(self, q, kv, table, length):
        if 1 < len(q) < length:
            skipped = (length - len(q)) // self.spec.block_size
            table, length = table[skipped:], length - skipped * self.spec.block_size
        return super().sequence(q, kv, table, length)


@caught_by("attention.stale-slots")
class MasksByMultiplying(PlainAttention):
    def sequence(self, q, kv, table, length):
        size = self.spec.block_size
        whole_block = kv[1][table[(length - 1) // size] * size :][:size]
        return super().sequence(q, kv, table, length) + 0 * whole_block.sum()


@caught_by("attention.padding")
class PaddingWrapsToTheLastSlot(PlainAttention):
    def allocate(self, num_blocks):
        return tuple(cache[:-1] for cache in super().allocate(num_blocks))


@caught_by("attention.block-bytes")
class ValuesAreNotCounted(PlainAttention):
    def bytes_per_block(self):
        return super().bytes_per_block() // 2


@caught_by("memory.reported-bytes")
class PoolHasAHiddenWorkspace(PlainAttention):
    def allocate(self, num_blocks):
        self.workspace = self.device.zeros((num_blocks, 2**10), "float32")
        return super().allocate(num_blocks)

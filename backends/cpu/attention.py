"""Paged attention with QK-norm, rope and the KV write in one kernel."""

from dataclasses import replace
from math import prod

import numpy as np
from torch import Tensor

from ferrule.backends.cpu.device import Native, matrix
from ferrule.backends.cpu.library import FLOAT_TYPE_CODES
from ferrule.backends.sdk import (
    Attention,
    AttentionBatch,
    AttentionParams,
    AttentionSpec,
    HostArray,
    Ops,
    PackedAttention,
    PackedAttentionSpec,
    PagedMeta,
    StepShape,
)
from ferrule.backends.sdk_torch import torch_dtype

_STRIP = 16
_MOST_HEAD_SIZE = 512


def _why_unsupported(head_size: int) -> str | None:
    if head_size % _STRIP or head_size > _MOST_HEAD_SIZE:
        return f"head size {head_size} is not a multiple of {_STRIP} up to {_MOST_HEAD_SIZE}"
    return None


class NativeAttention(Native[AttentionSpec], Attention[Tensor]):
    extras = frozenset({"softcap"})

    @classmethod
    def why_unsupported(cls, spec: AttentionSpec, ops: Ops[Tensor]) -> str | None:
        if spec.block_size % _STRIP:
            return f"--block-size {spec.block_size} is not a multiple of {_STRIP}"
        return _why_unsupported(spec.head_size)

    def bytes_per_block(self) -> int:
        return prod(self._block_shape()) * torch_dtype(self.precision.kv).itemsize

    def allocate(self, num_blocks: int) -> Tensor:
        return self.device.pool_zeros((num_blocks, *self._block_shape()), self.precision.kv)

    def __call__(
        self,
        params: AttentionParams[Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv: Tensor,
        meta: PagedMeta[Tensor],
    ) -> tuple[Tensor, Tensor]:
        out, spec = self.device.empty(*q.shape), self.spec
        self.device.launch(
            "attention",
            *(*matrix(out), *matrix(q), *matrix(k), *matrix(v)),
            *(kv, FLOAT_TYPE_CODES[self.precision.kv]),
            *(*params, *meta, *meta.block_tables.shape),
            *(spec.block_size, spec.head_size, spec.window or 0),
            *(float(spec.scale), float(spec.qk_norm_eps or 0), float(spec.softcap or 0)),
        )
        return out, kv

    def _block_shape(self) -> tuple[int, ...]:
        """For each head, pages of keys and values as `native/pages.h` lays them out."""
        spec = self.spec
        scale_length = 0 if self.precision.kv == "float32" else 2  # a float32, in 16-bit places
        page_length = 2 * _STRIP * (spec.head_size + scale_length)
        return spec.num_kv_heads, spec.block_size // _STRIP, page_length


class NativePackedAttention(Native[PackedAttentionSpec], PackedAttention[Tensor]):
    """The same kernel on pages that last for one call. Each token poses as its sequence's last."""

    @classmethod
    def why_unsupported(cls, spec: PackedAttentionSpec, ops: Ops[Tensor]) -> str | None:
        return _why_unsupported(spec.head_size)

    def prepare(self, query_starts: HostArray, shape: StepShape) -> PagedMeta[HostArray]:
        lengths = np.diff(query_starts)
        pages = -(-lengths // _STRIP)
        first_pages = pages.cumsum(dtype=np.int32) - pages
        slots = np.repeat(first_pages * _STRIP - query_starts[:-1], lengths)
        slots += np.arange(len(slots), dtype=np.int32)
        width = -(-shape.tokens // _STRIP)
        tables = first_pages[:, None] + np.arange(width, dtype=np.int32)
        layout = PagedMeta(np.repeat(lengths - 1, lengths), slots, query_starts, lengths, tables)
        return AttentionBatch(replace(shape, table_width=width), layout).padded(padding_slot=-1)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, meta: PagedMeta[Tensor]) -> Tensor:
        out, spec = self.device.empty(*q.shape), self.spec
        pages = self.device.empty(sum(meta.block_tables.shape), 2 * _STRIP * k.shape[1])
        self.device.launch(
            "attention",
            *(*matrix(out), *matrix(q), *matrix(k), *matrix(v)),
            *(pages, FLOAT_TYPE_CODES["float32"], None, None, None),
            *(*meta, *meta.block_tables.shape),
            *(_STRIP, spec.head_size, 0, float(spec.scale), 0.0, 0.0),
        )
        return out

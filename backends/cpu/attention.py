"""The native attention ops, with QK-norm, rope and the KV write in one kernel."""

from dataclasses import replace
from math import prod

import numpy as np
from torch import Tensor

from ferrule.backends.cpu.device import NativeOp, matrix_args
from ferrule.backends.cpu.library import DTYPE_CODES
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

_PAGE_SIZE = 16
"""The positions of one head that are stored together. A block holds whole pages."""
_MAX_HEAD_SIZE = 512


def _why_unsupported(head_size: int) -> str | None:
    if head_size % _PAGE_SIZE or head_size > _MAX_HEAD_SIZE:
        return f"head size {head_size} is not a multiple of {_PAGE_SIZE} up to {_MAX_HEAD_SIZE}"
    return None


def _meta_args(meta: PagedMeta[Tensor]) -> tuple[Tensor | int, ...]:
    arrays = meta.positions, meta.kv_slots, meta.query_starts, meta.lengths, meta.block_tables
    return *arrays, *meta.block_tables.shape


class NativeAttention(NativeOp[AttentionSpec], Attention[Tensor]):
    """Paged attention that reads the KV cache in place."""

    extras = frozenset({"softcap"})
    block_sizes = range(_PAGE_SIZE, 2**16 + 1, _PAGE_SIZE)

    @classmethod
    def why_unsupported(cls, spec: AttentionSpec, ops: Ops[Tensor]) -> str | None:
        return _why_unsupported(spec.head_size)

    def bytes_per_block(self) -> int:
        return prod(self._block_shape()) * torch_dtype(self.precision.kv).itemsize

    def allocate(self, num_blocks: int) -> Tensor:
        return self.device.kv_cache_zeros((num_blocks, *self._block_shape()), self.precision.kv)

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
            *(*matrix_args(out), *matrix_args(q), *matrix_args(k), *matrix_args(v)),
            *(kv, DTYPE_CODES[self.precision.kv]),
            *(params.rope_table, params.q_norm, params.k_norm, *_meta_args(meta)),
            *(spec.block_size, spec.head_size, spec.window or 0),
            *(float(spec.scale), float(spec.qk_norm_eps or 0), float(spec.softcap or 0)),
        )
        return out, kv

    def _block_shape(self) -> tuple[int, ...]:
        """Returns [kv_heads, pages, page length], as `native/kv_pages.h` lays a block out."""
        spec = self.spec
        scale_length = 0 if self.precision.kv == "float32" else 2  # a float32, in 16-bit places
        page_length = 2 * _PAGE_SIZE * (spec.head_size + scale_length)
        return spec.num_kv_heads, spec.block_size // _PAGE_SIZE, page_length


class NativePackedAttention(NativeOp[PackedAttentionSpec], PackedAttention[Tensor]):
    """Encoder attention: the paged kernel on a temporary cache.

    Every token is given its sequence's last position, so the causal mask hides nothing.
    """

    @classmethod
    def why_unsupported(cls, spec: PackedAttentionSpec, ops: Ops[Tensor]) -> str | None:
        return _why_unsupported(spec.head_size)

    def prepare(self, query_starts: HostArray, shape: StepShape) -> PagedMeta[HostArray]:
        lengths = np.diff(query_starts)
        pages = -(-lengths // _PAGE_SIZE)
        first_pages = pages.cumsum(dtype=np.int32) - pages
        slots = np.repeat(first_pages * _PAGE_SIZE - query_starts[:-1], lengths)
        slots += np.arange(len(slots), dtype=np.int32)
        width = -(-shape.tokens // _PAGE_SIZE)
        tables = first_pages[:, None] + np.arange(width, dtype=np.int32)
        layout = PagedMeta(np.repeat(lengths - 1, lengths), slots, query_starts, lengths, tables)
        return AttentionBatch(replace(shape, table_width=width), layout).padded(padding_slot=-1)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, meta: PagedMeta[Tensor]) -> Tensor:
        out, spec = self.device.empty(*q.shape), self.spec
        pages = self.device.empty(sum(meta.block_tables.shape), 2 * _PAGE_SIZE * k.shape[1])
        self.device.launch(
            "attention",
            *(*matrix_args(out), *matrix_args(q), *matrix_args(k), *matrix_args(v)),
            *(pages, DTYPE_CODES["float32"], None, None, None),
            *_meta_args(meta),
            *(_PAGE_SIZE, spec.head_size, 0, float(spec.scale), 0.0, 0.0),
        )
        return out

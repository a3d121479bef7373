"""The paged attention op. Decode rows and prefill rows each get a kernel with suitable tiles."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.device import pad_uninitialized
from ferrule.backends.cuda.kernels.attention import attend_prompts, attend_tokens
from ferrule.backends.cuda.kernels.cache import rotate_and_cache
from ferrule.backends.cuda.split_kv import (
    SplitPolicy,
    Splits,
    WorkList,
    list_blocks,
    list_work,
    merge_rows,
    tile_queries,
)
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.cuda.triton_op import TritonOp, cautious_variant
from ferrule.backends.sdk import (
    Attention,
    AttentionBatch,
    AttentionParams,
    AttentionSpec,
    HostArray,
    Ops,
    PackedAttention,
    PackedAttentionSpec,
    StepShape,
    pad,
)
from ferrule.backends.sdk_torch import torch_dtype

A = TypeVar("A")

_HEADS_PER_PROGRAM = 16
_TYPICAL_PREFILLS = 8


def _tiles(*sizes: tuple[int, int, Any, int]) -> list[Tiles]:
    return [Tiles(rows, columns, 1, warps, stages) for rows, columns, warps, stages in sizes]


# Candidate tiles, keyed by the bytes in a padded head: 128 features of 16 bits are 256. Rows are
# tokens times the query heads of one KV head, and columns are KV positions. The first of each list
# is the default, and fits the chip's shared memory and registers. None has 64 rows on 8 warps,
# which once miscompiled (openxla/xla#19780).
_FLOAT32 = _tiles((16, 16, 4, 2), (16, 32, 4, 2))
_DECODE = {
    256: _tiles((16, 64, 4, 3), (16, 32, 4, 4), (16, 32, 2, 3), (16, 64, 4, 2)),
    512: _tiles((16, 32, 4, 3), (16, 64, 4, 2), (16, 16, 4, 4)),
    1024: _tiles((16, 16, 8, 3), (16, 16, 4, 3), (16, 32, 8, 2), (16, 32, 8, 3)),
}
_PREFILL_LARGE_SMEM = {
    256: _tiles((128, 64, 8, 3), (256, 64, 8, 3), (64, 64, 4, 3), (128, 32, 4, 3)),
    512: _tiles((128, 32, 8, 3), (64, 32, 4, 3), (128, 64, 8, 2)),
    1024: _tiles((32, 32, 8, 3), (32, 64, 8, 2), (16, 32, 4, 3)),
}
# Decoding FP8 takes registers, which leaves room for fewer columns.
_PREFILL_LARGE_SMEM_FP8 = {
    256: _tiles((128, 32, 8, 3), (64, 64, 4, 3), (128, 64, 8, 3)),
    512: _tiles((32, 32, 4, 3), (64, 16, 4, 3), (128, 16, 8, 3)),
    1024: _tiles((32, 16, 8, 3), (16, 32, 8, 3)),
}
_PREFILL_SMALL_SMEM = {
    256: _tiles((64, 32, 4, 3), (128, 32, 8, 3), (64, 64, 4, 2)),
    512: _tiles((32, 32, 4, 3), (64, 16, 4, 3)),
    1024: _tiles((32, 16, 8, 3), (16, 16, 4, 3)),
}
_CAUTIOUS = Tiles(rows=16, columns=16)


class KVCache(NamedTuple):
    """One layer's keys and values, each `[blocks, kv_heads, block_size, head_size]`."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor | None = None
    """If the cache holds FP8 codes, each key's float32 scale, `[blocks, kv_heads, block_size]`."""
    value_scales: Tensor | None = None


class SplitMeta(NamedTuple, Generic[A]):
    """A step's attention metadata. A decode-only step has just `blocks` and `decode`."""

    blocks: A
    """The ids of the blocks that the step reads, sequence after sequence."""
    decode: WorkList[A]
    prefill: WorkList[A] | None = None
    positions: A | None = None
    kv_slots: A | None = None


class TritonAttention(TritonOp[AttentionSpec], Attention[Tensor]):
    """Paged attention, over a cache in the activations' type or in FP8."""

    extras = frozenset({"softcap", "fp8_kv", "sinks"})
    allows_freed_blocks = True

    def __init__(self, spec: AttentionSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._padded_head: int = max(16, next_power_of_2(spec.head_size))
        self._itemsize = torch_dtype(self.precision.kv).itemsize
        head_bytes = max(256, self._padded_head * 2)
        large = _PREFILL_LARGE_SMEM_FP8 if spec.kv_cache_type else _PREFILL_LARGE_SMEM
        prefill = (large if self.runtime.chip.has_large_smem else _PREFILL_SMALL_SMEM)[head_bytes]
        decode = _DECODE[head_bytes]
        if self._itemsize == 4:  # float32 matmuls hold their operands in registers
            decode = prefill = _FLOAT32 if spec.head_size <= 256 else _tiles((16, 16, 8, 1))
        shape = f"{spec.num_kv_heads} KV heads of {spec.head_size}, groups of {spec.group_size}"
        shape += f", {spec.kv_cache_type} KV" if spec.kv_cache_type else ""
        self._decode_tiles = self.choose_tiles("attend_tokens", shape, decode, _CAUTIOUS)
        self._prefill_tiles = self.choose_tiles("attend_prompts", shape, prefill, _CAUTIOUS)
        self._tile_tokens = self._tile_rows(self._prefill_tiles) // spec.group_size
        # Enough splits for each SM that the last one to finish adds little to the total time.
        self._decode_policy = self._split_policy(
            self._decode_tiles, 8, min_iterations=4, max_splits=128
        )
        self._prefill_policy = self._split_policy(
            self._prefill_tiles, 2, min_iterations=16, max_splits=16
        )

    @classmethod
    def why_unsupported(cls, spec: AttentionSpec, ops: Ops[Tensor]) -> str | None:
        if spec.head_size > 512:
            return f"head size {spec.head_size} is over 512"
        most = 64 if spec.head_size <= 256 else 32
        return f"{spec.group_size} heads share a KV head" if spec.group_size > most else None

    def bytes_per_block(self) -> int:
        spec = self.spec
        head_bytes = spec.head_size + 4 if spec.kv_cache_type else spec.head_size * self._itemsize
        return 2 * spec.num_kv_heads * spec.block_size * head_bytes

    def allocate(self, num_blocks: int) -> KVCache:
        shape = num_blocks, self.spec.num_kv_heads, self.spec.block_size, self.spec.head_size
        if not self.spec.kv_cache_type:
            return KVCache(*(self.device.zeros(shape, self.precision.kv) for _ in "kv"))
        codes = (self.runtime.zeros(shape, torch.int8) for _ in "kv")
        return KVCache(*codes, *(self.device.zeros(shape[:-1], "float32") for _ in "kv"))

    def prepare(self, batch: AttentionBatch) -> SplitMeta[HostArray]:
        shape, layout, size = batch.shape, batch.layout, self.spec.block_size
        counts = np.diff(layout.query_starts)
        positions = layout.lengths - counts  # of each sequence's first query
        starts = self._first_visible(positions)
        used_blocks, tables = list_blocks(
            layout.block_tables, starts // size, -(-layout.lengths // size)
        )
        blocks = pad_uninitialized(used_blocks, shape.sequences * shape.table_width)
        max_length = shape.table_width * size
        if shape.decode_only:
            # A padding row attends to itself alone and writes no KV, so its output is finite.
            rows = shape.sequences
            ends, slots = pad(positions, rows), pad(layout.kv_slots, rows, fill=-1)
            tables, starts = pad(tables, rows), pad(starts, rows)
            decode = Splits(np.arange(rows), 1, ends, tables, slots, starts, ends)
            return SplitMeta(blocks, list_work(decode, self._decode_policy, rows, max_length))

        # `rotate_and_cache` writes all KV first, since a prompt may read what another row writes.
        decode_rows = np.flatnonzero(counts == 1)
        ends = positions[decode_rows]
        decode = Splits(
            first_token=layout.query_starts[decode_rows],
            num_tokens=1,
            position=ends,
            table_offset=tables[decode_rows],
            kv_slot=-1,
            start=starts[decode_rows],
            end=ends,
        )
        prefill_counts = np.where(counts > 1, counts, 0)
        owners, firsts, sizes = tile_queries(layout.query_starts, prefill_counts, self._tile_tokens)
        first_positions = layout.positions[firsts]
        prefill = Splits(
            first_token=firsts,
            num_tokens=sizes,
            position=first_positions,
            table_offset=tables[owners],
            kv_slot=-1,
            start=self._first_visible(first_positions),
            end=first_positions + sizes,
        )
        max_tiles = shape.tokens // self._tile_tokens + min(shape.sequences, cdiv(shape.tokens, 2))
        return SplitMeta(
            blocks,
            decode=list_work(decode, self._decode_policy, shape.sequences, max_length),
            prefill=list_work(prefill, self._prefill_policy, max_tiles, max_length),
            positions=pad(layout.positions, shape.tokens),
            kv_slots=pad(layout.kv_slots, shape.tokens, fill=-1),
        )

    def __call__(
        self,
        params: AttentionParams[Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv: KVCache,
        meta: SplitMeta[Tensor],
    ) -> tuple[Tensor, KVCache]:
        spec, out = self.spec, self.runtime.empty(q.shape, q.dtype)
        rope = params.rope_table  # also stands in for absent norms, since a pointer is needed
        norms = (rope if norm is None else norm for norm in (params.q_norm, params.k_norm))
        inputs = out, *kv, q, k, v, q.stride(0), k.stride(0), v.stride(0), rope, *norms
        eps, has_norm = float(spec.qk_norm_eps or 0), params.q_norm is not None
        if meta.prefill is not None:
            # `out` gets the rotated queries. Padding rows keep them, and so are finite.
            self.launch(
                rotate_and_cache,
                (cdiv(len(q) * spec.num_heads, _HEADS_PER_PROGRAM), 3),
                *(*inputs, eps, meta.positions, meta.kv_slots, len(q)),
                HEADS=spec.num_heads,
                KV_HEADS=spec.num_kv_heads,
                HEAD_SIZE=spec.head_size,
                BLOCK_SIZE=spec.block_size,
                NORM=has_norm,
                ROWS=_HEADS_PER_PROGRAM,
                PADDED_HALF=self._padded_head // 2,
            )
            self._launch_prefill(out, kv, meta.prefill, meta.blocks, sinks=params.sinks)
        constants = {"BLOCK_SIZE": spec.block_size, "NORM": has_norm}
        work, splits = meta.decode, len(meta.decode.splits)
        self._launch(
            attend_tokens, splits, (*inputs, eps, params.sinks), work, meta.blocks, **constants
        )
        return out, kv

    def prepare_packed(self, query_starts: HostArray, shape: StepShape) -> WorkList[HostArray]:
        """Lists the work of encoder attention, in which a window reaches both ways."""
        counts = np.diff(query_starts)
        owners, firsts, sizes = tile_queries(query_starts, counts, self._tile_tokens)
        starts, ends = query_starts[owners], query_starts[owners + 1]
        if window := self.spec.window:
            starts = np.maximum(starts, self._first_visible(firsts))
            ends = np.minimum(ends, firsts + sizes + (window - 1))
        tiles = Splits(firsts, sizes, firsts, 0, -1, starts, ends)
        max_tiles = shape.tokens // self._tile_tokens + shape.sequences
        return list_work(
            tiles, self._prefill_policy._replace(target_splits=1), max_tiles, shape.tokens
        )

    def attend_packed(
        self, q: Tensor, k: Tensor, v: Tensor, work: WorkList[Tensor], bias: Tensor | None = None
    ) -> Tensor:
        out = self.runtime.empty(q.shape, q.dtype).copy_(q)
        self._launch_prefill(out, KVCache(k, v), work, None, bias=bias)
        return out

    def _tile_rows(self, tiles: Tiles) -> int:
        return max(tiles.rows, int(next_power_of_2(self.spec.group_size)))

    def _split_policy(
        self, tiles: Tiles, programs_per_sm: int, min_iterations: int, max_splits: int
    ) -> SplitPolicy:
        """Returns a policy whose shortest split is `min_iterations` of the kernel's loop."""
        programs = programs_per_sm * self.runtime.chip.multiprocessors
        target_splits = 1 if self.is_cautious else max(1, programs // self.spec.num_kv_heads)
        min_length = min_iterations * tiles.columns
        return SplitPolicy(
            target_splits, tiles.columns, min_length, max_splits, self.spec.num_kv_heads
        )

    def _first_visible(self, positions: HostArray) -> HostArray:
        window = self.spec.window
        return np.maximum(positions + 1 - window, 0) if window else np.zeros_like(positions)

    def _launch_prefill(
        self,
        out: Tensor,
        kv: KVCache,
        work: WorkList[Tensor],
        blocks: Tensor | None,
        *,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        # The list has room for every sequence to be a prefill. With a program for each, most would
        # find no work, and still hold a whole SM while they looked.
        typical = (
            len(out) // self._tile_tokens + self._prefill_policy.target_splits + _TYPICAL_PREFILLS
        )
        self._launch(
            attend_prompts,
            min(typical, len(work.splits)),
            (out, *kv, kv.keys.stride(0), kv.values.stride(0), len(work.splits), bias, sinks),
            work,
            work.splits if blocks is None else blocks,  # never read then, but it must be a pointer
            BLOCK_SIZE=0 if blocks is None else self.spec.block_size,
            WINDOW=self.spec.window or 0,
            BIAS_RADIUS=0 if bias is None else bias.shape[1] // 2,
        )

    def _launch(
        self,
        kernel: Any,
        splits: int,
        inputs: tuple[Any, ...],
        work: WorkList[Tensor],
        blocks: Tensor,
        **constants: Any,
    ) -> None:
        spec, is_decode = self.spec, kernel is attend_tokens
        tiles, merge_splits = (self._decode_tiles, 8) if is_decode else (self._prefill_tiles, 2)
        rows, partials = self._tile_rows(tiles), len(work.counters)
        live_rows = next_power_of_2(spec.group_size) if is_decode else rows
        self.launch(
            kernel,
            (splits * spec.num_kv_heads,),
            *inputs,
            self.runtime.empty((partials, rows, self._padded_head), torch.float32),
            self.runtime.empty((partials, rows), torch.float32),
            *(work.counters, work.splits, blocks, float(spec.scale)),
            tiles=tiles,
            GROUP=spec.group_size,
            KV_HEADS=spec.num_kv_heads,
            HEAD_SIZE=spec.head_size,
            SOFTCAP=float(spec.softcap or 0),
            ROWS=rows,
            COLUMNS=tiles.columns,
            PADDED_HEAD=self._padded_head,
            MERGE_ROWS=min(live_rows, merge_rows(tiles, merge_splits, self._padded_head)),
            MERGE_SPLITS=merge_splits,
            HAS_FP8=self.runtime.has_fp8 and not self.is_cautious,
            **constants,
        )


class TritonPackedAttention(TritonOp[PackedAttentionSpec], PackedAttention[Tensor]):
    """Encoder attention: the prefill kernel, on the step's own keys and values with no cache."""

    extras = frozenset({"radius", "relative_bias"})

    def __init__(self, spec: PackedAttentionSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        paged = cautious_variant(TritonAttention) if self.is_cautious else TritonAttention
        self._attention: TritonAttention = paged(_as_paged(spec), ops)
        tunable = self._attention.candidates.items()
        self.candidates = {key: each for key, each in tunable if key.startswith("attend_prompts")}

    @classmethod
    def why_unsupported(cls, spec: PackedAttentionSpec, ops: Ops[Tensor]) -> str | None:
        return TritonAttention.why_unsupported(_as_paged(spec), ops)

    def prepare(self, query_starts: HostArray, shape: StepShape) -> WorkList[HostArray]:
        return self._attention.prepare_packed(query_starts, shape)

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, meta: WorkList[Tensor], bias: Tensor | None = None
    ) -> Tensor:
        bias = None if bias is None else bias.contiguous()
        return self._attention.attend_packed(q, k, v, meta, bias)


def _as_paged(spec: PackedAttentionSpec) -> AttentionSpec:
    return AttentionSpec(
        num_heads=spec.num_heads,
        num_kv_heads=spec.num_heads,
        head_size=spec.head_size,
        scale=spec.scale,
        block_size=1,
        window=None if spec.radius is None else spec.radius + 1,
    )

"""Paged attention. Sequences of one token and longer ones each get a launch with fitting tiles."""

from dataclasses import asdict
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from ferrule.backends.cuda.device import pad_lazily
from ferrule.backends.cuda.kernels.attention import attend_prompts, attend_tokens
from ferrule.backends.cuda.kernels.cache import rotate_and_cache
from ferrule.backends.cuda.op import TritonOp, cautious_twin
from ferrule.backends.cuda.parts import Part, Splitting, cut_into_tiles, list_blocks, list_parts
from ferrule.backends.cuda.tiles import Tiles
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
Cache = tuple[Tensor, Tensor]

_HEADS_PER_PROGRAM = 16
_USUAL_PROMPTS = 8
_JOINED_PER_WARP = 1024
"""Partial results that a join holds in registers."""


def _tiles(*sizes: tuple[int, int, Any, int]) -> list[Tiles]:
    return [Tiles(rows, columns, 1, warps, stages) for rows, columns, warps, stages in sizes]


# Rows are tokens times the query heads of one KV head, and columns are KV positions. By the most
# bytes in a padded head: 128 features of 16 bits are 256. The first of each fits the chip's shared
# memory and registers. None has 64 rows on 8 warps, which once miscompiled (openxla/xla#19780).
_FLOAT32 = _tiles((16, 16, 4, 2), (16, 32, 4, 2))
_DECODE = {
    256: _tiles((16, 64, 4, 3), (16, 32, 4, 4), (16, 32, 2, 3), (16, 128, 4, 2)),
    512: _tiles((16, 32, 4, 3), (16, 64, 4, 2), (16, 16, 4, 4)),
    1024: _FLOAT32,
}
_PROMPT_ROOMY = {
    256: _tiles((128, 64, 8, 3), (128, 128, 8, 2), (64, 64, 4, 3), (128, 32, 4, 3)),
    512: _tiles((128, 32, 8, 3), (64, 32, 4, 3), (128, 64, 8, 2)),
    1024: _FLOAT32,
}
_PROMPT_TIGHT = {
    256: _tiles((64, 32, 4, 3), (128, 32, 8, 3), (64, 64, 4, 2)),
    512: _tiles((32, 32, 4, 3), (64, 16, 4, 3)),
    1024: _FLOAT32,
}
_ROOMY_CHIPS = 80, 90, 100, 103
"""Other chips are taken to have 99 KiB of shared memory, as sm_86, sm_89 and sm_120 do."""
_CAUTIOUS = Tiles(rows=16, columns=16)


class Work(NamedTuple, Generic[A]):
    """For one launch."""

    parts: A
    arrivals: A
    """Zeros, in which the parts of a split tile count themselves. Each launch leaves them zeros."""


class TiledMeta(NamedTuple, Generic[A]):
    blocks: A
    """The blocks that the step reads, sequence after sequence."""
    singles: Work[A]
    prompts: Work[A] | None = None
    positions: A | None = None
    kv_slots: A | None = None


class TritonAttention(TritonOp[AttentionSpec], Attention[Tensor]):
    """Keys and values are each [blocks, kv_heads, block_size, head_size]."""

    extras = frozenset({"softcap"})

    def __init__(self, spec: AttentionSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self._width: int = max(16, next_power_of_2(spec.head_size))
        self._itemsize = torch_dtype(self.precision.kv).itemsize
        # float32 products use no tensor cores, and hold their operands in registers.
        head_bytes = max(256, self._width * 2) if self._itemsize == 2 else 1024
        prompt = _PROMPT_ROOMY if self.runtime.chip.architecture in _ROOMY_CHIPS else _PROMPT_TIGHT
        shape = f"{spec.num_kv_heads} KV heads of {spec.head_size}, groups of {spec.group_size}"
        self._decode = self.choose_tiles("attend_tokens", shape, _DECODE[head_bytes], _CAUTIOUS)
        self._prompt = self.choose_tiles("attend_prompts", shape, prompt[head_bytes], _CAUTIOUS)
        self._tile_tokens = self._rows(self._prompt) // spec.group_size
        # Enough parts for each multiprocessor that the last to finish is short beside the whole.
        self._decode_splitting = self._splitting(self._decode, 8, shortest=4, most=128)
        self._prompt_splitting = self._splitting(self._prompt, 2, shortest=16, most=16)

    @classmethod
    def why_unsupported(cls, spec: AttentionSpec, ops: Ops[Tensor]) -> str | None:
        if spec.head_size > 256:
            return f"head size {spec.head_size} is over 256"
        return f"{spec.group_size} heads share a KV head" if spec.group_size > 64 else None

    def bytes_per_block(self) -> int:
        spec = self.spec
        return 2 * spec.num_kv_heads * spec.block_size * spec.head_size * self._itemsize

    def allocate(self, num_blocks: int) -> Cache:
        shape = num_blocks, self.spec.num_kv_heads, self.spec.block_size, self.spec.head_size
        keys, values = (self.device.zeros(shape, self.precision.kv) for _ in "kv")
        return keys, values

    def prepare(self, batch: AttentionBatch) -> TiledMeta[HostArray]:
        shape, layout, size = batch.shape, batch.layout, self.spec.block_size
        counts = np.diff(layout.query_starts)
        positions = layout.lengths - counts  # of each sequence's first query
        starts = self._first_seen(positions)
        read, tables = list_blocks(layout.block_tables, starts // size, -(-layout.lengths // size))
        blocks = pad_lazily(read, shape.sequences * shape.table_width)
        longest = shape.table_width * size
        if shape.decode_only:
            # A padding row attends to itself alone and writes no KV, so its output is finite.
            rows = shape.sequences
            ends, slots = pad(positions, rows), pad(layout.kv_slots, rows, fill=-1)
            tables, starts = pad(tables, rows), pad(starts, rows)
            every = Part(np.arange(rows), 1, ends, tables, slots, starts, ends)
            return TiledMeta(blocks, self._work(every, self._decode_splitting, rows, longest))

        # `rotate_and_cache` writes all KV first, since a prompt may read what another row writes.
        ones = np.flatnonzero(counts == 1)
        ends = positions[ones]
        singles = Part(layout.query_starts[ones], 1, ends, tables[ones], -1, starts[ones], ends)
        longer = np.where(counts > 1, counts, 0)
        owners, firsts, sizes = cut_into_tiles(layout.query_starts, longer, self._tile_tokens)
        at = layout.positions[firsts]
        prompts = Part(firsts, sizes, at, tables[owners], -1, self._first_seen(at), at + sizes)
        most = shape.tokens // self._tile_tokens + min(shape.sequences, cdiv(shape.tokens, 2))
        return TiledMeta(
            blocks,
            singles=self._work(singles, self._decode_splitting, shape.sequences, longest),
            prompts=self._work(prompts, self._prompt_splitting, most, longest),
            positions=pad(layout.positions, shape.tokens),
            kv_slots=pad(layout.kv_slots, shape.tokens, fill=-1),
        )

    def __call__(
        self,
        params: AttentionParams[Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        kv: Cache,
        meta: TiledMeta[Tensor],
    ) -> tuple[Tensor, Cache]:
        spec, out = self.spec, self.runtime.empty(q.shape, q.dtype)
        tables = (params.rope_table if table is None else table for table in params)
        inputs = out, *kv, q, k, v, q.stride(0), k.stride(0), v.stride(0), *tables
        eps, has_norm = float(spec.qk_norm_eps or 0), params.q_norm is not None
        if meta.prompts is not None:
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
                WIDTH=self._width // 2,
            )
            self._attend_prompts(out, kv, meta.prompts, meta.blocks)
        constants = {"BLOCK_SIZE": spec.block_size, "NORM": has_norm}
        work, parts = meta.singles, len(meta.singles.parts)
        self._attend(attend_tokens, parts, (*inputs, eps), work, meta.blocks, **constants)
        return out, kv

    def prepare_uncached(self, query_starts: HostArray, shape: StepShape) -> Work[HostArray]:
        """For sequences that each attend to all of their own rows."""
        counts = np.diff(query_starts)
        owners, firsts, sizes = cut_into_tiles(query_starts, counts, self._tile_tokens)
        tiles = Part(firsts, sizes, firsts, 0, -1, query_starts[owners], query_starts[owners + 1])
        most = shape.tokens // self._tile_tokens + shape.sequences
        return self._work(tiles, self._prompt_splitting._replace(target=1), most, shape.tokens)

    def attend_uncached(self, q: Tensor, k: Tensor, v: Tensor, work: Work[Tensor]) -> Tensor:
        out = self.runtime.empty(q.shape, q.dtype).copy_(q)
        self._attend_prompts(out, (k, v), work, None)
        return out

    def _rows(self, tiles: Tiles) -> int:
        return max(tiles.rows, int(next_power_of_2(self.spec.group_size)))

    def _splitting(self, tiles: Tiles, programs_each: int, shortest: int, most: int) -> Splitting:
        """`shortest` is in turns of the kernel's loop."""
        programs = programs_each * self.runtime.chip.multiprocessors
        target = 1 if self.is_cautious else max(1, programs // self.spec.num_kv_heads)
        return Splitting(target, tiles.columns, shortest * tiles.columns, most)

    def _first_seen(self, positions: HostArray) -> HostArray:
        window = self.spec.window
        return np.maximum(positions + 1 - window, 0) if window else np.zeros_like(positions)

    def _work(self, tiles: Part, splitting: Splitting, most: int, longest: int) -> Work[HostArray]:
        """For a shape that has up to `most` tiles, each of up to `longest` keys."""
        extra = splitting.extra_parts(most, max(longest, 1))
        places = max(1, extra + min(extra, most))  # a split tile has at least one extra part
        arrivals = np.zeros(places * self.spec.num_kv_heads, np.int32)
        return Work(list_parts(tiles, splitting, most + extra), arrivals)

    def _attend_prompts(
        self, out: Tensor, kv: Cache, work: Work[Tensor], blocks: Tensor | None
    ) -> None:
        # The list has room for every sequence to be a prompt. A program for each would mostly find
        # nothing to do, and still hold a whole multiprocessor while it looked.
        usual = len(out) // self._tile_tokens + self._prompt_splitting.target + _USUAL_PROMPTS
        self._attend(
            attend_prompts,
            min(usual, len(work.parts)),
            (out, *kv, kv[0].stride(0), kv[1].stride(0), len(work.parts)),
            work,
            work.parts if blocks is None else blocks,  # never read then, but it must be a pointer
            BLOCK_SIZE=0 if blocks is None else self.spec.block_size,
            WINDOW=self.spec.window or 0,
        )

    def _attend(
        self,
        kernel: Any,
        parts: int,
        inputs: tuple[Any, ...],
        work: Work[Tensor],
        blocks: Tensor,
        **more: Any,
    ) -> None:
        spec, is_decode = self.spec, kernel is attend_tokens
        tiles, join_parts = (self._decode, 8) if is_decode else (self._prompt, 2)
        rows, places = self._rows(tiles), len(work.arrivals)
        live_rows = next_power_of_2(spec.group_size) if is_decode else rows
        join_rows = tiles.warps * _JOINED_PER_WARP // (join_parts * self._width)
        self.launch(
            kernel,
            (parts * spec.num_kv_heads,),
            *inputs,
            self.runtime.empty((places, rows, self._width), torch.float32),
            self.runtime.empty((places, rows), torch.float32),
            *(work.arrivals, work.parts, blocks, float(spec.scale)),
            tiles=tiles,
            GROUP=spec.group_size,
            KV_HEADS=spec.num_kv_heads,
            HEAD_SIZE=spec.head_size,
            SOFTCAP=float(spec.softcap or 0),
            ROWS=rows,
            COLUMNS=tiles.columns,
            WIDTH=self._width,
            JOIN_ROWS=max(1, min(live_rows, join_rows)),
            JOIN_PARTS=join_parts,
            **more,
        )


class TritonPackedAttention(TritonOp[PackedAttentionSpec], PackedAttention[Tensor]):
    """The prompt kernel, reading the step's own keys and values in place of the cache."""

    def __init__(self, spec: PackedAttentionSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        paged = cautious_twin(TritonAttention) if self.is_cautious else TritonAttention
        self._attention: TritonAttention = paged(_as_paged(spec), ops)
        tunable = self._attention.candidates.items()
        self.candidates = {key: each for key, each in tunable if key.startswith("attend_prompts")}

    @classmethod
    def why_unsupported(cls, spec: PackedAttentionSpec, ops: Ops[Tensor]) -> str | None:
        return TritonAttention.why_unsupported(_as_paged(spec), ops)

    def prepare(self, query_starts: HostArray, shape: StepShape) -> Work[HostArray]:
        return self._attention.prepare_uncached(query_starts, shape)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, meta: Work[Tensor]) -> Tensor:
        return self._attention.attend_uncached(q, k, v, meta)


def _as_paged(spec: PackedAttentionSpec) -> AttentionSpec:
    return AttentionSpec(**asdict(spec), num_kv_heads=spec.num_heads, block_size=1)

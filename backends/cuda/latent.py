"""The ops of multi-head latent attention (MLA). Decode rows and prompts share one kernel."""

from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from triton import next_power_of_2

from ferrule.backends.cuda.device import CudaDevice, pad_uninitialized
from ferrule.backends.cuda.kernels.latent import attend_latents, cache_latents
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
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.sdk import (
    AttentionBatch,
    HeadLinear,
    HostArray,
    LatentAttention,
    LatentAttentionSpec,
    Ops,
    pad,
)
from ferrule.backends.sdk_torch import torch_dtype

A = TypeVar("A")

# Rows are tokens times heads, and columns are KV positions.
_LARGE_SMEM = Tiles(32, 32, 1, 8, 3), Tiles(32, 64, 1, 8, 2), Tiles(16, 32, 1, 4, 3)
_SMALL_SMEM = Tiles(32, 16, 1, 8, 3), Tiles(16, 32, 1, 4, 2), Tiles(16, 16, 1, 4, 3)
_CAUTIOUS = Tiles(rows=16, columns=16, warps=8)
_MERGE_SPLITS = 4
_TYPICAL_SEQUENCES = 32


class LatentMeta(NamedTuple, Generic[A]):
    """A step's metadata for latent attention."""

    blocks: A
    """The ids of the blocks that the step reads, sequence after sequence."""
    kv_slots: A
    decode: WorkList[A] | None = None
    """The work of a decode-only step. Any other step has all of its work in `mixed`."""
    mixed: WorkList[A] | None = None


class _Plan(NamedTuple):
    """How one kind of step is cut into programs."""

    tiles: Tiles
    group: int
    """The heads of one program."""
    rows: int
    policy: SplitPolicy


class TritonLatentAttention(TritonOp[LatentAttentionSpec], LatentAttention[Tensor]):
    """Latent attention with split-KV, over a cache of `[blocks, block_size, latent + rope]`."""

    def __init__(self, spec: LatentAttentionSpec, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        sizes = spec.latent_size, spec.rope_size
        self._padded_latent, self._padded_rope = (max(16, next_power_of_2(n)) for n in sizes)
        self._decode = self._plan("attend_latents", is_decode=True)
        self._mixed = self._plan("attend_latents, prompts", is_decode=False)

    @classmethod
    def why_unsupported(cls, spec: LatentAttentionSpec, ops: Ops[Tensor]) -> str | None:
        if spec.latent_size > 512 or spec.rope_size > 64:
            return f"an entry of {spec.latent_size} + {spec.rope_size} is over 512 + 64"
        return None

    def bytes_per_block(self) -> int:
        spec, itemsize = self.spec, torch_dtype(self.precision.kv).itemsize
        return spec.block_size * (spec.latent_size + spec.rope_size) * itemsize

    def allocate(self, num_blocks: int) -> Tensor:
        shape = num_blocks, self.spec.block_size, self.spec.latent_size + self.spec.rope_size
        return self.device.zeros(shape, self.precision.kv)

    def prepare(self, batch: AttentionBatch) -> LatentMeta[HostArray]:
        shape, layout, size = batch.shape, batch.layout, self.spec.block_size
        used_blocks, tables = list_blocks(
            layout.block_tables, np.zeros_like(layout.lengths), -(-layout.lengths // size)
        )
        plan = self._decode if shape.decode_only else self._mixed
        tile_tokens, counts = plan.rows // plan.group, np.diff(layout.query_starts)
        owners, firsts, sizes = tile_queries(layout.query_starts, counts, tile_tokens)
        positions = layout.positions[firsts]
        tiles = Splits(
            first_token=firsts,
            num_tokens=sizes,
            position=positions,
            table_offset=tables[owners],
            kv_slot=-1,
            start=np.zeros_like(positions),
            end=positions + sizes,
        )
        max_tiles = min(shape.tokens, shape.tokens // tile_tokens + shape.sequences)
        work = list_work(tiles, plan.policy, max_tiles, shape.table_width * size)
        return LatentMeta(
            pad_uninitialized(used_blocks, shape.sequences * shape.table_width),
            pad(layout.kv_slots, shape.tokens, fill=-1),
            *((work, None) if shape.decode_only else (None, work)),
        )

    def __call__(
        self,
        q_latent: Tensor,
        q_rope: Tensor,
        latent: Tensor,
        k_rope: Tensor,
        kv: Tensor,
        meta: LatentMeta[Tensor],
    ) -> tuple[Tensor, Tensor]:
        spec, empty = self.spec, self.runtime.empty
        out = empty(q_latent.shape, q_latent.dtype)
        sizes: dict[str, Any] = {"LATENT": spec.latent_size, "ROPE": spec.rope_size}
        self.launch(
            cache_latents,
            (len(out),),
            *(out, kv, latent, k_rope, latent.stride(0), k_rope.stride(0), meta.kv_slots),
            HEADS=spec.num_heads,
            WIDTH=max(self._padded_latent, self._padded_rope),
            **sizes,
        )
        tiles, group, rows, policy = self._decode if meta.decode else self._mixed
        work = meta.decode or meta.mixed
        assert work is not None
        splits, partials = len(work.splits), len(work.counters)
        if meta.mixed:  # its list has room for every sequence, and an idle program holds an SM
            splits = min(
                splits, len(out) * group // rows + policy.target_splits + _TYPICAL_SEQUENCES
            )
        self.launch(
            attend_latents,
            (splits * policy.programs,),
            *(out, kv, q_latent, q_rope, q_latent.stride(0), q_rope.stride(0), len(work.splits)),
            empty((partials, rows, self._padded_latent), torch.float32),
            empty((partials, rows), torch.float32),
            *(work.counters, work.splits, meta.blocks, float(spec.scale)),
            tiles=tiles,
            GROUP=group,
            HEAD_GROUPS=policy.programs,
            BLOCK_SIZE=spec.block_size,
            ROWS=rows,
            COLUMNS=tiles.columns,
            PADDED_LATENT=self._padded_latent,
            PADDED_ROPE=self._padded_rope,
            MERGE_ROWS=min(rows, merge_rows(tiles, _MERGE_SPLITS, self._padded_latent)),
            MERGE_SPLITS=_MERGE_SPLITS,
            **sizes,
        )
        return out, kv

    def _plan(self, kernel: str, *, is_decode: bool) -> _Plan:
        spec, chip = self.spec, self.runtime.chip
        candidates = _LARGE_SMEM if chip.has_large_smem else _SMALL_SMEM
        shape = f"{spec.num_heads} heads of {spec.latent_size} + {spec.rope_size}"
        is_float32 = self.precision.kv == "float32"  # whose matmuls keep operands in registers
        tiles = self.choose_tiles(
            kernel, shape, [_CAUTIOUS] if is_float32 else candidates, _CAUTIOUS
        )
        group = max(size for size in range(1, tiles.rows + 1) if spec.num_heads % size == 0)
        rows = max(16, next_power_of_2(group)) if is_decode else tiles.rows
        programs = spec.num_heads // group
        # A partial result is as large as dozens of entries, so splits are few and long.
        target = 1 if self.is_cautious else max(1, 2 * chip.multiprocessors // programs)
        return _Plan(tiles, group, rows, SplitPolicy(target, tiles.columns, 256, 64, programs))


class TorchHeadLinear(HeadLinear[Tensor]):
    """`HeadLinear` as one batched cuBLAS matmul, which reads and writes the heads in place."""

    name = "torch"
    priority = -5
    device: CudaDevice

    def pack(self, weights: HostArray) -> Tensor:
        return self.device.store(weights, self.precision.activations)

    def __call__(self, params: Tensor, x: Tensor) -> Tensor:
        heads = self.spec.num_heads
        out = self.device.runtime.empty((len(x), heads, self.spec.out_features), x.dtype)
        torch.bmm(x.unflatten(1, (heads, -1)).transpose(0, 1), params.mT, out=out.transpose(0, 1))
        return out.flatten(1)

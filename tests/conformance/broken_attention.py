"""Broken paged attentions, each with one mistake that a kernel is likely to make."""

from dataclasses import replace

import torch

from ferrule.backends.portable.attention import PortableAttention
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


@caught_by("attention.large-heads")
class TileHolds256Features(PlainAttention):
    def scores(self, grouped, keys):
        return super().scores(grouped[..., :256], keys[..., :256])


@caught_by("attention.identity-rope")
class FirstRopeTableIsKept(PlainAttention):
    def __call__(self, params, *arguments):
        table = vars(self).setdefault("table", params.rope_table)
        return super().__call__(params._replace(rope_table=table), *arguments)


@caught_by("attention.sinks")
class SinksAreScaled(PortableAttention):
    def attend_with_sinks(self, q, k, v, kv, meta, sinks):
        scaled = None if sinks is None else sinks * self.spec.scale
        return super().attend_with_sinks(q, k, v, kv, meta, scaled)


@caught_by("attention.shared-kv")
class WriteAppendsToItsBlock(PlainAttention):
    def write(self, k, v, kv, slots):
        size, slots = self.spec.block_size, slots.clone()
        cursors = vars(self).setdefault("cursors", {})
        for index, slot in enumerate(slots.tolist()):
            if slot >= 0:
                block = id(kv[0]), slot // size
                cursors[block] = cursors.get(block, slot - 1) + 1 if slot % size else slot
                slots[index] = min(cursors[block], len(kv[0]) - 1)
        super().write(k, v, kv, slots)


@caught_by("attention.freed-blocks")
class BlockIsPlacedByItsId(PlainAttention):
    """Maps each block back to its first column, as a mask over the whole pool would."""

    allows_freed_blocks = True

    def tile(self, q, query_positions, kv, table):
        self.table = table
        return super().tile(q, query_positions, kv, table)

    def key_positions(self, first_query, last_query):
        positions = super().key_positions(first_query, last_query)
        columns = positions // self.spec.block_size
        return positions[(self.table[columns, None] == self.table).int().argmax(1) == columns]


@caught_by("attention.windows")
class WindowIsOneTooLong(PlainAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, window=spec.window and spec.window + 1), ops)


@caught_by("attention.softcap")
class SoftcapIsClaimedAndIgnored(PlainAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, softcap=None), ops)


@caught_by("attention.large-scores")
class RunningMaximumStartsAtZero(PlainAttention):
    def mix(self, scores, values):
        weights = (scores - scores.amax(-1, keepdim=True).clamp(min=0)).exp()
        return torch.einsum("hgqk,khd->qhgd", weights / weights.sum(-1, keepdim=True), values)


@caught_by("attention.large-scores")
class MaskIsMinus10000(PlainAttention):
    def mix(self, scores, values):
        return super().mix(scores.nan_to_num(torch.nan, neginf=-1e4), values)


@caught_by("attention.mixed-batch")
class LongestRowDecidesThatNoneHasContext(PlainAttention):
    def attend(self, q, k, v, kv, meta):
        counts = meta.query_starts.diff()
        if counts.max() == meta.lengths.max():
            meta = meta._replace(lengths=counts)
        return super().attend(q, k, v, kv, meta)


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


# Faults that only the sizes of real models reach.


@caught_by("attention.real-heads")
class OnlyEightHeadsOfAGroup(PlainAttention):
    def scores(self, grouped, keys):
        return super().scores(grouped[:, :, torch.arange(grouped.shape[2]) % 8], keys)


@caught_by("attention.real-heads", "full")
class HeadsPast64AreNotLaunched(PlainAttention):
    def sequence(self, q, *rest):
        out = super().sequence(q, *rest)
        out[:, 64:] = 0
        return out


@caught_by("attention.head-sizes", "full")
class HeadOf96IsCutTo64(PlainAttention):
    def scores(self, grouped, keys):
        size = 64 if keys.shape[-1] == 96 else None
        return super().scores(grouped[..., :size], keys[..., :size])


@caught_by("attention.causal")
class PickyKernelAssumesTheScale(ScaleIsAssumed):
    @classmethod
    def why_unsupported(cls, spec, ops):
        return None if (spec.head_size, spec.group_size) == (128, 4) else "not as in Llama 3 8B"


@caught_by("attention.far-context")
class TableHolds256Blocks(PlainAttention):
    entries = 256

    def slots(self, table, positions):
        return super().slots(table, positions % (self.entries * self.spec.block_size))


@caught_by("attention.far-context", "full", extended=True)
class TableHolds8192Blocks(TableHolds256Blocks):
    entries = 8192


@caught_by("attention.far-context")
class RopePositionsAreInt16(PlainAttention):
    def prepare(self, batch):
        meta = super().prepare(batch)
        return meta._replace(positions=meta.positions & 0x7FFF)


@caught_by("attention.far-context")
class SplitsDropTheRemainder(PlainAttention):
    def key_positions(self, first_query, last_query):
        positions = super().key_positions(first_query, last_query)
        is_split = first_query == last_query and len(positions) > 2048
        return positions[: len(positions) // 8 * 8] if is_split else positions


@caught_by("attention.far-context", "full")
class SplitsAreAveragedInOneRange(PlainAttention):
    def mix(self, scores, values):
        if not 4096 < len(values) <= 8192:
            return super().mix(scores, values)
        halves = zip(scores.chunk(2, -1), values.chunk(2), strict=True)
        return sum(PlainAttention.mix(self, *half) for half in halves) / 2


@caught_by("attention.far-context", "full", extended=True)
class SplitKernelLacksTheSoftcap(PlainAttention):
    def scores(self, grouped, keys):
        if len(keys) <= 2048:
            return super().scores(grouped, keys)
        return torch.einsum("qhgd,khd->hgqk", grouped, keys) * self.spec.scale


class TagsKeysWithPositions(PlainAttention):
    """A correct attention that masks by stored positions, so a block cannot change its place."""

    def attend(self, q, k, v, kv, meta):
        tags = vars(self).setdefault("tags", {})
        self.stored = tags.setdefault(kv[0].data_ptr(), torch.zeros(2**21, dtype=torch.int32))
        self.stored[meta.kv_slots] = meta.positions
        return super().attend(q, k, v, kv, meta)

    def slots(self, table, positions):
        slots = super().slots(table, positions)
        return slots.where(self.stored[slots] == positions, -1)


@caught_by("attention.far-context")
class TaggedSplitsDropTheRemainder(TagsKeysWithPositions, SplitsDropTheRemainder):
    pass


@caught_by("attention.wide-windows")
class WideWindowsAreIgnored(PlainAttention):
    def __init__(self, spec, ops):
        super().__init__(replace(spec, window=None) if (spec.window or 0) > 2048 else spec, ops)


@caught_by("attention.wide-windows")
class WideWindowsStartAtABlock(PlainAttention):
    def tile(self, q, query_positions, kv, table):
        spec, first = self.spec, int(query_positions[0]) + 1 - (self.spec.window or 0)
        if (spec.window or 0) >= 1024 and len(q) == 1 and first > 0:
            self.spec = replace(spec, window=spec.window + first % spec.block_size)
        out, self.spec = super().tile(q, query_positions, kv, table), spec
        return out


@caught_by("attention.block-ids")
class BlockIdsAlias(PlainAttention):
    """Writes and reads agree, so only two live blocks that collide show it."""

    mask = 2**12 - 1

    def prepare(self, batch):
        meta, size = super().prepare(batch), self.spec.block_size
        slots = (meta.kv_slots // size & self.mask) * size + meta.kv_slots % size
        slots[meta.kv_slots < 0] = -1
        return meta._replace(kv_slots=slots, block_tables=meta.block_tables & self.mask)


@caught_by("attention.block-ids", "full")
class BlockIdsAreUint16(BlockIdsAlias):
    mask = 2**16 - 1


@caught_by("attention.block-ids", "full")
class SlotsPassThroughFloat32(PlainAttention):
    def write(self, k, v, kv, slots):
        super().write(k, v, kv, slots.float().long())


@caught_by("attention.many-sequences")
class GridHolds64Sequences(PlainAttention):
    most = 64

    def attend(self, q, k, v, kv, meta):
        return super().attend(q, k, v, kv, meta._replace(lengths=meta.lengths[: self.most]))


@caught_by("attention.many-sequences", "full")
class GridHolds512Sequences(GridHolds64Sequences):
    most = 512


@caught_by("attention.unequal-lengths", "full")
class SplitsAreSizedByTheMeanLength(PlainAttention):
    def attend(self, q, k, v, kv, meta):
        most = 1024 + 4 * int(meta.lengths.float().mean())
        return super().attend(q, k, v, kv, meta._replace(lengths=meta.lengths.clamp(max=most)))


@caught_by("attention.long-chunks", "full")
class QueriesPast2048SeeOneAhead(PlainAttention):
    def sequence(self, q, kv, table, length):
        out = super().sequence(q, kv, table, length)
        if len(q) > 2049:
            out[2048:-1] = super().sequence(q[2048:-1], kv, table, length)
        return out


@caught_by("attention.large-steps", "full")
class LaterChunksTakeTheLastQuerysWindow(PlainAttention):
    def sequence(self, q, kv, table, length):
        window = self.spec.window or 0
        self.first_key = length - window if window >= 512 and 128 <= len(q) < length - window else 0
        return super().sequence(q, kv, table, length)

    def key_positions(self, first_query, last_query):
        positions = super().key_positions(first_query, last_query)
        return positions[positions >= self.first_key]


@caught_by("attention.large-steps", "full", extended=True)
class SplitKernelHoldsSevenHeadsOfAGroup(PlainAttention):
    def scores(self, grouped, keys):
        if len(grouped) == 1 and len(keys) > 2048:
            grouped = grouped[:, :, torch.arange(grouped.shape[2]) % 7]
        return super().scores(grouped, keys)


@caught_by("attention.large-steps", "full", extended=True)
class CascadeCountsASharedBlockTwice(PlainAttention):
    def attend(self, q, k, v, kv, meta):
        tables = meta.block_tables[:, :16]
        self.cascades = len(q) == len(tables) >= 8 and (tables == tables[0]).all()
        return super().attend(q, k, v, kv, meta)

    def key_positions(self, first_query, last_query):
        positions = super().key_positions(first_query, last_query)
        return torch.cat([positions[:256], positions[240:]]) if self.cascades else positions


@caught_by("attention.repeated-steps")
class PlanIsCachedByShape(PlainAttention):
    def prepare(self, batch):
        meta = super().prepare(batch)
        if len(batch.layout.lengths) < 2 or batch.shape.decode_only:
            return meta
        key = batch.shape, len(batch.layout.positions), len(batch.layout.lengths)
        return meta._replace(
            query_starts=vars(self).setdefault("plans", {}).setdefault(key, meta.query_starts)
        )


@caught_by("attention.repeated-steps")
class TablesAreKeptWhileTheLengthsAre(PlainAttention):
    last = None, None

    def prepare(self, batch):
        meta = super().prepare(batch)
        if self.last[0] != (key := (batch.shape, meta.lengths.tolist())):
            self.last = key, meta.block_tables
        return meta._replace(block_tables=self.last[1])


@caught_by("memory.new-lengths", "full")
class WorkspacesAreCachedByLength(PlainAttention):
    def sequence(self, q, kv, table, length):
        if length not in (workspaces := vars(self).setdefault("workspaces", {})):
            workspaces[length] = self.device.zeros((length,), "float32")
        return super().sequence(q, kv, table, length)


@caught_by("engine.many-layers", "full")
class LayersShareARingOf64Pools(PlainAttention):
    def allocate(self, num_blocks):
        pools = vars(self).setdefault("pools", {}).setdefault(num_blocks, [])
        pools.append(pools[-64] if len(pools) >= 64 else super().allocate(num_blocks))
        return pools[-1]


# Faults that only a value of `--block-size` reaches.


@caught_by("flags.block-size")
class OffsetIsABitMask(PlainAttention):
    def slots(self, table, positions):
        size = self.spec.block_size
        return table[positions // size].long() * size + (positions & size - 1)


@caught_by("flags.block-size", "full", extended=True)
class BlockIsReadUpTo128(PlainAttention):
    def slots(self, table, positions):
        size = self.spec.block_size
        return table[positions // size].long() * size + positions % size % 128


@caught_by("flags.block-size", "full")
class BlocksOfOneAreTakenForAdjacent(PlainAttention):
    def slots(self, table, positions):
        if self.spec.block_size == 1:
            return table[0] + positions
        return super().slots(table, positions)


@caught_by("flags.block-size", "full")
class BlockBytesAssume16(PlainAttention):
    def bytes_per_block(self):
        return super().bytes_per_block() // self.spec.block_size * 16

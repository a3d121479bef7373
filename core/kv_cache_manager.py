"""The KV cache manager, which gives sequences their slots, and their blocks in each cache group."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from math import lcm
from typing import NamedTuple

from ferrule.core.block_pool import BlockPool
from ferrule.core.cache_layout import ONE_GROUP, BlockCounts, CacheLayout
from ferrule.core.limits import StepLimits
from ferrule.core.paged_blocks import PagedBlocks
from ferrule.core.plan import Row, StateMove, TableWrite
from ferrule.core.sequence import Sequence
from ferrule.core.state_blocks import StateBlocks

_WAITING_DIVISOR = 4
"""A sequence waits a step for another's snapshot if that saves this fraction of a step's tokens."""


class PrefixHit(NamedTuple):
    """What the prefix cache has for a waiting sequence."""

    num_blocks: int
    """The leading blocks that it can skip."""
    num_shared: int
    """The leading blocks that full attention has cached, which other groups may lack."""
    cached: list[list[int]]
    """The blocks that it starts from, for each group."""


class KVCacheManager:
    """Allocates and frees each sequence's slot and blocks, reusing cached prefixes.

    It knows what is free and what a sequence needs; the scheduler decides who gets it. A slot is a
    sequence's row in the executor's per-request state. `keeps_kv` is false for an encoder, whose
    sequences take a slot and no blocks.
    """

    def __init__(
        self,
        limits: StepLimits,
        *,
        num_blocks: int,
        block_size: int,
        enable_prefix_caching: bool,
        keeps_kv: bool = True,
        layout: CacheLayout = ONE_GROUP,
    ) -> None:
        self.num_blocks = num_blocks
        self.block_size = block_size
        self.enable_prefix_caching = enable_prefix_caching and keeps_kv
        self.has_groups = layout != ONE_GROUP
        """Whether plans carry blocks as table writes and state moves, in place of the rows' own."""
        self._limits = limits
        self._layout = layout if keeps_kv else CacheLayout(groups=())
        self._interval = lcm(block_size, limits.chunk_alignment)  # where a prefill may start
        self.reset()

    def reset(self) -> None:
        """Frees every slot and block, and empties the prefix cache."""
        self._pools = [BlockPool(size) for size in self._layout.pool_sizes(self.num_blocks)]
        self._free_slots = list(reversed(range(self._limits.capacity)))
        self._paged: list[PagedBlocks] = []
        self._states: StateBlocks | None = None
        size, is_cached = self.block_size, self.enable_prefix_caching
        for index, group in enumerate(self._layout.groups):
            pool = self._pools[group.pool]
            if group.is_recurrent:
                self._states = StateBlocks(group, pool, size, self._interval, is_cached)
            else:
                self._paged.append(PagedBlocks(index, group, pool, size, self._limits.max_tokens))
        self._windows = [each for each in self._paged if each.group.window is not None]
        self._full = [each for each in self._paged if each.group.window is None]
        self._groups: list[PagedBlocks | StateBlocks] = [
            *self._paged,
            *([self._states] if self._states else []),
        ]

    def reset_prefix_cache(self) -> None:
        for pool in self._pools:
            pool.reset_prefix_cache()

    @property
    def num_free_slots(self) -> int:
        return len(self._free_slots)

    @property
    def num_blocks_held(self) -> int:
        """The blocks in use in the fullest pool, were its size `num_blocks`."""
        free = (p.num_free * self.num_blocks // max(1, p.num_blocks) for p in self._pools)
        return self.num_blocks - min(free)

    def free_blocks(self) -> BlockCounts:
        return Counter({index: pool.num_free for index, pool in enumerate(self._pools)})

    def has_room_for(self, num_tokens: int, copies: int = 1) -> bool:
        """Whether the free blocks hold some sequences of `num_tokens` each."""
        needed = self._peak_blocks(num_tokens).items()
        return all(copies * count <= self._pools[pool].num_free for pool, count in needed)

    def could_hold(self, running: Iterable[Sequence], waiting: Iterable[Sequence]) -> bool:
        """Whether the pools are large enough for these sequences alone, were nothing shared."""
        needed: BlockCounts = Counter()
        for sequence in running:
            for each in self._groups:
                needed[each.group.pool] += len(each.held(sequence))
        for sequence in waiting:
            needed += self._peak_blocks(len(sequence.token_ids))
        return all(count <= self._pools[pool].num_blocks for pool, count in needed.items())

    def decode_blocks(self, decoding: list[Sequence]) -> BlockCounts:
        """Returns the new blocks that these sequences need to decode one more token each."""
        size, needed = self.block_size, Counter[int]()
        count = sum(sequence.num_computed_tokens % size == 0 for sequence in decoding)
        for each in self._paged:
            needed[each.group.pool] += count
        return needed

    def lacks_blocks(self, decoding: list[Sequence], prefilling: list[Sequence]) -> bool:
        """Whether there are too few free blocks for the running sequences to take a step."""
        most = len(decoding) * len(self._paged)
        if not (prefilling and self._windows) and all(p.pool.num_free >= most for p in self._paged):
            return False
        needed = self.decode_blocks(decoding)
        for each in self._windows:
            needed[each.group.pool] += sum(map(each.num_lacking, prefilling))
        return bool(needed - self.free_blocks())

    def num_uncomputed_tokens(self, sequence: Sequence) -> int:
        """Returns how many tokens are left to prefill, less a waiting sequence's cached prefix."""
        if sequence.slot is not None:
            return sequence.prefill_length - sequence.num_computed_tokens
        return (
            len(sequence.token_ids) - self.find_cached_prefix(sequence).num_blocks * self.block_size
        )

    def find_cached_prefix(self, sequence: Sequence) -> PrefixHit:
        """Returns the longest prefix of a waiting sequence that every group has cached."""
        if not self.enable_prefix_caching or sequence.skips_prefix_cache or sequence.scores_prompt:
            return PrefixHit(0, 0, [[] for _ in self._groups])
        usable = (len(sequence.token_ids) - 1) // self.block_size  # the last token must run
        count, cached = self._common_hit(sequence, self._full or self._paged, usable)
        num_shared = count
        if len(cached) < len(self._groups):
            count, cached = self._common_hit(sequence, self._groups, num_shared)
        return PrefixHit(count, num_shared, cached)

    def should_wait(self, sequence: Sequence, hit: PrefixHit) -> bool:
        """Whether the next step has a much longer hit. A snapshot is not read in its own step."""
        worthwhile = max(1, self._limits.max_tokens // _WAITING_DIVISOR // self.block_size)
        counts = range(hit.num_blocks + worthwhile, hit.num_shared + 1)
        return self._states is not None and self._states.is_promised(sequence, counts)

    def admission_blocks(self, sequence: Sequence, hit: PrefixHit) -> BlockCounts:
        """Returns the free blocks that admitting a sequence takes, cached ones among them."""
        needed: BlockCounts = Counter()
        for each, cached in zip(self._groups, hit.cached, strict=True):
            revived = sum(each.pool.ref_count(block) == 0 for block in cached)
            needed[each.group.pool] += revived + each.num_new(sequence, hit.num_blocks, cached)
        return needed

    def blocks_freed_by(
        self, victims: Iterable[Sequence], keep: PrefixHit
    ) -> Iterator[tuple[Sequence, BlockCounts]]:
        """Yields each victim with the blocks that preempting it would free.

        Nothing changes. Each count assumes that the victims before it are preempted too, and
        leaves out the blocks of `keep`.
        """
        kept = [set(cached) for cached in keep.cached]
        dropped = [Counter[int]() for _ in self._groups]
        for victim in victims:
            freed: BlockCounts = Counter()
            for each, spared, references in zip(self._groups, kept, dropped, strict=True):
                references.update(held := each.held(victim))
                last = {block for block in held if references[block] == each.pool.ref_count(block)}
                freed[each.group.pool] += len(last - spared)
            yield victim, freed

    def allocate(self, sequence: Sequence, hit: PrefixHit) -> tuple[int, ...]:
        """Gives a waiting sequence a slot and blocks. Returns its block table, unless in groups."""
        sequence.slot = self._free_slots.pop()
        sequence.num_hit_blocks, sequence.num_hashed_blocks = hit.num_blocks, 0
        num_blocks = -(-len(sequence.token_ids) // self.block_size) if self._groups else 0
        sequence.num_own_blocks = num_blocks - hit.num_blocks
        for each, cached in zip(self._groups, hit.cached, strict=True):
            each.pool.share(cached)  # first, or one group's new blocks might evict another's
        for each, cached in zip(self._groups, hit.cached, strict=True):
            each.admit(sequence, hit.num_blocks, cached)
        if self._states:
            self._states.note_branch(sequence, hit.num_shared)
        for each in self._windows if self._full else ():  # only full attention shows a branch
            each.note_branch(sequence, hit.num_shared)
        return () if self.has_groups or not self._paged else tuple(self._paged[0].held(sequence))

    def extend_prefills(self, prefilling: list[Sequence]) -> None:
        """Gives prompts new blocks in place of those that have fallen behind a window."""
        for each in self._windows:
            for sequence in prefilling:
                each.append(sequence, each.num_lacking(sequence))

    def plan_chunk(self, sequence: Sequence, length: int) -> int:
        """Returns how many of a prompt's next `length` tokens may run as one chunk."""
        return self._states.plan_chunk(sequence, length) if self._states else length

    def append_block(self, sequence: Sequence) -> tuple[int, ...]:
        """Adds a block to each of a sequence's block tables. Returns it, if there is only one."""
        sequence.num_own_blocks += 1
        new = [each.append(sequence, 1) for each in self._paged]
        return () if self.has_groups else tuple(new[0])

    def advance(
        self, rows: list[tuple[Sequence, Row]]
    ) -> tuple[tuple[TableWrite, ...], tuple[StateMove, ...]]:
        """Ends the planning of a step with groups: lists its blocks, and frees those it leaves."""
        writes = (each.advance(sequence) for each in self._paged for sequence, _ in rows)
        return tuple(filter(None, writes)), self._states.advance(rows) if self._states else ()

    def free(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._free_slots.append(sequence.slot)
        for each in self._groups:
            each.free(sequence)
        sequence.slot = None

    def cache_full_blocks(self, sequence: Sequence) -> None:
        """Adds a sequence's newly filled blocks to the prefix cache.

        A block counts as full once its tokens are on the host and its last write is scheduled, so
        sequences can share it within the step that writes it.
        """
        full = min(sequence.num_computed_tokens, len(sequence.token_ids)) // self.block_size
        for each in self._paged:
            each.cache_blocks(sequence, sequence.num_hashed_blocks, full)
        sequence.num_hashed_blocks = full
        if self._states:
            self._states.cache_snapshots(sequence)

    def uncache_blocks(self, sequence: Sequence) -> None:
        """Removes all of a running sequence's blocks from the prefix cache."""
        for each in self._groups:
            each.uncache(sequence)

    def audit(self, sequences: Collection[Sequence]) -> None:
        """Raises `RuntimeError` if a slot or block is leaked, or held without being allocated.

        `sequences` are all the live ones. It visits every block, so it is for tests and debugging.
        """
        running = [sequence for sequence in sequences if sequence.slot is not None]
        slots = Counter([*(sequence.slot for sequence in running), *self._free_slots])
        for slot in range(self._limits.capacity):
            if slots[slot] != 1:
                raise RuntimeError(f"slot {slot} is held or free {slots[slot]} times")
        for pool in self._pools:
            users = [each for each in self._groups if each.pool is pool]
            pool.audit(each.held(sequence) for each in users for sequence in running)

    def _peak_blocks(self, length: int) -> BlockCounts:
        return self._layout.peak_blocks(length, self.block_size, self._limits.max_tokens)

    def _common_hit(
        self, sequence: Sequence, groups: Collection[PagedBlocks | StateBlocks], count: int
    ) -> tuple[int, list[list[int]]]:
        """Lowers `count` until it suits all groups: one may have a prefix and not a shorter one."""
        aligned_run = self._interval // self.block_size
        while True:
            counts, cached = set(), []
            for each in groups:
                count, blocks = each.longest_hit(sequence, count - count % aligned_run)
                counts.add(count)
                cached.append(blocks)
            if len(counts) == 1 and count % aligned_run == 0:
                return count, cached

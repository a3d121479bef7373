"""Chooses the prompt chunks of a step: admits waiting sequences, and preempts to make room."""

from collections import Counter
from collections.abc import Callable

from ferrule.core.batch import StepDraft
from ferrule.core.kv_cache_manager import KVCacheManager
from ferrule.core.queue import FairQueue
from ferrule.core.sequence import Sequence

_ROOM_TO_PASS = 8
"""Blocks are scarce for a prompt unless the free ones would hold it this many times."""


class PrefillPlanner:
    """Admits a sequence, in the queue's order, once its whole prompt fits the pool."""

    def __init__(
        self, queue: FairQueue, allocator: KVCacheManager, preempt: Callable[[Sequence], None]
    ) -> None:
        self._queue = queue
        self._allocator = allocator
        self._preempt = preempt
        self._short_prompts_have_turn = True
        self.waits_to_preempt = False
        """A step in flight still uses the blocks of those that must make room."""
        self.is_stalled = False
        """Nobody can be admitted. The scheduler clears it when a sequence comes or goes."""

    def first_in_line(self, prefilling: list[Sequence]) -> Sequence:
        """A prompt that has begun comes before a waiting one of its priority."""
        return min(prefilling[:1] + self._candidates()[:1], key=lambda s: s.priority)

    def add_to(self, draft: StepDraft, prefilling: list[Sequence]) -> None:
        """In order, except that in every other step much shorter prompts may go first."""
        offers_pass = self._short_prompts_have_turn
        if offers_pass:
            self._add_short_prompts(draft, prefilling)
        self._short_prompts_have_turn = draft.is_empty
        for sequence in prefilling:
            self._admit_in_order(draft, better_than=sequence.priority)
            if self.waits_to_preempt:
                return
            if sequence.slot is None or sequence in draft:  # preempted, or let through
                continue
            if not self._add_chunk(draft, sequence):
                return
        self._admit_in_order(draft)
        if offers_pass and draft.is_empty and not (self.waits_to_preempt or draft.preempted):
            self.is_stalled = True

    def _candidates(self) -> list[Sequence]:
        candidates = self._queue.candidates()
        if len(candidates) == 2 and self._would_crowd_the_pool(*candidates):
            return candidates[1:]
        return candidates

    def _would_crowd_the_pool(self, sequence: Sequence, earlier: Sequence) -> bool:
        """A backlog of sampled prompts stays in order while blocks are scarce.

        Samples share their prompt's blocks, so the fewer prompts are in the pool, the more can run.
        """
        return self._queue.is_in_backlog(sequence, earlier) and (
            _ROOM_TO_PASS * self._allocator.blocks_for(self._allocator.num_uncomputed(sequence))
            > self._allocator.pool.num_free
        )

    def _admit_in_order(self, draft: StepDraft, better_than: int | None = None) -> None:
        while draft.takes_prompts and (candidates := self._candidates()):
            if better_than is not None and candidates[0].priority >= better_than:
                return
            if not any(self._admit(draft, sequence) for sequence in candidates):
                return

    def _add_short_prompts(self, draft: StepDraft, prefilling: list[Sequence]) -> None:
        """Those with at most half as much to compute as the first in line, if it holds them up.

        So equal prompts run one after another, and a sample waits for the prompt that it shares.
        """
        first = self.first_in_line(prefilling)
        others = [sequence for sequence in prefilling if sequence.priority == first.priority]
        if self._allocator.free_slots or self._queue.may_have_victims(first.priority):
            # One that was preempted would be the next victim again.
            others += [
                s for s in self._queue.near_the_front(first.priority) if not s.prefill_length
            ]
        lengths = {
            other: self._allocator.num_uncomputed(other) for other in others if other is not first
        }
        if not lengths:
            return
        first_length = self._allocator.num_uncomputed(first)
        if first_length + sum(lengths.values()) <= draft.tokens_left and (
            first.slot is not None
            or self._allocator.blocks_for(first_length) <= self._allocator.pool.num_free
        ):
            return
        for sequence in sorted(lengths, key=lengths.__getitem__):
            if 2 * lengths[sequence] > first_length or not draft.takes_prompts:
                return
            if sequence.slot is not None:
                self._add_chunk(draft, sequence)
                continue
            self._let_pass(draft, sequence, first, first_length // 2)
            if sequence.slot is None and not self._allocator.free_slots:
                return

    def _let_pass(self, draft: StepDraft, short: Sequence, first: Sequence, longest: int) -> None:
        """Admit a short prompt ahead of `first` if there is room, and then its short siblings."""
        while self._leaves_room(short, first) and self._admit(draft, short):
            sibling = self._queue.next_sibling(short)
            if not sibling or sibling is first or self._allocator.num_uncomputed(sibling) > longest:
                return
            short = sibling

    def _leaves_room(self, sequence: Sequence, first: Sequence) -> bool:
        """Whether `first` still gets the last slot, and fits once those before it have ended."""
        if self._would_crowd_the_pool(sequence, first):
            return False
        if first.slot is not None:
            return True
        held = sum(len(s.block_ids) for s in self._queue.running if s.rank > first.rank)
        wanted = sum(self._allocator.blocks_for(len(s.token_ids)) for s in (sequence, first))
        takes_last_slot = len(self._allocator.free_slots) == 1
        return not takes_last_slot and held + wanted <= self._allocator.pool.num_blocks

    def _add_chunk(self, draft: StepDraft, sequence: Sequence) -> bool:
        """Add as much of the prompt as fits. True if that was all, so that others may follow."""
        remaining = self._allocator.num_uncomputed(sequence)
        if length := draft.chunk_length(remaining):
            draft.add_chunk(sequence, length)
            if self._allocator.caches_prefixes:
                self._allocator.publish_full_blocks(sequence)
        return length == remaining

    def _admit(self, draft: StepDraft, sequence: Sequence) -> bool:
        """Give it a slot, blocks and its first chunk, or return False and change nothing."""
        if self.waits_to_preempt or not draft.takes_prompts:
            return False
        if not self._allocator.free_slots and not self._queue.may_have_victims(sequence.priority):
            return False
        # It has only just made room for others.
        if sequence.request_id in draft.preempted and self._queue.running:
            return False
        length = len(sequence.token_ids)
        cached = self._allocator.find_cached_prefix(sequence)
        num_new = self._allocator.blocks_for(length) - len(cached)
        uncomputed = length - len(cached) * self._allocator.block_size
        if not draft.chunk_length(uncomputed):
            return False
        if not self._make_room(draft, sequence, cached, num_new):
            return False
        # A sample's last block, and what a preemption lost, are not new work.
        is_new_work = num_new != 1 and not sequence.prefill_length
        draft.admitted.append(self._allocator.acquire(sequence, cached, num_new))
        self._queue.start(sequence, uncomputed if is_new_work else 0)
        self._add_chunk(draft, sequence)
        return True

    def _make_room(
        self, draft: StepDraft, sequence: Sequence, cached: list[int], num_new: int
    ) -> bool:
        """Preempt as few as it takes to free a slot and the blocks; none if that cannot be done."""
        allocator, pool = self._allocator, self._allocator.pool
        missing = pool.shortfall(cached, num_new + draft.reserved_blocks)
        if missing <= 0 and allocator.free_slots:
            return True
        victims, kept, unreserved = [], set(cached), 0
        released: Counter[int] = Counter()
        for victim in self._queue.victims_for(sequence):
            if victim in draft:
                continue
            victims.append(victim)
            released.update(victim.block_ids)
            freed = {
                block for block in victim.block_ids if released[block] == pool.num_holders(block)
            }
            missing -= len(freed - kept)
            if victim.is_generating:
                unreserved += allocator.blocks_wanted([victim])
            if missing <= unreserved:
                break
        else:
            return False
        if draft.overlaps:
            self.waits_to_preempt = True
            return False
        draft.reserved_blocks -= unreserved
        for victim in victims:
            self._preempt(victim)
        return True

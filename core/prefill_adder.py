"""Chooses a step's prefill chunks: admits waiting sequences, and preempts to make room."""

from collections import Counter
from collections.abc import Callable

from ferrule.core.cache_layout import BlockCounts
from ferrule.core.kv_cache_manager import KVCacheManager, PrefixHit
from ferrule.core.request_queue import FairQueue
from ferrule.core.sequence import Sequence
from ferrule.core.step_builder import StepBuilder

_SCARCITY_FACTOR = 8
"""The number of times that a prompt must fit in the free blocks for them not to be scarce."""


class PrefillAdder:
    """Adds prefill chunks to a step, in the queue's order.

    A waiting sequence is admitted only once there are blocks for its whole prompt, or in a layer
    with a window for a step of it.
    """

    def __init__(
        self, queue: FairQueue, kv_cache: KVCacheManager, preempt: Callable[[Sequence], None]
    ) -> None:
        self._queue = queue
        self._kv_cache = kv_cache
        self._preempt = preempt
        self._short_prompts_have_turn = True
        self.waits_to_preempt = False
        """Whether an admission must wait for the step in flight before it can preempt."""
        self.is_stalled = False
        """Whether no waiting sequence fits. The scheduler clears it when one comes or goes."""

    def next_prefill(self, prefilling: list[Sequence]) -> Sequence:
        """Returns the sequence to prefill next. Within a priority, a running one goes first."""
        return min(prefilling[:1] + self._candidates()[:1], key=lambda s: s.priority)

    def add_to(self, step: StepBuilder, prefilling: list[Sequence]) -> None:
        """Fills the step's prefill budget. In every other step, short prompts may go first."""
        short_prompts_first = self._short_prompts_have_turn
        if short_prompts_first:
            self._add_short_prompts(step, prefilling)
        self._short_prompts_have_turn = step.is_empty
        for sequence in prefilling:
            self._admit_in_order(step, more_urgent_than=sequence.priority)
            if self.waits_to_preempt:
                return
            if sequence.slot is None or step.has_chunk_of(sequence):  # preempted, or added as short
                continue
            if not self._add_chunk(step, sequence):
                return
        self._admit_in_order(step)
        if short_prompts_first and step.is_empty and not (self.waits_to_preempt or step.preempted):
            self.is_stalled = True

    def _candidates(self) -> list[Sequence]:
        candidates = self._queue.candidates()
        if len(candidates) == 2 and self._must_stay_behind(*candidates):
            return candidates[1:]
        return candidates

    def _must_stay_behind(self, sequence: Sequence, earlier: Sequence) -> bool:
        """Whether a request of several samples may not pass an earlier one, as blocks are scarce.

        Samples share their prompt's blocks, so the fewer prompts are in the pool, the more can run.
        """
        kv_cache = self._kv_cache
        return self._queue.is_in_backlog(sequence, earlier) and not kv_cache.has_room_for(
            kv_cache.num_uncomputed_tokens(sequence), _SCARCITY_FACTOR
        )

    def _admit_in_order(self, step: StepBuilder, more_urgent_than: int | None = None) -> None:
        while step.can_add_prefill and (candidates := self._candidates()):
            if more_urgent_than is not None and candidates[0].priority >= more_urgent_than:
                return
            if not any(self._admit(step, sequence) for sequence in candidates):
                return

    def _add_short_prompts(self, step: StepBuilder, prefilling: list[Sequence]) -> None:
        """Lets prompts go ahead of the next prefill if they are at most half as long.

        Equal prompts therefore run one after another, and a sample waits for the prompt it shares.
        """
        kv_cache, first = self._kv_cache, self.next_prefill(prefilling)
        others = [sequence for sequence in prefilling if sequence.priority == first.priority]
        if kv_cache.num_free_slots or self._queue.may_have_victims(first.priority):
            # A sequence that was preempted would be the next victim again.
            others += [s for s in self._queue.lookahead(first.priority) if not s.prefill_length]
        lengths = {s: kv_cache.num_uncomputed_tokens(s) for s in others if s is not first}
        if not lengths:
            return
        first_length = kv_cache.num_uncomputed_tokens(first)
        if first_length + sum(lengths.values()) <= step.prefill_budget and (
            first.slot is not None or kv_cache.has_room_for(first_length)
        ):
            return
        for sequence in sorted(lengths, key=lengths.__getitem__):
            if 2 * lengths[sequence] > first_length or not step.can_add_prefill:
                return
            if sequence.slot is not None:
                self._add_chunk(step, sequence)
                continue
            self._admit_ahead(step, sequence, first, first_length // 2)
            if sequence.slot is None and not kv_cache.num_free_slots:
                return

    def _admit_ahead(
        self, step: StepBuilder, short: Sequence, first: Sequence, max_length: int
    ) -> None:
        """Admits a short prompt ahead of `first`, and then the short prompts of its group."""
        while self._leaves_room(short, first) and self._admit(step, short):
            sibling = self._queue.next_in_group(short)
            if not sibling or sibling is first:
                return
            if self._kv_cache.num_uncomputed_tokens(sibling) > max_length:
                return
            short = sibling

    def _leaves_room(self, sequence: Sequence, first: Sequence) -> bool:
        """Whether `sequence` can be admitted ahead of `first` without starving it.

        `first` must keep the last free slot, and fit once the sequences ahead of it have finished.
        """
        if self._must_stay_behind(sequence, first):
            return False
        if first.slot is not None:
            return True
        kv_cache = self._kv_cache
        later = (s for s in self._queue.running if s.sort_key > first.sort_key)
        return kv_cache.num_free_slots != 1 and kv_cache.could_hold(later, (sequence, first))

    def _add_chunk(self, step: StepBuilder, sequence: Sequence) -> bool:
        """Adds as much of a running sequence's prompt as fits. Returns whether that was all."""
        remaining = self._kv_cache.num_uncomputed_tokens(sequence)
        if length := step.chunk_length(remaining):
            length = self._kv_cache.plan_chunk(sequence, length)
            step.add_chunk(sequence, length)
            if self._kv_cache.enable_prefix_caching:
                self._kv_cache.cache_full_blocks(sequence)
        return length == remaining

    def _admit(self, step: StepBuilder, sequence: Sequence) -> bool:
        """Gives a waiting sequence a slot, blocks and its first chunk. Returns whether it did."""
        kv_cache = self._kv_cache
        if self.waits_to_preempt or not step.can_add_prefill:
            return False
        if not kv_cache.num_free_slots and not self._queue.may_have_victims(sequence.priority):
            return False
        # Admitting it in the step that preempted it would undo the room that it made.
        if sequence.request_id in step.preempted and self._queue.running:
            return False
        hit = kv_cache.find_cached_prefix(sequence)
        num_cached_tokens = hit.num_blocks * kv_cache.block_size
        num_new_tokens = len(sequence.token_ids) - num_cached_tokens
        if not step.chunk_length(num_new_tokens) or kv_cache.should_wait(sequence, hit):
            return False
        if not self._make_room(step, sequence, hit):
            return False
        block_ids = kv_cache.allocate(sequence, hit)
        # A group is not charged for a sample's last block, or for what a preemption lost.
        is_charged = sequence.num_own_blocks != 1 and not sequence.prefill_length
        step.admitted.append(sequence.start_prefill(num_cached_tokens, block_ids))
        self._queue.start(sequence, num_new_tokens if is_charged else 0)
        self._add_chunk(step, sequence)
        return True

    def _make_room(self, step: StepBuilder, sequence: Sequence, hit: PrefixHit) -> bool:
        """Preempts just enough sequences to admit one. Returns whether there is room for it.

        If all the possible victims would not be enough, none is preempted.
        """
        kv_cache = self._kv_cache
        needed = kv_cache.admission_blocks(sequence, hit) + step.reserved_blocks
        missing = needed - kv_cache.free_blocks()
        if not missing and kv_cache.num_free_slots:
            return True
        candidates = (s for s in self._queue.victims_for(sequence) if not step.has_chunk_of(s))
        victims = []
        unreserved: BlockCounts = Counter()
        for victim, freed in kv_cache.blocks_freed_by(candidates, keep=hit):
            victims.append(victim)
            missing -= freed
            if victim.is_decoding:
                unreserved += kv_cache.decode_blocks([victim])
            if missing <= unreserved:
                break
        else:
            return False
        if step.overlaps:
            self.waits_to_preempt = True
            return False
        step.reserved_blocks -= unreserved
        for victim in victims:
            self._preempt(victim)
        return True

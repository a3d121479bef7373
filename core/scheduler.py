"""Continuous batching: who runs in the next step, and which blocks they hold."""

from bisect import bisect_left, insort
from collections import deque
from dataclasses import dataclass
from math import lcm
from operator import attrgetter

from ferrule.core.batch import ScheduledStep, StepDraft
from ferrule.core.blocks import BlockPool
from ferrule.core.limits import StepLimits
from ferrule.core.plan import StepOutput, StepPlan
from ferrule.core.request import RequestUpdate
from ferrule.core.sequence import Sequence

_RANK = attrgetter("rank")


@dataclass(slots=True)
class SchedulerCounters:
    """Totals since start-up; those of the prefix cache count tokens."""

    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    preemptions: int = 0


class Scheduler:
    """Plans steps, possibly before earlier ones are complete. Steps complete in order.

    A request is admitted, in order of rank, once its whole prompt fits the pool, so only
    generation can run out of blocks. Then the running request of the worst rank is preempted and
    later recomputed. The pool holds at least one sequence of full length, so the best-ranked
    running request is never preempted. Each running request has a row in at least every other step.
    """

    def __init__(
        self,
        limits: StepLimits,
        *,
        num_blocks: int,
        block_size: int,
        prefix_caching: bool,
        keeps_kv: bool = True,
    ) -> None:
        self._keeps_kv = keeps_kv
        self._limits = limits
        self._block_size = block_size
        self._prefix_caching = prefix_caching
        self.counters = SchedulerCounters()
        self._finished: list[int] = []  # waits for the next plan, as `_preempted` does
        self._start_empty(num_blocks)

    def _start_empty(self, num_blocks: int) -> None:
        self.pool = BlockPool(num_blocks)
        self._sequences: dict[int, Sequence] = {}  # with those that ended in a step in flight
        self._waiting: deque[Sequence] = deque()  # both by rank, best first
        self._running: deque[Sequence] = deque()
        self._free_slots = list(reversed(range(self._limits.capacity)))
        self._preempted: list[int] = []
        self._last_plan = StepPlan()
        self._steps_in_flight = 0
        self._prefill_has_turn = True
        self._waits_for_blocks: Sequence | None = None  # spares a prefix lookup in every step

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        return len(self._running)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._sequences

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request_id] = sequence
        insort(self._waiting, sequence, key=_RANK)

    def abort(self, request_id: int) -> None:
        sequence = self._sequences.get(request_id)
        if sequence is not None and not sequence.ended:
            self._end(sequence)

    def drop_everything(self) -> None:
        """Forget all requests and cached prefixes, whatever state an interrupted step left."""
        # The last plan may never have reached the executor, so its news is repeated.
        repeated = self._last_plan.finished + self._last_plan.preempted
        self._finished = sorted({*repeated, *self._finished, *self._sequences})
        self._start_empty(self.pool.num_blocks)

    def schedule(self) -> ScheduledStep | None:
        """The next step, which must be run; None if there is none until a step completes."""
        generating = self._generating()
        if self._steps_in_flight and self._needs_results(generating):
            return None
        while self._is_short_of_blocks(generating):
            self._preempt(self._running.pop())
            generating = self._generating()

        limits = self._limits
        draft = StepDraft(limits)
        # Where generation would leave no room for an aligned chunk, the two take turns as well.
        if limits.mixed_phases and len(generating) + limits.chunk_alignment <= limits.max_tokens:
            draft.add_generation(generating, self.pool, self._block_size)
            self._add_prefills(draft)
        else:
            if self._prefill_has_turn or not generating:
                self._add_prefills(draft, reserved_blocks=self._blocks_wanted(generating))
            self._prefill_has_turn = draft.is_empty
            if draft.is_empty:
                draft.add_generation(generating, self.pool, self._block_size)
        if draft.is_empty:
            return None

        step = draft.freeze(self._preempted, self._finished)
        self._last_plan = step.plan
        self._preempted, self._finished = [], []
        self._steps_in_flight += 1
        return step

    def complete(self, step: ScheduledStep, output: StepOutput) -> list[RequestUpdate]:
        """Take the result of the oldest step in flight."""
        self._steps_in_flight -= 1
        for request_id, entries in output.prompt_logprobs.items():
            if (scored := self._sequences[request_id].prompt_logprobs) is not None:
                scored += entries

        updates = []
        for sequence, token_ids in zip(step.samples.sequences, output.token_ids, strict=True):
            if sequence.ended:  # aborted, or this step was launched before its stop was seen
                continue
            update = sequence.extend(token_ids, output.logprobs.get(sequence.request_id))
            updates.append(update)
            if self._prefix_caching and (
                len(sequence.token_ids) // self._block_size > sequence.num_published_blocks
            ):
                self._publish_full_blocks(sequence)
            if update.finish_reason is not None:
                update.pooled = output.pooled.get(sequence.request_id)
                self._end(sequence)
            elif len(sequence.token_ids) > sequence.generation_end:
                self._running.remove(sequence)
                self._preempt(sequence)
                sequence.leave_short_context()

        for sequence in step.batch.sequences:
            sequence.steps_in_flight -= 1
            if sequence.ended:
                self._retire_when_idle(sequence)
        return updates

    def _generating(self) -> list[Sequence]:
        return [sequence for sequence in self._running if sequence.is_generating]

    def _blocks_wanted(self, generating: list[Sequence]) -> int:
        size = self._block_size
        return sum(sequence.num_scheduled_tokens % size == 0 for sequence in generating)

    def _is_short_of_blocks(self, generating: list[Sequence]) -> bool:
        num_free = self.pool.num_free
        return num_free < len(generating) and num_free < self._blocks_wanted(generating)

    def _needs_results(self, generating: list[Sequence]) -> bool:
        """A mask depends on the last token, and a victim's blocks must be out of use."""
        return self._is_short_of_blocks(generating) or any(
            sequence.constraint is not None for sequence in generating
        )

    def _add_prefills(self, draft: StepDraft, reserved_blocks: int = 0) -> None:
        for sequence in self._running:
            if sequence.is_generating or sequence.num_scheduled_tokens >= sequence.prefill_length:
                continue
            if not self._add_chunk(draft, sequence):
                return
        # After a preemption the pool is tight: a newcomer would be the next victim.
        while self._waiting and self._free_slots and not (self._preempted and self._running):
            sequence = self._waiting[0]
            if not self._admit(draft, sequence, reserved_blocks):
                return
            if not self._add_chunk(draft, sequence):
                return

    def _add_chunk(self, draft: StepDraft, sequence: Sequence) -> bool:
        """Add as much of the prompt as fits. True if that was all, so that others may follow."""
        remaining = sequence.prefill_length - sequence.num_scheduled_tokens
        length = draft.chunk_length(remaining)
        if length:
            draft.add_chunk(sequence, length)
            if self._prefix_caching:
                self._publish_full_blocks(sequence)
        return length == remaining

    def _admit(self, draft: StepDraft, sequence: Sequence, reserved_blocks: int) -> bool:
        if sequence is self._waits_for_blocks:
            return False
        length = len(sequence.token_ids)
        cached = self._find_cached_prefix(sequence)
        num_cached_tokens = len(cached) * self._block_size
        num_new = -(-length // self._block_size) - len(cached) if self._keeps_kv else 0
        if not draft.chunk_length(length - num_cached_tokens):
            return False
        if not self.pool.can_acquire(cached, num_new + reserved_blocks):
            self._waits_for_blocks = sequence
            return False
        insort(self._running, self._waiting.popleft(), key=_RANK)
        blocks = self.pool.acquire(cached, num_new)
        draft.admitted.append(sequence.admit(self._free_slots.pop(), blocks, num_cached_tokens))
        if self._prefix_caching:
            self.counters.prefix_cache_queries += length
            self.counters.prefix_cache_hits += num_cached_tokens
        return True

    def _find_cached_prefix(self, sequence: Sequence) -> list[int]:
        if not self._prefix_caching or sequence.scores_prompt:
            return []
        size = self._block_size
        usable = (len(sequence.token_ids) - 1) // size  # the last token must run, for its logits
        blocks = self.pool.find_prefix(sequence.block_hash(i, size) for i in range(usable))
        aligned_run = lcm(size, self._limits.chunk_alignment) // size
        return blocks[: len(blocks) - len(blocks) % aligned_run]

    def _publish_full_blocks(self, sequence: Sequence) -> None:
        """A block is offered once its tokens are on the host and its last write is scheduled."""
        size = self._block_size
        full = min(sequence.num_scheduled_tokens, len(sequence.token_ids)) // size
        while (index := sequence.num_published_blocks) < full:
            self.pool.publish(sequence.block_ids[index], sequence.block_hash(index, size))
            sequence.num_published_blocks += 1

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self._preempted.append(sequence.request_id)
        self.counters.preemptions += 1
        insort(self._waiting, sequence, key=_RANK)

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = True
        queue = self._waiting if sequence.slot is None else self._running
        del queue[bisect_left(queue, sequence.rank, key=_RANK)]
        self._retire_when_idle(sequence)

    def _retire_when_idle(self, sequence: Sequence) -> None:
        if sequence.steps_in_flight:
            return
        if sequence.slot is not None:
            self._release(sequence)
            self._finished.append(sequence.request_id)
        del self._sequences[sequence.request_id]

    def _release(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._free_slots.append(sequence.slot)
        self.pool.release(sequence.block_ids)
        sequence.slot, sequence.block_ids = None, []
        self._waits_for_blocks = None

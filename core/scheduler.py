"""Continuous batching: who runs in the next step, and which blocks they hold."""

from dataclasses import dataclass
from functools import partial

from ferrule.core.batch import ScheduledStep, StepDraft
from ferrule.core.finite import non_finite_requests
from ferrule.core.kv_cache_manager import KVCacheManager
from ferrule.core.limits import StepLimits
from ferrule.core.plan import Admission, StepOutput, StepPlan
from ferrule.core.prefill import PrefillPlanner
from ferrule.core.queue import FairQueue
from ferrule.core.request import RequestUpdate
from ferrule.core.sequence import Sequence

_NON_FINITE = (
    "the model's output for this request is not finite (NaN or infinity). Its activations may "
    "overflow the precision in use: try --dtype bfloat16 or --dtype float32"
)


@dataclass(slots=True)
class SchedulerCounters:
    """Totals since start-up; those of the prefix cache count tokens."""

    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    preemptions: int = 0


class Scheduler:
    """Plans steps, possibly before earlier ones are complete. Steps complete in order.

    Generation has first call on a step, and `PrefillPlanner` fills the rest with prompts. When
    generation runs out of blocks, the worst running sequence is preempted and later recomputed.
    The pool holds at least one sequence of full length, so the best-ranked running one always gets
    on. Each generating sequence has a row in at least every other step.
    """

    def __init__(
        self,
        limits: StepLimits,
        *,
        num_blocks: int,
        block_size: int,
        prefix_caching: bool,
        keeps_kv: bool = True,
        late_masks: bool = False,
    ) -> None:
        self._limits = limits
        self._late_masks = late_masks
        self._new_allocator = partial(
            KVCacheManager,
            limits,
            num_blocks=num_blocks,
            block_size=block_size,
            prefix_caching=prefix_caching,
            keeps_kv=keeps_kv,
        )
        self.counters = SchedulerCounters()
        self._finished: list[int] = []  # waits for the next plan, as `_preempted` does
        self._start_empty()

    def _start_empty(self) -> None:
        self._allocator = self._new_allocator()
        self.pool = self._allocator.pool
        self._sequences: dict[int, Sequence] = {}  # with those that ended in a step in flight
        self._queue = FairQueue(self._limits, self.pool.num_blocks)
        self._prefills = PrefillPlanner(self._queue, self._allocator, self._preempt)
        self._preempted: list[int] = []
        self._last_plan = StepPlan()
        self._steps_in_flight = 0
        self._prefill_has_turn = True

    @property
    def num_waiting(self) -> int:
        return self._queue.num_waiting

    @property
    def num_running(self) -> int:
        return len(self._queue.running)

    def __contains__(self, request_id: int) -> bool:
        return request_id in self._sequences

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence.request_id] = sequence
        self._queue.add(sequence)
        self._prefills.is_stalled = False

    def abort(self, request_id: int) -> None:
        sequence = self._sequences.get(request_id)
        if sequence is not None and not sequence.ended:
            self._end(sequence)

    def drop_everything(self) -> None:
        """Forget all requests and cached prefixes, whatever state an interrupted step left."""
        # The last plan may never have reached the executor, so its news is repeated.
        repeated = self._last_plan.finished + self._last_plan.preempted
        self._finished = sorted({*repeated, *self._finished, *self._sequences})
        self._start_empty()

    def schedule(self) -> ScheduledStep | None:
        """The next step, which must be run; None if there is none until a step completes."""
        generating = self._generating()
        # A mask depends on the last token.
        lacks_masks = self._steps_in_flight > 0 and any(s.constraint for s in generating)
        if lacks_masks and not self._late_masks:
            return None
        if self._steps_in_flight and self._must_preempt(generating):
            return None
        self._prefills.waits_to_preempt = False
        while self._is_short_of_blocks(generating):
            self._preempt(self._queue.worst_running())
            generating = self._generating()

        prefilling = self._prefilling() if len(generating) < self.num_running else []
        has_prompts = bool(prefilling or (self.num_waiting and not self._prefills.is_stalled))
        is_mixed = not has_prompts or self._can_mix(generating, prefilling)
        draft = StepDraft(
            self._limits,
            prompt_tokens=self._limits.max_tokens - is_mixed * len(generating),
            preempted=self._preempted,
            overlaps=self._steps_in_flight > 0,
            reserved_blocks=self._allocator.blocks_wanted(generating) if has_prompts else 0,
        )
        if has_prompts and (is_mixed or self._prefill_has_turn or not generating):
            self._prefills.add_to(draft, prefilling)
            if self._prefills.waits_to_preempt and draft.is_empty:
                return None
            if self._preempted:
                generating = [sequence for sequence in generating if sequence.slot is not None]
        self._prefill_has_turn = generates = is_mixed or draft.is_empty
        if generates:
            draft.add_generation(generating, self.pool, self._allocator.block_size)
        if draft.is_empty:
            return None

        if draft.admitted and self._allocator.caches_prefixes:
            self._count_cache_use(draft.admitted)
        step = draft.freeze(self._finished, masks_follow=lacks_masks and generates)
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
        caches_prefixes, block_size = self._allocator.caches_prefixes, self._allocator.block_size
        for request_id in non_finite_requests(output):
            updates += self._fail(self._sequences[request_id])
        for sequence, token_ids in zip(step.samples.sequences, output.token_ids, strict=True):
            if sequence.drops_output:  # aborted, or this step was launched before its stop was seen
                continue
            update = sequence.extend(token_ids, output.logprobs.get(sequence.request_id))
            updates.append(update)
            if caches_prefixes and (
                len(sequence.token_ids) // block_size > sequence.num_published_blocks
            ):
                self._allocator.publish_full_blocks(sequence)
            if update.finish_reason is not None:
                update.pooled = output.pooled.get(sequence.request_id)
                self._end(sequence)
            elif len(sequence.token_ids) > sequence.generation_end:
                self._preempt(sequence)
                sequence.leave_short_context()

        for sequence in step.batch.sequences:
            sequence.steps_in_flight -= 1
            if sequence.drops_output:
                self._retire_when_idle(sequence)
        return updates

    def _fail(self, sequence: Sequence) -> list[RequestUpdate]:
        """A sequence's results are non-finite, and so may be any of its KV."""
        self.pool.withdraw(sequence.block_ids)
        if sequence.drops_output:
            return []
        # A weight of zero does not cancel NaN, so the writer of a cached block may have spoiled
        # it with a later token, one that this sequence does not have.
        if sequence.num_borrowed_blocks:
            sequence.distrust_cache()
            return []
        self._end(sequence)
        return [RequestUpdate(sequence.request_id, [], "error", failure=_NON_FINITE)]

    def _count_cache_use(self, admitted: list[Admission]) -> None:
        for admission in admitted:
            borrowed = self._sequences[admission.request_id].num_borrowed_blocks
            self.counters.prefix_cache_queries += len(admission.token_ids)
            self.counters.prefix_cache_hits += borrowed * self._allocator.block_size

    def _generating(self) -> list[Sequence]:
        return [sequence for sequence in self._queue.running if sequence.is_generating]

    def _prefilling(self) -> list[Sequence]:
        return [s for s in self._queue.running if s.num_scheduled_tokens < s.prefill_length]

    def _is_short_of_blocks(self, generating: list[Sequence]) -> bool:
        num_free = self.pool.num_free
        return num_free < len(generating) and num_free < self._allocator.blocks_wanted(generating)

    def _must_preempt(self, generating: list[Sequence]) -> bool:
        """If so, results come first: a victim's blocks must be out of use."""
        return self._prefills.waits_to_preempt or self._is_short_of_blocks(generating)

    def _can_mix(self, generating: list[Sequence], prefilling: list[Sequence]) -> bool:
        """Whether prompts share this step with generation. If not, the two take turns."""
        limits = self._limits
        room = limits.max_tokens - len(generating)
        if not limits.mixed_phases or room < limits.chunk_alignment:
            return False
        # Worse priorities must not leave a better one only the crumbs of each step.
        return room >= len(generating) or (
            self._prefills.first_in_line(prefilling).priority >= generating[-1].priority
        )

    def _preempt(self, sequence: Sequence) -> None:
        self._queue.requeue(sequence)
        self._release(sequence)
        self._preempted.append(sequence.request_id)
        self.counters.preemptions += 1

    def _end(self, sequence: Sequence) -> None:
        sequence.ended = sequence.drops_output = True
        self._queue.remove(sequence)
        self._prefills.is_stalled = False
        self._retire_when_idle(sequence)

    def _retire_when_idle(self, sequence: Sequence) -> None:
        """Once no step uses its slot and blocks, it leaves for good or waits to start again."""
        if sequence.steps_in_flight:
            return
        if not sequence.ended:
            self._preempt(sequence)
            return
        if sequence.slot is not None:
            self._release(sequence)
            self._finished.append(sequence.request_id)
        del self._sequences[sequence.request_id]

    def _release(self, sequence: Sequence) -> None:
        self._allocator.release(sequence)
        self._prefills.is_stalled = False

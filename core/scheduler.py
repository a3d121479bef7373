"""The continuous-batching scheduler, which decides what runs in each step."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from ferrule.core.kv_cache_manager import KVCacheManager
from ferrule.core.limits import StepLimits
from ferrule.core.non_finite import non_finite_requests
from ferrule.core.plan import Admission, StepOutput, StepPlan
from ferrule.core.prefill_adder import PrefillAdder
from ferrule.core.request import RequestUpdate
from ferrule.core.request_queue import FairQueue
from ferrule.core.sequence import Sequence
from ferrule.core.step_builder import ScheduledStep, StepBuilder

_NON_FINITE = (
    "the model's output for this request is not finite (NaN or infinity). Its activations may "
    "overflow the precision in use: try --dtype bfloat16 or --dtype float32"
)


@dataclass(slots=True)
class SchedulerCounters:
    """The scheduler's totals since start-up. Prefix cache queries and hits count tokens."""

    prefix_cache_queries: int = 0
    prefix_cache_hits: int = 0
    preemptions: int = 0


class Scheduler:
    """Plans each step, and applies its output to the sequences that ran.

    Decodes take from a step's token budget first, and `PrefillAdder` fills the rest. When the
    running sequences run out of blocks, the least urgent of them is preempted and later
    recomputed. The KV cache holds at least one sequence of full length, so the most urgent always
    advances. Each decoding sequence runs in at least every other step.

    A step may be planned while the one before it is in flight. Outputs must come back in order.
    """

    def __init__(
        self, limits: StepLimits, kv_cache: KVCacheManager, *, late_masks: bool = False
    ) -> None:
        self._limits = limits
        self._kv_cache = kv_cache
        self._late_masks = late_masks
        self.counters = SchedulerCounters()
        self._finished: list[int] = []  # request ids to report in the next plan, like `_preempted`
        self._start_empty()

    def _start_empty(self) -> None:
        self._sequences: dict[int, Sequence] = {}  # includes finished ones with a step in flight
        self._queue = FairQueue(self._limits, self._kv_cache.num_blocks)
        self._prefills = PrefillAdder(self._queue, self._kv_cache, self._preempt)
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
        if sequence is not None and not sequence.is_finished:
            self._finish(sequence)

    def reset(self) -> None:
        """Drops all requests and cached prefixes, whatever state an interrupted step left."""
        # The last plan may never have reached the executor, so the slots it freed are freed again.
        repeated = self._last_plan.finished + self._last_plan.preempted
        self._finished = sorted({*repeated, *self._finished, *self._sequences})
        self._kv_cache.reset()
        self._start_empty()

    def audit(self) -> None:
        """Raises `RuntimeError` unless the KV cache manager agrees with the live sequences."""
        self._kv_cache.audit(self._sequences.values())

    def schedule(self) -> ScheduledStep | None:
        """Plans the next step, which the caller must run. Returns None if nothing can run yet."""
        decoding = self._decoding()
        # A mask depends on the last token, which a step in flight has yet to return.
        lacks_masks = self._steps_in_flight > 0 and any(s.may_have_mask for s in decoding)
        if lacks_masks and not self._late_masks:
            return None
        # A victim's blocks must be out of use, so preemption waits for the steps in flight.
        kv_cache = self._kv_cache
        prefilling = self._prefilling() if len(decoding) < self.num_running else []
        if self._steps_in_flight and (
            self._prefills.waits_to_preempt or kv_cache.lacks_blocks(decoding, prefilling)
        ):
            return None
        self._prefills.waits_to_preempt = False
        while kv_cache.lacks_blocks(decoding, prefilling):
            self._preempt(self._queue.next_victim())
            decoding, prefilling = self._decoding(), self._prefilling()
        kv_cache.extend_prefills(prefilling)

        has_prefills = bool(prefilling or (self.num_waiting and not self._prefills.is_stalled))
        is_mixed = not has_prefills or self._can_mix(decoding, prefilling)
        builder = StepBuilder(
            self._limits,
            kv_cache,
            prefill_budget=self._limits.max_tokens - is_mixed * len(decoding),
            preempted=self._preempted,
            overlaps=self._steps_in_flight > 0,
            reserved_blocks=kv_cache.decode_blocks(decoding) if has_prefills else Counter(),
        )
        if has_prefills and (is_mixed or self._prefill_has_turn or not decoding):
            self._prefills.add_to(builder, prefilling)
            if self._prefills.waits_to_preempt and builder.is_empty:
                return None
            if self._preempted:
                decoding = [sequence for sequence in decoding if sequence.slot is not None]
        self._prefill_has_turn = decodes = is_mixed or builder.is_empty
        if decodes:
            builder.add_decodes(decoding)
        if builder.is_empty:
            return None

        if builder.admitted and kv_cache.enable_prefix_caching:
            self._count_prefix_hits(builder.admitted)
        step = builder.build(self._finished, masks_follow=lacks_masks and decodes)
        self._last_plan = step.plan
        self._preempted, self._finished = [], []
        self._steps_in_flight += 1
        return step

    def update_from_output(self, step: ScheduledStep, output: StepOutput) -> list[RequestUpdate]:
        """Applies the output of the oldest step in flight, and returns each request's update."""
        self._steps_in_flight -= 1
        updates = []
        for request_id in non_finite_requests(output):
            updates += self._fail_non_finite(self._sequences[request_id])
        is_pooling = step.sequences[0].params is None  # an engine pools or generates, never both
        updates += (self._apply_pooled if is_pooling else self._apply_tokens)(step, output)

        for sequence in step.sequences:
            sequence.steps_in_flight -= 1
            if sequence.discards_output:
                self._retire_when_idle(sequence)
        return updates

    def _apply_tokens(self, step: ScheduledStep, output: StepOutput) -> list[RequestUpdate]:
        """Appends each sequence's sampled tokens, and finishes the sequences that stop."""
        for request_id, entries in output.prompt_logprobs.items():
            if (scored := self._sequences[request_id].prompt_logprobs) is not None:
                scored += entries
        updates = []
        caching, block_size = self._kv_cache.enable_prefix_caching, self._kv_cache.block_size
        for sequence, token_ids in zip(step.sampled, output.token_ids, strict=True):
            if sequence.discards_output:  # aborted, or launched before its stop was seen
                continue
            update = sequence.append_output(token_ids, output.logprobs.get(sequence.request_id))
            updates.append(update)
            if caching and len(sequence.token_ids) // block_size > sequence.num_hashed_blocks:
                self._kv_cache.cache_full_blocks(sequence)
            if update.finish_reason is not None:
                self._finish(sequence)
            elif len(sequence.token_ids) > sequence.decode_end:  # past its `recompute_after`
                self._preempt(sequence)
                sequence.invalidate_kv()
        return updates

    def _apply_pooled(self, step: ScheduledStep, output: StepOutput) -> Iterator[RequestUpdate]:
        """Finishes each pooling request whose prompt ended in the step, with its pooled row."""
        for sequence in step.sampled:
            if not sequence.discards_output:
                self._finish(sequence)
                row = output.pooled.get(sequence.request_id)
                yield RequestUpdate(
                    sequence.request_id, [], "stop", sequence.num_cached_tokens, pooled=row
                )

    def _fail_non_finite(self, sequence: Sequence) -> list[RequestUpdate]:
        """Fails or restarts a sequence whose output is not finite, and uncaches its blocks."""
        self._kv_cache.uncache_blocks(sequence)
        if sequence.discards_output:
            return []
        # A weight of zero does not cancel NaN, so the writer of a cached block may have spoiled
        # it with a later token, one that this sequence does not have.
        if sequence.num_hit_blocks:
            sequence.restart_without_prefix_cache()
            return []
        self._finish(sequence)
        return [RequestUpdate(sequence.request_id, [], "error", internal_error=_NON_FINITE)]

    def _count_prefix_hits(self, admitted: list[Admission]) -> None:
        for admission in admitted:
            num_hit_blocks = self._sequences[admission.request_id].num_hit_blocks
            self.counters.prefix_cache_queries += len(admission.token_ids)
            self.counters.prefix_cache_hits += num_hit_blocks * self._kv_cache.block_size

    def _decoding(self) -> list[Sequence]:
        return [sequence for sequence in self._queue.running if sequence.is_decoding]

    def _prefilling(self) -> list[Sequence]:
        return [s for s in self._queue.running if s.num_computed_tokens < s.prefill_length]

    def _can_mix(self, decoding: list[Sequence], prefilling: list[Sequence]) -> bool:
        """Whether prefills and decodes share this step. If not, the two take turns."""
        limits = self._limits
        room = limits.max_tokens - len(decoding)
        if not limits.mixed_phases or room < limits.chunk_alignment:
            return False
        # Less urgent decodes must not leave a more urgent prefill under half of each step.
        return room >= len(decoding) or (
            self._prefills.next_prefill(prefilling).priority >= decoding[-1].priority
        )

    def _preempt(self, sequence: Sequence) -> None:
        self._queue.requeue(sequence)
        self._free(sequence)
        self._preempted.append(sequence.request_id)
        self.counters.preemptions += 1

    def _finish(self, sequence: Sequence) -> None:
        sequence.is_finished = sequence.discards_output = True
        self._queue.remove(sequence)
        self._prefills.is_stalled = False
        self._retire_when_idle(sequence)

    def _retire_when_idle(self, sequence: Sequence) -> None:
        """Removes a finished sequence, or requeues a restarting one, once no step uses it."""
        if sequence.steps_in_flight:
            return
        if not sequence.is_finished:
            self._preempt(sequence)
            return
        if sequence.slot is not None:
            self._free(sequence)
            self._finished.append(sequence.request_id)
        del self._sequences[sequence.request_id]

    def _free(self, sequence: Sequence) -> None:
        self._kv_cache.free(sequence)
        self._prefills.is_stalled = False

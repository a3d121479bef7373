"""A step as the scheduler drafts it, and the records that it keeps until the result is in."""

from dataclasses import dataclass

from ferrule.core.block_pool import BlockPool
from ferrule.core.limits import StepLimits
from ferrule.core.plan import Admission, Row, StepPlan, TokenMasks
from ferrule.core.sequence import Sequence


@dataclass(frozen=True, slots=True)
class BatchState:
    """Every sequence in a step. Each keeps its slot and blocks until the step is collected."""

    sequences: tuple[Sequence, ...]


@dataclass(frozen=True, slots=True)
class SampleState:
    """The sequences that a step owes a token, in the order of the plan's `sampled_rows`."""

    sequences: tuple[Sequence, ...]

    def token_masks(self) -> TokenMasks:
        return tuple(
            (sequence.slot, sequence.constraint.allowed_tokens())
            for sequence in self.sequences
            if sequence.constraint is not None and sequence.slot is not None
        )


@dataclass(frozen=True, slots=True)
class ScheduledStep:
    """Frozen at launch, so that nothing scheduled later can change whose result is whose."""

    plan: StepPlan
    batch: BatchState
    samples: SampleState


class StepDraft:
    """Collects rows under the step's budgets, sorting them into the plan's three lists."""

    def __init__(
        self,
        limits: StepLimits,
        *,
        prompt_tokens: int,
        reserved_blocks: int,
        preempted: list[int],
        overlaps: bool,
    ) -> None:
        self._limits = limits
        self.preempted = preempted
        """The scheduler's own list, which grows as room is made."""
        self.overlaps = overlaps
        """An earlier step is still in flight."""
        self.tokens_left = prompt_tokens
        """For prompts. Generation's tokens are set aside beforehand."""
        self.reserved_blocks = reserved_blocks
        """What generation needs next, and admissions must leave free."""
        self._context_chunks: dict[Sequence, Row] = {}
        self._last_chunks: dict[Sequence, Row] = {}
        self._generating: list[Sequence] = []
        self._generation: list[Row] = []
        self.admitted: list[Admission] = []

    @property
    def is_empty(self) -> bool:
        return not (self._context_chunks or self._last_chunks or self._generation)

    @property
    def takes_prompts(self) -> bool:
        """Not after one that was cut: the next may share blocks that it has yet to write."""
        has_room = self.tokens_left > 0 and len(self._last_chunks) < self._limits.max_prefills
        return has_room and not self._context_chunks

    def __contains__(self, sequence: Sequence) -> bool:
        """Whether it has a prompt chunk in this step."""
        return sequence in self._context_chunks or sequence in self._last_chunks

    def chunk_length(self, remaining: int) -> int:
        """How many of a prompt's `remaining` tokens still fit this step."""
        if not self.takes_prompts:
            return 0
        if remaining <= self.tokens_left:
            return remaining
        return self.tokens_left - self.tokens_left % self._limits.chunk_alignment

    def add_chunk(self, sequence: Sequence, length: int) -> None:
        start = sequence.num_scheduled_tokens
        sequence.num_scheduled_tokens = end = start + length
        # The input token counts toward the length though it may still be on the device.
        sequence.is_generating = sequence.prefill_length == end < sequence.generation_end
        sequence.steps_in_flight += 1
        self.tokens_left -= length
        rows = self._last_chunks if end == sequence.prefill_length else self._context_chunks
        assert sequence.slot is not None
        rows[sequence] = Row(sequence.request_id, sequence.slot, start, length)

    def add_generation(self, sequences: list[Sequence], pool: BlockPool, block_size: int) -> None:
        """A token for each, and a block for those whose last is full."""
        for sequence in sequences:
            position = sequence.num_scheduled_tokens
            new_blocks: tuple[int, ...] = ()
            if position % block_size == 0:
                new_blocks = (pool.acquire_new(),)
                sequence.block_ids += new_blocks
            fields = sequence.request_id, sequence.slot, position, 1, new_blocks
            self._generation.append(tuple.__new__(Row, fields))  # twice as fast as `Row(...)`
            sequence.num_scheduled_tokens = end = position + 1
            sequence.is_generating = end < sequence.generation_end
            sequence.steps_in_flight += 1
        self._generating += sequences

    def freeze(self, finished: list[int], masks_follow: bool) -> ScheduledStep:
        samples = SampleState((*self._last_chunks, *self._generating))
        plan = StepPlan(
            admitted=tuple(self.admitted),
            context_chunks=tuple(self._context_chunks.values()),
            last_chunks=tuple(self._last_chunks.values()),
            generation=tuple(self._generation),
            preempted=tuple(self.preempted),
            finished=tuple(finished),
            token_masks=() if masks_follow else samples.token_masks(),
            masks_follow=masks_follow,
        )
        return ScheduledStep(plan, BatchState((*self._context_chunks, *samples.sequences)), samples)

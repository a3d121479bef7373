"""Builds one step's plan, and records which sequences wait for its result."""

from dataclasses import dataclass

from ferrule.core.cache_layout import BlockCounts
from ferrule.core.kv_cache_manager import KVCacheManager
from ferrule.core.limits import StepLimits
from ferrule.core.plan import Admission, Row, StateMove, StepPlan, TableWrite, TokenMasks
from ferrule.core.sequence import Sequence


@dataclass(frozen=True, slots=True)
class ScheduledStep:
    """A launched step: its plan, and the sequences that its result belongs to.

    It is immutable, so that nothing scheduled later can change whose result is whose.
    """

    plan: StepPlan
    sequences: tuple[Sequence, ...]
    """Every sequence in the step. Each keeps its slot and blocks until the result is in."""
    sampled: tuple[Sequence, ...]
    """The sequences that get an output, in the order of the plan's `sampled_rows`."""


def token_masks(sampled: tuple[Sequence, ...]) -> TokenMasks:
    """Returns the slot and the current mask of each sequence that has one."""
    return tuple(
        (sequence.slot, mask)
        for sequence in sampled
        if sequence.may_have_mask
        and sequence.slot is not None
        and (mask := sequence.allowed_tokens()) is not None
    )


class StepBuilder:
    """Collects a step's prefill chunks and decode rows, within the step's budgets."""

    def __init__(
        self,
        limits: StepLimits,
        kv_cache: KVCacheManager,
        *,
        prefill_budget: int,
        reserved_blocks: BlockCounts,
        preempted: list[int],
        overlaps: bool,
    ) -> None:
        self._limits = limits
        self._kv_cache = kv_cache
        self.prefill_budget = prefill_budget
        """The tokens still free for prefill. Those for decoding are set aside beforehand."""
        self.reserved_blocks = reserved_blocks
        """The blocks that decoding needs next, which admissions must leave free."""
        self.preempted = preempted
        """The scheduler's list of preempted request ids, which grows while the step is built."""
        self.overlaps = overlaps
        """Whether an earlier step is still in flight."""
        self.admitted: list[Admission] = []
        self._context_chunks: dict[Sequence, Row] = {}
        self._last_chunks: dict[Sequence, Row] = {}
        self._decoding: list[Sequence] = []
        self._decode_rows: list[Row] = []

    @property
    def is_empty(self) -> bool:
        return not (self._context_chunks or self._last_chunks or self._decode_rows)

    @property
    def can_add_prefill(self) -> bool:
        """Whether another prefill chunk may be added.

        None may follow a prompt that was cut short, since it might share that prompt's unwritten
        blocks.
        """
        has_room = self.prefill_budget > 0 and len(self._last_chunks) < self._limits.max_prefills
        return has_room and not self._context_chunks

    def has_chunk_of(self, sequence: Sequence) -> bool:
        return sequence in self._context_chunks or sequence in self._last_chunks

    def chunk_length(self, remaining: int) -> int:
        """Returns how many of a prompt's `remaining` tokens still fit this step."""
        if not self.can_add_prefill:
            return 0
        if remaining <= self.prefill_budget:
            return remaining
        return self.prefill_budget - self.prefill_budget % self._limits.chunk_alignment

    def add_chunk(self, sequence: Sequence, length: int) -> None:
        start = sequence.num_computed_tokens
        sequence.num_computed_tokens = end = start + length
        # The sampled token counts toward the length though it may still be on the device.
        sequence.is_decoding = sequence.prefill_length == end < sequence.decode_end
        sequence.steps_in_flight += 1
        self.prefill_budget -= length
        rows = self._last_chunks if end == sequence.prefill_length else self._context_chunks
        assert sequence.slot is not None
        rows[sequence] = Row(sequence.request_id, sequence.slot, start, length)

    def add_decodes(self, sequences: list[Sequence]) -> None:
        """Adds a one-token row for each sequence, with a new block where its last one is full."""
        kv_cache, block_size = self._kv_cache, self._kv_cache.block_size
        for sequence in sequences:
            position = sequence.num_computed_tokens
            new_blocks = () if position % block_size else kv_cache.append_block(sequence)
            fields = sequence.request_id, sequence.slot, position, 1, new_blocks
            self._decode_rows.append(tuple.__new__(Row, fields))  # twice as fast as `Row(...)`
            sequence.num_computed_tokens = end = position + 1
            sequence.is_decoding = end < sequence.decode_end
            sequence.steps_in_flight += 1
        self._decoding += sequences

    def build(self, finished: list[int], masks_follow: bool) -> ScheduledStep:
        sampled = (*self._last_chunks, *self._decoding)
        table_writes: tuple[TableWrite, ...] = ()
        state_moves: tuple[StateMove, ...] = ()
        if self._kv_cache.has_groups:
            chunks = *self._context_chunks.items(), *self._last_chunks.items()
            rows = [*chunks, *zip(self._decoding, self._decode_rows, strict=True)]
            table_writes, state_moves = self._kv_cache.advance(rows)
        plan = StepPlan(
            admitted=tuple(self.admitted),
            context_chunks=tuple(self._context_chunks.values()),
            last_chunks=tuple(self._last_chunks.values()),
            generation=tuple(self._decode_rows),
            preempted=tuple(self.preempted),
            finished=tuple(finished),
            token_masks=() if masks_follow else token_masks(sampled),
            masks_follow=masks_follow,
            table_writes=table_writes,
            state_moves=state_moves,
        )
        return ScheduledStep(plan, (*self._context_chunks, *sampled), sampled)

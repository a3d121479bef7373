"""The host's record of the request in each slot."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ferrule.backends.runner.buckets import full_table_width
from ferrule.core.cache_layout import ONE_GROUP, CacheLayout
from ferrule.core.contract.backend import Settings
from ferrule.core.plan import Admission, Row, StateMove, StepPlan

_NO_SECOND_SEGMENT = np.iinfo(np.int32).max


class SlotTable:
    """Each slot's prompt and blocks, in arrays so that a step is built without a loop.

    An admission overwrites its whole slot, so a request that ends needs no clean-up.
    """

    def __init__(self, settings: Settings, layout: CacheLayout = ONE_GROUP) -> None:
        self.scratch_slot = settings.limits.capacity
        """The extra slot that padding rows use."""
        num_slots = self.scratch_slot + 1
        self.admissions: dict[int, Admission] = {}
        num_tables = sum(not group.is_recurrent for group in layout.groups)
        self.block_tables = np.zeros((num_tables, num_slots, full_table_width(settings)), np.int32)
        """The tables of each cache group. The recurrent group has none, and comes last."""
        self.state_moves = np.zeros((num_slots, 4), np.int32)
        """The source, target, snapshot and snapshot length of each slot's row in this step."""
        self._moved: tuple[StateMove, ...] = ()
        self.admitted_lengths = np.zeros(num_slots, np.int32)
        self.second_segments = np.zeros(num_slots, np.int32)
        self._num_blocks = [0] * num_slots

    def update(self, plan: StepPlan) -> None:
        """Admits the plan's new requests, and records its new blocks."""
        for admission in plan.admitted:
            slot, second = admission.slot, admission.second_segment
            self.admissions[slot] = admission
            self.admitted_lengths[slot] = len(admission.token_ids)
            self.second_segments[slot] = _NO_SECOND_SEGMENT if second is None else second
            self._num_blocks[slot] = 0
            self._append_blocks(slot, admission.block_ids)
        for row in plan.generation:
            if row.new_block_ids:
                self._append_blocks(row.slot, row.new_block_ids)
        for slot, group, start, block_ids in plan.table_writes:
            self.block_tables[group, slot, start : start + len(block_ids)] = block_ids
        for move in self._moved:  # a move lasts one step
            self.state_moves[move.slot] = move.target, move.target, -1, 0
        self._moved = plan.state_moves
        for move in self._moved:
            self.state_moves[move.slot] = move[1:]

    def free_prompts(self, last_chunks: Iterable[Row]) -> None:
        """Frees the token ids of finished prefills, which take 40 bytes each as Python integers."""
        for row in last_chunks:
            self.admissions[row.slot] = replace(self.admissions[row.slot], token_ids=())

    def _append_blocks(self, slot: int, block_ids: tuple[int, ...]) -> None:
        start = self._num_blocks[slot]
        self._num_blocks[slot] = end = start + len(block_ids)
        self.block_tables[0, slot, start:end] = block_ids

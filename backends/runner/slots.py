"""What the host knows of each request slot, in arrays, so that a step is packed without a loop."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ferrule.backends.runner.buckets import full_table_width
from ferrule.backends.runner.sparse_rows import bias_rows, history_rows
from ferrule.core.contract.attention import pad
from ferrule.core.contract.backend import Settings
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.sampler import SamplingRows
from ferrule.core.contract.slot_rows import SparseRows
from ferrule.core.plan import Admission, Row, StepPlan, TokenMasks

_NEVER = np.iinfo(np.int32).max
_NO_LOGPROBS = -1
# As arrays, which NumPy need not convert at each use.
_GAMMA, _MIX_1, _MIX_2, _BY_30, _BY_27, _BY_31 = np.array(
    [[0x9E3779B97F4A7C15], [0xBF58476D1CE4E5B9], [0x94D049BB133111EB], [30], [27], [31]], np.uint64
)


class RowWrite(NamedTuple):
    """Rows of the device's `SlotState` that must be replaced before the step is sampled."""

    table: Literal["history", "bias"]
    rows: SparseRows


class LogprobsWanted(NamedTuple):
    request_id: int
    row: int
    top_count: int


class SampledSlots(NamedTuple):
    """The settings of the slots that a step samples, padded. Most steps share the last one's."""

    sampling: SamplingRows[HostArray]
    """With no noise yet."""
    seeds: HostArray | None
    """None if every row is greedy."""
    top_counts: HostArray
    logprobs_wanted: list[LogprobsWanted]
    request_ids: list[int]
    """Of the rows that are not padding."""

    def sampling_at(self, positions: HostArray) -> SamplingRows[HostArray]:
        if self.seeds is None:
            return self.sampling
        keys = noise_keys(self.seeds, pad(positions, len(self.seeds)))
        return self.sampling._replace(noise_keys=keys)


class SlotTable:
    """A slot is overwritten whole at each admission, so a request that ends needs no clean-up."""

    def __init__(self, settings: Settings, vocab_size: int) -> None:
        self.scratch_slot = settings.limits.capacity
        slots = self.scratch_slot + 1
        self._vocab_size = vocab_size
        self.admissions: dict[int, Admission] = {}
        self.block_tables = np.zeros((slots, full_table_width(settings)), np.int32)
        self.admitted_lengths = np.zeros(slots, np.int32)
        self.second_segments = np.zeros(slots, np.int32)
        self._num_blocks = [0] * slots
        self._seeds = np.zeros(slots, np.uint64)
        self._top_k = np.full(slots, vocab_size, np.int32)
        self._biased = np.zeros(slots, np.int32)
        self._stops_banned_until: dict[int, int] = {}  # a position, for the slots with a ban
        self._top_counts = np.full(slots, _NO_LOGPROBS, np.int32)
        # The three penalties, temperature, top-p and min-p. These values are plain greedy.
        self._knobs = np.tile(np.array([[1], [0], [0], [0], [1], [0]], np.float32), slots)
        self._last_sampled: dict[tuple[bytes, int], SampledSlots] = {}  # at most one

    def place(self, admission: Admission) -> None:
        """All of an admission that a request needs if it samples nothing."""
        slot, second = admission.slot, admission.second_segment
        self.admissions[slot] = admission
        self.admitted_lengths[slot] = len(admission.token_ids)
        self.second_segments[slot] = _NEVER if second is None else second
        self._num_blocks[slot] = 0
        self._append_blocks(slot, admission.block_ids)

    def apply(self, plan: StepPlan) -> list[RowWrite]:
        """Admits the plan's requests, grows block tables and lifts `min_tokens` bans."""
        for admission in plan.admitted:
            self._admit(admission)
        for row in plan.generation:
            if row.new_block_ids:
                self._append_blocks(row.slot, row.new_block_ids)
        changed = [*plan.admitted]
        if bans := self._stops_banned_until:
            for row in plan.sampled_rows:
                if row.slot in bans and bans[row.slot] <= row.start + row.length:
                    del bans[row.slot]
                    changed.append(self.admissions[row.slot])
        if not changed:
            return []
        writes = self._rewrite_bias(changed)
        if penalised := [new for new in plan.admitted if new.params.has_penalties]:
            writes.append(RowWrite("history", history_rows(penalised, self._vocab_size)))
        return writes

    def restrict(self, token_masks: TokenMasks) -> RowWrite:
        """A constrained request has a new mask in each step that samples it."""
        masks = dict(token_masks)
        if not self._biased.take(slots := list(masks)).all():
            self._biased[slots] = True
            self._last_sampled.clear()
        admissions = [self.admissions[slot] for slot in slots]
        rows = bias_rows(admissions, self._vocab_size, self._stops_banned_until, masks)
        return RowWrite("bias", rows)

    def forget_prompts(self, last_chunks: Iterable[Row]) -> None:
        """Once they are packed. A token kept as a Python integer takes 40 bytes."""
        for row in last_chunks:
            self.admissions[row.slot] = replace(self.admissions[row.slot], token_ids=())

    def sampled(self, slots: HostArray, num_rows: int) -> SampledSlots:
        key = slots.tobytes(), num_rows
        if key not in self._last_sampled:
            self._last_sampled = {key: self._gather(slots, num_rows)}
        return self._last_sampled[key]

    def _admit(self, admission: Admission) -> None:
        slot, params = admission.slot, admission.params
        self.place(admission)
        self._seeds[slot] = admission.seed
        self._top_k[slot] = (
            params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size
        )
        self._top_counts[slot] = _NO_LOGPROBS if params.logprobs is None else params.logprobs
        self._knobs[:, slot] = (
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            0 if params.is_greedy else params.temperature,
            1 if params.is_greedy else params.top_p,
            params.min_p,
        )
        until = admission.num_prompt_tokens + params.min_tokens
        self._stops_banned_until.pop(slot, None)
        if admission.stop_token_ids and len(admission.token_ids) < until:
            self._stops_banned_until[slot] = until

    def _gather(self, live_slots: HostArray, num_rows: int) -> SampledSlots:
        request_ids = [self.admissions[slot].request_id for slot in live_slots.tolist()]
        slots = pad(live_slots, num_rows, fill=self.scratch_slot)
        repetition, frequency, presence, temperature, top_p, min_p = self._knobs.take(slots, axis=1)
        sampling = SamplingRows(
            slots=slots,
            noise_keys=np.zeros((len(slots), 2), np.int32),
            biased=self._biased[slots],
            repetition_penalty=repetition,
            frequency_penalty=frequency,
            presence_penalty=presence,
            temperature=temperature,
            top_k=self._top_k[slots],
            top_p=top_p,
            min_p=min_p,
        )
        counts = self._top_counts[slots]
        wanted = [
            LogprobsWanted(request_ids[row], row, int(counts[row]))
            for row in (counts >= 0).nonzero()[0].tolist()
        ]
        seeds = self._seeds[slots] if temperature.any() else None
        counts[: len(live_slots)].clip(min=0, out=counts[: len(live_slots)])
        return SampledSlots(sampling, seeds, counts, wanted, request_ids)

    def _append_blocks(self, slot: int, block_ids: tuple[int, ...]) -> None:
        start = self._num_blocks[slot]
        self._num_blocks[slot] = end = start + len(block_ids)
        self.block_tables[slot, start:end] = block_ids

    def _rewrite_bias(self, admissions: Sequence[Admission]) -> list[RowWrite]:
        bans = self._stops_banned_until
        biased = [each for each in admissions if each.params.logit_bias or each.slot in bans]
        self._biased[[each.slot for each in admissions]] = False
        self._biased[[each.slot for each in biased]] = True
        self._last_sampled.clear()
        return [RowWrite("bias", bias_rows(biased, self._vocab_size, bans))] if biased else []


def noise_keys(seeds: HostArray, positions: HostArray) -> HostArray:
    """int32 [rows, 2]: output number `position` of the SplitMix64 stream that `seed` starts."""
    z = seeds + positions.astype(np.uint64) * _GAMMA
    z = (z ^ (z >> _BY_30)) * _MIX_1
    z = (z ^ (z >> _BY_27)) * _MIX_2
    keys: HostArray = z ^ (z >> _BY_31)
    return keys.view(np.int32).reshape(-1, 2)

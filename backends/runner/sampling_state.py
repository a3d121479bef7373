"""The host's copy of each slot's sampling settings."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from ferrule.backends.runner.slots import SlotTable
from ferrule.backends.runner.sparse_rows import bias_rows, history_rows
from ferrule.core.contract.attention import pad
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.sampler import SamplingRows
from ferrule.core.contract.slot_rows import SparseRows
from ferrule.core.plan import Admission, StepPlan, TokenMasks

_NO_LOGPROBS = -1
# SplitMix64's constants, as arrays so that NumPy need not convert them at each use.
_GAMMA, _MIX_1, _MIX_2, _BY_30, _BY_27, _BY_31 = np.array(
    [[0x9E3779B97F4A7C15], [0xBF58476D1CE4E5B9], [0x94D049BB133111EB], [30], [27], [31]], np.uint64
)


class RowWrite(NamedTuple):
    """Rows of the device's `SlotState` that must be replaced before the step is sampled."""

    table: Literal["history", "bias"]
    rows: SparseRows[HostArray]


class LogprobsRequest(NamedTuple):
    """A sampled row whose request wants logprobs."""

    request_id: int
    row: int
    top_count: int


class SamplingBatch(NamedTuple):
    """The sampling settings of the rows that a step samples, padded."""

    sampling: SamplingRows[HostArray]
    """The settings, with all noise keys zero."""
    seeds: HostArray | None
    """Each row's seed, or None if every row is greedy."""
    top_counts: HostArray
    logprobs_requests: list[LogprobsRequest]
    request_ids: list[int]
    """The request of each row that is not padding."""

    def sampling_at(self, positions: HostArray) -> SamplingRows[HostArray]:
        """Returns the settings with the noise keys for each row's new position."""
        if self.seeds is None:
            return self.sampling
        keys = noise_keys(self.seeds, pad(positions, len(self.seeds)))
        return self.sampling._replace(noise_keys=keys)


class SamplingState:
    """Each slot's sampling settings, in arrays so that a step's are gathered without a loop."""

    def __init__(self, table: SlotTable, vocab_size: int) -> None:
        self._admissions, self._scratch_slot = table.admissions, table.scratch_slot
        self._vocab_size, slots = vocab_size, table.scratch_slot + 1
        self._seeds = np.zeros(slots, np.uint64)
        self._top_k = np.full(slots, vocab_size, np.int32)
        self._biased = np.zeros(slots, np.int32)
        self._stops_banned_until: dict[int, int] = {}  # slot -> position
        self._top_counts = np.full(slots, _NO_LOGPROBS, np.int32)
        # The three penalties, temperature, top-p and min-p, starting as plain greedy decoding.
        self._float_params = np.tile(np.array([[1], [0], [0], [0], [1], [0]], np.float32), slots)
        self._last_batch: dict[tuple[bytes, int], SamplingBatch] = {}  # at most one

    def update(self, plan: StepPlan) -> list[RowWrite]:
        """Takes the settings of the plan's new requests, and lifts expired `min_tokens` bans."""
        for admission in plan.admitted:
            self._admit(admission)
        changed = [*plan.admitted]
        if bans := self._stops_banned_until:
            for row in plan.sampled_rows:
                if row.slot in bans and bans[row.slot] <= row.start + row.length:
                    del bans[row.slot]
                    changed.append(self._admissions[row.slot])
        if not changed:
            return []
        writes = self._rewrite_bias(changed)
        if penalised := [new for new in plan.admitted if new.params.has_penalties]:
            writes.append(RowWrite("history", history_rows(penalised, self._vocab_size)))
        return writes

    def apply_masks(self, token_masks: TokenMasks) -> RowWrite:
        """Returns the bias rows that enforce a step's grammar masks."""
        masks = dict(token_masks)
        if not self._biased.take(slots := list(masks)).all():
            self._biased[slots] = True
            self._last_batch.clear()
        admissions = [self._admissions[slot] for slot in slots]
        rows = bias_rows(admissions, self._vocab_size, self._stops_banned_until, masks)
        return RowWrite("bias", rows)

    def padding_writes(self) -> list[RowWrite]:
        """Returns a write of each kind that changes only the scratch slot, to capture it with."""
        slot, zero = np.array([self._scratch_slot], np.int32), np.zeros(1, np.int32)
        all_allowed = np.full((1, -(-self._vocab_size // 32)), -1, np.int32)
        return [
            RowWrite("history", SparseRows(slot, None, (slot, zero, zero))),
            RowWrite("bias", SparseRows(slot, None, None)),
            RowWrite("bias", SparseRows(slot, all_allowed, None)),
        ]

    def batch(self, slots: HostArray, num_rows: int) -> SamplingBatch:
        """Returns the settings of `slots`, padded. Most steps reuse the previous step's."""
        key = slots.tobytes(), num_rows
        if key not in self._last_batch:
            self._last_batch = {key: self._gather(slots, num_rows)}
        return self._last_batch[key]

    def _admit(self, admission: Admission) -> None:
        slot, params = admission.slot, admission.params
        self._seeds[slot] = admission.seed
        self._top_k[slot] = (
            params.top_k if 0 < params.top_k < self._vocab_size else self._vocab_size
        )
        self._top_counts[slot] = _NO_LOGPROBS if params.logprobs is None else params.logprobs
        self._float_params[:, slot] = (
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

    def _gather(self, live_slots: HostArray, num_rows: int) -> SamplingBatch:
        request_ids = [self._admissions[slot].request_id for slot in live_slots.tolist()]
        slots = pad(live_slots, num_rows, fill=self._scratch_slot)
        repetition, frequency, presence, temperature, top_p, min_p = self._float_params.take(
            slots, axis=1
        )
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
            LogprobsRequest(request_ids[row], row, int(counts[row]))
            for row in (counts >= 0).nonzero()[0].tolist()
        ]
        seeds = self._seeds[slots] if temperature.any() else None
        counts[: len(live_slots)].clip(min=0, out=counts[: len(live_slots)])
        return SamplingBatch(sampling, seeds, counts, wanted, request_ids)

    def _rewrite_bias(self, admissions: Sequence[Admission]) -> list[RowWrite]:
        bans = self._stops_banned_until
        biased = [each for each in admissions if each.params.logit_bias or each.slot in bans]
        self._biased[[each.slot for each in admissions]] = False
        self._biased[[each.slot for each in biased]] = True
        self._last_batch.clear()
        return [RowWrite("bias", bias_rows(biased, self._vocab_size, bans))] if biased else []


def noise_keys(seeds: HostArray, positions: HostArray) -> HostArray:
    """Returns int32 `[rows, 2]`: output number `position` of each seed's SplitMix64 stream."""
    z = seeds + positions.astype(np.uint64) * _GAMMA
    z = (z ^ (z >> _BY_30)) * _MIX_1
    z = (z ^ (z >> _BY_27)) * _MIX_2
    keys: HostArray = z ^ (z >> _BY_31)
    return keys.view(np.int32).reshape(-1, 2)

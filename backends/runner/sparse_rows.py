"""Describes the penalty history and the logit bias of requests as `SparseRows`."""

from collections.abc import Container, Mapping, Sequence
from itertools import chain

import numpy as np

from ferrule.core.contract.device import HostArray
from ferrule.core.contract.slot_rows import SparseRows
from ferrule.core.plan import Admission


def history_rows(admissions: Sequence[Admission], vocab_size: int) -> SparseRows[HostArray]:
    """Builds penalty history: twice each token's count in the output, plus 1 if in the prompt."""
    slots = np.array([admission.slot for admission in admissions], np.int32)
    lengths = [len(admission.token_ids) for admission in admissions]
    token_ids = chain.from_iterable(admission.token_ids for admission in admissions)
    indices = slots.astype(np.int64).repeat(lengths) * vocab_size + np.fromiter(token_ids, np.int64)
    runs = [(a.num_prompt_tokens, len(a.token_ids) - a.num_prompt_tokens) for a in admissions]
    is_output = np.tile([False, True], len(admissions)).repeat(np.ravel(runs))
    indices, entries = np.unique(indices, return_inverse=True)
    values = 2 * np.bincount(entries[is_output], minlength=len(indices)).astype(np.int32)
    values[entries[~is_output]] |= 1
    entry_slots, entry_tokens = np.array(np.divmod(indices, vocab_size), np.int32)
    return SparseRows(slots, None, (entry_slots, entry_tokens, values))


def bias_rows(
    admissions: Sequence[Admission],
    vocab_size: int,
    slots_banning_stops: Container[int],
    masks: Mapping[int, bytes] | None = None,
) -> SparseRows[HostArray]:
    """Builds the logit bias of each request, with its stop-token bans and its grammar mask.

    `masks` is keyed by slot, and covers either all of the admissions or none.
    """
    entry_slots: list[int] = []
    entry_tokens: list[int] = []
    entry_values: list[float] = []
    for admission in admissions:
        bans_stops = admission.slot in slots_banning_stops
        if bans_stops or admission.params.logit_bias:
            mask = masks[admission.slot] if masks else None
            entries = _bias_entries(admission, vocab_size, bans_stops, mask)
            entry_slots += [admission.slot] * len(entries)
            entry_tokens += entries
            entry_values += entries.values()
    slots, words = [admission.slot for admission in admissions], None
    if masks:
        size = 4 * -(-vocab_size // 32)  # a tokenizer may have more tokens than the model, or fewer
        joined = bytearray().join([masks[slot][:size].ljust(size, b"\0") for slot in slots])
        words = np.frombuffer(joined, np.int32).reshape(len(slots), -1)
    if not entry_slots:  # not every device takes empty arrays
        return SparseRows(np.array(slots, np.int32), words, None)
    places = np.array(entry_slots, np.int32), np.array(entry_tokens, np.int32)
    values = np.array(entry_values, np.float32)
    return SparseRows(np.array(slots, np.int32), words, (*places, values))


def _bias_entries(
    admission: Admission, vocab_size: int, bans_stops: bool, mask: bytes | None
) -> dict[int, float]:
    def is_allowed(token_id: int) -> bool:
        if mask is None or token_id >= vocab_size:
            return token_id < vocab_size
        return token_id < 8 * len(mask) and bool(mask[token_id // 8] >> token_id % 8 & 1)

    logit_bias = admission.params.logit_bias or {}
    entries = {token_id: bias for token_id, bias in logit_bias.items() if is_allowed(token_id)}
    if bans_stops:
        stops = set(filter(is_allowed, admission.stop_token_ids))
        if stops and len(stops) < _count_allowed(mask, vocab_size):  # never ban every token
            entries |= dict.fromkeys(stops, -np.inf)
    return entries


def _count_allowed(mask: bytes | None, vocab_size: int) -> int:
    if mask is None:
        return vocab_size
    bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=vocab_size, bitorder="little")
    return int(np.count_nonzero(bits))

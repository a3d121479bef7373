"""Turns a step's plan into the padded NumPy inputs of the model."""

from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.runner.model_caches import ModelCaches
from ferrule.backends.runner.slots import SlotTable
from ferrule.backends.runner.step_functions import ModelInputs
from ferrule.core.cache_layout import CacheGroup
from ferrule.core.contract.attention import AttentionBatch, PagedMeta, pad
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.model import Model, TokenBatch
from ferrule.core.contract.recurrent import StateBatch, StateMeta
from ferrule.core.plan import Row, StepPlan


class InputBatch(NamedTuple):
    """The rows of a step's plan as int32 columns, with prefill chunks before decode rows."""

    slots: HostArray
    starts: HostArray
    lengths: HostArray
    ends: HostArray
    """The position after each row's tokens, which is where its sampled token will go."""
    num_tokens: int
    max_seq_len: int
    prefill_chunks: tuple[Row, ...]
    first_output: int
    """The index of the first row that yields a result. Earlier rows have more prompt to come."""

    @classmethod
    def of(cls, plan: StepPlan) -> "InputBatch":
        chunks, first_output = plan.context_chunks + plan.last_chunks, len(plan.context_chunks)
        columns = tuple(zip(*chunks, *plan.generation, strict=True))[1:4] or ((), (), ())
        table = np.array(columns, np.int32)
        slots, starts, lengths = table[0], table[1], table[2]  # quicker than unpacking
        ends = starts + lengths
        # For a few rows, NumPy's reductions cost many times what Python's do.
        num_tokens, max_seq_len = sum(columns[2]), max(ends.tolist(), default=0)
        return cls(slots, starts, lengths, ends, num_tokens, max_seq_len, chunks, first_output)

    def shape(self, block_size: int) -> StepShape:
        width = -(-self.max_seq_len // block_size)
        return StepShape(self.num_tokens, len(self.slots), width, not self.prefill_chunks)


EMPTY_BATCH = InputBatch.of(StepPlan())
"""A batch with no rows, whose inputs are all padding."""


class _Tokens(NamedTuple):
    """The request slot and the position of each of a step's tokens, and where each row begins."""

    slots: HostArray
    positions: HostArray
    query_starts: HostArray


def _locate_tokens(batch: InputBatch) -> _Tokens:
    if not batch.prefill_chunks:  # each row is one token
        return _Tokens(batch.slots, batch.starts, np.arange(batch.num_tokens + 1, dtype=np.int32))
    query_starts = np.zeros(len(batch.slots) + 1, np.int32)
    batch.lengths.cumsum(out=query_starts[1:])
    positions = np.arange(batch.num_tokens, dtype=np.int32)
    positions += (batch.starts - query_starts[:-1]).repeat(batch.lengths)
    return _Tokens(batch.slots.repeat(batch.lengths), positions, query_starts)


class InputBuilder:
    """Builds a step's token ids, the metadata of its caches and other model inputs on the host."""

    def __init__(
        self, slots: SlotTable, model: Model[Any], caches: ModelCaches, block_size: int
    ) -> None:
        self._slots = slots
        self._model = model
        self._caches = caches
        self._block_size = block_size

    def build(self, batch: InputBatch, shape: StepShape) -> ModelInputs[HostArray]:
        slots, tokens = self._slots, _locate_tokens(batch)
        token_ids, offset = ~tokens.slots, 0  # -1 - slot
        for chunk in batch.prefill_chunks:
            prompt, end = slots.admissions[chunk.slot].token_ids, chunk.start + chunk.length
            token_ids[offset : offset + chunk.length] = prompt[chunk.start : end]
            offset += chunk.length
        batches: list[Any] = [
            StateBatch(shape, self._state_layout(batch, tokens))
            if group.is_recurrent
            else AttentionBatch(shape, self._paged_layout(batch, tokens, index, group))
            for index, group in enumerate(self._caches.layout.groups)
        ]
        admitted = slots.admitted_lengths.take(batch.slots), slots.second_segments.take(batch.slots)
        return ModelInputs(
            token_ids=pad(token_ids, shape.tokens),
            metas=tuple([op.prepare(batches[group]) for op, group in self._caches.meta_users]),
            prepared=self._model.prepare(TokenBatch(batches[0], token_ids, *admitted)),
        )

    def _paged_layout(
        self, batch: InputBatch, tokens: _Tokens, index: int, group: CacheGroup
    ) -> PagedMeta[HostArray]:
        size, tables = self._block_size, self._slots.block_tables[index]
        block_indices, offsets = np.divmod(tokens.positions, size)
        kv_slots = tables[tokens.slots, block_indices] * size + offsets
        width = -(-batch.max_seq_len // size)
        if group.window is None:
            in_use = tables[batch.slots, :width]
        else:  # a freed block may hold NaN by now, which an op that masks by weight would pass on
            first = (batch.starts[:, None] - group.lookback(size)) // size
            in_use = tables[batch.slots[:, None], np.maximum(np.arange(width), first)]
        return PagedMeta(tokens.positions, kv_slots, tokens.query_starts, batch.ends, in_use)

    def _state_layout(self, batch: InputBatch, tokens: _Tokens) -> StateMeta[HostArray]:
        return StateMeta(tokens.query_starts, *self._slots.state_moves[batch.slots].T.copy())

"""Turns a step's plan into the padded NumPy inputs of the model."""

from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.runner.slots import SlotTable
from ferrule.backends.runner.step_functions import ModelInputs, distinct_attentions
from ferrule.core.contract.attention import AttentionBatch, PagedMeta, pad
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.model import Model, TokenBatch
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


class InputBuilder:
    """Builds a step's token ids, attention metadata and other model inputs on the host."""

    def __init__(self, slots: SlotTable, model: Model[Any], block_size: int) -> None:
        self._slots = slots
        self._model = model
        self._attentions = distinct_attentions(model)
        self._block_size = block_size

    def build(self, batch: InputBatch, shape: StepShape) -> ModelInputs[HostArray]:
        slots = self._slots
        token_slots, layout = self._layout(batch)
        token_ids, offset = ~token_slots, 0  # -1 - slot
        for chunk in batch.prefill_chunks:
            prompt, end = slots.admissions[chunk.slot].token_ids, chunk.start + chunk.length
            token_ids[offset : offset + chunk.length] = prompt[chunk.start : end]
            offset += chunk.length
        attention_batch = AttentionBatch(shape, layout)
        admitted = slots.admitted_lengths.take(batch.slots), slots.second_segments.take(batch.slots)
        return ModelInputs(
            token_ids=pad(token_ids, shape.tokens),
            metas=tuple([op.prepare(attention_batch) for op in self._attentions]),
            prepared=self._model.prepare(TokenBatch(attention_batch, token_ids, *admitted)),
        )

    def _layout(self, batch: InputBatch) -> tuple[HostArray, PagedMeta[HostArray]]:
        """Returns the request slot of each token, and the step's unpadded paged layout."""
        if batch.prefill_chunks:
            query_starts = np.zeros(len(batch.slots) + 1, np.int32)
            batch.lengths.cumsum(out=query_starts[1:])
            slots = batch.slots.repeat(batch.lengths)
            positions = np.arange(batch.num_tokens, dtype=np.int32)
            positions += (batch.starts - query_starts[:-1]).repeat(batch.lengths)
        else:  # each row is one token
            query_starts = np.arange(batch.num_tokens + 1, dtype=np.int32)
            slots, positions = batch.slots, batch.starts
        size, tables = self._block_size, self._slots.block_tables
        block_indices, offsets = np.divmod(positions, size)
        kv_slots = tables[slots, block_indices] * size + offsets
        in_use = tables[batch.slots, : -(-batch.max_seq_len // size)]
        return slots, PagedMeta(positions, kv_slots, query_starts, batch.ends, in_use)

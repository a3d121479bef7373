"""Turns a plan's rows into the padded NumPy inputs of the step functions."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.runner.functions import (
    BodyInputs,
    ModelInputs,
    ScoreInputs,
    distinct_attentions,
)
from ferrule.backends.runner.slots import SlotTable
from ferrule.core.contract.attention import AttentionBatch, PagedMeta, pad
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.model import Model, TokenBatch
from ferrule.core.plan import Row, StepPlan

SCORE_TILE_ROWS = 64
"""Prompt logprobs are taken this many rows at a time, which bounds the memory for logits."""


class StepRows(NamedTuple):
    """A plan's rows as int32 columns."""

    slots: HostArray
    starts: HostArray
    lengths: HostArray
    ends: HostArray
    """Also where each row's new token will stand."""
    num_tokens: int
    longest: int
    """The largest of `ends`."""
    prompt_chunks: tuple[Row, ...]
    """The leading rows; the rest are generation."""
    first_sampled: int

    @classmethod
    def of(cls, plan: StepPlan) -> "StepRows":
        chunks, first_sampled = plan.context_chunks + plan.last_chunks, len(plan.context_chunks)
        columns = tuple(zip(*chunks, *plan.generation, strict=True))[1:4] or ((), (), ())
        table = np.array(columns, np.int32)
        slots, starts, lengths = table[0], table[1], table[2]  # quicker than unpacking
        ends = starts + lengths
        # For a few rows, NumPy's reductions cost many times what Python's do.
        num_tokens, longest = sum(columns[2]), max(ends.tolist(), default=0)
        return cls(slots, starts, lengths, ends, num_tokens, longest, chunks, first_sampled)

    def shape(self, block_size: int) -> StepShape:
        width = -(-self.longest // block_size)
        return StepShape(self.num_tokens, len(self.slots), width, not self.prompt_chunks)


NO_ROWS = StepRows.of(StepPlan())
"""Packs into nothing but padding."""


class ScoredSpan(NamedTuple):
    """The prompt tokens that a step scores for one request."""

    request_id: int
    first_row: int
    targets: tuple[int, ...]
    top_count: int


class Packer:
    def __init__(self, slots: SlotTable, model: Model[Any], block_size: int) -> None:
        self._slots = slots
        self._model = model
        self._attentions = distinct_attentions(model)
        self._block_size = block_size

    def model(self, rows: StepRows, shape: StepShape) -> ModelInputs[HostArray]:
        slots = self._slots
        token_slots, layout = self._layout(rows)
        token_ids, offset = ~token_slots, 0  # -1 - slot
        for chunk in rows.prompt_chunks:
            known = self._slots.admissions[chunk.slot].token_ids
            token_ids[offset : offset + chunk.length] = known[
                chunk.start : chunk.start + chunk.length
            ]
            offset += chunk.length
        batch = AttentionBatch(shape, layout)
        admitted = slots.admitted_lengths.take(rows.slots), slots.second_segments.take(rows.slots)
        return ModelInputs(
            token_ids=pad(token_ids, shape.tokens),
            metas=tuple([attention.prepare(batch) for attention in self._attentions]),
            prepared=self._model.prepare(TokenBatch(batch, token_ids, *admitted)),
        )

    def body(self, rows: StepRows, shape: StepShape, head_rows: int) -> BodyInputs[HostArray]:
        if shape.decode_only:
            return BodyInputs(self.model(rows, shape), None)
        last_rows = rows.lengths.cumsum(dtype=np.int32)[rows.first_sampled :] - 1
        return BodyInputs(self.model(rows, shape), pad(last_rows, head_rows))

    def scored_spans(self, rows: StepRows) -> list[ScoredSpan]:
        spans, offset = [], 0
        for chunk in rows.prompt_chunks:
            admission = self._slots.admissions[chunk.slot]
            if admission.scores_prompt:
                targets = admission.token_ids[chunk.start + 1 : chunk.start + 1 + chunk.length]
                top_count = admission.params.prompt_logprobs or 0
                spans.append(ScoredSpan(chunk.request_id, offset, targets, top_count))
            offset += chunk.length
        return spans

    def _layout(self, rows: StepRows) -> tuple[HostArray, PagedMeta[HostArray]]:
        """The slot of each token, and the layout."""
        if rows.prompt_chunks:
            query_starts = np.zeros(len(rows.slots) + 1, np.int32)
            rows.lengths.cumsum(out=query_starts[1:])
            slots = rows.slots.repeat(rows.lengths)
            positions = np.arange(rows.num_tokens, dtype=np.int32)
            positions += (rows.starts - query_starts[:-1]).repeat(rows.lengths)
        else:  # each row is one token
            query_starts = np.arange(rows.num_tokens + 1, dtype=np.int32)
            slots, positions = rows.slots, rows.starts
        size, tables = self._block_size, self._slots.block_tables
        block_indices, offsets = np.divmod(positions, size)
        kv_slots = tables[slots, block_indices] * size + offsets
        in_use = tables[rows.slots, : -(-rows.longest // size)]
        return slots, PagedMeta(positions, kv_slots, query_starts, rows.ends, in_use)


def score_tiles(spans: Sequence[ScoredSpan]) -> tuple[ScoreInputs[HostArray], ...]:
    """The spans' positions, one after another, cut into tiles."""
    if not spans:
        return ()
    entries = [
        (span.first_row + index, target, span.top_count)
        for span in spans
        for index, target in enumerate(span.targets)
    ]
    starts = range(0, len(entries), SCORE_TILE_ROWS)
    return tuple(score_tile(entries[start : start + SCORE_TILE_ROWS]) for start in starts)


def score_tile(entries: Sequence[tuple[int, int, int]]) -> ScoreInputs[HostArray]:
    padded = [*entries, *[(0, 0, -1)] * (SCORE_TILE_ROWS - len(entries))]
    return ScoreInputs(*np.array(padded, np.int32).T.copy())

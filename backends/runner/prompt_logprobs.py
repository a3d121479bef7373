"""Selects the prompt tokens whose logprobs a step must compute, and cuts them into tiles."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ferrule.backends.runner.step_functions import ScoreInputs
from ferrule.core.contract.device import HostArray
from ferrule.core.plan import Admission, Row

SCORE_TILE_ROWS = 64
"""The number of prompt tokens that are scored at a time, which bounds the memory for logits."""


class ScoredSpan(NamedTuple):
    """The prompt tokens of one request whose logprobs a step computes."""

    request_id: int
    first_row: int
    targets: tuple[int, ...]
    top_count: int


def scored_spans(chunks: Sequence[Row], admissions: Mapping[int, Admission]) -> list[ScoredSpan]:
    """Returns a span for each prefill chunk whose request wants prompt logprobs."""
    spans, offset = [], 0
    for chunk in chunks:
        admission = admissions[chunk.slot]
        if admission.scores_prompt:
            targets = admission.token_ids[chunk.start + 1 : chunk.start + 1 + chunk.length]
            top_count = admission.params.prompt_logprobs or 0
            spans.append(ScoredSpan(chunk.request_id, offset, targets, top_count))
        offset += chunk.length
    return spans


def score_tiles(spans: Sequence[ScoredSpan]) -> tuple[ScoreInputs[HostArray], ...]:
    """Concatenates the spans' positions, and cuts them into tiles."""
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
    """Pads `(row, target, top_count)` entries to one tile."""
    padded = [*entries, *[(0, 0, -1)] * (SCORE_TILE_ROWS - len(entries))]
    return ScoreInputs(*np.array(padded, np.int32).T.copy())

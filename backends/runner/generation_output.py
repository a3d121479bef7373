"""Turns a generation step's downloads into its `StepOutput`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from ferrule.backends.runner.prompt_logprobs import ScoredSpan
from ferrule.backends.runner.sampling_state import SamplingBatch
from ferrule.core.contract.device import Download, HostArray
from ferrule.core.contract.executor import PendingStep
from ferrule.core.contract.sampler import LogprobRows
from ferrule.core.plan import StepOutput
from ferrule.core.request import TokenLogprobs


@dataclass(slots=True)
class PendingGeneration(PendingStep):
    """A generation step that is running on the device.

    It refers to requests by id, because a later step may give their slots to other requests.
    """

    scored_spans: Sequence[ScoredSpan]
    score_tiles: Sequence[Download]
    head: tuple[SamplingBatch, Download] | None = None
    """The sampled rows and their download. None until sampling is launched, if it ever is."""

    def result(self) -> StepOutput:
        prompt_logprobs = self._prompt_logprobs() if self.scored_spans else {}
        if self.head is None:
            return StepOutput([], {}, prompt_logprobs)
        batch, download = self.head
        sampled, token_logprobs, scored = download.wait()
        count = len(batch.request_ids)
        token_ids = sampled[:count, None].tolist()
        failed_rows = (~np.isfinite(token_logprobs[:count])).nonzero()[0].tolist()
        non_finite = tuple([batch.request_ids[row] for row in failed_rows])
        logprobs = {
            request_id: [_entry(token_ids[row][0], _row(scored, row), top_count)]
            for request_id, row, top_count in batch.logprobs_requests
        }
        return StepOutput(token_ids, logprobs, prompt_logprobs, non_finite=non_finite)

    def _prompt_logprobs(self) -> dict[int, list[TokenLogprobs]]:
        scores = chain.from_iterable(_rows(tile.wait()) for tile in self.score_tiles)
        return {
            span.request_id: [
                _entry(target, next(scores), span.top_count) for target in span.targets
            ]
            for span in self.scored_spans
        }


def _row(scored: LogprobRows[HostArray], row: int) -> LogprobRows[HostArray]:
    return LogprobRows(*(column[row] for column in scored))


def _rows(scored: LogprobRows[HostArray]) -> Iterator[LogprobRows[HostArray]]:
    return (_row(scored, row) for row in range(len(scored.logprobs)))


def _entry(token_id: int, row: LogprobRows[HostArray], top_count: int) -> TokenLogprobs:
    return TokenLogprobs(
        token_id,
        float(row.logprobs),
        int(row.ranks),
        row.top_token_ids[:top_count].tolist(),
        row.top_logprobs[:top_count].tolist(),
    )

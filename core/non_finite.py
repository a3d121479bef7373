"""Finds the requests for which a step's arithmetic has overflowed."""

from math import isfinite

import numpy as np

from ferrule.core.plan import StepOutput


def non_finite_requests(output: StepOutput) -> list[int]:
    """Returns the ids of requests with NaN or infinity in their logits, logprobs or pooled row."""
    found = set(output.non_finite)
    for scored in (output.logprobs, output.prompt_logprobs):
        for request_id, entries in scored.items():
            for entry in entries:
                if not isfinite(sum(entry.top_logprobs, entry.logprob)):
                    found.add(request_id)
    for request_id, row in output.pooled.items():
        if not np.isfinite(np.frombuffer(row, "<f4")).all():
            found.add(request_id)
    return sorted(found)

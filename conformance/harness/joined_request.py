"""Serves a request whose long prefix is made of the cached blocks of a few short prompts.

That costs no prefill. It works for a model of one layer, whose keys and values depend on nothing
but their own tokens and the positions at which they were written.
"""

from collections.abc import Sequence

import numpy as np

from ferrule.conformance.check import case, require
from ferrule.conformance.harness.request_record import RequestRecord, verify_logprobs
from ferrule.conformance.harness.traffic import TrafficGenerator, greedy
from ferrule.conformance.reference.decoder import ReferenceDecoder
from ferrule.conformance.reference.ops import log_softmax
from ferrule.core.plan import Admission, Row, StepPlan

_OWN_TOKENS, _OUTPUT_TOKENS, _TOP = 3, 3, 2
_ERROR_PER_KEY = 2**-24
"""What each key adds to the tolerance: one rounding of a float32 sum.

The prefix repeats a few keys and values, so a plain sum rounds the same way at each of them, and
its error grows with their number. Over distinct keys, the same sum errs a hundred times less.
"""


def run_joined(
    traffic: TrafficGenerator, pieces: Sequence[RequestRecord], unit: int, count: int
) -> None:
    """Verifies a request that starts with `count` repeats of the pieces' first `unit` tokens."""
    harness, size = traffic.harness, traffic.harness.settings.block_size
    admitted = {new.request_id: new for plan in traffic.plans for new in plan.admitted}
    # Each piece fills a stretch of its own, so that losing any stretch changes the output.
    chosen = [pieces[index * len(pieces) // count] for index in range(count)]
    tokens = [token for piece in chosen for token in piece.prompt[:unit]]
    blocks = [b for piece in chosen for b in admitted[piece.request_id].block_ids[: unit // size]]
    cached, spare = len(tokens), reversed(range(harness.plan.num_blocks))
    tokens += traffic.prompt(_OWN_TOKENS)
    blocks += [next(spare) for _ in range(-(-_OWN_TOKENS // size))]

    id_, params = next(harness.request_ids), greedy(_OUTPUT_TOKENS, logprobs=_TOP)
    admission = Admission(id_, 0, tuple(tokens), len(tokens), tuple(blocks), params, seed=0)
    plan = StepPlan(admitted=(admission,), last_chunks=(Row(id_, 0, cached, _OWN_TOKENS),))
    harness.release_slots()
    steps = []
    for _ in range(_OUTPUT_TOKENS):
        with case(f"position {len(tokens) - 1}"):
            output = harness.submit(plan).result()
            require(not output.non_finite, "finite results", "NaN or infinity")
        steps.append((harness.describe(plan), output.logprobs[id_][0]))
        new_blocks = () if len(tokens) % size else (next(spare),)
        plan = StepPlan(generation=(Row(id_, 0, len(tokens), 1, new_blocks),))
        tokens += output.token_ids[0]

    positions, first = np.arange(len(tokens) - 1), cached + _OWN_TOKENS - 1
    positions[:cached] %= unit
    assert isinstance(harness.reference, ReferenceDecoder)
    logits = harness.reference.logits(tokens[:-1], first, positions)
    tolerance = traffic.tolerance + cached * _ERROR_PER_KEY
    for position, (step, entry), row in zip(positions[first:], steps, logits, strict=True):
        with case(f"position {position}, in {step}"):
            error = verify_logprobs(entry, log_softmax(row), tokens[position + 1], _TOP, tolerance)
        traffic.largest_error = max(traffic.largest_error, error)

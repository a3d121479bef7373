"""Reads a cause from the positions at which an engine's logprobs go wrong."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ferrule.conformance.compare import LOGPROB_TOLERANCE
from ferrule.conformance.evidence import Finding
from ferrule.conformance.families import POISON_TOKEN
from ferrule.conformance.harness.request_record import RequestRecord
from ferrule.conformance.harness.traffic import TrafficGenerator
from ferrule.conformance.reference.ops import log_softmax

_LONGEST_PROMPT = 2048
"""The reference is too slow for longer ones."""


class _Position(NamedTuple):
    request: int
    position: int
    error: float
    is_decode: bool
    chunk_start: int
    """The first position of the step's row that computed it."""


def read_traffic(traffic: TrafficGenerator) -> Finding | None:
    """Compares every reported logprob, where the check stopped at the first wrong one."""
    found = [each for record in traffic.records.values() for each in _positions(traffic, record)]
    wrong = [each for each in found if not each.error <= traffic.tolerance]
    if not wrong:
        return None
    # An error just within the tolerance is no evidence that a position is right.
    worst = max(each.error for each in wrong)
    right = [each for each in found if each.error <= min(traffic.tolerance, worst / 8)]
    if traffic.tolerance < LOGPROB_TOLERANCE["float16"] and len(right) <= len(found) / 4:
        for precision, dtype in (("float16 or TF32", "float16"), ("bfloat16", "bfloat16")):
            if worst <= LOGPROB_TOLERANCE[dtype] / 3:  # type: ignore[index]
                observation = f"logprobs are off by up to {worst:.1g} at nearly every position"
                return Finding(observation, f"it looks like rounding to {precision} somewhere")
    return _place(wrong, right, traffic.harness.settings.block_size)


def _place(wrong: Sequence[_Position], right: Sequence[_Position], block_size: int) -> Finding:
    first, last_right = (
        min(each.position for each in wrong),
        max((e.position for e in right), default=-1),
    )
    spared = {each.request for each in right} - {each.request for each in wrong}
    in_decode = {each.is_decode for each in wrong}
    edge = first // block_size * block_size
    if edge and 0 <= last_right < edge and (first == edge or len(in_decode) == 2):
        observation = f"logprobs are right until the block edge at position {edge}, and wrong after"
        return Finding(observation, "a block table is cut short, stale or misread", False)
    if in_decode == {True} and any(not each.is_decode for each in right):
        if any(each.is_decode for each in right):
            observation = f"logprobs are wrong only in some decode steps, first at position {first}"
            return Finding(observation, "it depends on the batch or on an earlier step", False)
        cause = "the decode path differs: its kernel, its graph's inputs, or the token fed back"
        return Finding(
            "logprobs are right in prefill, and wrong in every decode step", cause, False
        )
    if right and all(e.chunk_start for e in wrong) and not any(e.chunk_start for e in right):
        observation = "logprobs are wrong only where earlier tokens come from the KV cache"
        return Finding(observation, "a row is taken to start at 0, or cached KV is wrong", False)
    if in_decode == {False} and any(each.is_decode for each in right):
        cause = "the prefill path differs, though the KV that it writes is right"
        return Finding("logprobs are wrong in prefill only", cause, False)
    if spared:
        observation = f"logprobs are wrong in some requests, and right in {len(spared)} beside them"
        return Finding(observation, "it depends on a request's row, slot, blocks or length", False)
    if not right:
        return Finding("logprobs are wrong at every position that was reported", None, False)
    return Finding(f"logprobs first go wrong at position {first}", None, False)


def _positions(traffic: TrafficGenerator, record: RequestRecord) -> list[_Position]:
    first = len(record.prompt) - 1
    entries = dict(enumerate(record.prompt_logprobs)) | dict(enumerate(record.logprobs, first))
    if not entries or first > _LONGEST_PROMPT or POISON_TOKEN in record.prompt:
        return []
    tokens = (record.prompt + record.token_ids)[: max(entries) + 1]
    expected = log_softmax(traffic.harness.reference.logits(tokens))
    rows = [
        (row, row in plan.generation)
        for plan in traffic.plans
        for row in plan.rows
        if row.request_id == record.request_id
    ]
    found = []
    for row, is_decode in rows:
        for position in range(row.start, row.start + row.length):
            if (entry := entries.pop(position, None)) is not None:
                ids = np.clip([entry.token_id, *entry.top_token_ids], 0, expected.shape[1] - 1)
                values = np.array([entry.logprob, *entry.top_logprobs])
                error = float(abs(values - expected[position, ids]).max())
                found.append(_Position(record.request_id, position, error, is_decode, row.start))
    return found

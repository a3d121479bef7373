"""Checks the ops that fill in tokens, sample greedily and give logprobs, on which later tiers rely."""

from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.compare import require_equal
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.harness.request_record import verify_logprobs
from ferrule.conformance.harness.sampler import Draw, try_draws
from ferrule.conformance.reference.ops import log_softmax
from ferrule.core.contract.sampler import FillTokens, Logprobs, LogprobsSpec, Sampler
from ferrule.core.request import TokenLogprobs

checks = Checks("ops")

_LOGPROB_TOLERANCE = 1e-4
"""The allowed error in any precision: the logits are exact, and the result is float32."""


class VocabSize(int):
    """A vocabulary size that prints as a case description."""

    def __str__(self) -> str:
        return f"a vocabulary of {int(self)}"


def vocab_sizes(target: BackendUnderTest) -> list[VocabSize]:
    """Returns the sizes to test. The larger exceeds 16 bits, and spans many kernel tiles."""
    return target.profile.cases([VocabSize(259)], [VocabSize(70_001)])


@checks.add(
    "fill-tokens",
    rule="FillTokens replaces each id `-1 - slot` with the slot's last token, and keeps the rest",
    cause="id 0 is taken for a placeholder, or the slot is off by one",
)
def fill_tokens(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, tokens: int) -> None:
        op: FillTokens[Any] = harness.op(FillTokens)
        last_tokens = np.array([70_001, 11, 0, 2**17 + 1])
        token_ids = np.resize([-1, 0, -4, 150_001, -3, 5, -2], tokens)
        filled = harness.call(op, harness.put(token_ids), harness.put(last_tokens))
        require(filled.dtype == np.int32, "int32 ids", filled.dtype)
        expected = [last_tokens[-1 - id_] if id_ < 0 else id_ for id_ in token_ids]
        require_equal("ids", filled, np.array(expected))

    return target.sweep(FillTokens, target.profile.cases([1, 7], [1100]), attempt)


@checks.add(
    "greedy",
    rule="at temperature 0 the sampler takes the likeliest token, the lowest id in a tie, and "
    "records it in the row's slot",
    cause="the vocabulary's tail is skipped, a tie goes to the higher id, or a stale bias is used",
)
def greedy(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, size: VocabSize) -> None:
        first, last, tied, negative, broken = harness.random(5, size)
        negative[...] = -64
        first[0] = last[-1] = 9
        tied[[7, size // 2, -2]] = 9
        negative[100] = -63
        draws = [
            Draw("the first token is the best", first, 0),
            Draw("the last token is the best", last, size - 1),
            Draw("three tokens tie", tied, 7),
            Draw("all logits are negative", negative, 100),
            Draw("the logits are NaN", broken * np.nan, None),
        ]
        try_draws(harness, draws)
        if size < 1000:
            with case("logits cut from a wider array, between columns of NaN"):
                try_draws(harness, draws, sliced=True)

    return target.sweep(Sampler, vocab_sizes(target), attempt)


@checks.add(
    "logprobs",
    rule="Logprobs gives float32 logprobs and ranks of the targets, and the top tokens in order",
    cause="the softmax is taken in 16 bits or without its maximum, or ties count towards the rank",
)
def logprobs(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, size: VocabSize) -> None:
        op: Logprobs[Any] = harness.op(Logprobs, LogprobsSpec(int(size), max_top=5))
        logits, counts = harness.random(5, size, std=3), np.array([5, 0, -1, 3, 2])
        logits[2] = np.nan
        logits[3, [4, 200, -1]] = 20
        logits[4, [9, 11]] = 200, 199
        targets = np.array([logits[0].argmax(), 0, 0, size - 1, 11])
        arrays = harness.put(logits), harness.put(targets), harness.put(counts)
        scored = harness.call(op, *arrays)
        types = [str(column.dtype) for column in scored]
        require(types == ["float32", "int32", "int32", "float32"], "32-bit results", types)
        for row in np.flatnonzero(counts >= 0):
            token, count = int(targets[row]), int(counts[row])
            logprob, rank, top_ids, top_values = (column[row].tolist() for column in scored)
            entry = TokenLogprobs(token, logprob, rank, top_ids[:count], top_values[:count])
            with case(f"row {row}, with {count} top tokens"):
                verify_logprobs(entry, log_softmax(logits[row]), token, count, _LOGPROB_TOLERANCE)
                exact_rank = 1 + np.sum(logits[row] > logits[row, token])
                require(rank == exact_rank, f"rank {exact_rank}", rank)

    return target.sweep(Logprobs, vocab_sizes(target), attempt)

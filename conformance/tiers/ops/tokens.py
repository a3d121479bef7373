"""Checks the ops for slot state, greedy sampling and logprobs, on which later tiers rely."""

from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.compare import require_equal
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.harness.request_record import verify_logprobs
from ferrule.conformance.harness.sampler import Draw, try_draws
from ferrule.conformance.reference.ops import log_softmax
from ferrule.conformance.tiers.ops.rowwise import Shape
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.sampler import FillTokens, Logprobs, LogprobsSpec, PutRow, Sampler
from ferrule.core.contract.slot_rows import PutSparseRows, SparseRows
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
    "put-row",
    rule="PutRow replaces one row of a table and leaves the others",
    cause="the write runs past the row's end, or goes through a narrower type",
)
def put_row(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        op: PutRow[Any] = harness.op(PutRow)
        size = (shape.rows + 1, shape.features)
        for values in (
            harness.rng.integers(2**30, size=size, dtype=np.int32),
            harness.random(*size),
        ):
            row, expected = values[0], values[1:]
            if row.dtype == np.float32:
                row[0] = -np.inf
            table = harness.put(expected, "float32")
            for index in sorted({0, shape.rows // 2, shape.rows - 1}):
                table = op(table, *harness.device.upload((np.array([index], np.int32), row)))
                expected[index] = row
                require_equal(f"{row.dtype} table", harness.get(table), expected)

    return target.sweep(PutRow, target.profile.cases([Shape(3, 259)], [Shape(5, 50_001)]), attempt)


@checks.add(
    "put-sparse-rows",
    rule="PutSparseRows gives the named rows zeros, -inf where a mask has no bit, and then their "
    "entries, and leaves the other rows",
    cause="bits are read from the wrong end, the sign bit is lost, or old values are left in a row",
)
def put_sparse_rows(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, shape: Shape) -> None:
        (count, vocab), rng = (shape.rows, shape.features), harness.rng
        op: PutSparseRows[Any] = harness.op(PutSparseRows, vocab)
        slots = rng.permutation(count + 2)[:count].astype(np.int32)
        bits = rng.integers(2, size=(count, -(-vocab // 32) * 32), dtype=np.uint8)
        words = np.packbits(bits, axis=1, bitorder="little").view(np.int32)
        for dtype, masks, entries in (
            (np.int32, None, count * vocab // 9),
            (np.float32, None, 1),
            (np.float32, words, 5),
            (np.float32, words, 0),
        ):
            expected: HostArray = rng.integers(1, 2**30, (count + 2, vocab)).astype(dtype)
            table = harness.put(expected, "float32")
            rows, tokens = np.divmod(rng.choice(count * vocab, entries, replace=False), vocab)
            values = rng.integers(2**30, size=entries).astype(dtype)
            expected[slots] = 0 if masks is None else np.where(bits[:, :vocab], 0, -np.inf)
            expected[slots[rows], tokens] = values
            table = op(
                table, SparseRows(slots, masks, slots[rows], tokens.astype(np.int32), values)
            )
            with case(f"{entries} entries, {'without' if masks is None else 'with'} masks"):
                require_equal(f"{expected.dtype} table", harness.get(table), expected)

    shapes = target.profile.cases([Shape(3, 259)], [Shape(17, 64), Shape(2, 70_001)])
    return target.sweep(PutSparseRows, shapes, attempt)


@checks.add(
    "download-order",
    rule="a download holds the values of the moment it was started, whatever is issued later",
    cause="`download` returns a view of the array, or puts the copy off until `wait`",
)
def download_order(target: BackendUnderTest) -> str:
    with target.op_harness(target.config()) as harness:
        op: PutSparseRows[Any] = harness.op(PutSparseRows, 8)
        table, downloads = harness.device.zeros((1, 8), "int32"), []
        slots, tokens = np.zeros(8, np.int32), np.arange(8, dtype=np.int32)
        for value in range(3):
            table = op(table, SparseRows(slots[:1], None, slots, tokens, slots + value))
            downloads.append(harness.device.download(table))
        for value, download in enumerate(downloads):
            require_equal(f"download {value}", download.wait(), np.full((1, 8), value))
    return "3 downloads under way at once"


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

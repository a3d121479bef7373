"""Checks `Logprobs`, on which the later tiers rely to see a model's output."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.harness.ops import OpHarness, exact_in
from ferrule.conformance.harness.request_record import verify_logprobs
from ferrule.conformance.reference.ops import log_softmax
from ferrule.conformance.tiers.ops.sizes import Cases, sweep
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.sampler import Logprobs, LogprobsSpec
from ferrule.core.request import TokenLogprobs

checks = Checks("ops")

_SORTS_OF_ROW = 10
_TOLERANCE = 1e-4
"""The allowed error in any precision: the logits are exact, and the result is float32."""


@dataclass(frozen=True, slots=True)
class LogprobsCase:
    """The size of the logits, and the most top tokens that a row may ask for."""

    rows: int
    vocab_size: int
    max_top: int = 20

    def __str__(self) -> str:
        return f"{self.rows} rows, a vocabulary of {self.vocab_size}, max_top {self.max_top}"


def _rows(harness: OpHarness, size: int, top: int) -> Iterator[tuple[str, HostArray, int, int]]:
    """Yields a description, the logits, the target and the top count of each sort of row."""

    def row(ids: Any = (), values: Any = (), shift: float = 0) -> HostArray:
        # No two logits are so close that their float32 logprobs tie.
        logits = np.round(harness.values(size, std=3) * 2**10) / 2**10 + shift
        logits[list(ids)] = values
        return exact_in(logits, harness.logits_type)

    last, some, adjacent = size - 1, min(top, 3), range(size - min(top, size // 2), size)
    while True:
        yield "the last token is the best", row([last], 14), last, top
        yield "the target is the least likely", row([last - 1], -120), last - 1, 0
        yield "the best are adjacent", row(adjacent, 12 + harness.values(len(adjacent))), 0, top
        yield "a row that nobody reads", np.full(size, np.nan, np.float32), 0, -1
        yield "three tokens tie", row([4, size // 2, last], 20), last, some
        yield "logits beyond the range of `exp`", row([9, 11], [200, 199]), 11, min(top, 2)
        yield "all logits are far below 0", row(shift=-200), size // 2, top
        yield "all logits are equal", np.ones(size, np.float32), last, top
        yield "half of the logits are -inf", row(range(size // 2), -np.inf), last, some
        yield "random logits", row(), int(harness.rng.integers(size)), top - 1


def _try_rows(harness: OpHarness, each: LogprobsCase, skip: int = 0, sliced: bool = False) -> None:
    op: Logprobs[Any] = harness.op(Logprobs, LogprobsSpec(each.vocab_size, each.max_top))
    rows = list(islice(_rows(harness, each.vocab_size, each.max_top), skip, skip + each.rows))
    # As in serving, most rows of a large batch want no top tokens, which saves a simulator minutes.
    for index in range(_SORTS_OF_ROW, each.rows - _SORTS_OF_ROW):
        if index % 7:
            rows[index] = *rows[index][:3], min(rows[index][3], 0)
    _, table, targets, counts = map(np.array, zip(*rows, strict=True))
    logits, guards = (
        harness.put_between_guards(np.maximum(table, -(2**14)))  # it would make NaN of -inf
        if sliced
        else (harness.put(table, harness.logits_type), None)
    )
    scored = harness.call(op, logits, harness.put(targets), harness.put(counts), guards=guards)
    types = [str(column.dtype) for column in scored]
    require(types == ["float32", "int32", "int32", "float32"], "32-bit results", types)
    shapes = [column.shape for column in scored]
    wanted = [(each.rows,), (each.rows,), (each.rows, each.max_top), (each.rows, each.max_top)]
    require(shapes == wanted, f"results of shapes {wanted}", shapes)
    for index, (description, row, token, count) in enumerate(rows):
        if count >= 0:
            logprob, rank, top_ids, top_values = (column[index].tolist() for column in scored)
            entry = TokenLogprobs(token, logprob, rank, top_ids[:count], top_values[:count])
            with case(f"row {index}, with {count} top tokens: {description}"):
                verify_logprobs(entry, log_softmax(row), token, count, _TOLERANCE)
                exact_rank = 1 + np.sum(row > row[token])
                require(rank == exact_rank, f"rank {exact_rank}", rank)


@checks.add(
    "logprobs",
    rule="Logprobs gives float32 logprobs and ranks of the targets, and the top tokens in order",
    cause="the softmax is taken in 16 bits or without its maximum, the log is taken of a "
    "probability that has underflowed, or ties count towards the rank",
)
def logprobs(target: BackendUnderTest) -> str:
    tops = 2, 3, 5, 8, 9, 16, 17, 32, 33, 64, 65, 129, 256, 257
    sizes = [LogprobsCase(10 if top <= 33 else 3, 4224, top) for top in tops]
    sizes += [LogprobsCase(2, 4224, 1025), LogprobsCase(1, 2176, 2176)]
    edges = []
    for power in range(6, 19):
        rows, size = 2 ** min(max(17 - power, 1), 10), 2**power
        # Rows fall as the vocabulary rises, but once both are large, as in a real decode step.
        sizes.append(LogprobsCase(67 if power == 15 else rows + 1, size + 128))
        edges += [
            LogprobsCase(min(rows, 256), size),
            LogprobsCase(2, size + 1 if power % 2 else size - 1),
        ]
    cases = Cases(
        basic=[LogprobsCase(10, 259, 5)],
        quick=[LogprobsCase(1, 128, 128), LogprobsCase(3, 65_664), LogprobsCase(34, 128, 1)],
        varied=[LogprobsCase(10, 256, 1), LogprobsCase(10, 259, 259), LogprobsCase(10, 1024)],
        sizes=[*sizes, LogprobsCase(10, 151_936, 40)],
        edges=edges,
    )

    def attempt(harness: OpHarness, each: LogprobsCase, every_way: bool) -> None:
        _try_rows(harness, each)
        if every_way:
            sliced = harness.logits_type == harness.precision.activations
            with case("a second call" + ", on logits cut from a wider array" * sliced):
                _try_rows(harness, each, skip=3, sliced=sliced)
        if each == cases.varied[-1]:
            for skip in range(each.rows):
                with case("one row alone"):
                    _try_rows(harness, LogprobsCase(1, each.vocab_size), skip)

    return sweep(target, Logprobs, cases, attempt)


@checks.add(
    "non-finite-logits",
    rule="Logprobs gives a non-finite logprob for a row with NaN or +inf, and for no other row",
    cause="logits are clamped, a maximum or an exponential drops NaN, or a count of 0 is skipped",
)
def non_finite_logits(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, each: LogprobsCase, _every_way: bool) -> None:
        size = each.vocab_size
        op: Logprobs[Any] = harness.op(Logprobs, LogprobsSpec(size, each.max_top))
        faults = {
            "NaN first": (0, np.nan),
            "finite logits": (0, 1.0),
            "NaN last": (size - 1, np.nan),
            "+inf": (size // 2, np.inf),
            "all NaN": (slice(None), np.nan),
            "all -inf": (slice(None), -np.inf),
            "-inf in the second half": (slice(size // 2, None), -np.inf),
            "NaN among -inf": (slice(size // 2, None), -np.inf),
            "NaN with its sign bit set": (size // 3, -np.nan),
            "+inf at the target": (7, np.inf),
        }
        table = harness.values(len(faults), size)
        for row, (place, value) in zip(table, faults.values(), strict=True):
            row[place] = value
        table[list(faults).index("NaN among -inf"), -2] = np.nan
        logits = harness.put(table, harness.logits_type)
        for count in target.profile.cases([0], [1]):
            targets, counts = (harness.put(np.full(each.rows, value)) for value in (7, count))
            scored = harness.call(op, logits, targets, counts).logprobs
            for description, row, logprob in zip(faults, table, scored, strict=True):
                is_finite = np.isfinite(row.max())
                with case(f"{description}, with {count} top tokens"):
                    wanted = "a finite logprob" if is_finite else "NaN or infinity"
                    require(np.isfinite(logprob) == is_finite, wanted, logprob)

    cases = Cases(
        basic=[LogprobsCase(10, 259, 5)],
        quick=[LogprobsCase(10, 8320, 1)],
        varied=[LogprobsCase(10, 1024)],
        sizes=[LogprobsCase(10, 70_001), LogprobsCase(10, 151_936, 40)],
    )
    return sweep(target, Logprobs, cases, attempt)

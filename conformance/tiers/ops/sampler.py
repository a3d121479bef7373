"""Checks the sampler op: greedy rows, penalties, noise and filters, and then all at once."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.harness.sampler import Draw, try_draws
from ferrule.conformance.tiers.ops.draws import (
    flat_filter_draws,
    greedy_draws,
    noise_draws,
    penalty_draws,
    steep_filter_draws,
)
from ferrule.conformance.tiers.ops.sizes import Cases, sweep
from ferrule.core.contract.sampler import Sampler

checks = Checks("ops")


@dataclass(frozen=True, slots=True)
class Batch:
    """The rows in each call, the vocabulary's size, and how many of a check's draws to try."""

    rows: int
    vocab_size: int
    draws: int | None = None
    """None for all. A check's most telling draws come first."""

    def __str__(self) -> str:
        return f"a vocabulary of {self.vocab_size}"


def _sweep_draws(
    target: BackendUnderTest, draws: Callable[[OpHarness, int], Iterable[Draw]], far_draws: int
) -> str:
    """Tries draws in calls of one size, so that a compiling backend meets few shapes."""

    def attempt(harness: OpHarness, batch: Batch, _every_way: bool) -> None:
        remaining = islice(draws(harness, batch.vocab_size), batch.draws)
        while chunk := list(islice(remaining, batch.rows)):
            try_draws(harness, chunk, padding=batch.rows - len(chunk))

    cases = Cases(
        basic=[Batch(8, 259, draws=target.profile.pick(24, None))],
        # A row alone takes the shortcuts for a batch in which no row has some setting.
        quick=[Batch(1, 256, draws=12), Batch(2, 65_664, draws=2)],
        varied=[Batch(1, 256), Batch(8, 4224)],
        sizes=[Batch(8, 70_001, draws=far_draws), Batch(8, 262_272, draws=8)],
    )
    return sweep(target, Sampler, cases, attempt)


@checks.add(
    "greedy",
    rule="at temperature 0 the sampler takes the likeliest token, the lowest id in a tie, and "
    "records it in the row's slot",
    cause="the vocabulary's tail is skipped, a tie goes to the higher id, or a stale bias is used",
)
def greedy(target: BackendUnderTest) -> str:
    rows = min(8, target.backend.step_limits().max_sequences)

    def draws(harness: OpHarness, size: int) -> list[Draw]:
        listed = list(greedy_draws(harness, size))
        if size == 259 and harness.logits_type == harness.precision.activations:
            with case("logits cut from a wider array, between columns of NaN"):
                try_draws(harness, listed[:rows], sliced=True)
        return listed

    return _sweep_draws(target, draws, 8)


@checks.add(
    "penalties",
    rule="the bias and the repetition, frequency and presence penalties apply, in that order",
    cause="what the case names is mishandled. Often a negative logit is divided, or `history` is "
    "read in too few bits, or with the prompt's bit as a count",
)
def penalties(target: BackendUnderTest) -> str:
    return _sweep_draws(target, penalty_draws, 16)


@checks.add(
    "noise",
    rule="the draw is the contract's function of the logits, the temperature and the noise key",
    cause="the runtime's generator is used, the hash shifts a signed integer, or `u` loses bits",
)
def noise(target: BackendUnderTest) -> str:
    return _sweep_draws(target, noise_draws, 16)


def _filter_draws(harness: OpHarness, size: int) -> Iterator[Draw]:
    counts = [2**power + step for power in range(1, size.bit_length()) for step in (0, 1)]
    counts = [count for count in counts if count < size]
    if size > 5000:  # the smaller vocabularies have had the lower rungs
        counts = [50, *(count for count in counts if count > 4097 and count % 2)]
        yield from flat_filter_draws(harness, size, counts[::-1])
    steep = steep_filter_draws(harness, size)
    yield from islice(steep, 14)
    yield from flat_filter_draws(harness, size, [size - 1, 70])
    yield from steep
    yield from flat_filter_draws(harness, size, counts)


@checks.add(
    "filters",
    rule="top-k, top-p and min-p keep exactly their tokens, in that order and after temperature",
    cause="the token that crosses top-p is dropped, only the likeliest few tokens are looked at, "
    "or the filters are applied in another order",
)
def filters(target: BackendUnderTest) -> str:
    return _sweep_draws(target, _filter_draws, 32)


def _mixed_draws(harness: OpHarness, size: int) -> list[Draw]:
    """Returns a few draws of each sort, all of which need the far end of the vocabulary."""
    return list(
        chain(
            islice(greedy_draws(harness, size), 2),
            islice(penalty_draws(harness, size), 2, 5),
            islice(noise_draws(harness, size), 1),
            flat_filter_draws(harness, size, [size * 3 // 4]),
        )
    )


@checks.add(
    "sampler-batches",
    rule="each row gets its own settings and slot, at any size and beside padding and idle slots",
    cause="a tail of the rows or of the vocabulary is skipped, one row's settings serve for all, "
    "or something is kept from the last call",
)
def batches(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, batch: Batch, _every_way: bool) -> None:
        draws, padding = _mixed_draws(harness, batch.vocab_size), 2 * (batch.rows % 2 == 0)
        live, is_small = max(batch.rows - padding, 1), batch.rows * batch.vocab_size < 2**17
        # The same slots get other settings in the second call.
        for _ in range(1 + is_small):
            order = harness.rng.permutation(max(live, len(draws)))[:live] % len(draws)
            chosen, idle = [draws[index] for index in order], 600 if batch.vocab_size < 600 else 1
            try_draws(harness, chosen, padding=batch.rows - live, idle_slots=idle)

    sizes = [Batch(9, size) for size in (33, 65, 129)]
    edges = []
    for power in range(8, 19):
        rows, size = 2 ** max(18 - power, 3), 2**power
        # Rows fall as the vocabulary rises, but once both are large, as in a real decode step.
        sizes.append(Batch(67 if power == 15 else rows + 1, size + 128))
        edges.append(Batch(max(rows, 12), size))
        if power < 18:
            edges.append(Batch(9, size + 1) if power % 2 else Batch(max(rows - 1, 9), size - 1))
    cases = Cases(
        basic=[Batch(8, 259)],
        quick=[Batch(34, 128)],
        sizes=sizes,
        edges=[*edges, *(Batch(rows, 1024) for rows in (5, 4, 3, 2))],
    )
    return sweep(target, Sampler, cases, attempt)

"""Checks the sampler op, on logits and noise keys chosen to expose each edge case."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, case, require
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.harness.sampler import Draw, try_draws
from ferrule.conformance.reference import sampling as reference
from ferrule.conformance.tiers.ops.tokens import VocabSize, vocab_sizes
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.sampler import Logprobs, LogprobsSpec, Sampler
from ferrule.core.sampling import SamplingParams

checks = Checks("ops")

_MIN_MARGIN = 0.01
"""The lead, in logits, that an expected token needs. Far more than float32 rounding can undo."""


def _penalty_draws(size: int) -> Iterator[Draw]:
    """Yields two draws for each rule: a rival just below the adjusted token, then just above."""
    token, rival = size - 1, 3
    rules: list[tuple[str, float, dict[str, Any], int, int]] = [
        # A description, the token's logit, the settings, its count in the prompt and the output.
        ("a bias", -3, {"logit_bias": {token: 5.5}}, 0, 0),
        ("repetition of a positive logit, in the prompt", 6, {"repetition_penalty": 2}, 1, 0),
        ("repetition of a negative logit, thrice output", -2, {"repetition_penalty": 2}, 0, 3),
        ("frequency, which leaves out the prompt", 6, {"frequency_penalty": 1.5}, 1, 3),
        ("presence, counted once", 6, {"presence_penalty": -1.5}, 0, 3),
        ("presence, which leaves out the prompt", 6, {"presence_penalty": 2}, 1, 0),
        (
            "bias, repetition, frequency and presence, in that order",
            -2,
            {"logit_bias": {token: 10}, "repetition_penalty": 4}
            | {"frequency_penalty": 2, "presence_penalty": 1},
            0,
            2,
        ),
    ]
    for description, logit, settings, in_prompt, in_output in rules:
        params = SamplingParams(temperature=0, **settings)
        prompt, output = [token] * in_prompt, [token] * in_output
        for margin, winner in ((-0.125, token), (0.125, rival)):
            logits = np.full(size, -20, np.float32)
            logits[token] = logit
            logits[rival] = (
                reference.apply_penalties(logits, params, prompt, output)[token] + margin
            )
            yield Draw(description, logits, winner, params, prompt=prompt, output=output)
    ranked = np.zeros(size, np.float32)
    ranked[[token, rival]] = 9, 1
    yield Draw("the best token is banned", ranked, rival, banned=[token])
    all_others = [other for other in range(size) if other != 17]
    hot = SamplingParams(temperature=5, top_k=4, top_p=0.9)
    yield Draw("a draw with one token left unbanned", ranked, 17, hot, banned=all_others)


def _random_key(rng: np.random.Generator) -> list[int]:
    key: list[int] = rng.integers(-(2**31), 2**31, 2).tolist()
    return key


def _winner(perturbed: HostArray) -> int | None:
    """Returns the token with the highest score, or None if its lead is too small."""
    second, first = np.partition(perturbed, -2)[-2:]
    return int(perturbed.argmax()) if first - second > _MIN_MARGIN else None


def _edge_draws(
    description: str, logits: HostArray, params: SamplingParams, rng: np.random.Generator
) -> Iterator[Draw]:
    """Yields a draw whose noise favours the last token kept, and one for the first token cut."""
    order = np.argsort(-logits, kind="stable")
    count = int(reference.filter_mask(logits, params).sum())
    for place, edge in ((count - 1, "the last token to be kept"), (count, "the first to be cut")):
        candidates = order[: place + 1]
        while True:
            key = _random_key(rng)
            perturbed = reference.gumbel_scores(
                logits[candidates], params.temperature, key, candidates
            )
            winner = _winner(perturbed[:count])
            if _winner(perturbed) == place and winner is not None:
                break
        label = f"{description}, with noise that favours {edge}"
        yield Draw(label, logits, int(order[winner]), params, key)


def _filter_draws(harness: OpHarness, size: int) -> Iterator[Draw]:
    """Yields draws at each filter's edge. The top 100 logits fall by 1/32 each, at random ids."""
    logits = np.full(size, -24, np.float32)
    top_ids = harness.rng.permutation(size)[:100]
    logits[top_ids] = 2 - np.arange(100) / 32
    tied = logits.copy()
    tied[top_ids[3:6]] = tied[top_ids[3]]

    def top_p(keeping: int, **settings: Any) -> SamplingParams:
        """Returns parameters whose top-p is midway between keeping one token fewer and more."""
        cumulative = reference.distribution(logits, SamplingParams(**settings))[top_ids].cumsum()
        return SamplingParams(top_p=cumulative[keeping - 2 : keeping].mean(), **settings)

    def min_p(keeping: int, temperature: float) -> SamplingParams:
        floor = np.exp(-(keeping - 0.5) / 32 / temperature)
        return SamplingParams(min_p=floor, temperature=temperature)

    cases = [
        ("top-k 2", logits, SamplingParams(top_k=2)),
        ("top-k 70", logits, SamplingParams(top_k=70, temperature=2)),
        ("top-k 4, where three tie at the edge", tied, SamplingParams(top_k=4)),
        ("top-p, after a temperature of 0.5", logits, top_p(9, temperature=0.5)),
        ("top-p, of what top-k leaves", logits, top_p(5, top_k=8)),
        ("min-p, after a temperature of 0.5", logits, min_p(6, temperature=0.5)),
    ]
    for description, row, params in cases:
        yield from _edge_draws(description, row, params, harness.rng)
    tiny = SamplingParams(top_p=1e-9)
    yield Draw("a tiny top-p", logits, int(top_ids[0]), tiny, _random_key(harness.rng))


@checks.add(
    "penalties",
    rule="the bias and the repetition, frequency and presence penalties apply, in that order",
    cause="a negative logit is divided, or the prompt's bit of `history` is taken for a count",
)
def penalties(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, size: VocabSize) -> None:
        try_draws(harness, list(_penalty_draws(size)))

    return target.sweep(Sampler, vocab_sizes(target), attempt)


@checks.add(
    "noise",
    rule="the draw is the contract's function of the logits, the temperature and the noise key",
    cause="the runtime's own generator is used, or the hash shifts a signed integer",
)
def noise(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, size: VocabSize) -> None:
        draws: list[Draw] = []
        while len(draws) < 16:
            temperature = (1, 0.7, 3, 1e-4)[len(draws) % 4]
            logits, key = harness.random(size, std=2), _random_key(harness.rng)
            perturbed = reference.gumbel_scores(logits, temperature, key, np.arange(size))
            if (winner := _winner(perturbed)) is not None:
                params = SamplingParams(temperature=temperature)
                draws.append(Draw(f"temperature {temperature}", logits, winner, params, key))
        draws[-1] = Draw("the logits are NaN", logits * np.nan, None, SamplingParams(top_p=0.5))
        try_draws(harness, draws)

    return target.sweep(Sampler, vocab_sizes(target), attempt)


@checks.add(
    "filters",
    rule="top-k, top-p and min-p keep exactly their tokens, in that order and after temperature",
    cause="the token that crosses top-p is dropped, or the filters are applied in another order",
)
def filters(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, size: VocabSize) -> None:
        try_draws(harness, list(_filter_draws(harness, size)))

    return target.sweep(Sampler, vocab_sizes(target), attempt)


@checks.add(
    "non-finite-logits",
    rule="Logprobs gives a non-finite logprob for a row with NaN or +inf, and for no other row",
    cause="logits are clamped, a maximum or an exponential drops NaN, or a count of 0 is skipped",
)
def non_finite_logits(target: BackendUnderTest) -> str:
    def attempt(harness: OpHarness, size: VocabSize) -> None:
        op: Logprobs[Any] = harness.op(Logprobs, LogprobsSpec(int(size), max_top=1))
        faults = {
            "NaN first": (0, np.nan),
            "finite logits": (0, 1.0),
            "NaN last": (size - 1, np.nan),
            "+inf": (size // 2, np.inf),
            "all NaN": (slice(None), np.nan),
            "all -inf": (slice(None), -np.inf),
        }
        logits = harness.random(len(faults), size)
        for row, (place, value) in zip(logits, faults.values(), strict=True):
            row[place] = value
        targets, counts = np.full(len(faults), 7), np.zeros(len(faults), int)
        scored = harness.call(op, harness.put(logits), harness.put(targets), harness.put(counts))
        for description, row, logprob in zip(faults, logits, scored.logprobs, strict=True):
            is_finite = np.isfinite(row).all()
            with case(description):
                wanted = "a finite logprob" if is_finite else "NaN or infinity"
                require(np.isfinite(logprob) == is_finite, wanted, logprob)

    return target.sweep(Logprobs, vocab_sizes(target), attempt)

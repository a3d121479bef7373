"""Rows for the sampler, with logits and noise keys chosen so that one mistake changes the token."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ferrule.conformance.harness.ops import OpHarness, exact_in
from ferrule.conformance.harness.sampler import Draw
from ferrule.conformance.reference import sampling as reference
from ferrule.core.contract.device import HostArray
from ferrule.core.sampling import SamplingParams

_MIN_MARGIN = 0.01
"""The lead, in logits, that an expected token needs. Far more than float32 rounding can undo."""
_LUCKY_BITS = 63
"""A hash that gives a noise of 18, some 5 more than the luckiest of a large vocabulary."""


def _random_word(harness: OpHarness) -> int:
    return int(harness.rng.integers(-(2**31), 2**31))


def _row(size: int, rest: float, chosen: dict[int, float]) -> HostArray:
    logits = np.full(size, rest, np.float32)
    logits[list(chosen)] = list(chosen.values())
    return logits


def judged(harness: OpHarness, draw: Draw, lucky: int | None = None) -> Draw:
    """Gives a draw a key with a clear winner, and expects it. `lucky` wins if it is not cut."""
    scores = reference.apply_penalties(draw.logits, draw.params, draw.prompt, draw.output)
    scores[list(draw.banned)] = -np.inf
    kept = np.flatnonzero(reference.filter_mask(scores, draw.params))
    while True:
        key = [_random_word(harness), _random_word(harness)]
        key = key if lucky is None else reference.key_with_bits(key[0], lucky, _LUCKY_BITS)
        perturbed = reference.gumbel_scores(scores[kept], draw.params.temperature, key, kept)
        if np.sum(perturbed > perturbed.max() - _MIN_MARGIN) == 1:
            return replace(draw, expected=int(kept[perturbed.argmax()]), key=key)


def greedy_draws(harness: OpHarness, size: int) -> Iterator[Draw]:
    last, middle = size - 1, size // 2

    def noisy(chosen: dict[int, float]) -> HostArray:
        logits = harness.random(size) if size < 1000 else harness.values(size, also=("bfloat16",))
        logits[list(chosen)] = list(chosen.values())
        return logits

    yield Draw("the last token is the best", noisy({last: 9}), last)
    yield Draw("three tokens tie", noisy({7: 9, middle + 1: 9, last - 1: 9}), 7)
    yield Draw("the first token is the best", noisy({0: 9}), 0)
    yield Draw("all logits are negative", _row(size, -32_768, {middle: -32_512}), middle)
    yield Draw("the logits are NaN", _row(size, np.nan, {}), None)
    step = 2**-18 if harness.logits_type == "float32" else 2**-4
    yield Draw("a near tie", noisy({1: 9, last - 2: 9 + step}), last - 2)
    yield Draw("two neighbours tie", noisy({last - 2: 9, last - 1: 9}), last - 2)
    yield Draw("all logits are equal", _row(size, 0, {}), 0)
    yield Draw("all logits but one are -inf", _row(size, -np.inf, {middle: -3}), middle)
    yield Draw("a logit is +inf", noisy({middle: np.inf}), None)


def _penalty_rules(size: int, token: int) -> Iterator[tuple[str, float, dict[str, Any], int, int]]:
    """Yields a description, the token's logit, the settings, and its prompt and output counts."""
    everything = {"repetition_penalty": 4, "frequency_penalty": 2, "presence_penalty": 1}
    everything_biased = everything | {"logit_bias": {token: 10}}
    yield "bias, repetition, frequency and presence, in that order", -2, everything_biased, 0, 2
    yield "frequency, of 1,100 uses", 20, {"frequency_penalty": 2**-6}, 0, 1100
    yield "a bias", -3, {"logit_bias": {token: 5.5}}, 0, 0
    yield "repetition of a positive logit, in the prompt", 6, {"repetition_penalty": 2}, 1, 0
    yield "repetition of a negative logit, thrice output", -2, {"repetition_penalty": 2}, 0, 3
    yield "frequency, which leaves out the prompt", 6, {"frequency_penalty": 1.5}, 1, 3
    yield "presence, counted once", 6, {"presence_penalty": -1.5}, 0, 3
    yield "presence, which leaves out the prompt", 6, {"presence_penalty": 2}, 1, 0
    yield "a repetition penalty below 1", 3, {"repetition_penalty": 0.5}, 1, 1
    yield "a negative frequency penalty", -3, {"frequency_penalty": -2}, 0, 4
    yield "a bias of -100, which is no ban", 104, {"logit_bias": {token: -100}}, 0, 0
    yield "a bias of 100", -96, {"logit_bias": {token: 100}}, 0, 0
    yield "a negative logit, with repetition below 1", -8, {"repetition_penalty": 0.25}, 1, 0
    yield "a slight repetition penalty", 16, {"repetition_penalty": 1.03125}, 0, 1
    yield "the largest repetition penalty", -(2**-17), {"repetition_penalty": 1e6}, 1, 0
    yield "the smallest repetition penalty", 2**-17, {"repetition_penalty": 1e-6}, 1, 0
    yield "frequency, of 70,000 uses", 12, {"frequency_penalty": 2**-13}, 1, 70_000
    yield (
        "frequency and presence, which cancel",
        4,
        {"frequency_penalty": 1, "presence_penalty": -1},
        0,
        3,
    )
    crowd = dict.fromkeys(range(4, min(size - 1, 5000)), -1)
    yield "a bias, after thousands of others", -3, {"logit_bias": crowd | {token: 5}}, 0, 0


def penalty_draws(harness: OpHarness, size: int) -> Iterator[Draw]:
    """Yields bans, and two draws for each rule: a rival just below the token, then just above."""
    token, rival = size - 1, 3
    ranked = _row(size, 0, {token: 9, rival: 1})
    yield Draw("the best token is banned", ranked, rival, banned=[token])
    others = [other for other in range(size) if other != 17]
    hot = SamplingParams(temperature=5, top_k=4, top_p=0.9)
    yield Draw("a draw with one token left unbanned", ranked, 17, hot, banned=others)
    # If the temperature came first, the bias and the penalty would be too small to matter.
    cold = SamplingParams(temperature=2**-7, logit_bias={rival: 7}, presence_penalty=2)
    yield Draw("a bias and a penalty, before a temperature", ranked, rival, cold, output=[token])
    # So many other tokens have been seen that no short list holds them.
    seen = list(range(4, min(size - 1, 5000)))
    for description, logit, settings, in_prompt, in_output in _penalty_rules(size, token):
        params = SamplingParams(temperature=0, **settings)
        prompt, output = [*seen, *[token] * in_prompt], [token] * in_output
        logits = exact_in(_row(size, -64, {token: logit}), harness.logits_type)
        adjusted = reference.apply_penalties(logits, params, prompt, output)[token]
        for margin, winner in ((-0.125, token), (0.125, rival)):
            logits = logits.copy()
            logits[rival] = exact_in(np.array(adjusted + margin), harness.logits_type)
            yield Draw(description, logits, winner, params, prompt=prompt, output=output)
    both = SamplingParams(temperature=0, logit_bias={0: 100, token: 100})
    close = _row(size, 0, {0: 1, token: 1 + 2**-6})
    yield Draw("a lead that a 16-bit sum with the bias would lose", close, token, both)
    fine = SamplingParams(temperature=0, logit_bias={0: 5, token: 5.001})
    yield Draw("biases that differ only in float32", _row(size, 0, {}), token, fine)
    far = _row(size, -32_768, {token: 32_768, rival: -32_512})
    yield Draw("a ban on a huge logit", far, rival, banned=[token])
    hottest = Draw("a ban at the highest temperature", ranked, None, banned=[token])
    yield judged(harness, replace(hottest, params=SamplingParams(temperature=1e6)), token)
    rewarded = SamplingParams(temperature=0, repetition_penalty=1e-6, presence_penalty=-2)
    yield Draw("a ban on a rewarded token", ranked, rival, rewarded, output=[token], banned=[token])


def _duel(harness: OpHarness, size: int, bits: int, margin: float) -> Iterator[Draw]:
    """Yields two draws between two tokens, at temperatures just either side of a dead heat."""
    token, lead = int(harness.rng.integers(size * 3 // 4, size)), 0.0
    rival = token // 2
    while abs(lead) < 0.5:
        key = reference.key_with_bits(_random_word(harness), token, bits)
        lead = -np.diff(reference.gumbel_scores(np.zeros(2), 1, key, np.array([token, rival])))[0]
    logits = _row(size, -2048, {token: -4 * np.sign(lead), rival: 0})
    for gap in (-margin, margin):
        params = SamplingParams(temperature=4 / (abs(lead) + gap))
        winner = token if (gap < 0) == (lead > 0) else rival
        description = f"a near tie, where token {token} has u = {(bits + 0.5) / 2**32:.8g}"
        yield Draw(description, logits, winner, params, key)


def noise_draws(harness: OpHarness, size: int) -> Iterator[Draw]:
    def at(temperature: float, logits: HostArray, lucky: int | None = None) -> Draw:
        params = SamplingParams(temperature=temperature)
        return judged(harness, Draw(f"temperature {temperature}", logits, None, params), lucky)

    for temperature in (1, 0.7, 3, 1e-4):
        yield at(temperature, harness.values(size, std=2, also=("bfloat16",)))
    yield Draw("the logits are NaN", _row(size, np.nan, {}), None, SamplingParams(top_p=0.5))
    yield at(1, _row(size, -256, {}), size - 1)
    yield from _duel(harness, size, 2**14, _MIN_MARGIN)
    # A tail that rounds to 0 or 1 gives an infinite noise, and one that is clamped too little.
    yield from _duel(harness, size, 0, 0.125)
    yield from _duel(harness, size, 2**32 - 2**9, 0.125)
    yield at(1e-3, _row(size, -1, {1: 2**-7, size - 1: 0}), size - 1)
    yield at(1e-5, _row(size, -1, {1: 2**-13, size - 1: 0}), size - 1)
    yield at(1e-5, _row(size, -1, {1: 2**-11, size - 1: 0}), size - 1)
    yield at(1e6, _row(size, 0, {1: 32_768}), size - 1)
    yield at(0.5, _row(size, 192, {1: 200, size - 1: 199}))
    yield at(1, _row(size, -np.inf, {1: 0, size - 2: 0}), size - 1)
    for power in (4, 9, 12, 17, 20, 24, 28, 31):
        yield from _duel(harness, size, 2**power + 2 ** (power - 2), _MIN_MARGIN)


def _edge_draws(harness: OpHarness, draw: Draw, kept: int, cut: int) -> Iterator[Draw]:
    """Yields a draw whose noise favours the last token kept, and one for the first token cut."""
    for token, edge in ((kept, "the last token to be kept"), (cut, "the first to be cut")):
        description = f"{draw.description}, with noise that favours {edge}"
        yield judged(harness, replace(draw, description=description), token)


def steep_filter_draws(harness: OpHarness, size: int) -> Iterator[Draw]:
    """Yields draws at each filter's edge. The top 32 logits fall by 1/32 each, at random ids."""
    top_ids = harness.rng.permutation(size)[:32].tolist()
    logits = _row(size, -24, {token: 2 - place / 32 for place, token in enumerate(top_ids)})
    tied = logits.copy()
    tied[top_ids[3:6]] = tied[top_ids[3]]

    def top_p(keeping: int, row: HostArray = logits, **settings: Any) -> dict[str, Any]:
        """Returns settings whose top-p is midway between keeping one token fewer and more."""
        cumulative = reference.distribution(row, SamplingParams(**settings))[top_ids].cumsum()
        return settings | {"top_p": np.append(0, cumulative)[keeping - 1 : keeping + 1].mean()}

    def min_p(keeping: int, temperature: float = 1) -> dict[str, Any]:
        return {"min_p": np.exp(-(keeping - 0.5) / 32 / temperature), "temperature": temperature}

    rare = logits.copy()
    rare[top_ids[8:]] = -3, -4, *[-24] * 22
    cases = [
        ("top-p, of what top-k leaves", logits, top_p(5, top_k=8), 5),
        ("min-p, after a temperature of 0.5", logits, min_p(6, 0.5), 6),
        ("top-k 2", logits, {"top_k": 2}, 2),
        ("top-k 4, where three tie at the edge", tied, {"top_k": 4}, 6),
        ("top-p, after a temperature of 0.5", logits, top_p(9, temperature=0.5), 9),
        ("top-p, where three tie at the edge", tied, top_p(4, tied), 6),
        ("top-p of over 0.999", rare, top_p(9, rare), 9),
        ("top-p, which min-p follows", logits, top_p(9) | min_p(12), 9),
        ("min-p, within top-k and top-p", logits, top_p(9, top_k=20) | min_p(4), 4),
        ("top-k of what ties, then top-p", tied, top_p(3, tied, top_k=4), 3),
        ("a tiny top-p", logits, {"top_p": 1e-9}, 1),
        ("top-k 1", logits, {"top_k": 1}, 1),
        ("min-p 1", logits, {"min_p": 1}, 1),
        ("a tiny min-p", rare, {"min_p": np.exp(-11), "temperature": 0.5}, 9),
        ("top-k 5, when it is hot", logits, {"top_k": 5, "temperature": 100}, 5),
    ]
    for description, row, settings, keeping in cases:
        draw = Draw(description, row, None, SamplingParams(**settings))
        yield from _edge_draws(harness, draw, top_ids[keeping - 1], top_ids[keeping])
    params = SamplingParams(top_k=2, presence_penalty=2, logit_bias={top_ids[9]: 1})
    draw = Draw("top-k, after a bias and a penalty", logits, None, params, output=top_ids[:1])
    yield from _edge_draws(harness, draw, top_ids[1], top_ids[2])


def flat_filter_draws(harness: OpHarness, size: int, counts: Iterable[int]) -> Iterator[Draw]:
    """Yields draws at the edge of each filter, where it keeps `count` nearly equal logits."""
    for count in counts:
        # The likeliest ids are scattered or adjacent, and the edge is above, at or below 0.
        variant = count.bit_length() + count
        order = harness.rng.permutation(size) if variant % 2 else np.arange(size)[::-1]
        edge = (1, 0, -3)[variant % 3]
        logits = np.empty(size, np.float32)
        logits[order] = edge + harness.rng.integers(2, 32, size) / 64 * np.where(
            np.arange(size) < count, 1, -1
        )
        kept, cut = order[count - 1 : count + 1].tolist()
        logits[kept], logits[cut] = (
            edge,
            edge - 2 ** (-14 if harness.logits_type == "float32" else -6),
        )
        draw = Draw(f"top-k {count} of flat logits", logits, None, SamplingParams(top_k=count))
        yield from _edge_draws(harness, draw, kept, cut)

        # Enough tokens tie at this edge that no order of summing can move it.
        logits, tied = logits.copy(), order[count - 1 - count // 16 : count]
        logits[tied], logits[cut] = edge, edge - 2**-6
        probabilities = reference.distribution(logits, SamplingParams())
        top_p = probabilities[order[:count]].sum() - probabilities[tied].sum() / 2
        min_p = np.exp(edge - 2**-7 - logits.max())
        name, value = ("min_p", min_p) if variant % 4 == 0 and count < 1000 else ("top_p", top_p)
        description = f"{name.replace('_', '-')} that keeps {count} flat logits"
        draw = Draw(description, logits, None, SamplingParams(**{name: value}))
        yield from _edge_draws(harness, draw, kept, cut)

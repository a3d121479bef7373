"""Sampling as the `Sampler` op defines it, for one row at a time."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ferrule.conformance.reference.ops import log_softmax, to_f64
from ferrule.core.contract.device import HostArray
from ferrule.core.sampling import SamplingParams


def apply_penalties(
    logits: HostArray, params: SamplingParams, prompt: Sequence[int], output: Sequence[int]
) -> HostArray:
    """Returns the logits after the logit bias and the three penalties."""
    scores = to_f64(logits).copy()
    for token, bias in (params.logit_bias or {}).items():
        scores[token] += bias
    for token in {*prompt, *output}:
        scores[token] *= params.repetition_penalty ** (-1 if scores[token] > 0 else 1)
    for token, count in Counter(output).items():
        scores[token] -= params.frequency_penalty * count + params.presence_penalty
    return scores


def filter_mask(scores: HostArray, params: SamplingParams) -> HostArray:
    """Returns a mask of the tokens that top-k, top-p and min-p keep."""
    probs = np.exp(log_softmax(to_f64(scores) / params.temperature))
    descending = np.sort(probs)[::-1]
    if params.top_k > 0:
        descending = descending[descending >= descending[: params.top_k][-1]]
    if params.top_p < 1:
        before = (np.cumsum(descending) - descending) / descending.sum()
        descending = descending[: max(1, np.sum(before < params.top_p))]
    floor = max(descending[-1], descending[0] * params.min_p)
    mask: HostArray = (probs >= floor) & (scores > -np.inf)
    return mask


def distribution(scores: HostArray, params: SamplingParams) -> HostArray:
    filtered = np.where(filter_mask(scores, params), scores / params.temperature, -np.inf)
    probabilities: HostArray = np.exp(log_softmax(filtered))
    return probabilities


def gumbel_scores(
    scores: HostArray, temperature: float, key: Sequence[int], tokens: HostArray
) -> HostArray:
    """Returns each token's score plus its Gumbel noise. The highest that is kept is sampled."""
    first, second = np.array(key, np.int32).view(np.uint32)
    bits = _mix(_mix(tokens.astype(np.uint32) ^ first) + second)
    perturbed: HostArray = to_f64(scores) / temperature - np.log(-np.log1p(-(bits + 0.5) / 2**32))
    return perturbed


def key_with_bits(first: int, token: int, bits: int) -> list[int]:
    """Completes a noise key so that `token` hashes to `bits`. Fewer bits give more noise."""
    word = np.array([bits], np.uint32)
    word = (word ^ (word >> 16)) * np.uint32(pow(0xC2B2AE35, -1, 2**32))
    word = (word ^ (word >> 13) ^ (word >> 26)) * np.uint32(pow(0x85EBCA6B, -1, 2**32))
    second = (word ^ (word >> 16)) - _mix(np.array([token ^ first], np.int32).view(np.uint32))
    return [first, int(second.view(np.int32)[0])]


def _mix(words: HostArray) -> HostArray:
    for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        words = (words ^ (words >> shift)) * np.uint32(multiplier)
    return words

"""Sampling kernels, with no sort and no host sync.

Many programs score a row and summarise each group of its tokens. One then chooses from the
summaries, and reads the tokens themselves only in the groups that a filter cuts through.

A token's gap is how far its score lies below the best, over the temperature, and its weight is
`exp(-gap)`. Its Gumbel score is its weight over its exponential noise. The highest Gumbel score
wins, which is the Gumbel-max trick without the logarithms.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.pdl import pdl_wait

GROUP = tl.constexpr(64)
"""The number of consecutive vocabulary entries that the sampler summarises together."""
FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
MAX_GAP = tl.constexpr(87.0)
"""The distance below the best score at which a token's probability underflows float32."""


@triton.jit
def clamp_finite(score: tl.tensor) -> tl.tensor:
    """Clamps to float32's finite range. NaN becomes the lowest value."""
    return tl.minimum(tl.where(score > -FLOAT32_MAX, score, -FLOAT32_MAX), FLOAT32_MAX)


@triton.jit
def _fmix32(x: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _exponential_noise(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Returns each token's Exp(1) noise, from the hash that the `Sampler` contract defines."""
    first_key = tl.load(key).to(tl.uint32, bitcast=True)
    second_key = tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = _fmix32(_fmix32(token.to(tl.uint32) ^ first_key) + second_key)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # -log(1 - u). The winner's u is usually small, where 1 - u would lose it.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < 0.03, series, -tl.log(tl.maximum(1 - u, 2.0**-33)))


@triton.jit
def score_chunks(
    scores: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    gumbel_scores: tl.tensor,
    winners: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    slots: tl.tensor,
    noise_keys: tl.tensor,
    biased: tl.tensor,
    repetition_penalties: tl.tensor,
    frequency_penalties: tl.tensor,
    presence_penalties: tl.tensor,
    temperatures: tl.tensor,
    history: tl.tensor,
    bias: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Applies bias and penalties, and summarises each group. The grid is (rows, chunks).

    A group's mass and Gumbel score are relative to its own maximum. Its winner is the token with
    the highest Gumbel score, or in a greedy row the highest score.
    """
    pdl_wait(USE_PDL)
    GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * (WIDTH // GROUP) + tl.arange(0, WIDTH // GROUP)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    mask = token < VOCAB
    score = tl.load(logits + row * stride + token, mask, float("-inf")).to(tl.float32)
    state_offsets = tl.load(slots + row).to(tl.int64) * VOCAB + token
    if tl.load(biased + row) != 0:
        score += tl.load(bias + state_offsets, mask, 0.0)
    repetition = tl.load(repetition_penalties + row)
    frequency, presence = tl.load(frequency_penalties + row), tl.load(presence_penalties + row)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        seen = tl.load(history + state_offsets, mask, 0)
        repeated = tl.where(score > 0, score / repetition, score * repetition)
        score = tl.where(seen > 0, repeated, score) - frequency * (seen >> 1)
        score -= tl.where(seen > 1, presence, 0.0)
    score = clamp_finite(score)

    summary, valid = row * GROUPS + group, group < GROUPS
    maximum, winner = tl.max(score, 1, return_indices=True)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        tl.store(scores + row * VOCAB + token, score, mask)
        weight = tl.where(mask, tl.exp((score - maximum[:, None]) * (1 / temperature)), 0.0)
        gumbel_score, winner = tl.max(
            weight / _exponential_noise(token, noise_keys + 2 * row), 1, return_indices=True
        )
        tl.store(masses + summary, tl.sum(weight, 1), valid)
        tl.store(gumbel_scores + summary, gumbel_score, valid)
    tl.store(maxima + summary, maximum, valid)
    tl.store(winners + summary, group * GROUP + winner, valid)


@triton.jit
def _list_groups(row: tl.tuple, group_gaps: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Lists and counts the vocabulary groups that have a score within `limit` of the best."""
    group_list, is_live = row[4], (group_gaps < limit).to(tl.int32)
    tl.debug_barrier()  # the list passes between the program's threads
    tl.store(group_list + tl.cumsum(is_live, 0) - 1, tl.arange(0, group_gaps.shape[0]), is_live > 0)
    tl.debug_barrier()
    return tl.sum(is_live, 0)


@triton.jit
def _gather(row: tl.tuple, first: tl.tensor, count: tl.tensor, GATHERED: tl.constexpr) -> tl.tuple:
    """Loads GATHERED listed groups from `first` on: token ids, and gaps below the best score."""
    scores, vocab, best, inverse_temperature, group_list = row
    index = first + tl.arange(0, GATHERED)[:, None]
    token = tl.load(group_list + index, index < count, 0) * GROUP + tl.arange(0, GROUP)[None, :]
    score = tl.load(scores + token, (index < count) & (token < vocab), float("-inf"))
    return token, (best - score) * inverse_temperature


@triton.jit
def _partition(gap: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """Partitions scores' gaps at a bisection's midpoint. Returns flags, the low and the high."""
    middle = (low + high) * 0.5
    is_low = gap <= tl.where(middle < high, middle, low)
    above = tl.where(is_low, high, tl.minimum(gap, high))
    return is_low.to(tl.int32), tl.where(is_low, gap, 0.0), above


@triton.jit
def _bisect(low: tl.tensor, high: tl.tensor, k: tl.tensor, partition: tl.tuple) -> tl.tuple:
    """Takes one bisection step towards the top-k threshold. Each bound moves onto a real gap."""
    count, below, above = tl.sum(partition[0]), tl.max(partition[1]), tl.min(partition[2])
    high = tl.where(count >= k, below, high)
    return tl.where(count == k, high, tl.where(count < k, above, low)), high


@triton.jit
def _kth_gap(
    row: tl.tuple, group_gaps: tl.tensor, k: tl.tensor, GATHERED: tl.constexpr
) -> tl.tensor:
    """Returns the top-k threshold: the gap between the best score and the k-th best."""
    low, high = tl.full((), 0.0, tl.float32), tl.full((), MAX_GAP, tl.float32)
    while low < high:
        low, high = _bisect(low, high, k, _partition(group_gaps, low, high))
    groups = _list_groups(row, group_gaps, _next_above(high))
    low = tl.full((), 0.0, tl.float32)
    while low < high:
        counts, below, above = _partition(_gather(row, 0, groups, GATHERED)[1], low, high)
        for first in range(GATHERED, groups, GATHERED):
            more = _partition(_gather(row, first, groups, GATHERED)[1], low, high)
            counts += more[0]
            below, above = tl.maximum(below, more[1]), tl.minimum(above, more[2])
        low, high = _bisect(low, high, k, (counts, below, above))
    return high


@triton.jit
def _mass_below(
    row: tl.tuple, group_gaps: tl.tensor, limit: tl.tensor, GATHERED: tl.constexpr
) -> tl.tensor:
    """Returns the unnormalised probability of the tokens within `limit` of the best score."""
    groups = _list_groups(row, group_gaps, limit)
    masses = tl.zeros((GATHERED, GROUP), tl.float32)
    for first in range(0, groups, GATHERED):
        gap = _gather(row, first, groups, GATHERED)[1]
        masses += tl.where(gap < limit, tl.exp(-gap), 0.0)
    return tl.sum(masses)


@triton.jit
def _gumbel_argmax(
    row: tl.tuple, group_gaps: tl.tensor, limit: tl.tensor, key: tl.tensor, GATHERED: tl.constexpr
) -> tl.tensor:
    """Samples by Gumbel-max among the tokens whose score is within `limit` of the best."""
    groups = _list_groups(row, group_gaps, limit)
    gumbel_scores = tl.full((GATHERED, GROUP), -1.0, tl.float32)
    winners = tl.zeros((GATHERED, GROUP), tl.int32)
    for first in range(0, groups, GATHERED):
        token, gap = _gather(row, first, groups, GATHERED)
        gumbel_score = tl.where(gap < limit, tl.exp(-gap) / _exponential_noise(token, key), -1.0)
        winners = tl.where(gumbel_score > gumbel_scores, token, winners)
        gumbel_scores = tl.maximum(gumbel_scores, gumbel_score)
    return tl.min(tl.where(gumbel_scores == tl.max(gumbel_scores), winners, row[1] - 1))


@triton.jit
def _next_above(gap: tl.tensor) -> tl.tensor:
    return gap * (1 + 2.0**-23) + 2.0**-120


@triton.jit
def choose_tokens(
    out: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    gumbel_scores: tl.tensor,
    winners: tl.tensor,
    group_list: tl.tensor,
    slots: tl.tensor,
    noise_keys: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    min_ps: tl.tensor,
    last_tokens: tl.tensor,
    history: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    GATHERED: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Applies top-k, top-p and min-p, samples, and records the token. One program for each row.

    `group_list` is scratch memory.
    """
    pdl_wait(USE_PDL)
    GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    index, group = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_GROUPS)
    first, valid = index * GROUPS, group < GROUPS
    group_maxima = tl.load(maxima + first + group, valid, float("-inf"))
    best, best_group = tl.max(group_maxima, 0, return_indices=True)
    winner = tl.load(winners + first + best_group)

    temperature = tl.load(temperatures + index)
    if temperature > 0:
        own_scores, inverse_temperature = scores + index * VOCAB, 1 / temperature
        row = (
            own_scores,
            tl.full((), VOCAB, tl.int32),
            best,
            inverse_temperature,
            group_list + first,
        )
        group_gaps = (best - group_maxima) * inverse_temperature
        weights = tl.exp(-group_gaps)
        winning_group = tl.argmax(tl.load(gumbel_scores + first + group, valid, 0.0) * weights, 0)
        winner = tl.load(winners + first + winning_group)  # of the whole row, with no filter
        total = tl.sum(tl.load(masses + first + group, valid, 0.0) * weights, 0)

        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        limit = tl.full((), MAX_GAP, tl.float32)
        if top_k < VOCAB:
            limit = _next_above(_kth_gap(row, group_gaps, top_k, GATHERED))
            if top_p < 1:
                total = _mass_below(row, group_gaps, limit, GATHERED)
        min_p_gap = -tl.log(tl.maximum(tl.load(min_ps + index), 2.0**-120))
        limit = tl.minimum(limit, _next_above(tl.maximum(min_p_gap, 0.0)))
        # Rejection sampling: a winner outside the top-p set rules out all that are no likelier, and
        # the rest are drawn from again with the same noise. The first winner inside is the winner
        # of the set.
        gap = (best - tl.load(own_scores + winner)) * inverse_temperature
        is_rejected = tl.full((), True, tl.int1)
        while is_rejected:
            if gap >= limit:
                winner = _gumbel_argmax(row, group_gaps, limit, noise_keys + 2 * index, GATHERED)
                gap = (best - tl.load(own_scores + winner)) * inverse_temperature
            is_rejected = (top_p < 1) & (gap > 0) & (gap < limit)
            if is_rejected:
                is_rejected = _mass_below(row, group_gaps, gap, GATHERED) >= top_p * total
            limit = gap

    slot = tl.load(slots + index).to(tl.int64)
    tl.store(out + index, winner)
    tl.store(last_tokens + slot, winner)
    tl.atomic_add(history + slot * VOCAB + winner, 2, sem="relaxed")


@triton.jit
def unpack_masks(
    table: tl.tensor,
    slots: tl.tensor,
    masks: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Unpacks bitmasks into bias rows: 0 where a bit is set, else -inf. Grid: (rows, chunks)."""
    pdl_wait(USE_PDL)
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    word = tl.load(masks + row * ((VOCAB + 31) // 32) + token // 32, token < VOCAB, 0)
    bias = tl.where(((word >> token % 32) & 1) != 0, 0.0, float("-inf"))
    tl.store(table + tl.load(slots + row).to(tl.int64) * VOCAB + token, bias, token < VOCAB)

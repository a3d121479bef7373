"""Sampling, with no sort and nothing for the host to wait on.

Many programs score a row and summarise each group of its tokens. One then chooses from the
summaries, and reads the tokens themselves only in the groups that a filter cuts through.

A token's gap is how far its score lies below the best, over the temperature, and its weight is
`exp(-gap)`. Its pace is its weight over its exponential noise, and the highest pace wins the draw.
"""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.launch import await_inputs

GROUP = tl.constexpr(64)
LARGEST = tl.constexpr(3.4028234663852886e38)
WIDEST_GAP = tl.constexpr(87.0)
"""Past it, a token's weight is too small for float32."""


@triton.jit
def finite(score: tl.tensor) -> tl.tensor:
    """NaN becomes the lowest value."""
    return tl.minimum(tl.where(score > -LARGEST, score, -LARGEST), LARGEST)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _noise(token: tl.tensor, key: tl.tensor) -> tl.tensor:
    first_key = tl.load(key).to(tl.uint32, bitcast=True)
    second_key = tl.load(key + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(token.to(tl.uint32) ^ first_key) + second_key)
    u = (bits.to(tl.float32) + 0.5) * 2.0**-32
    # -log(1 - u). The winner's u is usually small, where 1 - u would lose it.
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return tl.where(u < 0.03, series, -tl.log(tl.maximum(1 - u, 2.0**-33)))


@triton.jit
def score_chunks(
    scores: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    paces: tl.tensor,
    leaders: tl.tensor,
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
    DEPENDENT: tl.constexpr,
) -> None:
    """Applies bias and penalties, and summarises groups. The grid is (rows, chunks).

    A group's mass and pace are relative to its own maximum. Its leader has the highest pace, or in
    a greedy row the highest score.
    """
    await_inputs(DEPENDENT)
    GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    row = tl.program_id(0).to(tl.int64)
    group = tl.program_id(1) * (WIDTH // GROUP) + tl.arange(0, WIDTH // GROUP)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    inside = token < VOCAB
    score = tl.load(logits + row * stride + token, inside, float("-inf")).to(tl.float32)
    in_slot = tl.load(slots + row).to(tl.int64) * VOCAB + token
    if tl.load(biased + row) != 0:
        score += tl.load(bias + in_slot, inside, 0.0)
    repetition = tl.load(repetition_penalties + row)
    frequency, presence = tl.load(frequency_penalties + row), tl.load(presence_penalties + row)
    if (repetition != 1) | (frequency != 0) | (presence != 0):
        seen = tl.load(history + in_slot, inside, 0)
        repeated = tl.where(score > 0, score / repetition, score * repetition)
        score = tl.where(seen > 0, repeated, score) - frequency * (seen >> 1)
        score -= tl.where(seen > 1, presence, 0.0)
    score = finite(score)

    summary, real = row * GROUPS + group, group < GROUPS
    maximum, leader = tl.max(score, 1, return_indices=True)
    temperature = tl.load(temperatures + row)
    if temperature > 0:
        tl.store(scores + row * VOCAB + token, score, inside)
        weight = tl.where(inside, tl.exp((score - maximum[:, None]) * (1 / temperature)), 0.0)
        pace, leader = tl.max(weight / _noise(token, noise_keys + 2 * row), 1, return_indices=True)
        tl.store(masses + summary, tl.sum(weight, 1), real)
        tl.store(paces + summary, pace, real)
    tl.store(maxima + summary, maximum, real)
    tl.store(leaders + summary, group * GROUP + leader, real)


@triton.jit
def _list_groups(row: tl.tuple, group_gaps: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Lists the groups that have a token with a gap under `limit`, and counts them."""
    listed, is_live = row[4], (group_gaps < limit).to(tl.int32)
    tl.debug_barrier()  # the list passes between the program's threads
    tl.store(listed + tl.cumsum(is_live, 0) - 1, tl.arange(0, group_gaps.shape[0]), is_live > 0)
    tl.debug_barrier()
    return tl.sum(is_live, 0)


@triton.jit
def _gather(row: tl.tuple, first: tl.tensor, count: tl.tensor, GATHERED: tl.constexpr) -> tl.tuple:
    """The tokens of the listed groups from `first` on, [GATHERED, GROUP], and their gaps."""
    scores, vocab, best, inverse_temperature, listed = row
    place = first + tl.arange(0, GATHERED)[:, None]
    token = tl.load(listed + place, place < count, 0) * GROUP + tl.arange(0, GROUP)[None, :]
    score = tl.load(scores + token, (place < count) & (token < vocab), float("-inf"))
    return token, (best - score) * inverse_temperature


@triton.jit
def _split(gap: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tuple:
    """Whether each gap is at most halfway to `high`; the gaps that are; and those that are not."""
    middle = (low + high) * 0.5
    is_low = gap <= tl.where(middle < high, middle, low)
    above = tl.where(is_low, high, tl.minimum(gap, high))
    return is_low.to(tl.int32), tl.where(is_low, gap, 0.0), above


@triton.jit
def _narrow(low: tl.tensor, high: tl.tensor, k: tl.tensor, split: tl.tuple) -> tl.tuple:
    """A step of bisection for the k-th smallest gap. Each bound moves onto a gap that occurs."""
    count, below, above = tl.sum(split[0]), tl.max(split[1]), tl.min(split[2])
    high = tl.where(count >= k, below, high)
    return tl.where(count == k, high, tl.where(count < k, above, low)), high


@triton.jit
def _kth_gap(
    row: tl.tuple, group_gaps: tl.tensor, k: tl.tensor, GATHERED: tl.constexpr
) -> tl.tensor:
    """The k best tokens lie in the k best groups, so those are found first."""
    low, high = tl.full((), 0.0, tl.float32), tl.full((), WIDEST_GAP, tl.float32)
    while low < high:
        low, high = _narrow(low, high, k, _split(group_gaps, low, high))
    groups = _list_groups(row, group_gaps, _just_over(high))
    low = tl.full((), 0.0, tl.float32)
    while low < high:
        counts, below, above = _split(_gather(row, 0, groups, GATHERED)[1], low, high)
        for first in range(GATHERED, groups, GATHERED):
            more = _split(_gather(row, first, groups, GATHERED)[1], low, high)
            counts += more[0]
            below, above = tl.maximum(below, more[1]), tl.minimum(above, more[2])
        low, high = _narrow(low, high, k, (counts, below, above))
    return high


@triton.jit
def _mass(
    row: tl.tuple, group_gaps: tl.tensor, limit: tl.tensor, GATHERED: tl.constexpr
) -> tl.tensor:
    """The weight of all tokens with a gap under `limit`."""
    groups = _list_groups(row, group_gaps, limit)
    masses = tl.zeros((GATHERED, GROUP), tl.float32)
    for first in range(0, groups, GATHERED):
        gap = _gather(row, first, groups, GATHERED)[1]
        masses += tl.where(gap < limit, tl.exp(-gap), 0.0)
    return tl.sum(masses)


@triton.jit
def _draw(
    row: tl.tuple, group_gaps: tl.tensor, limit: tl.tensor, key: tl.tensor, GATHERED: tl.constexpr
) -> tl.tensor:
    """The winner among the tokens with a gap under `limit`."""
    groups = _list_groups(row, group_gaps, limit)
    paces = tl.full((GATHERED, GROUP), -1.0, tl.float32)
    leaders = tl.zeros((GATHERED, GROUP), tl.int32)
    for first in range(0, groups, GATHERED):
        token, gap = _gather(row, first, groups, GATHERED)
        pace = tl.where(gap < limit, tl.exp(-gap) / _noise(token, key), -1.0)
        leaders = tl.where(pace > paces, token, leaders)
        paces = tl.maximum(paces, pace)
    return tl.min(tl.where(paces == tl.max(paces), leaders, row[1] - 1))


@triton.jit
def _just_over(gap: tl.tensor) -> tl.tensor:
    return gap * (1 + 2.0**-23) + 2.0**-120


@triton.jit
def choose_tokens(
    out: tl.tensor,
    scores: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    paces: tl.tensor,
    leaders: tl.tensor,
    listed: tl.tensor,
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
    DEPENDENT: tl.constexpr,
) -> None:
    """A program for each row. `listed` is its scratch."""
    await_inputs(DEPENDENT)
    GROUPS: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    index, group = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_GROUPS)
    first, real = index * GROUPS, group < GROUPS
    group_maxima = tl.load(maxima + first + group, real, float("-inf"))
    best, best_group = tl.max(group_maxima, 0, return_indices=True)
    winner = tl.load(leaders + first + best_group)

    temperature = tl.load(temperatures + index)
    if temperature > 0:
        own_scores, inverse_temperature = scores + index * VOCAB, 1 / temperature
        row = own_scores, tl.full((), VOCAB, tl.int32), best, inverse_temperature, listed + first
        group_gaps = (best - group_maxima) * inverse_temperature
        weights = tl.exp(-group_gaps)
        fastest = tl.argmax(tl.load(paces + first + group, real, 0.0) * weights, 0)
        winner = tl.load(leaders + first + fastest)  # of the whole row, with no filter
        total = tl.sum(tl.load(masses + first + group, real, 0.0) * weights, 0)

        top_k, top_p = tl.load(top_ks + index), tl.load(top_ps + index)
        limit = tl.full((), WIDEST_GAP, tl.float32)
        if top_k < VOCAB:
            limit = _just_over(_kth_gap(row, group_gaps, top_k, GATHERED))
            if top_p < 1:
                total = _mass(row, group_gaps, limit, GATHERED)
        min_p_gap = -tl.log(tl.maximum(tl.load(min_ps + index), 2.0**-120))
        limit = tl.minimum(limit, _just_over(tl.maximum(min_p_gap, 0.0)))
        # A winner outside the top-p set rules out all that are no likelier, and the rest are drawn
        # from again with the same noise. The first winner inside is the winner of the set.
        gap = (best - tl.load(own_scores + winner)) * inverse_temperature
        is_open = tl.full((), True, tl.int1)
        while is_open:
            if gap >= limit:
                winner = _draw(row, group_gaps, limit, noise_keys + 2 * index, GATHERED)
                gap = (best - tl.load(own_scores + winner)) * inverse_temperature
            is_open = (top_p < 1) & (gap > 0) & (gap < limit)
            if is_open:
                is_open = _mass(row, group_gaps, gap, GATHERED) >= top_p * total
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
    DEPENDENT: tl.constexpr,
) -> None:
    """Gives a token 0 if its bit is set, and -inf if not. The grid is (rows, chunks)."""
    await_inputs(DEPENDENT)
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    word = tl.load(masks + row * ((VOCAB + 31) // 32) + token // 32, token < VOCAB, 0)
    bias = tl.where(((word >> token % 32) & 1) != 0, 0.0, float("-inf"))
    tl.store(table + tl.load(slots + row).to(tl.int64) * VOCAB + token, bias, token < VOCAB)

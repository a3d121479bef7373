"""Logprobs in two launches: programs summarise chunks of a row, and one combines the summaries."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.launch import await_inputs
from ferrule.backends.cuda.kernels.sampler import finite


@triton.jit(do_not_specialize=["listed"])
def summarize_chunks(
    maxima: tl.tensor,
    masses: tl.tensor,
    likelier: tl.tensor,
    tops: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    targets: tl.tensor,
    top_counts: tl.tensor,
    listed: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The grid is (rows, chunks). `tops` gets a chunk's best tokens, then -1 if it runs out."""
    await_inputs(DEPENDENT)
    index, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH
    count = tl.load(top_counts + index)
    if count < 0:
        return
    row, chunk = logits + index * stride, index * tl.num_programs(1) + tl.program_id(1)
    token = first + tl.arange(0, WIDTH)
    logit = tl.load(row + token, token < VOCAB, float("-inf")).to(tl.float32)
    target = tl.load(row + tl.load(targets + index)).to(tl.float32)
    left = tl.where(token < VOCAB, finite(logit), float("-inf"))
    maximum = tl.max(left, 0)
    tl.store(maxima + chunk, maximum)
    tl.store(masses + chunk, tl.sum(tl.exp(logit - maximum), 0))  # NaN and +inf show here
    tl.store(likelier + chunk, tl.sum((logit > target).to(tl.int32), 0))
    for place in range(tl.minimum(count, listed)):
        best, offset = tl.max(left, 0, return_indices=True)
        tl.store(tops + chunk * listed + place, tl.where(best > float("-inf"), first + offset, -1))
        left = tl.where(token == first + offset, float("-inf"), left)


@triton.jit(do_not_specialize=["max_top", "listed"])
def combine_chunks(
    logprobs: tl.tensor,
    ranks: tl.tensor,
    top_token_ids: tl.tensor,
    top_logprobs: tl.tensor,
    max_top: tl.tensor,
    maxima: tl.tensor,
    masses: tl.tensor,
    likelier: tl.tensor,
    tops: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    targets: tl.tensor,
    top_counts: tl.tensor,
    listed: tl.tensor,
    CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Merges the chunks' sorted lists: the likeliest first, and in a tie the lowest id."""
    await_inputs(DEPENDENT)
    index, ordinal = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_CHUNKS)
    count = tl.load(top_counts + index)
    if count < 0:
        return
    row, chunk, real = logits + index * stride, index * CHUNKS + ordinal, ordinal < CHUNKS
    chunk_maxima = tl.load(maxima + chunk, real, float("-inf"))
    maximum = tl.max(chunk_maxima, 0)
    total = tl.sum(tl.load(masses + chunk, real, 0.0) * tl.exp(chunk_maxima - maximum), 0)
    log_total, target = tl.log(total), tl.load(row + tl.load(targets + index)).to(tl.float32)
    tl.store(logprobs + index, target - maximum - log_total)
    tl.store(ranks + index, 1 + tl.sum(tl.load(likelier + chunk, real, 0), 0))

    taken = tl.zeros((PADDED_CHUNKS,), tl.int32)
    for place in range(count):
        heads = tl.load(tops + chunk * listed + taken, real & (taken < listed), -1)
        logit = tl.load(row + heads, heads >= 0, 0.0).to(tl.float32)
        wins = ordinal == tl.argmax(tl.where(heads >= 0, finite(logit), float("-inf")), 0)
        token = tl.max(tl.where(wins, heads, 0), 0)
        top = tl.load(row + token).to(tl.float32)
        tl.store(top_token_ids + index * max_top + place, token)
        tl.store(top_logprobs + index * max_top + place, top - maximum - log_total)
        taken += wins.to(tl.int32)

"""Logprob kernels: many programs summarise chunks of a row, and one combines the summaries."""

import triton
import triton.language as tl

from ferrule.backends.cuda.kernels.pdl import pdl_wait
from ferrule.backends.cuda.kernels.sampler import clamp_finite


@triton.jit(do_not_specialize=["chunk_top"])
def summarize_chunks(
    maxima: tl.tensor,
    masses: tl.tensor,
    likelier: tl.tensor,
    tops: tl.tensor,
    logits: tl.tensor,
    stride: tl.tensor,
    targets: tl.tensor,
    top_counts: tl.tensor,
    chunk_top: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes each chunk's maximum, sum of exponentials, likelier count and top tokens.

    The grid is (rows, chunks). `tops` gets up to `chunk_top` tokens, then -1 if the chunk runs out.
    """
    pdl_wait(USE_PDL)
    index, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH
    count = tl.load(top_counts + index)
    if count < 0:
        return
    row, chunk = logits + index * stride, index * tl.num_programs(1) + tl.program_id(1)
    token = first + tl.arange(0, WIDTH)
    logit = tl.load(row + token, token < VOCAB, float("-inf")).to(tl.float32)
    target = tl.load(row + tl.load(targets + index)).to(tl.float32)
    remaining = tl.where(token < VOCAB, clamp_finite(logit), float("-inf"))
    maximum = tl.max(remaining, 0)
    tl.store(maxima + chunk, maximum)
    tl.store(masses + chunk, tl.sum(tl.exp(logit - maximum), 0))  # NaN and +inf show here
    tl.store(likelier + chunk, tl.sum((logit > target).to(tl.int32), 0))
    for nth in range(tl.minimum(count, chunk_top)):
        best, offset = tl.max(remaining, 0, return_indices=True)
        tl.store(tops + chunk * chunk_top + nth, tl.where(best > float("-inf"), first + offset, -1))
        remaining = tl.where(token == first + offset, float("-inf"), remaining)


@triton.jit(do_not_specialize=["max_top", "chunk_top"])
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
    chunk_top: tl.tensor,
    CHUNKS: tl.constexpr,
    PADDED_CHUNKS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Writes each row's logprob, rank and top tokens, from its chunks' summaries.

    The chunks' sorted lists are merged likeliest first, with the lowest id first in a tie.
    """
    pdl_wait(USE_PDL)
    index, chunk_index = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_CHUNKS)
    count = tl.load(top_counts + index)
    if count < 0:
        return
    row, chunk, valid = logits + index * stride, index * CHUNKS + chunk_index, chunk_index < CHUNKS
    chunk_maxima = tl.load(maxima + chunk, valid, float("-inf"))
    maximum = tl.max(chunk_maxima, 0)
    total = tl.sum(tl.load(masses + chunk, valid, 0.0) * tl.exp(chunk_maxima - maximum), 0)
    log_total, target = tl.log(total), tl.load(row + tl.load(targets + index)).to(tl.float32)
    tl.store(logprobs + index, target - maximum - log_total)
    tl.store(ranks + index, 1 + tl.sum(tl.load(likelier + chunk, valid, 0), 0))

    taken = tl.zeros((PADDED_CHUNKS,), tl.int32)
    for nth in range(count):
        candidates = tl.load(tops + chunk * chunk_top + taken, valid & (taken < chunk_top), -1)
        logit = tl.load(row + candidates, candidates >= 0, 0.0).to(tl.float32)
        wins = chunk_index == tl.argmax(
            tl.where(candidates >= 0, clamp_finite(logit), float("-inf")), 0
        )
        token = tl.max(tl.where(wins, candidates, 0), 0)
        top = tl.load(row + token).to(tl.float32)
        tl.store(top_token_ids + index * max_top + nth, token)
        tl.store(top_logprobs + index * max_top + nth, top - maximum - log_total)
        taken += wins.to(tl.int32)

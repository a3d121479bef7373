"""Sampling and logprobs. Slot state is donated, so a step rewrites only the rows that it uses."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ferrule.backends.sdk import (
    FillTokens,
    HostArray,
    LogprobRows,
    Logprobs,
    Op,
    PutSparseRows,
    Sampler,
    SamplingRows,
    SlotState,
    SparseRows,
    Tree,
    map_leaves,
    pad,
)
from ferrule_jax.ops import Jax


@partial(jax.jit, donate_argnames="state")
def _sample(
    logits: Array, rows: SamplingRows[Array], state: SlotState[Array]
) -> tuple[Array, SlotState[Array]]:
    scores = _apply_penalties(logits.astype(jnp.float32), rows, state)
    best, is_random = scores.argmax(1), rows.temperature > 0
    token_ids = lax.cond(
        is_random.any(),
        lambda: jnp.where(is_random, _gumbel_argmax(scores, rows), best),
        lambda: best,
    )
    return token_ids, state._replace(
        last_tokens=state.last_tokens.at[rows.slots].set(token_ids),
        history=state.history.at[rows.slots, token_ids].add(2),
    )


def _apply_penalties(scores: Array, rows: SamplingRows[Array], state: SlotState[Array]) -> Array:
    scores += jnp.where(rows.biased[:, None] > 0, state.bias[rows.slots], 0)
    history, repetition = state.history[rows.slots], rows.repetition_penalty[:, None]
    repeated = jnp.where(scores > 0, scores / repetition, scores * repetition)
    counts = history >> 1
    scores = jnp.where(history > 0, repeated, scores)
    scores -= rows.frequency_penalty[:, None] * counts
    scores -= rows.presence_penalty[:, None] * (counts > 0)
    return jnp.where(jnp.isnan(scores), -jnp.inf, jnp.minimum(scores, np.finfo(np.float32).max))


def _gumbel_argmax(scores: Array, rows: SamplingRows[Array]) -> Array:
    vocab_size = scores.shape[1]
    temperature = jnp.where(rows.temperature > 0, rows.temperature, 1)[:, None]
    weights = jnp.exp((scores - scores.max(1, keepdims=True)) / temperature)  # the best has 1
    threshold = lax.cond(  # sorting costs more than all the rest
        ((rows.top_k < vocab_size) | (rows.top_p < 1)).any(),
        lambda: jnp.maximum(
            rows.min_p, jax.vmap(_top_k_top_p_threshold)(weights, rows.top_k, rows.top_p)
        ),
        lambda: rows.min_p,
    )
    keys = lax.bitcast_convert_type(rows.noise_keys, jnp.uint32)
    bits = _fmix32(_fmix32(jnp.arange(vocab_size, dtype=jnp.uint32) ^ keys[:, :1]) + keys[:, 1:])
    uniform = (bits.astype(jnp.float32) + 0.5) * 2.0**-32
    return jnp.where(weights >= threshold[:, None], weights / -jnp.log1p(-uniform), -1).argmax(1)


def _top_k_top_p_threshold(weights: Array, top_k: Array, top_p: Array) -> Array:
    ordered = jnp.sort(weights, descending=True)
    kth = ordered[top_k - 1]
    mass = jnp.where(ordered >= kth, ordered, 0).cumsum()
    return jnp.where(top_p < 1, jnp.maximum(kth, ordered[(mass < top_p * mass[-1]).sum()]), kth)


def _fmix32(x: Array) -> Array:
    x = (x ^ (x >> 16)) * jnp.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * jnp.uint32(0xC2B2AE35)
    return jnp.bitwise_xor(x, x >> 16)


@partial(jax.jit, static_argnames="max_top")
def _logprobs(logits: Array, targets: Array, max_top: int) -> LogprobRows[Array]:
    # The barrier keeps XLA from computing them once for each reader, with different rounding.
    logprobs = lax.optimization_barrier(jax.nn.log_softmax(logits.astype(jnp.float32)))
    chosen = jnp.take_along_axis(logprobs, targets[:, None], axis=1)
    top_logprobs, top_token_ids = lax.top_k(logprobs, max_top)
    return LogprobRows(chosen[:, 0], 1 + (logprobs > chosen).sum(1), top_token_ids, top_logprobs)


@jax.jit
def _fill_tokens(token_ids: Array, last_tokens: Array) -> Array:
    return jnp.where(token_ids < 0, last_tokens[jnp.maximum(-1 - token_ids, 0)], token_ids)


@partial(jax.jit, donate_argnames="table")
def _reset_rows(table: Array, slots: Array, masks: Array | None) -> Array:
    if masks is None:
        return table.at[slots].set(0, mode="drop")
    bits = (masks[:, :, None] >> jnp.arange(32) & 1).reshape(len(slots), -1)[:, : table.shape[1]]
    return table.at[slots].set(jnp.where(bits, 0, -jnp.inf), mode="drop")


@partial(jax.jit, donate_argnames="table")
def _put_entries(table: Array, slots: Array, tokens: Array, values: Array) -> Array:
    return table.at[slots, tokens].set(values, mode="drop")


def _fixed_size_chunks(
    size: int, padding_slot: int, slots: HostArray, *columns: HostArray | None
) -> Iterator[Tree]:
    """Yields the columns in padded chunks of `size`, so that one program serves any length."""

    def chunk(start: int, column: HostArray, fill: int = 0) -> HostArray:
        return pad(column[start : start + size], size, *column.shape[1:], fill=fill)

    for start in range(0, len(slots), size):
        yield chunk(start, slots, padding_slot), *map_leaves(partial(chunk, start), columns)


class JaxSampler(Jax, Sampler[Array]):
    """A `Sampler` that skips the sort and the noise when no row needs them."""

    def __call__(
        self, logits: Array, rows: SamplingRows[Array], state: SlotState[Array]
    ) -> tuple[Array, SlotState[Array]]:
        token_ids, state = _sample(logits, rows, state)
        return token_ids, state


class JaxLogprobs(Jax, Logprobs[Array]):
    """`Logprobs`, as a float32 log-softmax and a top-k."""

    def __call__(self, logits: Array, targets: Array, top_counts: Array) -> LogprobRows[Array]:
        result: LogprobRows[Array] = _logprobs(logits, targets, self.spec.max_top)
        return result


class JaxFillTokens(Jax, FillTokens[Array]):
    """`FillTokens`, as a jitted gather."""

    def __call__(self, token_ids: Array, last_tokens: Array) -> Array:
        filled: Array = _fill_tokens(token_ids, last_tokens)
        return filled


class JaxPutSparseRows(Jax, PutSparseRows[Array]):
    """Rewrites rows of the sampler's state, outside the graphs.

    The runner's first warmup request compiles it for both tables.
    """

    def __call__(self, table: Array, rows: SparseRows) -> Array:
        entries = rows.entry_slots, rows.entry_tokens, rows.entry_values
        for chunk in _fixed_size_chunks(8, len(table), rows.slots, rows.masks):
            table = _reset_rows(table, *self.device.upload(chunk))
        for chunk in _fixed_size_chunks(2048, len(table), *entries):
            table = _put_entries(table, *self.device.upload(chunk))
        return table


OPS: list[type[Op[Any, Any]]] = [JaxSampler, JaxLogprobs, JaxFillTokens, JaxPutSparseRows]

"""Sampling and logprobs over the array API. Shapes never depend on values."""

from math import inf, isqrt

from ferrule.backends.portable.base import FLOAT32_MAX, Portable, compiled
from ferrule.backends.sdk import (
    Array,
    FillTokens,
    LogprobRows,
    Logprobs,
    Sampler,
    SamplingRows,
    SlotState,
)


class PortableSampler(Portable, Sampler[Array]):
    """The portable `Sampler`, which sorts each row for top-k and top-p."""

    @compiled(state=2)
    def __call__(
        self, logits: Array, rows: SamplingRows[Array], state: SlotState[Array]
    ) -> tuple[Array, SlotState[Array]]:
        xp, runtime = self.xp, self.runtime
        raw = self._float32(logits)
        biased = runtime.when(
            lambda: rows.biased != 0, lambda: self._add_bias(raw, rows, state.bias), raw
        )
        scores = runtime.when(
            lambda: _is_penalised(rows), lambda: self._penalise(biased, rows, state.history), biased
        )
        scores = xp.where(xp.isnan(scores), -inf, scores)
        best = self._int32(xp.argmax(scores, axis=1))
        token_ids = runtime.when(
            lambda: rows.temperature > 0,
            lambda: xp.where(rows.temperature > 0, self._gumbel_argmax(scores, rows), best),
            best,
        )
        sampled = rows.slots, token_ids
        # The history is stale without a penalty, and reading it could make the scatter copy it.
        counts = runtime.when(lambda: _is_penalised(rows), lambda: state.history[sampled], best)
        return token_ids, state._replace(
            last_tokens=runtime.scatter(state.last_tokens, (rows.slots,), token_ids),
            history=runtime.scatter(state.history, sampled, counts + 2),
        )

    def _add_bias(self, scores: Array, rows: SamplingRows[Array], bias: Array) -> Array:
        biased = scores + self.runtime.take(bias, rows.slots)
        return self.xp.where(rows.biased[:, None] != 0, biased, scores)

    def _penalise(self, scores: Array, rows: SamplingRows[Array], history: Array) -> Array:
        xp, history = self.xp, self.runtime.take(history, rows.slots)
        repetition = rows.repetition_penalty[:, None]
        repeated = xp.where(scores > 0, scores / repetition, scores * repetition)
        scores = xp.where(history > 0, repeated, scores)
        scores = scores - rows.frequency_penalty[:, None] * self._float32(history >> 1)
        return xp.where(history > 1, scores - rows.presence_penalty[:, None], scores)

    def _gumbel_argmax(self, scores: Array, rows: SamplingRows[Array]) -> Array:
        xp, temperature = self.xp, self.xp.where(rows.temperature > 0, rows.temperature, 1.0)
        # +inf, which a penalty can also give, must win without making NaN.
        scores = xp.where(scores > FLOAT32_MAX, FLOAT32_MAX, scores)
        below_best = scores - xp.max(scores, axis=1, keepdims=True)
        weights = xp.exp(below_best / temperature[:, None])  # the best has 1
        threshold = self.runtime.when(  # sorting costs more than all the rest
            lambda: (rows.top_k < self.spec) | (rows.top_p < 1),
            lambda: xp.maximum(rows.min_p, self._lowest_kept(weights, rows.top_k, rows.top_p)),
            rows.min_p,
        )
        noisy = weights / -xp.log1p(-self._uniform_noise(rows.noise_keys))
        return self._int32(xp.argmax(xp.where(weights >= threshold[:, None], noisy, -1.0), axis=1))

    def _lowest_kept(self, weights: Array, top_k: Array, top_p: Array) -> Array:
        """Returns the lowest weight in each row that top-k and top-p keep."""
        xp, rows = self.xp, self.runtime.arange(weights.shape[0])
        ordered = -xp.sort(-weights, axis=1)
        kth = ordered[rows, top_k - 1]
        mass = self._cumulative_sum(xp.where(ordered >= kth[:, None], ordered, 0.0))
        last = xp.sum(self._int32(mass < top_p[:, None] * mass[:, -1:]), axis=1)
        return xp.where(top_p < 1, xp.maximum(kth, ordered[rows, last]), kth)

    def _cumulative_sum(self, x: Array) -> Array:
        """Sums along rows in two levels, since one long float32 sum loses a vocabulary's tail."""
        xp, (rows, width), group = self.xp, x.shape, isqrt(x.shape[1])
        padded = xp.concat([x, xp.zeros_like(x[:, : -width % group])], axis=1)
        within = xp.cumulative_sum(xp.reshape(padded, (rows, -1, group)), axis=2)
        totals = xp.cumulative_sum(within[:, :, -1], axis=1)
        before = xp.concat([xp.zeros_like(totals[:, :1]), totals[:, :-1]], axis=1)
        return xp.reshape(within + before[:, :, None], (rows, -1))[:, :width]

    def _uniform_noise(self, keys: Array) -> Array:
        """Returns the contract's `u` for each row and token."""
        bits = _fmix32(_fmix32(self.runtime.arange(self.spec) ^ keys[:, :1]) + keys[:, 1:])
        unsigned = self._float32(_shift(bits, 16)) * 2**16 + self._float32(bits & 0xFFFF)
        uniform = (unsigned + 0.5) * 2.0**-32
        # Rounded up to 1, it would make even a certain token lose.
        return self.xp.where(uniform < 1, uniform, 1 - 2.0**-24)


def _is_penalised(rows: SamplingRows[Array]) -> Array:
    is_additive = (rows.frequency_penalty != 0) | (rows.presence_penalty != 0)
    return is_additive | (rows.repetition_penalty != 1)


def _fmix32(x: Array) -> Array:
    """MurmurHash3's finaliser on int32, whose products wrap alike. torch has no uint32 shift."""
    x = (x ^ _shift(x, 16)) * (0x85EBCA6B - 2**32)
    x = (x ^ _shift(x, 13)) * (0xC2B2AE35 - 2**32)
    return x ^ _shift(x, 16)


def _shift(x: Array, bits: int) -> Array:
    """Shifts int32 values to the right as if they were unsigned."""
    return (x >> bits) & (2 ** (32 - bits) - 1)


class PortableLogprobs(Portable, Logprobs[Array]):
    """The portable `Logprobs`, computed in float32."""

    @compiled()
    def __call__(self, logits: Array, targets: Array, top_counts: Array) -> LogprobRows[Array]:
        xp, logits = self.xp, self._float32(logits)
        top_ids = self._int32(self.runtime.top_k(logits, self.spec.max_top))
        # One expression serves the target and the top tokens, so that they get the same bits.
        token_ids = xp.concat([targets[:, None], top_ids], axis=1)
        chosen = logits[self.runtime.arange(logits.shape[0])[:, None], token_ids]
        best = xp.max(logits, axis=1, keepdims=True)
        logprobs = chosen - best - xp.log(self._sum_rows(xp.exp(logits - best)))
        ranks = 1 + self._int32(xp.count_nonzero(logits > chosen[:, :1], axis=1))
        return LogprobRows(logprobs[:, 0], ranks, top_ids, logprobs[:, 1:])


class PortableFillTokens(Portable, FillTokens[Array]):
    """The portable `FillTokens`."""

    @compiled()
    def __call__(self, token_ids: Array, last_tokens: Array) -> Array:
        is_slot = token_ids < 0
        last = self.runtime.take(last_tokens, self.xp.where(is_slot, ~token_ids, 0))
        return self.xp.where(is_slot, last, token_ids)


OPS: list[type[Portable]] = [PortableSampler, PortableLogprobs, PortableFillTokens]

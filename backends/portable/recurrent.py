"""The recurrent ops over the array API. Block -1 is a spare last one, which padding writes to.

In shapes, s is a sequence, t a token, h a value head, k a key's feature and v a value's.
"""

from functools import partial
from itertools import pairwise
from math import prod
from typing import NamedTuple

import numpy as np

from ferrule.backends.portable.base import Portable, compiled
from ferrule.backends.sdk import (
    L2_NORM_EPS,
    Array,
    LinearAttention,
    LinearAttentionParams,
    ShortConv,
    ShortConvParams,
    StateBatch,
    pad,
)

_MAX_CHUNK = 64
"""The most tokens of a prompt that are computed at once. The work is quadratic in them."""


class _Recurrent(Portable):
    """A pool of float32 states, `[blocks, *state_shape]`."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def bytes_per_block(self) -> int:
        return 4 * prod(self.state_shape)

    def allocate(self, num_blocks: int) -> Array:
        return self.device.zeros((num_blocks + 1, *self.state_shape), "float32")

    def _read(self, state: Array, sources: Array) -> Array:
        is_new = sources < 0
        stored = self.runtime.take(state, self.xp.where(is_new, 0, sources))
        return self.xp.where(self.xp.reshape(is_new, (-1, *[1] * (state.ndim - 1))), 0.0, stored)


class ConvMeta(NamedTuple):
    """A step's metadata for `PortableShortConv`.

    Its indices are rows of the inputs: those of all the states, then the step's, then one of zeros.
    """

    sources: Array
    taps: Array
    """The inputs of each token, `[kernel_size, t]`."""
    written: Array
    """The targets and then the snapshots, `[2 * s]`."""
    kept: Array
    """The inputs that make the state of each of those, `[2 * s * (kernel_size - 1)]`."""


class PortableShortConv(_Recurrent, ShortConv[Array]):
    """The portable `ShortConv`, which gathers each token's inputs by indices from the host."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.spec.kernel_size - 1, self.spec.channels

    def prepare(self, batch: StateBatch) -> ConvMeta:
        blocks, shape, kept = batch.padded(), batch.shape, self.spec.kernel_size - 1
        starts, counts = blocks.query_starts, np.diff(blocks.query_starts)

        def rows(sequences: Array, offsets: Array) -> Array:
            """Locates inputs by their offset from a sequence's first token in the step."""
            in_step = shape.sequences * kept + starts[sequences] + offsets
            return np.where(offsets < 0, (sequences + 1) * kept + offsets, in_step).astype(np.int32)

        sequences, behind = np.arange(shape.sequences), np.arange(-kept, 1)
        owners = sequences.repeat(counts)
        taps = rows(owners, np.arange(len(owners)) - starts[owners] + behind[:, None])
        ends = np.stack([counts, blocks.snapshot_lengths])
        return ConvMeta(
            blocks.sources,
            taps=pad(taps, kept + 1, shape.tokens, fill=shape.sequences * kept + shape.tokens),
            written=np.concatenate([blocks.targets, blocks.snapshots]),
            kept=rows(sequences[:, None], ends[..., None] + behind[:-1]).ravel(),
        )

    @compiled(state=2)
    def __call__(
        self, params: ShortConvParams[Array], x: Array, state: Array, meta: ConvMeta
    ) -> tuple[Array, Array]:
        xp, runtime, wide = self.xp, self.runtime, self._float32(x)
        earlier = xp.reshape(self._read(state, meta.sources), (-1, self.spec.channels))
        inputs, out = xp.concat([earlier, wide, xp.zeros_like(wide[:1, :])], axis=0), params.bias
        for tap in range(self.spec.kernel_size):
            out = out + runtime.take(inputs, meta.taps[tap, :]) * params.weight[tap, :]
        kept = xp.reshape(runtime.take(inputs, meta.kept), (-1, *self.state_shape))
        state = runtime.scatter(state, (meta.written,), kept)
        return runtime.cast(runtime.activate(self.spec.activation, out), x.dtype), state


class Runs(NamedTuple):
    """Runs of tokens, each of which takes one state from a source to a target and a snapshot."""

    tokens: Array
    """The tokens of each run, `[runs, length]`. -1 for padding."""
    sources: Array
    targets: Array
    snapshots: Array


class ScanMeta(NamedTuple):
    """A step's metadata for `PortableLinearAttention`."""

    decodes: Runs
    """The sequences that have one token. They run side by side."""
    chunks: Runs | None
    """The chunks of the others, which run one after another. Padding comes last."""


class _Terms(NamedTuple):
    """The float32 terms of the rule, each `[t, h, features]`."""

    q: Array
    k: Array
    v: Array
    log_decay: Array
    rate: Array
    """The factor on what a token writes: `sigmoid(b)`, or `dt`."""
    skipped: Array
    """What goes to the output past the state."""


class PortableLinearAttention(_Recurrent, LinearAttention[Array]):
    """The portable `LinearAttention`: a step of the rule for decodes, and matmuls for prompts."""

    @property
    def state_shape(self) -> tuple[int, ...]:
        return self.spec.num_value_heads, self.spec.key_size, self.spec.value_size

    def prepare(self, batch: StateBatch) -> ScanMeta:
        meta, shape = batch.padded(), batch.shape
        starts, counts = meta.query_starts[:-1], np.diff(meta.query_starts)
        columns = starts, meta.sources, meta.targets, meta.snapshots
        tokens, *blocks = (np.where(counts == 1, column, np.int32(-1)) for column in columns)
        decodes = Runs(tokens[:, None], *blocks)
        if shape.decode_only:
            return ScanMeta(decodes, None)

        size = min(_MAX_CHUNK, 1 << (shape.tokens - 1).bit_length())
        # A prompt has a short chunk at its end, and may have another before its snapshot.
        count = max(1, min(shape.tokens, shape.tokens // size + 2 * shape.sequences))
        chunks = Runs(*(np.full(axes, -1, np.int32) for axes in [(count, size), *[count] * 3]))
        index = 0
        for sequence in np.flatnonzero(counts > 1):
            first, source, target, snapshot = (column[sequence] for column in columns)
            cut, end = meta.snapshot_lengths[sequence], counts[sequence]
            for start, stop in pairwise([*range(0, cut, size), *range(cut, end, size), end]):
                chunks.tokens[index, : stop - start] = np.arange(first + start, first + stop)
                chunks.sources[index], chunks.targets[index] = target if start else source, target
                chunks.snapshots[index] = snapshot if stop == cut else -1
                index += 1
        return ScanMeta(decodes, chunks)

    @compiled(state=4)
    def __call__(
        self,
        params: LinearAttentionParams[Array],
        qkv: Array,
        a: Array,
        b: Array | None,
        state: Array,
        meta: ScanMeta,
    ) -> tuple[Array, Array]:
        xp, runtime, chunks = self.xp, self.runtime, meta.chunks
        terms = self._terms(params, qkv, a, b)
        out = xp.zeros_like(xp.concat([terms.v, terms.v[:1, ...]], axis=0))  # a spare last row
        run_decodes = partial(self._run, terms, meta.decodes, out, state)
        if chunks is None or runtime.is_traced:
            carry = run_decodes()
        else:
            carry = runtime.when(lambda: meta.decodes.targets >= 0, run_decodes, (out, state))

        def run_chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            assert chunks is not None
            return self._run(terms, Runs(*(each[index, ...][None, ...] for each in chunks)), *carry)

        if chunks is not None:
            is_live = chunks.targets >= 0
            if runtime.fori_loop:
                carry = runtime.fori_loop(0, xp.sum(self._int32(is_live)), run_chunk, carry)
            else:
                for index in range(is_live.shape[0]):
                    condition = partial(is_live.__getitem__, slice(index, index + 1))
                    carry = runtime.when(condition, partial(run_chunk, index, carry), carry)
        out, state = carry
        return runtime.cast(xp.reshape(out[:-1, ...], (qkv.shape[0], -1)), qkv.dtype), state

    def _terms(
        self, params: LinearAttentionParams[Array], qkv: Array, a: Array, b: Array | None
    ) -> _Terms:
        xp, spec, tokens, wide = self.xp, self.spec, qkv.shape[0], self._float32(qkv)
        width = spec.widths[0]
        q, k = (
            xp.reshape(wide[:, start : start + width], (tokens, spec.num_key_heads, 1, -1))
            for start in (0, width)
        )
        v = xp.reshape(wide[:, 2 * width :], (tokens, spec.num_value_heads, -1))
        shifted = self._float32(a) + params.dt_bias
        rate = dt = self._clip(xp.logaddexp(shifted, xp.zeros_like(shifted)), *spec.dt_limits)
        if spec.rule == "gated_delta":
            q, k = (
                x * (xp.sum(x * x, axis=3, keepdims=True) + L2_NORM_EPS) ** -0.5 for x in (q, k)
            )
            q, rate = q * spec.key_size**-0.5, self.runtime.activate("sigmoid", self._float32(b))
        grouped = tokens, spec.num_key_heads, spec.group_size, spec.key_size
        q, k = (
            xp.reshape(xp.broadcast_to(x, grouped), (tokens, -1, spec.key_size)) for x in (q, k)
        )
        skipped = xp.zeros_like(v[..., :1]) if params.skip is None else params.skip[:, None] * v
        return _Terms(q, k, v, (-params.decay_rate * dt)[..., None], rate[..., None], skipped)

    def _run(self, terms: _Terms, runs: Runs, out: Array, state: Array) -> tuple[Array, Array]:
        """Advances the states of runs that are independent, and writes their rows of `out`."""
        xp, runtime, tokens = self.xp, self.runtime, self.xp.reshape(runs.tokens, (-1,))

        def of_runs(x: Array) -> Array:  # padding neither decays a state nor writes to it
            rows = runtime.take(x, xp.where(tokens < 0, 0, tokens))
            rows = xp.where(tokens[:, None, None] < 0, 0.0, rows)
            return xp.permute_dims(
                xp.reshape(rows, (*runs.tokens.shape, *x.shape[1:])), (0, 2, 1, 3)
            )

        results, after = self._advance(
            _Terms(*map(of_runs, terms)), self._read(state, runs.sources)
        )
        results = xp.reshape(xp.permute_dims(results, (0, 2, 1, 3)), (-1, *out.shape[1:]))
        state = self._write(state, runs.targets, runs.snapshots, after)
        return runtime.scatter(out, (tokens,), results), state

    def _write(self, state: Array, targets: Array, snapshots: Array, values: Array) -> Array:
        """Writes each state to its target and to its snapshot, which most steps have none of."""
        xp, runtime = self.xp, self.runtime
        if runtime.is_traced:  # XLA would copy the whole pool between two scatters
            return runtime.scatter(state, (xp.stack([targets, snapshots]),), values)
        state = runtime.scatter(state, (targets,), values)
        write = partial(runtime.scatter, state, (snapshots,), values)
        return runtime.when(lambda: snapshots >= 0, write, state)

    def _advance(self, terms: _Terms, before: Array) -> tuple[Array, Array]:
        """Applies the rule to `[s, h, t, features]` terms, and returns the outputs and the states.

        Token `j` adds `outer(k[j], writes[j])` to the state, which token `i` sees decayed by
        `decay[i, j]`. So all tokens can be computed at once, without the states between them.
        """
        xp, matmul, (q, k, v, log_decay, rate, skipped) = self.xp, self.runtime.matmul, terms
        order = self.runtime.arange(q.shape[2])
        is_seen, is_earlier = order[:, None] >= order, order[:, None] > order
        # Each span is summed on its own: a difference of two running sums would lose precision.
        spans = matmul(self._float32(is_seen), xp.where(is_earlier, log_decay, 0.0))
        decay = xp.where(is_seen, xp.exp(spans), 0.0)
        from_start = xp.exp(matmul(self._float32(is_seen), log_decay))
        writes = rate * v
        if self.spec.rule == "gated_delta":  # each write is corrected for all the earlier ones
            overlaps = xp.where(is_earlier, rate * decay * matmul(k, k.mT), 0.0)
            writes = matmul(self._invert(overlaps), writes - rate * from_start * matmul(k, before))
        out = from_start * matmul(q, before) + matmul(decay * matmul(q, k.mT), writes) + skipped
        return out, from_start[..., -1:, :] * before + matmul(decay[..., -1:, :] * k.mT, writes)

    def _invert(self, lower: Array) -> Array:
        """Inverts the identity plus a strictly lower triangle, by blocks that double in size."""
        xp, matmul, order = self.xp, self.runtime.matmul, self.runtime.arange(lower.shape[-1])
        inverse = xp.broadcast_to(self._float32(order[:, None] == order), lower.shape)
        for level in range((lower.shape[-1] - 1).bit_length()):
            block = order // 2**level
            is_corner = (block[:, None] == block + 1) & (block % 2 == 0)
            inverse = inverse - matmul(matmul(inverse, xp.where(is_corner, lower, 0.0)), inverse)
        return inverse


OPS: list[type[Portable]] = [PortableShortConv, PortableLinearAttention]

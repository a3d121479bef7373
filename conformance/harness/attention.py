"""Runs one attention op on its own KV pool, and compares each step with the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from ferrule.backends.runner.layout import layout_of
from ferrule.conformance.check import case, require
from ferrule.conformance.compare import (
    FP8_KV_TOLERANCE,
    OP_TOLERANCE,
    coarsest,
    require_close,
    require_unchanged,
)
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import ops as reference
from ferrule.core.contract.attention import (
    Attention,
    AttentionBatch,
    AttentionParams,
    AttentionSpec,
)
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.graphs import StepShape
from ferrule.core.contract.latent import LatentAttention, LatentAttentionSpec
from ferrule.core.limits import StepLimits
from ferrule.core.tree import Tree, map_leaves

_MIN_POOL_PAGES = 16
"""The smallest pool. Most checks fit it, so a backend that compiles per size compiles once."""
_REFERENCE_TILE = 256
"""The queries that the reference scores at once, which bounds its memory."""


@dataclass(frozen=True, slots=True)
class PagedSequence:
    """A sequence's pages, and its query, key and value at every position in them."""

    pages: list[int]
    q: HostArray
    k: HostArray
    v: HostArray
    rotated_at: HostArray
    """The position at which each key was last written, and so rotated."""


class Span(NamedTuple):
    """One row of a step: positions `start` to `end` of a sequence."""

    seq: PagedSequence
    start: int
    end: int
    is_decode: bool = False


def page_size(block_size: int) -> int:
    """Returns the tokens in a page: one block, or enough tiny blocks to hold 8 tokens."""
    return block_size * -(-8 // block_size)


def decode_span(seq: PagedSequence, position: int) -> Span:
    return Span(seq, position, position + 1, is_decode=True)


class AttentionHarness:
    """Steps one attention op by hand, within the backend's step limits and buckets.

    Page `num_pages - 1` maps to the last page of the pool, even if the pool is larger.
    """

    def __init__(
        self,
        ops: OpHarness,
        spec: AttentionSpec,
        num_pages: int,
        *,
        longest: int | None = None,
        rotates: bool = True,
        bucketed: bool = True,
    ) -> None:
        self.ops, self.spec, self.num_pages = ops, spec, num_pages
        self.page_size = page_size(spec.block_size)
        self.blocks_per_page = self.page_size // spec.block_size
        backend = ops.backend
        self.limits, self._buckets = backend.step_limits(), []
        if bucketed and not backend.capabilities().eager_fallback:
            self.limits = backend.settings.limits
            self._buckets = sorted(backend.buckets(backend.settings))
        self._pool_pages = max(num_pages, _MIN_POOL_PAGES)
        self.op: Any = self._find_op()
        self._meta_sizes: dict[StepShape, Tree] = {}
        self.kv = self.op.allocate(self._pool_pages * self.blocks_per_page)
        self.tolerance = OP_TOLERANCE[coarsest(ops.precision.activations, ops.precision.kv)]
        if spec.kv_cache_type == "fp8":
            self.tolerance = FP8_KV_TOLERANCE
        size = (longest or self._pool_pages * self.page_size, spec.head_size // 2)
        # Drawn from a list, since an `exp` for each of 131,072 positions is slow.
        rotations = np.exp(1j * rotates * np.linspace(0, 2 * np.pi, 1009, endpoint=False))
        self.freqs_cis = rotations[ops.rng.integers(len(rotations), size=size)]
        norms = [1 + ops.random(spec.head_size, std=0.25) for _ in "qk"]
        self._norms = norms if spec.qk_norm_eps is not None else []
        table = np.hstack([self.freqs_cis.real, self.freqs_cis.imag])
        self._params = AttentionParams(*(ops.put(x, "float32") for x in [table, *self._norms]))
        self._sinks: HostArray | None = None
        if spec.sinks:
            self.set_sinks(2 + ops.rng.standard_normal(spec.num_heads, np.float32))

    def set_sinks(self, sinks: HostArray) -> None:
        self._sinks = sinks
        self._params = self._params._replace(sinks=self.ops.put(sinks, "float32"))

    @classmethod
    def for_tokens(cls, ops: OpHarness, spec: AttentionSpec, length: int) -> Self:
        """Returns a harness whose pool holds one sequence of `length` tokens."""
        return cls(ops, spec, -(-length // page_size(spec.block_size)))

    def seq(self, pages: Sequence[int]) -> PagedSequence:
        length = len(pages) * self.page_size
        q, k, v = self._random_inputs(length)
        return PagedSequence(list(pages), q, k, v, np.arange(length))

    def branch(
        self, parent: PagedSequence, shared_pages: int, own_pages: Sequence[int]
    ) -> PagedSequence:
        """Returns a new sequence that shares the parent's first pages."""
        child = self.seq([*parent.pages[:shared_pages], *own_pages])
        shared = slice(shared_pages * self.page_size)
        child.k[shared], child.v[shared] = parent.k[shared], parent.v[shared]
        return child

    def poison(self) -> None:
        """Fills every KV slot with NaN by running steps, which works for any layout."""
        seq = self.seq(range(self.num_pages))
        seq.k[...] = seq.v[...] = np.nan
        self.run_unjudged(Span(seq, 0, len(seq.k)))

    def run_unjudged(self, *spans: Span) -> HostArray:
        """Runs the spans as `run` does, and returns their outputs without judging them."""
        outputs = []
        for step in self._steps(spans, self.limits):
            shape = self.shape_of(step)
            outputs.append(self._launch(step, self._bucket(shape))[: shape.tokens])
        return np.vstack(outputs)

    def write(self, *spans: Span) -> None:
        """Runs the spans only for their keys and values: unjudged, and in no bucket."""
        steps = list(filter(None, self._steps(spans, self.ops.backend.settings.limits)))
        shapes = [self.shape_of(step) for step in steps]
        if self._buckets and shapes:  # one shape for all, since each would compile
            sizes = np.max([(s.tokens, s.sequences, s.table_width) for s in shapes], 0).tolist()
            shapes = [StepShape(sizes[0], sizes[1], sizes[2], decode_only=False)] * len(steps)
        for step, shape in zip(steps, shapes, strict=True):
            arrays = list(map(self.ops.put, self._inputs(step, shape)))
            meta = self.ops.device.upload(self._meta(step, shape))
            # Waits, since the next upload may reuse this one's memory.
            self.ops.get(self._call(arrays, meta))

    def fits(self, spans: Sequence[Span], limits: StepLimits | None = None) -> bool:
        prompts, limits = sum(not span.is_decode for span in spans), limits or self.limits
        return (
            len(spans) <= limits.max_sequences
            and prompts <= limits.max_prefills
            and sum(span.end - span.start for span in spans) <= limits.max_tokens
            and (limits.mixed_phases or prompts in (0, len(spans)))
        )

    def shape_of(self, spans: Sequence[Span]) -> StepShape:
        return StepShape(
            tokens=sum(span.end - span.start for span in spans),
            sequences=len(spans),
            table_width=max(-(-span.end // self.spec.block_size) for span in spans),
            decode_only=all(span.is_decode for span in spans),
        )

    def run(self, *spans: Span, padded: bool = False, sliced: bool = False) -> None:
        """Runs and checks the spans in as few steps as fit. Pass prefills before decodes."""
        for step in self._steps(spans, self.limits):
            shape = self.shape_of(step)
            self.step(step, self._larger(shape) if padded else shape, sliced=sliced)

    def step(self, spans: Sequence[Span], shape: StepShape, *, sliced: bool = False) -> None:
        rows, shape = ", ".join(f"{s.start}:{s.end}" for s in spans[:6]), self._bucket(shape)
        rows = f"{rows} and {len(spans) - 6} more" if len(spans) > 6 else rows or "none"
        with case(f"positions {rows} in a step of {shape.tokens} tokens"):
            out = self._launch(spans, shape, sliced)
            wanted = (shape.tokens, self.spec.num_heads * self.spec.head_size)
            require(out.shape == wanted, f"an output of shape {wanted}", out.shape)
            live = sum(span.end - span.start for span in spans)
            if spans:
                self._compare(spans, out[:live])
            finite = np.isfinite(out[live:].astype(np.float32)).all()
            cause = "a padding row divides by an empty sum, or its output is never written"
            require(finite, "finite outputs for padding tokens", "NaN or infinity", cause)

    def _find_op(self) -> Any:
        return self.ops.op(Attention, self.spec)

    def _call(self, arrays: Sequence[Any], meta: Tree) -> Any:
        out, self.kv = self.op(self._params, *arrays, self.kv, meta)
        return out

    def _compare(self, spans: Sequence[Span], out: HostArray) -> None:
        tiles = [
            self._expected(seq, first, min(first + _REFERENCE_TILE, end))
            for seq, start, end, _ in spans
            for first in range(start, end, _REFERENCE_TILE)
        ]
        actual, expected = out, np.vstack(tiles)
        if self.spec.sinks:  # a large sink leaves less of a head than float32 can hold
            actual, expected = (np.where(abs(x) < 1e-30, 0, x) for x in (actual, expected))
        if self.spec.sinks or self.spec.kv_cache_type:  # each head has a scale of its own
            by_head = len(out), -1, self.spec.head_size
            actual, expected = actual.reshape(by_head), expected.reshape(by_head)
        require_close("output", actual, expected, self.tolerance)

    def _steps(self, spans: Sequence[Span], limits: StepLimits) -> Iterator[list[Span]]:
        longest = limits.max_tokens - limits.max_tokens % limits.chunk_alignment
        step: list[Span] = []
        for span in spans:
            for start in range(span.start, span.end, longest):
                piece = span._replace(start=start, end=min(start + longest, span.end))
                if step and (start > span.start or not self.fits([*step, piece], limits)):
                    yield step
                    step = []
                step.append(piece)
        yield step

    def _bucket(self, shape: StepShape) -> StepShape:
        return self.ops.backend.select(self._buckets, shape) or shape

    def _block_table(self, seq: PagedSequence) -> list[int]:
        pages, each = np.array(seq.pages), self.blocks_per_page
        pages[pages == self.num_pages - 1] = self._pool_pages - 1
        table: list[int] = (pages[:, None] * each + np.arange(each)).ravel().tolist()
        return table

    def _larger(self, shape: StepShape) -> StepShape:
        sequences = min(shape.sequences + 2, self.limits.capacity)
        tokens = sequences if shape.decode_only else min(shape.tokens + 5, self.limits.max_tokens)
        return replace(shape, tokens=tokens, sequences=sequences, table_width=shape.table_width + 1)

    def _random_inputs(self, rows: int) -> list[HostArray]:
        spec = self.spec
        heads = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
        return [self.ops.random(rows, count * spec.head_size) for count in heads]

    def _inputs(self, spans: Sequence[Span], shape: StepShape) -> list[HostArray]:
        parts = [[x[start:end] for x in (seq.q, seq.k, seq.v)] for seq, start, end, _ in spans]
        parts.append(self._random_inputs(shape.tokens - sum(len(q) for q, _, _ in parts)))
        for seq, start, end, _ in spans:
            seq.rotated_at[start:end] = np.arange(start, end)
        return [np.vstack(column) for column in zip(*parts, strict=True)]

    def _meta(self, spans: Sequence[Span], shape: StepShape) -> Tree:
        rows = [(self._block_table(span.seq), span.start, span.end) for span in spans]
        return self.op.prepare(AttentionBatch(shape, layout_of(rows, self.spec.block_size)))

    def _launch(self, spans: Sequence[Span], shape: StepShape, sliced: bool = False) -> HostArray:
        ops, inputs = self.ops, self._inputs(spans, shape)
        placed = [ops.put_between_guards(x) if sliced else (ops.put(x), None) for x in inputs]

        # Only once, since an empty batch between two steps would clear a plan that the op keeps.
        if shape not in self._meta_sizes:
            self._meta_sizes[shape] = map_leaves(np.shape, self._meta([], shape))
        meta, empty_sizes = self._meta(spans, shape), self._meta_sizes[shape]
        sizes = map_leaves(np.shape, meta)
        cause = "`prepare` sizes an array by the batch's contents, which no graph can replay"
        require(sizes == empty_sizes, f"meta of shapes {empty_sizes}", sizes, cause)

        meta = ops.device.upload(meta)
        before = ops.get((tuple(placed), meta))
        out = self._call([array for array, _ in placed], meta)
        after = ops.get((tuple(placed), meta))
        require_unchanged("argument array", after, before, "rope or a norm is applied in place")
        result: HostArray = ops.get(out)
        return result

    def _expected(self, seq: PagedSequence, start: int, end: int) -> HostArray:
        spec = self.spec
        seen = slice(max(0, start + 1 - (spec.window or end)), end)
        q, k, v = seq.q[start:end], seq.k[seen], seq.v[seen]
        if spec.qk_norm_eps is not None:
            q = reference.rms_norm(q, self._norms[0], spec.qk_norm_eps)
            k = reference.rms_norm(k, self._norms[1], spec.qk_norm_eps)
        q = reference.rope(q, self.freqs_cis[start:end])
        k = reference.rope(k, self.freqs_cis[seq.rotated_at[seen]])
        return reference.attention(
            q, k, v, spec.head_size, spec.scale, spec.window, spec.softcap, sinks=self._sinks
        )


class LatentHarness(AttentionHarness):
    """The same for a `LatentAttention`.

    A sequence's `q` has `q_latent` and `q_rope` side by side. `k` is `k_rope`, and `v` the latent.
    """

    def __init__(
        self, ops: OpHarness, latent: LatentAttentionSpec, num_pages: int, *, bucketed: bool = True
    ) -> None:
        self.latent = latent
        one_head = AttentionSpec(
            num_heads=latent.num_heads,
            num_kv_heads=1,
            head_size=latent.latent_size,
            scale=latent.scale,
            block_size=latent.block_size,
        )
        super().__init__(ops, one_head, num_pages, longest=1, bucketed=bucketed)

    def _find_op(self) -> Any:
        return self.ops.op(LatentAttention, self.latent)

    def _call(self, arrays: Sequence[Any], meta: Tree) -> Any:
        out, self.kv = self.op(*arrays, self.kv, meta)
        return out

    def _random_inputs(self, rows: int) -> list[HostArray]:
        latent, rope = self.latent.latent_size, self.latent.rope_size
        widths = self.spec.num_heads * (latent + rope), rope, latent
        return [self.ops.values(rows, width, also=(self.ops.precision.kv,)) for width in widths]

    def _inputs(self, spans: Sequence[Span], shape: StepShape) -> list[HostArray]:
        return self._arguments(*super()._inputs(spans, shape))

    def _arguments(self, q: HostArray, k: HostArray, v: HostArray) -> list[HostArray]:
        return [*np.hsplit(q, [self.spec.num_heads * self.latent.latent_size]), v, k]

    def _expected(self, seq: PagedSequence, start: int, end: int) -> HostArray:
        q_latent, q_rope, latent, k_rope = self._arguments(seq.q[start:end], seq.k, seq.v)
        return reference.latent_attention(
            q_latent, q_rope, latent[:end], k_rope[:end], self.spec.scale
        )

"""Runs one attention op on its own KV pool, and compares each step with the reference."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from ferrule.backends.runner.layout import layout_of
from ferrule.conformance.check import case, require
from ferrule.conformance.compare import OP_TOLERANCE, coarsest, require_close, require_unchanged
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
from ferrule.core.tree import map_leaves

_MIN_POOL_PAGES = 16
"""The smallest pool. Most checks fit it, so a backend that compiles per size compiles once."""


@dataclass(frozen=True, slots=True)
class PagedSequence:
    """A sequence's pages, and its query, key and value at every position in them."""

    pages: list[int]
    q: HostArray
    k: HostArray
    v: HostArray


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
        self.op: Attention[Any] = ops.op(Attention, spec)
        self.kv = self.op.allocate(self._pool_pages * self.blocks_per_page)
        self._tolerance = OP_TOLERANCE[coarsest(ops.precision.activations, ops.precision.kv)]
        size = (longest or self._pool_pages * self.page_size, spec.head_size // 2)
        self._freqs_cis = np.exp(1j * rotates * ops.rng.uniform(0, 2 * np.pi, size))
        norms = [1 + ops.random(spec.head_size, std=0.25) for _ in "qk"]
        self._norms = norms if spec.qk_norm_eps is not None else []
        table = np.hstack([self._freqs_cis.real, self._freqs_cis.imag])
        self._params = AttentionParams(*(ops.put(x, "float32") for x in [table, *self._norms]))

    def seq(self, pages: Sequence[int]) -> PagedSequence:
        return PagedSequence(list(pages), *self._random_inputs(len(pages) * self.page_size))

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
        for spans in self._steps([Span(seq, 0, len(seq.k))]):
            self._launch(spans, self._bucket(self.shape_of(spans)))

    def fits(self, spans: Sequence[Span]) -> bool:
        prompts, limits = sum(not span.is_decode for span in spans), self.limits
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
        for step in self._steps(spans):
            shape = self.shape_of(step)
            self.step(step, self._larger(shape) if padded else shape, sliced=sliced)

    def step(self, spans: Sequence[Span], shape: StepShape, *, sliced: bool = False) -> None:
        rows, shape = ", ".join(f"{s.start}:{s.end}" for s in spans) or "none", self._bucket(shape)
        with case(f"positions {rows} in a step of {shape.tokens} tokens"):
            out = self._launch(spans, shape, sliced)
            wanted = (shape.tokens, self.spec.num_heads * self.spec.head_size)
            require(out.shape == wanted, f"an output of shape {wanted}", out.shape)
            live = sum(span.end - span.start for span in spans)
            if spans:
                expected = np.vstack([self._expected(span) for span in spans])
                require_close("output", out[:live], expected, self._tolerance)
            finite = np.isfinite(out[live:].astype(np.float32)).all()
            cause = "a padding row divides by an empty sum, or its output is never written"
            require(finite, "finite outputs for padding tokens", "NaN or infinity", cause)

    def _steps(self, spans: Sequence[Span]) -> Iterator[list[Span]]:
        longest = self.limits.max_tokens - self.limits.max_tokens % self.limits.chunk_alignment
        step: list[Span] = []
        for span in spans:
            for start in range(span.start, span.end, longest):
                piece = span._replace(start=start, end=min(start + longest, span.end))
                if step and (start > span.start or not self.fits([*step, piece])):
                    yield step
                    step = []
                step.append(piece)
        yield step

    def _bucket(self, shape: StepShape) -> StepShape:
        return self.ops.backend.select(self._buckets, shape) or shape

    def _block_table(self, seq: PagedSequence) -> list[int]:
        pages = (self._pool_pages - 1 if p == self.num_pages - 1 else p for p in seq.pages)
        each = self.blocks_per_page
        return [page * each + offset for page in pages for offset in range(each)]

    def _larger(self, shape: StepShape) -> StepShape:
        sequences = min(shape.sequences + 2, self.limits.capacity)
        tokens = sequences if shape.decode_only else min(shape.tokens + 5, self.limits.max_tokens)
        return replace(shape, tokens=tokens, sequences=sequences, table_width=shape.table_width + 1)

    def _random_inputs(self, rows: int) -> list[HostArray]:
        spec = self.spec
        heads = spec.num_heads, spec.num_kv_heads, spec.num_kv_heads
        return [self.ops.random(rows, count * spec.head_size) for count in heads]

    def _launch(self, spans: Sequence[Span], shape: StepShape, sliced: bool = False) -> HostArray:
        ops, inputs, row = self.ops, self._random_inputs(shape.tokens), 0
        for seq, start, end, _ in spans:
            for target, source in zip(inputs, (seq.q, seq.k, seq.v), strict=True):
                target[row : row + end - start] = source[start:end]
            row += end - start
        placed = [ops.put_between_guards(x) if sliced else (ops.put(x), None) for x in inputs]
        q, k, v = (array for array, _ in placed)

        rows = [(self._block_table(span.seq), span.start, span.end) for span in spans]
        meta = self.op.prepare(AttentionBatch(shape, layout_of(rows, self.spec.block_size)))
        empty = self.op.prepare(AttentionBatch(shape, layout_of([], self.spec.block_size)))
        sizes, empty_sizes = (map_leaves(np.shape, tree) for tree in (meta, empty))
        cause = "`prepare` sizes an array by the batch's contents, which no graph can replay"
        require(sizes == empty_sizes, f"meta of shapes {empty_sizes}", sizes, cause)

        meta = ops.device.upload(meta)
        before = ops.get((tuple(placed), meta))
        out, self.kv = self.op(self._params, q, k, v, self.kv, meta)
        after = ops.get((tuple(placed), meta))
        require_unchanged("argument array", after, before, "rope or a norm is applied in place")
        result: HostArray = ops.get(out)
        return result

    def _expected(self, span: Span) -> HostArray:
        spec, (seq, start, end, _) = self.spec, span
        q, k = seq.q[start:end], seq.k[:end]
        if spec.qk_norm_eps is not None:
            q = reference.rms_norm(q, self._norms[0], spec.qk_norm_eps)
            k = reference.rms_norm(k, self._norms[1], spec.qk_norm_eps)
        q, k = (
            reference.rope(q, self._freqs_cis[start:end]),
            reference.rope(k, self._freqs_cis[:end]),
        )
        v = seq.v[:end]
        return reference.attention(q, k, v, spec.head_size, spec.scale, spec.window, spec.softcap)

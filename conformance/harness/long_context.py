"""Runs an attention op at contexts that are too long to prefill and to judge in full.

Attention is quadratic, so the cache is filled with short prompts whose blocks are then joined into
one table. An average over thousands of values hides a wrong one, so most queries are needles: each
singles out one key, and must return that key's value.
"""

from collections.abc import Collection, Sequence

import numpy as np

from ferrule.conformance.check import Mismatch, case
from ferrule.conformance.compare import require_close, rounded
from ferrule.conformance.harness.attention import AttentionHarness, PagedSequence, Span
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.reference import ops as reference
from ferrule.core.contract.attention import AttentionSpec
from ferrule.core.contract.device import HostArray

_NEEDLE_SCORE = 64
"""A needle's score. With heads of 64 or more, no other key of a million comes within 15 of it."""
_MAX_AVERAGED = 2**15 + 1
"""The most keys that a random query may see. Beyond it, a correct float32 sum errs too much."""
_MAX_AVERAGED_ROWS = 9
"""The most rows of one step that get random queries, each of which costs the reference dearly."""
_MAX_PREFILLED = 2**13 + 1
"""The longest context for an op whose blocks cannot be joined."""

Place = tuple[int, int]
"""The start and the end of a judged row. A row of one token is a decode."""
Step = Sequence[Place]
"""The rows of one step, chunks first. They share their blocks, as after a prefix cache hit."""


class NeedleHarness(AttentionHarness):
    """An attention harness whose sequences are cheap to make, and whose queries can be needles."""

    _needles: dict[tuple[int, int], HostArray] | None = None
    """The position that each head singles out, by the sequence's `id` and the query's position."""

    def seq(self, pages: Sequence[int]) -> PagedSequence:
        spec, rng, length = self.spec, self.ops.rng, len(pages) * self.page_size
        shape = length, spec.num_kv_heads * spec.head_size
        q = np.zeros((length, spec.num_heads * spec.head_size), np.float32)
        k = (2 * rng.integers(2, size=shape, dtype=np.int8) - 1).astype(np.float32)  # equal norms
        v = rng.integers(-127, 128, shape, np.int8) / np.float32(64)
        return PagedSequence(list(pages), q, k, v, np.arange(length))

    def judge(self, *spans: Span, needles: int = 1, averages: bool = True) -> None:
        """Runs the spans with random queries, and then `needles` times with needles."""
        spec = self.spec
        if averages and min(max(span.end for span in spans), spec.window or 2**31) <= _MAX_AVERAGED:
            for seq, start, end, _ in spans:
                seq.q[start:end] = self.ops.random(end - start, seq.q.shape[1])
            self.run(*spans)
        if spec.softcap or spec.qk_norm_eps is not None:  # these bound every score
            return
        for seq, start, end, _ in spans:
            seq.rotated_at[start:end] = np.arange(start, end)
        for turn in range(needles):
            self._needles = {}
            for span in spans:
                self._aim(span, turn, self._needles)
            self.run(*spans)
        self._needles = None

    def join(self, seq: PagedSequence, piece: int, distinct: Collection[int] | None = None) -> None:
        """Writes the sequence's keys and values as separate prompts of `piece` tokens.

        Pieces that are not among `distinct` repeat the second one, and use its blocks.
        """
        each, pieces = piece // self.page_size, []
        for index in range(len(seq.k) // piece):
            rows, pages = slice(index * piece, (index + 1) * piece), slice(index * each, None)
            if distinct is None or index == 1 or index in distinct:
                arrays = (array[rows] for array in (seq.q, seq.k, seq.v, seq.rotated_at))
                pieces.append(Span(PagedSequence(seq.pages[pages][:each], *arrays), 0, piece))
            else:
                seq.k[rows], seq.v[rows] = seq.k[piece : 2 * piece], seq.v[piece : 2 * piece]
                seq.pages[index * each : (index + 1) * each] = seq.pages[each : 2 * each]
                seq.rotated_at[rows] = np.arange(piece)
        self.write(*pieces)

    def _aim(self, span: Span, turn: int, needles: dict[tuple[int, int], HostArray]) -> None:
        spec, rng, (seq, start, end, _) = self.spec, self.ops.rng, span
        own = np.arange(start, end)[:, None].repeat(spec.num_heads, 1)
        first = np.maximum(own + 1 - (spec.window or end), 0)
        anywhere = rng.integers(first, own + 1)
        at_a_power = 2 ** np.log2(anywhere + 1).astype(int) - rng.integers(2, size=own.shape)
        choices = own, first, anywhere, at_a_power.clip(first, own), anywhere, anywhere
        order = np.arange(own.size).reshape(own.shape) + turn * own.size
        targets = np.choose(order % len(choices), choices)
        keys = self._gather(seq.k, targets).reshape(-1, spec.head_size)
        rotations = self.freqs_cis[seq.rotated_at[targets]] * self.freqs_cis[own].conj()
        queries = reference.rope(keys, rotations.reshape(len(keys), -1)).reshape(len(own), -1)
        gain = _NEEDLE_SCORE / (spec.scale * spec.head_size)
        seq.q[start:end] = rounded(gain * queries, "bfloat16")
        needles |= {(id(seq), start + row): heads for row, heads in enumerate(targets)}

    def _gather(self, array: HostArray, targets: HostArray) -> HostArray:
        """Returns, for each query head, its KV head's features at its target position."""
        spec = self.spec
        by_head = array.reshape(len(array), spec.num_kv_heads, -1)
        found: HostArray = by_head[targets, np.arange(spec.num_heads) // spec.group_size]
        return found.reshape(len(targets), -1)

    def _compare(self, spans: Sequence[Span], out: HostArray) -> None:
        if self._needles is None:
            super()._compare(spans, out)
            return
        targets = [
            np.array([self._needles[id(seq), position] for position in range(start, end)])
            for seq, start, end, _ in spans
        ]
        expected = np.vstack(
            [self._gather(span.seq.v, each) for span, each in zip(spans, targets, strict=True)]
        )
        errors = np.nan_to_num(abs(out - expected), nan=np.inf).reshape(-1, self.spec.head_size)
        worst = np.vstack(targets).flat[errors.max(1).argmax()]
        cause = (
            f"the query that singles out the key at position {worst} does not get its value, so "
            "that key's block, tile or split is left out, misplaced or merged with a wrong weight"
        )
        with case(f"queries that each single out one key, the worst at position {worst}", cause):
            require_close("output", out, expected, self.tolerance)


def judge_steps(
    ops: OpHarness, spec: AttentionSpec, steps: Sequence[Step], unit: int, *, sparse: bool
) -> int:
    """Judges steps whose rows all lie in one long sequence, and returns the longest context.

    `unit` is the target's `prefix_unit`. With `sparse`, the sequence repeats a few blocks, except
    around the rows and their windows.
    """
    prompts = min(ops.backend.settings.limits.max_prefills, 16)
    piece = unit if sparse else unit * -(-min(512, 2048 // prompts) // unit)
    try:
        return _judge_steps(ops, spec, steps, piece, sparse=sparse, joined=True)
    except Mismatch:
        if _takes_joined_blocks(ops, spec, unit, sparse):
            raise
        # A layout may tie a block to its place in the table, since the scheduler never moves one.
        short = [step for step in steps if max(end for _, end in step) <= _MAX_PREFILLED]
        short = short or [[(unit, unit + 1)]]
        return _judge_steps(ops, spec, short, unit, sparse=False, joined=False)


def _takes_joined_blocks(ops: OpHarness, spec: AttentionSpec, unit: int, sparse: bool) -> bool:
    try:
        _judge_steps(ops, spec, [[(4 * unit, 4 * unit + 1)]], unit, sparse=sparse, joined=True)
    except Mismatch:
        return False
    return True


def _judge_steps(
    ops: OpHarness,
    spec: AttentionSpec,
    steps: Sequence[Step],
    piece: int,
    *,
    sparse: bool,
    joined: bool,
) -> int:
    places = [place for step in steps for place in step]
    longest = max(end for _, end in places)
    length = piece * -(-longest // piece)
    harness = NeedleHarness.for_tokens(ops, spec, length)
    seq, window = harness.seq(ops.rng.permutation(harness.num_pages).tolist()), spec.window
    outside = [step[0][0] - window for step in steps if window and step[0][0] >= window]
    for position in outside:  # as loud as a large part of the window, were it seen
        seq.v[position] = np.sign(seq.v[position]) * 2 ** max(0, (window or 0).bit_length() - 4)
    if joined:
        marked = {0, *outside, *(p for start, end in places for p in range(start, end))}
        harness.join(seq, piece, {p // piece for p in marked} if sparse else None)
    else:
        harness.write(Span(seq, 0, length))
    for step in steps:
        spans = [Span(seq, start, end, is_decode=end - start == 1) for start, end in step]
        is_lone_decode = len(spans) == 1 and spans[0].is_decode  # it has few heads to aim
        turns = 1 if sparse or not is_lone_decode else 3 if spans[0].end <= _MAX_AVERAGED else 9
        averages = is_lone_decode if sparse else len(spans) <= _MAX_AVERAGED_ROWS
        harness.judge(*spans, needles=turns, averages=averages)
    return longest

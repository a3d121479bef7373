"""Checks paged attention. The KV layout is opaque, so the cache is tested by attending to it."""

from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotClaimed, case
from ferrule.conformance.harness.attention import AttentionHarness, Span, decode_span
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.tiers.attention_cases import (
    Heads,
    costly_dtypes,
    step_sizes,
    sweep_heads,
    sweep_scenario,
)
from ferrule.core.contract.attention import Attention, AttentionSpec

checks = Checks("attention")


def _require_worth_trying(target: BackendUnderTest) -> None:
    if not target.is_worth_trying(Attention):
        target.profile.require_full()


def _prompt_then_token(harness: AttentionHarness) -> None:
    """Runs a prefill and one decode over all pages, in reverse order."""
    seq = harness.seq(range(harness.num_pages)[::-1])
    length = len(seq.k) - harness.page_size + 3
    harness.run(Span(seq, 0, length))
    harness.run(decode_span(seq, length))


@checks.add(
    "causal",
    rule="a token attends, after rope and with the spec's scale, to itself and all before it",
    cause="the mask is off by one, the step's own keys are not read, or the scale is assumed",
)
def causal(target: BackendUnderTest) -> str:
    def scenario(harness: AttentionHarness) -> None:
        for length in (1, 2):
            harness.run(Span(harness.seq([0]), 0, length))
        seq = harness.seq([0, 1])
        with case("inputs cut from wider arrays, between columns of NaN"):
            harness.run(Span(seq, 0, harness.page_size + 3), sliced=True)
            harness.run(decode_span(seq, harness.page_size + 3), sliced=True)

    return sweep_scenario(target, scenario, 2, [Heads(2, 2)])


@checks.add(
    "grouped-heads",
    rule="query head `h` reads KV head `h // group_size`",
    cause="the KV head is taken as `h % num_kv_heads`, or the group as a power of two",
)
def grouped_heads(target: BackendUnderTest) -> str:
    cases = target.profile.cases([Heads(6, 2)], [Heads(8, 1), Heads(9, 3), Heads(14, 2)])
    return sweep_scenario(target, _prompt_then_token, 2, cases, keep="counts")


@checks.add(
    "head-sizes",
    rule="any even head size is computed correctly, or refused by `why_unsupported`",
    cause="the head size is taken for a power of two, or for a multiple of the vector width",
)
def head_sizes(target: BackendUnderTest) -> str:
    sizes = sorted(target.profile.cases([80], [10, 16, 32, 96, 128, 256]))
    cases = [Heads(size=size) for size in sizes]
    return sweep_scenario(target, _prompt_then_token, 2, cases, keep="size")


@checks.add(
    "large-heads",
    rule="heads of 256 and 512 are computed correctly, or refused by `why_unsupported`",
    cause="a buffer or a tile is sized for smaller heads",
)
def large_heads(target: BackendUnderTest) -> str:
    _require_worth_trying(target)
    cases = target.profile.cases(
        [Heads(2, 1, 512, qk_norm=True)], [Heads(8, 2, 256, 50, qk_norm=True), Heads(16, 2, 512)]
    )
    pages = target.profile.pick(2, 150 // target.page_size + 2)
    return sweep_scenario(target, _prompt_then_token, pages, cases, keep="size")


@checks.add(
    "identity-rope",
    rule="a layer whose table has no rotation gets none, though another layer of the op has rope",
    cause="the op keeps something of the first table that it is given",
)
def identity_rope(target: BackendUnderTest) -> str:
    _require_worth_trying(target)

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        for rotates in (True, False):
            with case("a layer with rope" if rotates else "then one without"):
                _prompt_then_token(AttentionHarness(ops, spec, 2, rotates=rotates))

    return sweep_heads(target, [Heads()], attempt, dtypes=costly_dtypes(target))


@checks.add(
    "qk-norm",
    rule="with `qk_norm_eps`, each query and key head is normalised before rope",
    cause="the norm comes after rope, or the query's weight is used for the keys",
)
def qk_norm(target: BackendUnderTest) -> str:
    return sweep_scenario(target, _prompt_then_token, 2, [Heads(qk_norm=True)])


@checks.add(
    "windows",
    rule="with a window, a token sees that many positions, its own included",
    cause="the window is ignored or off by one, or skipped blocks are miscounted",
)
def windows(target: BackendUnderTest) -> str:
    block = target.page_size
    sizes = sorted(target.profile.cases([5], [1, block, block + 1, 100 * block]))
    return sweep_scenario(target, _prompt_then_token, 3, [Heads(window=size) for size in sizes])


@checks.add(
    "softcap",
    rule="an attention that lists `softcap` in its `extras` caps each scaled score, then masks",
    cause="the cap is ignored, comes before the scale, or comes after the mask and lifts it",
)
def softcap(target: BackendUnderTest) -> str:
    cases = target.profile.cases([Heads(softcap=1.5)], [Heads(window=5, softcap=4.0)])
    return sweep_scenario(target, _prompt_then_token, 2, cases)


@checks.add(
    "sinks",
    rule="an attention that lists `sinks` in its `extras` adds each head's to its softmax, once",
    cause="the sink is scaled, capped, taken by KV head or added in each split, or the row's "
    "largest score leaves it out",
)
def sinks(target: BackendUnderTest) -> str:
    def scenario(harness: AttentionHarness) -> None:
        _prompt_then_token(harness)
        with case("sinks far above and far below the scores"):
            harness.set_sinks(np.resize([200.0, -200, 1, 4], harness.spec.num_heads))
            _prompt_then_token(harness)

    cases = target.profile.cases(
        [Heads(sinks=True)],
        [Heads(16, 2, window=128, sinks=True), Heads(6, 2, softcap=1.5, sinks=True)],
    )
    # The long one has keys enough for a kernel to split them.
    length = target.profile.pick(2 * target.page_size, 600)
    options: dict[str, Any] = target.profile.pick({}, {"max_model_len": length + target.page_size})

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        scenario(AttentionHarness.for_tokens(ops, spec, length))

    return sweep_heads(target, cases, attempt, **options)


@checks.add(
    "large-scores",
    rule="scores far beyond the range of `exp`, in either direction, still give the right output",
    cause="the row's largest score is not subtracted before the exponential, the search for it "
    "starts at 0, or the mask is a number that a score can be below",
)
def large_scores(target: BackendUnderTest) -> str:
    def scenario(harness: AttentionHarness) -> None:
        spec = harness.spec
        seq, length = harness.seq([0, 1]), min(harness.page_size + 3, spec.head_size - 2)
        units, rows = np.eye(spec.head_size, dtype=np.float32), np.arange(length + 1)
        # The last feature shifts all scores alike, as a key's bias does. No product overflows.
        for shift in (0, -64 if harness.ops.precision.activations == "float16" else -512):
            # Each query matches one earlier key alone, so the answer is the same in any precision.
            seq.k[rows] = np.tile(16 * units[rows] + 256 * units[-1], spec.num_kv_heads)
            seq.q[rows] = np.tile(64 * units[rows // 2] + shift * units[-1], spec.num_heads)
            with case(f"scores from {256 * shift * spec.scale:.0f}"):
                harness.run(Span(seq, 0, length))
                harness.run(decode_span(seq, length))

    return sweep_scenario(target, scenario, 2, rotates=False)


@checks.add(
    "block-edges",
    rule="lengths just below, at and just above a block's end are right, in shuffled blocks",
    cause="the last block is miscounted, or a sequence's blocks are taken to be adjacent",
)
def block_edges(target: BackendUnderTest) -> str:
    block = target.page_size
    lengths = target.profile.cases(
        [max(1, block - 1), block, block + 1], [2 * block - 1, 2 * block, 3 * block + 1]
    )
    needs = [(length + 1) // block + 1 for length in lengths]

    def scenario(harness: AttentionHarness) -> None:
        shuffled = np.split(harness.ops.rng.permutation(harness.num_pages), np.cumsum(needs)[:-1])
        sequences = list(
            zip((harness.seq(part.tolist()) for part in shuffled), lengths, strict=True)
        )
        harness.run(*(Span(seq, 0, length) for seq, length in sequences))
        for step in range(2):
            harness.run(*(decode_span(seq, length + step) for seq, length in sequences))

    return sweep_scenario(target, scenario, sum(needs))


@checks.add(
    "chunks",
    rule="a prompt chunk attends to the chunks before it, wherever it starts",
    cause="the mask takes the chunk's first token for position 0",
)
def chunks(target: BackendUnderTest) -> str:
    unit, alignment = target.prefix_unit, target.backend.step_limits().chunk_alignment
    cuts = [0, *(cut + -cut % alignment for cut in (3, unit + 4, 2 * unit)), 3 * unit - 1]

    def scenario(harness: AttentionHarness) -> None:
        seq = harness.seq(range(harness.num_pages)[::-1])
        for start, end in pairwise(sorted(set(cuts))):
            harness.run(Span(seq, start, end))

    return sweep_scenario(target, scenario, max(cuts) // target.page_size + 1)


@checks.add(
    "shared-blocks",
    rule="sequences share blocks, even those that another row of the same step is writing",
    cause="a row attends before all rows have written",
)
def shared_blocks(target: BackendUnderTest) -> str:
    unit, shared = target.prefix_unit, target.prefix_unit // target.page_size

    def scenario(harness: AttentionHarness) -> None:
        parent = harness.seq([*range(2, shared + 2), 0])
        child = harness.branch(parent, shared, [1])
        # A context chunk comes before a last chunk, so the reader can precede the writer.
        spans = [Span(child, unit, unit + 2), Span(parent, 0, unit + 1)]
        harness.run(*(spans if harness.fits(spans) else spans[::-1]))
        harness.run(decode_span(child, unit + 2), decode_span(parent, unit + 1))

    return sweep_scenario(target, scenario, shared + 2)


@checks.add(
    "shared-kv",
    rule="a step's keys and values may be written again, by a layer that shares another's cache",
    cause="a write adds to its slot, or moves a cursor that the op keeps",
)
def shared_kv(target: BackendUnderTest) -> str:
    _require_worth_trying(target)

    def scenario(harness: AttentionHarness) -> None:
        owner, length = harness.seq([1, 0]), harness.page_size + 3
        reader = replace(owner, q=harness.seq([1, 0]).q)
        for span in (Span(owner, 0, length), decode_span(owner, length)):
            harness.run(span)
            with case("again, with other queries"):
                harness.run(span._replace(seq=reader))
        harness.run(decode_span(owner, length + 1))

    cases = target.profile.cases([Heads()], [Heads(window=5, qk_norm=True), Heads(fp8=True)])
    return sweep_scenario(target, scenario, 2, cases)


@checks.add(
    "freed-blocks",
    rule="the table's entries behind a window may repeat a later block, and change nothing",
    cause="a block's position is found from its id or its contents, and not from its column",
)
def freed_blocks(target: BackendUnderTest) -> str:
    _require_worth_trying(target)
    unit, page = target.prefix_unit, target.page_size

    def scenario(harness: AttentionHarness) -> None:
        if not harness.op.allows_freed_blocks:
            raise NotClaimed("the op does not set `allows_freed_blocks`")
        seq, start = harness.seq(range(harness.num_pages)[::-1]), 2 * unit
        harness.run(Span(seq, 0, start))
        freed = start // page - 1  # no window here reaches past the last full page
        seq.pages[:freed] = [seq.pages[freed]] * freed
        harness.run(Span(seq, start, start + 3))
        harness.run(decode_span(seq, start + 3))

    cases = target.profile.cases([Heads(window=5)], [Heads(window=page)])
    return sweep_scenario(target, scenario, 2 * unit // page + 1, cases)


@checks.add(
    "mixed-batch",
    rule="prompt chunks and generation share a step",
    cause="a step that is not `decode_only` is taken to hold prompts alone, or one whose longest "
    "row has no context is taken to need no cache",
)
def mixed_batch(target: BackendUnderTest) -> str:
    unit, each = target.prefix_unit, target.prefix_unit // target.page_size + 1

    def scenario(harness: AttentionHarness) -> None:
        if not harness.limits.mixed_phases:
            raise NotClaimed("the step limits keep the phases apart")
        new, resumed, short, long = (harness.seq(range(i, 4 * each, 4)) for i in range(4))
        harness.run(Span(resumed, 0, unit), Span(short, 0, 1), Span(long, 0, unit + 2))
        prompts = Span(resumed, unit, unit + 5), Span(new, 0, 1)
        harness.run(*prompts, decode_span(short, 1), decode_span(long, unit + 2))
        harness.run(Span(new, 0, 5), decode_span(short, 2))

    return sweep_scenario(target, scenario, 4 * each)


@checks.add(
    "repeated-steps",
    rule="steps of one shape are right with other contents, and in two layers that take turns",
    cause="a plan, a counter or a pointer is kept from an earlier call that had the same shape",
)
def repeated_steps(target: BackendUnderTest) -> str:
    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        first, second = (AttentionHarness(ops, spec, 4) for _ in "ab")  # one op, with two pools
        turns = [
            (layer, [Span(layer.seq([page]), 0, length) for page, length in rows])
            for layer, rows in (
                (first, [(0, 2), (1, 5)]),
                (first, [(3, 2), (2, 5)]),  # nothing changes but the blocks
                (second, [(2, 5), (0, 2)]),
            )
        ]
        for layer, spans in turns:
            layer.run(*spans)
        for layer, spans in turns:
            layer.run(*(decode_span(span.seq, span.end) for span in spans))

    return sweep_heads(target, [Heads()], attempt, dtypes=costly_dtypes(target))


@checks.add(
    "long-context",
    rule="a long sequence is right, also beside a very short one",
    cause="partial results of KV tiles or splits are merged wrongly, or an empty split gives NaN",
)
def long_context(target: BackendUnderTest) -> str:
    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        harness = AttentionHarness(ops, spec, 1100 // target.page_size + 2)
        first, *rest = harness.ops.rng.permutation(harness.num_pages).tolist()
        short, long = harness.seq([first]), harness.seq(rest)
        harness.run(Span(short, 0, 1), Span(long, 0, 1100))
        harness.run(decode_span(short, 1), decode_span(long, 1100))

    cases = target.profile.cases([], [Heads(2, 1), Heads(2, 1, window=600)])
    return sweep_heads(target, cases, attempt, max_model_len=1102, **step_sizes(target, 2, 1101))

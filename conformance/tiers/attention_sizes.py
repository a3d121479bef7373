"""Checks paged attention at real models' sizes: each axis's far end, and several at once."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotRun, case
from ferrule.conformance.families import LONG_MODEL
from ferrule.conformance.harness.attention import AttentionHarness, Span, decode_span
from ferrule.conformance.harness.long_context import NeedleHarness, Place, judge_steps
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.memory_budget import TEST_ARRAY_BYTES
from ferrule.conformance.tiers.attention_cases import (
    Heads,
    costly_dtypes,
    just_past_powers,
    priority_for,
    step_sizes,
    sweep_heads,
)
from ferrule.core.contract.attention import Attention, AttentionSpec
from ferrule.core.errors import ConfigError
from ferrule.core.tree import leaves

checks = Checks("attention")

_NARROW = Heads(4, 1)
_FARTHEST = 2**17 + 2**11 + 3
_REAL_HEADS = [
    Heads(12, 2, 112),
    Heads(12, 1, 192),
    Heads(32, 8, 128),  # Llama 3 8B
    Heads(32, 32, 128),  # Llama 2 7B
    Heads(40, 8, 128),  # Qwen3 14B
    Heads(64, 8, 128),  # Llama 3 70B
    Heads(71, 1),  # Falcon 7B
    Heads(128, 8, 128),  # Llama 3.1 405B
]


def _sizes(target: BackendUnderTest, sequences: int, tokens: int, context: int) -> dict[str, Any]:
    """Returns engine options for these sizes, with the longest context that the backend takes."""
    options = step_sizes(target, sequences, tokens) | {"family": LONG_MODEL}
    while True:
        try:
            _ = target.backend_class(target.config(**options, max_model_len=context)).settings
        except ConfigError:
            if context <= target.sizes()["max_model_len"]:
                raise
            context = 2 ** ((context - 1).bit_length() - 1)
        else:
            return options | {"max_model_len": context}


@checks.add(
    "real-heads",
    rule="the head counts of real models, up to 128 and in groups of up to 71, are right",
    cause="a tile or a grid holds a fixed number of heads, or of the heads of one group",
)
def real_heads(target: BackendUnderTest) -> str:
    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        harness = AttentionHarness(ops, spec, 3)
        long, short = harness.seq([2, 0]), harness.seq([1])
        length = target.profile.pick(2, harness.page_size + 3)
        spans = target.profile.cases([Span(long, 0, length)], [Span(short, 0, 2)])
        harness.run(*spans)
        harness.run(*(decode_span(span.seq, span.end) for span in spans))

    cases = target.profile.pick([Heads(18, 1, 128)], _REAL_HEADS)
    return sweep_heads(target, cases, attempt, keep="counts", dtypes=costly_dtypes(target))


def _chunk_before(target: BackendUnderTest, end: int) -> Place:
    start = max(0, end - target.profile.pick(2, 9))
    return start - start % target.backend.step_limits().chunk_alignment, end


def _ladder(target: BackendUnderTest, longest: int) -> Iterator[Place]:
    """Yields rows at, just past and well past each power of two, and at the very end."""
    for length in just_past_powers(33, longest):
        yield from ((length - 2, length - 1), (length - 1, length), _chunk_before(target, length))
        if (between := length * 10 // 7) < longest:
            yield between - 1, between
    yield from ((longest - 1, longest), _chunk_before(target, longest))


@checks.add(
    "far-context",
    rule="a decode and a chunk are right at each power of two of context, to past 131,072 tokens",
    cause="a table, a position or a count of splits has a limit, or a path for long contexts errs",
)
def far_context(target: BackendUnderTest) -> str:
    def sweep(cases: list[Heads], longest: int, places: Callable[[int], list[Place]]) -> str:
        reached, sparse = [], not target.profile.is_full

        def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
            steps = [[row] for row in places(ops.backend.settings.max_model_len)]
            reached.append(judge_steps(ops, spec, steps, target.prefix_unit, sparse=sparse))

        sizes = _sizes(target, *target.profile.pick((4, 32), (16, 2048)), longest)
        detail = sweep_heads(target, cases, attempt, dtypes=costly_dtypes(target), **sizes)
        return f"{detail}, up to {min(reached)} tokens"

    def a_few(longest: int) -> list[Place]:
        middle = min(2**12 + 3, longest)
        return [(middle - 1, middle), _chunk_before(target, middle), (longest - 1, longest)]

    if not target.profile.is_full:
        return sweep([_NARROW], 2**15 + 3, a_few)
    detail = sweep([_NARROW], _FARTHEST, lambda longest: [*_ladder(target, longest)])
    # A split-KV kernel is often a separate one, so each feature must be tried in it too.
    features = [Heads(4, 1, softcap=1.5), Heads(4, 1, qk_norm=True), Heads(2, 1, 256)]
    sweep(features, 2**13 + 3, lambda n: [*_ladder(target, n)][-9:])
    return detail


@checks.add(
    "wide-windows",
    rule="a window of thousands of positions is exact, as the context reaches it and far beyond",
    cause="a wide window is taken for none, or its start is rounded to a block, a tile or a split",
)
def wide_windows(target: BackendUnderTest) -> str:
    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        window, is_full = spec.window or 0, target.profile.is_full
        ends = [window + 2 * target.page_size + 7]
        if is_full:
            ends = [window, window + 1, *ends, window + min(window, 4096) + 1100]
        ends = [min(end, ops.backend.settings.max_model_len) for end in ends]
        places = [(end - 1, end) for end in ends]
        places += [_chunk_before(target, end) for end in ends[1:]]
        judge_steps(ops, spec, [[row] for row in places], target.prefix_unit, sparse=not is_full)

    windows = target.profile.pick([4096], [512, 2047, 4096, 32768])
    sizes = _sizes(target, *target.profile.pick((4, 32, 4400), (16, 2048, 2**15 + 5200)))
    cases = [Heads(4, 1, window=window) for window in windows]
    return sweep_heads(target, cases, attempt, dtypes=costly_dtypes(target), **sizes)


@checks.add(
    "long-chunks",
    rule="a chunk of thousands of queries is right, at the start of a prompt and later",
    cause="a grid or a workspace is sized for short chunks, or a later tile's mask is shifted",
)
def long_chunks(target: BackendUnderTest) -> str:
    target.profile.require_full()
    unit = target.prefix_unit
    most = min(max(2**12, target.backend.settings.limits.max_tokens), 2**14) + 1

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        settings = ops.backend.settings
        counts = just_past_powers(33, min(most, settings.max_model_len - unit))
        for index, count in enumerate(counts[: -2 if spec.window else None]):
            harness = NeedleHarness.for_tokens(ops, spec, most + unit)
            seq = harness.seq(ops.rng.permutation(harness.num_pages).tolist())
            start = unit * (index % 2)
            harness.write(Span(seq, 0, start))
            harness.judge(Span(seq, start, start + count), averages=count <= 2**12 + 1)

    cases, sizes = [Heads(2, 1), Heads(2, 1, window=300)], _sizes(target, 1, most, most + unit)
    return sweep_heads(target, cases, attempt, dtypes=costly_dtypes(target), **sizes)


@checks.add(
    "many-sequences",
    rule="a step of hundreds of sequences is right, and so are smaller ones after it",
    cause="a grid, a search or a workspace holds a fixed number of sequences",
)
def many_sequences(target: BackendUnderTest) -> str:
    if not target.capabilities.eager_fallback:  # each size would compile
        target.profile.require_full()
    page, default = target.page_size, target.backend.settings.limits.capacity
    most = target.profile.pick(2**6, min(max(2**9, default), 2**11)) + 1

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        count = ops.backend.settings.limits.capacity
        harness = NeedleHarness(ops, spec, 2 * count, longest=2 * page)
        pages = ops.rng.permutation(2 * count).reshape(count, 2).tolist()
        lengths = [page + 2 if index % 32 == 5 else 1 + index % 5 for index in range(count)]
        spans = [Span(harness.seq(own), 0, n) for own, n in zip(pages, lengths, strict=True)]
        harness.judge(*spans, needles=0)
        for size in dict.fromkeys(target.profile.cases([count], just_past_powers(2, count)[::-1])):
            chosen = [spans[index] for index in ops.rng.permutation(count)[:size]]
            harness.judge(*(decode_span(span.seq, span.end) for span in chosen), needles=0)
        if target.profile.is_full:
            decodes = [decode_span(span.seq, span.end) for span in spans]
            harness.judge(*spans[: count // 8], *decodes[count // 8 :], needles=0)

    sizes = _sizes(target, most, 5 * most, 2 * page)
    return sweep_heads(target, [_NARROW], attempt, dtypes=costly_dtypes(target), **sizes)


@checks.add(
    "unequal-lengths",
    rule="sequences of a few tokens and of thousands share a step, in any order",
    cause="work is split by the first or the mean length, or an empty split is merged",
)
def unequal_lengths(target: BackendUnderTest) -> str:
    target.profile.require_full()
    page = target.page_size

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        longest = ops.backend.settings.max_model_len
        lengths = [longest - 1, longest // 6, longest // 30, *range(1, 31)]
        needs = [length // page + 1 for length in lengths]
        harness = NeedleHarness(ops, spec, sum(needs), longest=longest + page)
        pages = np.split(ops.rng.permutation(sum(needs)), np.cumsum(needs)[:-1])
        spans = [Span(harness.seq(p.tolist()), 0, n) for p, n in zip(pages, lengths, strict=True)]
        harness.write(*spans)
        decodes = [decode_span(span.seq, span.end) for span in spans]
        for rows in (decodes, decodes[::-1], [*decodes[5:8], *decodes[:3], decodes[3]]):
            harness.judge(*rows)
        chunks = [Span(span.seq, *_chunk_before(target, span.end)) for span in spans[:5]]
        harness.judge(*chunks[1:], chunks[0], *decodes[5:])
        harness.judge(*chunks[1:], *decodes[5:], decodes[0])

    cases, sizes = [_NARROW, Heads(4, 1, window=600)], _sizes(target, 33, 512, 2**12 + 40)
    return sweep_heads(target, cases, attempt, dtypes=costly_dtypes(target), **sizes)


@checks.add(
    "large-steps",
    rule="with real models' heads and thousands of keys, long chunks and many rows are right, "
    "also where they share a prefix",
    cause="a path needs two things at once, such as a window and a later chunk, a large group and "
    "split keys, or many rows and a shared prefix",
)
def large_steps(target: BackendUnderTest) -> str:
    target.profile.require_full()
    page, alignment = target.page_size, target.backend.step_limits().chunk_alignment

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        longest = ops.backend.settings.max_model_len
        start = max(0, longest - 2**8 - 3)
        chunk = start - start % alignment, longest
        ends = range(chunk[0], 0, -(page + 1))  # each in a block of its own
        decodes = [(end - 1, end) for end in ends[:33]]
        steps = [decodes[:1], decodes[:9], decodes, [chunk, *decodes[:9]]]
        if spec.softcap or spec.qk_norm_eps is not None:  # only random queries can judge these
            steps[2:] = [[chunk, *decodes[:2]]]
        judge_steps(ops, spec, [*filter(None, steps)], target.prefix_unit, sparse=False)

    cases = [
        Heads(4, 4, 96, window=2048),  # as in Phi-3
        Heads(2, 1, 256, window=1024, qk_norm=True),  # Gemma 3
        Heads(2, 1, 128, window=1024, softcap=1.5),  # Gemma 2
        Heads(7, 1, 128),  # Qwen2
        Heads(16, 2),  # the groups of Llama 3 70B
    ]
    sizes = _sizes(target, 33, 512, 2**12 + 2**9)
    return sweep_heads(target, cases, attempt, dtypes=costly_dtypes(target), **sizes)


def _resident() -> int:
    return psutil.Process().memory_info().rss


def _run_canaries(target: BackendUnderTest, ops: OpHarness, spec: AttentionSpec, size: int) -> bool:
    """Keeps sequences at once in the blocks around each power of two, in a pool of `size` blocks.

    Returns whether the pool's unused blocks took no host memory.
    """
    page, unit, began = target.page_size, target.prefix_unit, _resident()
    num_pages, each = -(-size * spec.block_size // page), unit // page + 1
    harness = AttentionHarness(ops, spec, num_pages, longest=unit + page)
    powers = [2**k for k in range((num_pages - 1).bit_length())]
    marked = [0, powers[-1]]
    if target.profile.is_full:
        marked += [num_pages - 1, *(power + step for power in powers for step in (0, -1, 1))]
    pages = [*dict.fromkeys(p for p in [*marked, *range(2 * each)] if p < num_pages)]
    count = target.profile.pick(1, len(pages) // each)
    with case(f"{size} blocks"):
        seqs = [harness.seq(own) for own in np.reshape(pages[: count * each], (count, -1)).tolist()]
        for start, end in target.profile.pick([(0, unit + 2)], [(0, unit), (unit, unit + 2)]):
            harness.run(*(Span(seq, start, end) for seq in seqs))
        for position in target.profile.cases([unit + 2], [unit + 3]):
            harness.run(*(decode_span(seq, position) for seq in seqs))
    taken = _resident() - began if ops.device.shares_host_memory else 0
    return bool(taken < size * harness.op.bytes_per_block() // 2)


def _fits(ops: OpHarness, num_bytes: int) -> bool:
    return num_bytes <= ops.device.memory().free // 2


@checks.add(
    "block-ids",
    rule="no two blocks share memory, up to ids past 65,536 and slots past 2**24",
    cause="a block id or a slot passes through 16 bits or a float, so high blocks land on low ones",
)
def block_ids(target: BackendUnderTest) -> str:
    reached = []

    def attempt(ops: OpHarness, spec: AttentionSpec) -> None:
        op: Attention[Any] = ops.op(Attention, spec)
        block_bytes, spare = op.bytes_per_block(), 2 * target.page_size // spec.block_size
        budget = target.profile.pick(1, 2) * TEST_ARRAY_BYTES * 9 // 8
        size = min(2**16, 2 ** ((budget // block_bytes).bit_length() - 1)) + spare
        is_free = _run_canaries(target, ops, spec, size)
        larger = 2 ** (2**24 // spec.block_size - 1).bit_length() + spare
        while not _fits(ops, larger * block_bytes) and larger > size:
            larger = (larger - spare) // 2 + spare
        if target.profile.is_full and is_free and larger > size:
            _run_canaries(target, ops, spec, size := larger)
        reached.append(size)

    sizes = step_sizes(target, 32, 512) if target.profile.is_full else {}
    detail = sweep_heads(target, [Heads(2, 1)], attempt, dtypes=costly_dtypes(target), **sizes)
    return f"{detail}, up to {max(reached)} blocks"


@checks.add(
    "large-pool",
    rule="the highest block of a pool of more than 2**31 elements is addressable",
    cause="an offset into the pool is computed in 32 bits",
)
def large_pool(target: BackendUnderTest) -> str:
    target.profile.require_full()
    specs = [Heads(queries, 8, 128).spec(target.block_size) for queries in (8, 32)]
    with target.op_harness(target.config(dtype=target.dtypes[-1])) as ops:
        spec = max(specs, key=lambda spec: priority_for(target, ops, spec))
        op: Attention[Any] = ops.op(Attention, spec)
        one, two = (max(x.size for x in leaves(ops.get(op.allocate(n)))) for n in (1, 2))
        num_blocks = 2**31 // (two - one) + 4
        size = num_blocks * op.bytes_per_block()
        if not _fits(ops, size):
            raise NotRun(f"a pool of {size / 2**30:.0f} GiB is over half of the free memory")
        if not _run_canaries(target, ops, spec, 2 * TEST_ARRAY_BYTES // op.bytes_per_block()):
            raise NotRun(f"the pool would really take {size / 2**30:.0f} GiB of host memory")
        _run_canaries(target, ops, spec, num_blocks)
    return f"{num_blocks} blocks, {size / 2**30:.0f} GiB"

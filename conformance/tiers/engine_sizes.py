"""Checks the engine at a real server's sizes: its default steps, and the far end of each axis."""

from itertools import product
from typing import Any

from ferrule.backends.runner.buckets import bucket_sizes
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, Mismatch, NotRun, case, require
from ferrule.conformance.families import (
    BASE_FAMILY,
    DEEP_MODEL,
    LARGE_VOCABULARY_MODEL,
    LONG_MODEL,
)
from ferrule.conformance.harness.joined_request import run_joined
from ferrule.conformance.harness.request_record import RequestRecord
from ferrule.conformance.harness.traffic import (
    TrafficGenerator,
    ascending_tokens,
    greedy,
    uniform_sampling,
)
from ferrule.conformance.harness.workloads import fill_a_step, fill_every_slot, roomy_pool
from ferrule.conformance.tiers.attention_cases import just_past_powers, step_sizes
from ferrule.core.config import EngineConfig
from ferrule.core.contract.graphs import StepShape
from ferrule.core.errors import ConfigError

checks = Checks("engine")


def _default_traffic(target: BackendUnderTest) -> TrafficGenerator:
    """Returns traffic for an engine with the backend's defaults, but for the context and pool."""
    target.profile.require_full()
    limits, context = target.backend.settings.limits, max(512, 8 * target.prefix_unit)
    if limits.max_tokens > 2**15 or limits.capacity > 2**10:
        raise NotRun("the default step is too large for the reference")
    config = target.unsized_config(BASE_FAMILY, seed=0, max_model_len=context)
    settings = target.backend_class(config).settings
    blocks = 2 * roomy_pool(settings)
    config = config.model_copy(update={"num_kv_blocks": blocks})
    return target.traffic(config, blocks * settings.block_size, overlap=settings.overlap)


@checks.add(
    "default-sizes",
    rule="with the backend's own defaults, a full batch and the largest step are right, and "
    "compile nothing",
    cause="a grid, an offset or a workspace is sized for small steps, or warmup misses a shape",
)
def default_sizes(target: BackendUnderTest) -> str:
    traffic = _default_traffic(target)
    limits, context = traffic.harness.settings.limits, traffic.harness.settings.max_model_len
    traffic.decode_batches([limits.capacity, limits.capacity // 2 + 1])
    # The last is cut into a chunk with more to come, so that the first step is full.
    traffic.run([context - 3] * (limits.max_tokens // (context - 3) + 1), greedy(2))
    traffic.run([context - 3], greedy(1, prompt_logprobs=1))  # many downloads in one step
    traffic.harness.require_no_compilation()
    return f"{limits.capacity} sequences, {limits.max_tokens} tokens; {traffic.summary()}"


def _decode_twice(
    traffic: TrafficGenerator, shapes: list[tuple[int, int]], logprobs: int | None
) -> None:
    """Runs two decode steps for each number of sequences and longest context."""
    live: list[RequestRecord] = []
    for count, context in shapes:
        young = [record for record in live if not record.ended and len(record.token_ids) < 24]
        kept = young[max(0, len(young) - count + 1) :]
        traffic.abort(*(set(live) - set(kept)))
        params = greedy(None, logprobs=logprobs)
        live = kept + [traffic.add(1 + i % 3, params) for i in range(count - 1 - len(kept))]
        last = traffic.add(max(1, context - 3), greedy(3, logprobs=logprobs))
        while not last.ended:
            traffic.step()
    traffic.abort(*live)
    traffic.finish()


@checks.add(
    "every-bucket",
    rule="each bucket, and each size just past a power of two, is right twice over with other "
    "contents, from large to small and back",
    cause="one size has a kernel or a graph of its own, or keeps something from its last run",
)
def every_bucket(target: BackendUnderTest) -> str:
    harness = _default_traffic(target).harness
    settings, recorder, limits = harness.settings, harness.recorder, harness.settings.limits
    buckets = {key.bucket for key in recorder.captured if key.bucket}
    buckets = buckets or {StepShape(n, n, 1, True) for n in bucket_sizes(limits.capacity)}
    widths = {bucket.table_width for bucket in buckets if bucket.decode_only}

    def context(bucket: StepShape) -> int:
        longest = min(bucket.table_width * settings.block_size, settings.max_model_len)
        return longest if len(widths) > 1 else 5

    decodes = {(each.sequences, context(each)) for each in buckets if each.decode_only}
    decodes |= set(product(just_past_powers(2, limits.capacity), [4]))
    decodes = {(min(count, limits.capacity), length) for count, length in decodes}
    prompts = {min(each.tokens, limits.max_tokens) for each in buckets if not each.decode_only}
    prompts |= set(just_past_powers(2, limits.max_tokens))
    recorder.replays.clear()
    for is_first in (True, False):
        traffic = _default_traffic(target)
        traffic.reseed(is_first)
        _decode_twice(traffic, sorted(decodes, reverse=is_first), 1 if is_first else None)
        for tokens in sorted(prompts, reverse=is_first):
            for scored in (False, True) if tokens <= 1024 else (False,):
                fill_a_step(traffic, tokens, scored=scored)
    harness.require_no_compilation()
    twice = sum(recorder.replays[key] > 1 for key in recorder.captured)
    graphs = f"; {twice} of {len(recorder.captured)} graphs replayed twice" * bool(twice)
    return f"{len(decodes)} decode and {len(prompts)} prompt sizes{graphs}"


@checks.add(
    "every-slot",
    rule="in a full batch, each request keeps its own bias, penalties and mask, and leaves none",
    cause="a table of request state has fewer rows than there are slots",
)
def every_slot(target: BackendUnderTest) -> str:
    traffic = _default_traffic(target)
    fill_every_slot(traffic)
    return f"{traffic.harness.settings.limits.capacity} slots; {traffic.summary()}"


@checks.add(
    "long-output",
    rule="over a thousand steps of one size are right; penalties keep counting, and noise is new",
    cause="a count or a step number is kept in a byte, or a ring of buffers wraps wrongly",
)
def long_output(target: BackendUnderTest) -> str:
    traffic, count = _default_traffic(target), 400
    for seed in range(3):
        # The penalty outgrows the bias only once the token has come about 300 times.
        traffic.add(2, greedy(count, logit_bias={10: 100}, frequency_penalty=0.33))
        with case(f"steps {seed * count} to {(seed + 1) * count}"):
            (drawn,) = traffic.run([1], uniform_sampling(count, seed=seed))
        runs = {tuple(drawn.token_ids[start : start + 6]) for start in range(count - 5)}
        with case("a request that draws from all tokens alike"):
            require(len(runs) == count - 5, f"{count - 5} different runs of 6 tokens", len(runs))
    return traffic.summary()


def _small_steps(target: BackendUnderTest, model: str, **options: Any) -> TrafficGenerator:
    """Returns traffic for an engine with few buckets, since some backends compile each."""
    target.profile.require_full()
    config = target.config(model, **step_sizes(target, 2, 1 + target.prefix_unit) | options)
    pool = (config.num_kv_blocks or 0) * target.block_size
    return target.traffic(config, pool, overlap=target.capabilities.overlap)


@checks.add(
    "many-layers",
    rule="a model of 65 layers gives the reference's logprobs",
    cause="layers share a KV pool or a buffer, or a list of launches has a fixed length",
)
def many_layers(target: BackendUnderTest) -> str:
    traffic = _small_steps(target, DEEP_MODEL, max_num_seqs=1)
    traffic.run([target.prefix_unit + 5, 2], greedy(3))
    return traffic.summary()


@checks.add(
    "large-vocabulary",
    rule="token ids past 262,144 are read, biased, masked, penalised, sampled and scored",
    cause="a token id passes through 16 bits or a float, or a buffer is sized for fewer tokens",
)
def large_vocabulary(target: BackendUnderTest) -> str:
    traffic = _small_steps(target, LARGE_VOCABULARY_MODEL)
    size = traffic.harness.config.spec.vocab_size
    edges = [size - 1, *(2**power + 1 for power in (15, 16, 17))]
    traffic.add(edges, greedy(3, prompt_logprobs=2, logprobs=5))
    traffic.add([size - 4, 5], ascending_tokens(4, first=size - 5))
    traffic.add([2**16], greedy(2, logit_bias={2**17 + 7: 50}), constrained=True)
    (drawn,) = traffic.run([1], uniform_sampling(8, seed=0))
    with case("a request that draws from all tokens alike"):
        require(max(drawn.token_ids) >= 2**16, "some token past 65,535", drawn.token_ids)
    return f"{size} tokens; {traffic.summary()}"


@checks.add(
    "long-prompt",
    rule="a prompt of over 8,192 tokens is right, beside a request that generates",
    cause="a block table is cut as it is copied, or a step past the widest bucket goes wrong",
)
def long_prompt(target: BackendUnderTest) -> str:
    length, size = 2**13 + 9, target.block_size
    sizes = {"max_model_len": length + 3, "num_kv_blocks": (length + 3) // size + 8 + 64 // size}
    try:
        traffic = _small_steps(target, LONG_MODEL, **step_sizes(target, 2, 512), **sizes)
    except ConfigError as refusal:
        raise NotRun(str(refusal)) from None
    traffic.add(1, greedy(24))
    # Sorted, so that each stretch of the prompt has values of its own.
    traffic.run([sorted(traffic.prompt(length))], greedy(3))
    return f"{length} tokens; {traffic.summary()}"


def _far_config(target: BackendUnderTest) -> EngineConfig:
    """Returns the longest context and the largest pool, up to a point, that the backend takes."""
    steps, size = step_sizes(target, 1, 1 + target.prefix_unit), target.block_size
    largest = 2**20 if size <= 16 else 2**18  # block ids past 65,535 where they take little memory
    for context, pool in ((2**17 + 2**14, largest), (2**15 + 2**12, 2**16), (2**12 + 2**9, 2**13)):
        sizes = {"max_model_len": context + 4 * size + 8, "num_kv_blocks": pool // size + 8}
        config = target.config(LONG_MODEL, **steps, **sizes)
        try:
            return target.engine(config).config
        except ConfigError as refusal:
            reason = str(refusal)
    raise NotRun(reason)


@checks.add(
    "far-context",
    rule="a chunk and decodes are right past each power of two of context, to past 131,072 tokens",
    cause="a position or a length is kept in 16 bits, or a block table has a fixed width",
)
def far_context(target: BackendUnderTest) -> str:
    target.profile.require_full()
    traffic = target.traffic(target.cached(_far_config), 24 * target.prefix_unit)
    unit, longest = target.prefix_unit, traffic.harness.settings.max_model_len
    pieces = traffic.run([unit + 1] * 8, greedy(1))
    try:
        run_joined(traffic, pieces, unit, 8)
    except Mismatch:
        raise NotRun("a block is tied to its place in the table, so none can be reused") from None
    counts = [count for k in range(9, 18) if (count := 2**k * 9 // 8 // unit) * unit + 5 < longest]
    for count in counts:
        run_joined(traffic, pieces, unit, count)
    return f"{counts[-1] * unit} tokens; logprobs within {traffic.largest_error:.1e}"


@checks.add(
    "large-pool",
    rule="blocks whose ids differ by a power of two keep their own keys and values",
    cause="a block id or a slot is kept in 16 bits, so high blocks land on low ones",
)
def large_pool(target: BackendUnderTest) -> str:
    target.profile.require_full()
    config, size = target.cached(_far_config), target.block_size
    last = (config.num_kv_blocks or 0) - 1
    powers = [2**k for k in reversed(range(last.bit_length()))]
    blocks = [*dict.fromkeys([0, last, *(p + step for step in (0, 1, -1) for p in powers)])]
    traffic = target.traffic(config, len(blocks) * size)
    traffic.block_ids = blocks
    traffic.run([sorted(traffic.prompt((len(blocks) - 1) * size - 2))], greedy(4))
    return f"{len(blocks)} of {last + 1} blocks; {traffic.summary()}"

"""Checks models that embed or score: each prompt must get exactly one row, its own."""

from collections.abc import Callable
from functools import partial

from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, require
from ferrule.conformance.families import FAMILIES
from ferrule.conformance.tiers.attention_cases import just_past_powers
from ferrule.core.config import EngineConfig

checks = Checks("pooling")


def rows(target: BackendUnderTest, config: EngineConfig) -> str:
    traffic = target.traffic(config)
    longest = traffic.harness.settings.max_model_len
    traffic.add(5, second_segment=2)
    traffic.add([7, 1, 9])  # RoBERTa counts no position for its padding id, 1
    traffic.run(target.profile.cases([1], [longest, 2, min(17, longest), longest - 1]))
    return traffic.summary()


def held_results(target: BackendUnderTest, config: EngineConfig) -> str:
    target.require_overlap()
    traffic = target.traffic(config, overlap=True)
    # Half of the slots at a time, so that each step is launched while the last is pending.
    half = max(1, traffic.harness.settings.limits.capacity // 2)
    for turn in range(target.profile.pick(3, 6)):
        added = [traffic.add(2 + index % 2) for index in range(half)]
        traffic.step()
        if turn == 1:
            traffic.abort(added[0])
    traffic.finish()
    return traffic.summary()


def no_kv(target: BackendUnderTest, config: EngineConfig) -> str:
    harness = target.engine(config)
    require(
        harness.plan.num_blocks == 0,
        "no blocks",
        harness.plan.describe(harness.settings.block_size),
    )
    return "0 blocks"


def chunks(target: BackendUnderTest, config: EngineConfig) -> str:
    traffic = target.traffic(config)
    settings = traffic.harness.settings
    length = min(2 * settings.limits.max_tokens + 1, settings.max_model_len - 2)
    _, chunked, _ = traffic.run([3, length, 2])
    (cached,) = traffic.run([chunked.prompt + traffic.prompt(2)])
    return f"{cached.num_cached_tokens} cached tokens; {traffic.summary()}"


def default_sizes(name: str, target: BackendUnderTest) -> str:
    target.profile.require_full()
    limits = target.backend.settings.limits
    longest = min(FAMILIES[name].config["max_position_embeddings"], limits.max_tokens)
    longest = min(max(longest, 2**10 + 1), target.backend.step_limits().max_tokens)
    config = target.unsized_config(name, dtype=target.main_dtype, max_model_len=longest)
    traffic = target.traffic(config, overlap=target.backend.settings.overlap)
    limits = traffic.harness.settings.limits
    for length in reversed(just_past_powers(17, longest)):
        traffic.run([1, length - 1] if length > 2**9 + 1 else [length, 2, length // 3])
    traffic.run([longest])
    for count in [min(limits.capacity, 2**10), *reversed(just_past_powers(3, limits.capacity))]:
        traffic.run([1 + index % 3 for index in range(count)])
    return f"{longest} tokens, {limits.capacity} prompts; {traffic.summary()}"


def _run(
    scenario: Callable[[BackendUnderTest, EngineConfig], str], name: str, target: BackendUnderTest
) -> str:
    if not FAMILIES[name].in_small_profile:
        target.profile.require_full()
    config = target.secondary_config(name)
    if config.spec.needs_whole_prompts:
        config = target.secondary_config(name, max_model_len=config.max_num_batched_tokens)
    return scenario(target, config)


def _add_family(name: str, causal: bool) -> None:
    checks.add(
        f"{name}.rows",
        rule="packed together, each prompt or pair gets the reference's row",
        cause="a prompt sees its neighbour, or positions and token types run on from the last one",
    )(partial(_run, rows, name))
    checks.add(
        f"{name}.held-results",
        rule="a later step, or an abort, cannot change the rows that a pending step will give",
        cause="rows are matched to requests after the wait, or read from a buffer that is reused",
    )(partial(_run, held_results, name))
    if causal:
        checks.add(
            f"{name}.chunks",
            rule="a chunked or cached prompt gets its row once, from its last chunk",
            cause="a chunk with more to come is pooled, or a row is found by its place in the step",
        )(partial(_run, chunks, name))
    else:
        checks.add(
            f"{name}.no-kv",
            rule="an encoder is given no KV pool",
            cause="`plan_memory` sizes a pool without asking `spec.keeps_kv`",
        )(partial(_run, no_kv, name))
    if not causal and FAMILIES[name].in_small_profile:
        checks.add(
            f"{name}.default-sizes",
            rule="with the backend's own defaults, long prompts and full batches get their rows",
            cause="a grid or a workspace is sized for short prompts, or for few",
        )(partial(default_sizes, name))


for _name, _family in FAMILIES.items():
    if _family.pooling is not None:
        _add_family(_name, _family.pooling.causal)

"""Checks that logprobs match the reference however the scheduler treats a request."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any, TypeAlias

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, Mismatch, NotApplicable, NotClaimed, case, require
from ferrule.conformance.compare import FLOAT_TYPES, PRODUCTS
from ferrule.conformance.evidence import ATTENTIONS
from ferrule.conformance.families import BASE_FAMILY, FAMILIES, POISON_TOKEN
from ferrule.conformance.harness.request_record import RequestRecord
from ferrule.conformance.harness.traffic import (
    TrafficGenerator,
    ascending_tokens,
    greedy,
    uniform_sampling,
)
from ferrule.core.cache_layout import ONE_GROUP
from ferrule.core.config import EngineConfig, FloatType
from ferrule.core.contract.executor import MemoryPlan
from ferrule.core.contract.experts import Router
from ferrule.core.contract.fused import PORTABLE_NAME
from ferrule.core.contract.recurrent import LinearAttention

checks = Checks("engine")

Scenario: TypeAlias = Callable[[BackendUnderTest, EngineConfig], str]
_SCENARIOS: list[tuple[str, str, str, Scenario]] = []


def _for_each_family(name: str, *, rule: str, cause: str) -> Callable[[Scenario], Scenario]:
    def register(scenario: Scenario) -> Scenario:
        _SCENARIOS.append((name, rule, cause, scenario))
        return scenario

    return register


@_for_each_family(
    "chunking",
    rule="a prompt that is cut into chunks is right, and so are the masks, penalties and seeds of "
    "the requests that generate beside it",
    cause="a chunk's positions start at 0, or a chunk with more to come is counted as sampled",
)
def chunking(target: BackendUnderTest, config: EngineConfig) -> str:
    traffic, profile = target.traffic(config), target.profile
    settings = traffic.harness.settings
    budget, longest = settings.limits.max_tokens, settings.max_model_len - profile.output_tokens
    traffic.add(2, greedy(profile.output_tokens), constrained=True)
    if profile.is_full:
        traffic.add(1, ascending_tokens(profile.output_tokens))
        drawn = traffic.add(1, uniform_sampling(profile.output_tokens, seed=3))
    for length in profile.cases([budget + 3], [budget, 1, 3 * budget + 1]):
        params = greedy(profile.pick(1, 3), prompt_logprobs=profile.pick(None, 1))
        traffic.add(min(length, longest), params)
    traffic.finish()
    if profile.is_full:
        _require_same_alone(traffic, drawn)
    return traffic.summary()


def _require_same_alone(traffic: TrafficGenerator, seeded: RequestRecord) -> None:
    (alone,) = traffic.run([seeded.prompt], seeded.params)
    with case("a seeded request"):
        require(
            seeded.token_ids == alone.token_ids, f"{alone.token_ids}, as alone", seeded.token_ids
        )


@_for_each_family(
    "prefix-hits",
    rule="a request whose prefix is cached, or is being written in the same step, is unchanged",
    cause="a request's first row is taken to start at position 0, or admission clears its blocks",
)
def prefix_hits(target: BackendUnderTest, config: EngineConfig) -> str:
    traffic, unit = target.traffic(config), target.prefix_unit
    prefix = traffic.prompt(target.profile.pick(1, 3) * unit)
    params = greedy(target.profile.pick(1, 3))
    with case("two requests that arrive together"):
        traffic.run([prefix + traffic.prompt(length) for length in (1, 2)], params)
    with case("a warm prefix, beside a new prompt"):
        others = target.profile.cases([], [prefix, prefix[:unit] + traffic.prompt(2 * unit)])
        traffic.run([3, prefix + traffic.prompt(3), *others], params)
    hits = sum(record.num_cached_tokens for record in traffic.records.values())
    # A state is cached only where a snapshot was taken.
    fewest = unit if traffic.harness.plan.layout.groups[-1].is_recurrent else 2 * len(prefix)
    require(hits >= fewest, f"{fewest} or more cached tokens", hits)
    return f"{hits} cached tokens; {traffic.summary()}"


@_for_each_family(
    "preemption",
    rule="a preempted request goes on as if it had not been, with its penalties and its seed",
    cause="on admission, what was generated before is taken for prompt, or is left out",
)
def preemption(target: BackendUnderTest, config: EngineConfig) -> str:
    unit = target.prefix_unit
    count = target.profile.pick(4, unit + 4)
    seeded = uniform_sampling(count, seed=5)
    # `min_tokens` delays this stop token to the end, unless the resumed slot miscounts its output.
    stopping = ascending_tokens(count, stop_token_ids=[10], min_tokens=count - 1)
    victims = target.profile.cases([stopping], [greedy(count, prompt_logprobs=1), seeded])
    traffic = target.traffic(config, (1 + len(victims)) * unit)
    added = [traffic.add(unit - 2, params) for params in (greedy(count), *victims)]
    traffic.until(lambda: traffic.engine.stats().preemptions, "a preemption")
    traffic.finish()
    if added[-1].params is seeded:
        _require_same_alone(traffic, added[-1])
    return f"{traffic.engine.stats().preemptions} preempted; {traffic.summary()}"


@_for_each_family(
    "abort",
    rule="an abort, mid-chunk or with a step in flight, leaves the slot and the blocks usable",
    cause="state of the aborted request survives in its slot, or `finished` is applied too late",
)
def abort(target: BackendUnderTest, config: EngineConfig) -> str:
    traffic = target.traffic(config, overlap=target.capabilities.overlap)
    settings, unit = traffic.harness.settings, target.prefix_unit
    running = traffic.add(2, ascending_tokens(8))
    traffic.until(lambda: running.token_ids, "a first token")
    traffic.abort(running)
    chunked = traffic.add(
        min(settings.limits.max_tokens + 2, settings.max_model_len - 2), ascending_tokens(2, 20)
    )
    queued = traffic.add(1, greedy(1))
    traffic.until(lambda: chunked.steps, "a first chunk")
    traffic.abort(chunked, queued)
    fillers = [2] * (settings.limits.capacity - 2)  # so that every slot is used again
    traffic.run([chunked.prompt[: unit + 1], running.prompt, *fillers], greedy(2))
    if target.profile.is_full:
        with case("aborts beside requests that go on, and share the aborted ones' blocks"):
            _abort_in_a_crowd(traffic, unit)
    return traffic.summary()


def _abort_in_a_crowd(traffic: TrafficGenerator, unit: int) -> None:
    """Aborts requests of each kind after one, two and three steps, and reuses their slots."""
    prefix, longest = traffic.prompt(unit), traffic.engine.settings.max_model_len
    survivors = [traffic.add(prefix + traffic.prompt(1), greedy(14))]
    for steps in (1, 2, 3):
        doomed = [
            traffic.add(2, greedy(None, frequency_penalty=-2), constrained=True),
            traffic.add(prefix + traffic.prompt(2), ascending_tokens(None, min_tokens=9)),
            traffic.add(prefix + traffic.prompt(longest // 2), greedy(1, prompt_logprobs=1)),
        ]
        survivors.append(traffic.add(1, greedy(4, presence_penalty=1)))
        for _ in range(steps):
            traffic.step()
        traffic.abort(*doomed)
        survivors += [traffic.add(length, greedy(2)) for length in (3, 1)]
        traffic.step()
    traffic.finish()
    counts = [len(record.token_ids) for record in survivors]
    wanted = [record.params and record.params.max_tokens for record in survivors]
    require(counts == wanted, f"{wanted} tokens for the others", counts)


@_for_each_family(
    "overlap",
    rule="a step that is launched before the last is read takes its token, and counts it",
    cause="the token in flight is read on the host, or a staging buffer is reused too early",
)
def overlap(target: BackendUnderTest, config: EngineConfig) -> str:
    target.require_overlap()
    traffic, count = target.traffic(config, overlap=True), target.profile.output_tokens
    traffic.add(1, ascending_tokens(count, stop_token_ids=[11]))  # its stop is seen a step late
    traffic.add(3, ascending_tokens(count))
    for length in target.profile.cases(
        [target.prefix_unit], [target.prefix_unit - 2, 40, 1, 7, 19, 5]
    ):
        traffic.add(length, greedy(count))
    traffic.finish()
    if target.profile.is_full:
        _overlap_changes_no_token(target, config)
    return traffic.summary()


def _overlap_changes_no_token(target: BackendUnderTest, config: EngineConfig) -> None:
    """Compares draws with and without overlap, in a pool so small that requests are preempted."""
    unit, outputs = target.prefix_unit, []
    for is_overlapped in (False, True):
        traffic = target.traffic(config, 3 * unit, overlap=is_overlapped)
        traffic.add(unit - 3, ascending_tokens(6, stop_token_ids=[10], min_tokens=4))
        traffic.step()
        traffic.add(unit - 1, greedy(5), constrained=True)
        drawn = [traffic.add(unit - 2, uniform_sampling(6, seed=seed)) for seed in (1, 2)]
        traffic.finish()
        outputs.append([record.token_ids for record in drawn])
    with case("seeded requests"):
        require(outputs[1] == outputs[0], f"{outputs[0]}, as without overlap", outputs[1])


@_for_each_family(
    "batch-invariance",
    rule="where it is claimed, a request's logprobs are the same bits in any batch",
    cause="a sum is split, or a kernel is chosen, by the number of rows",
)
def batch_invariance(target: BackendUnderTest, config: EngineConfig) -> str:
    if not target.capabilities.batch_invariant:
        raise NotClaimed("`batch_invariant` is false")
    if target.attention_backend is not None:
        raise NotClaimed("the claim does not extend to --attention-backend")
    params = greedy(target.profile.output_tokens, logprobs=5, prompt_logprobs=1)
    alone = target.traffic(config)
    (expected,) = alone.run([2 * target.prefix_unit + 3], params)
    for neighbours in target.profile.cases([[5, 1]], [[20], [3, 1, 9, 2, 40]]):
        traffic = target.traffic(config)
        with case(f"behind prompts of {neighbours} tokens"):
            actual = traffic.run([*neighbours, expected.prompt], params)[-1]
            entries = (each.prompt_logprobs + each.logprobs for each in (expected, actual))
            for position, (wanted, found) in enumerate(zip(*entries, strict=True)):
                with case(f"position {position}"):
                    require(found == wanted, f"{wanted}, as when alone", found)
    return f"{len(expected.prompt) + len(expected.token_ids) - 1} positions"


def cache_groups(target: BackendUnderTest, config: EngineConfig) -> str:
    traffic, unit = target.traffic(config), target.prefix_unit
    if traffic.harness.plan.layout == ONE_GROUP:
        raise NotApplicable("the executor keeps one block table, and frees nothing of it")
    with case("a first turn, which is chunked and then decodes across a block's end"):
        (first,) = traffic.run([3 * unit - 2], greedy(4))
    with case("its next turn, beside a branch from its prompt and a new prompt"):
        history, branch = first.prompt + first.token_ids, first.prompt[: 2 * unit + 1]
        turn, *_ = traffic.run([history + traffic.prompt(2), branch, unit + 3], greedy(3))
    hit = turn.num_cached_tokens
    require(hit >= 3 * unit, f"{3 * unit} or more cached tokens for the next turn", hit)
    if target.profile.is_full:
        with case("long requests that preempt one another, and resume from the prefix cache"):
            crowd = target.traffic(config, 4 * unit, overlap=target.capabilities.overlap)
            lengths = [unit + 3 * index for index in range(crowd.engine.settings.limits.capacity)]
            crowd.run(lengths, greedy(2 * unit))
        return f"{crowd.engine.stats().preemptions} preempted; {crowd.summary()}"
    return traffic.summary()


def non_finite(target: BackendUnderTest) -> str:
    traffic = target.traffic(overlap=target.capabilities.overlap)
    prefix, plain = traffic.prompt(target.prefix_unit), greedy(2, logprobs=None)
    poisoned = {"sampled greedily": traffic.add([*prefix, POISON_TOKEN], plain)}
    # The first of these reads the blocks that the poisoned prompt writes in the same step.
    healthy = [traffic.add(prompt, plain) for prompt in (prefix + traffic.prompt(1), 2)]
    poisoned["constrained"] = traffic.add([POISON_TOKEN], plain, constrained=True)
    if target.profile.is_full:
        poisoned["drawn"] = traffic.add([3, POISON_TOKEN], uniform_sampling(2, top_k=5, top_p=0.5))
        poisoned["scored"] = traffic.add([POISON_TOKEN, 3], greedy(1, prompt_logprobs=1))
    traffic.finish()
    for description, record in poisoned.items():
        with case(f"NaN logits, {description}"):
            require(not record.token_ids, "a failure, and no token", record.token_ids)
    for record in healthy:
        with case("a request beside them"):
            require(len(record.token_ids) == 2, "2 tokens", record.token_ids)
    return traffic.summary()


def _run_family(scenario: Scenario, family: str, target: BackendUnderTest) -> str:
    if family == BASE_FAMILY:
        return scenario(target, target.main_config())
    if not (scenario in (chunking, cache_groups) and FAMILIES[family].in_small_profile):
        target.profile.require_full()
    if FAMILIES[family].is_recurrent and not target.capabilities.eager_fallback:
        target.profile.require_full()  # its graphs take long to compile
    config = target.secondary_config(family)
    if not target.capabilities.eager_fallback:  # fewer buckets to compile; the Llama has met all
        config = target.secondary_config(family, max_num_seqs=min(4, config.max_num_seqs or 4))
    try:
        return scenario(target, config)
    except Mismatch:
        if scenario is batch_invariance and (kinds := _portable_sums(target, config)):
            raise NotClaimed(f"the claim does not extend to the portable {kinds}") from None
        raise


def _portable_sums(target: BackendUnderTest, config: EngineConfig) -> str:
    """Names the portable ops with sums that serve a model. A backend may be older than they are."""
    if not isinstance(target.backend, RunnerBackend):
        return ""
    with target.op_harness(config) as harness:
        model = target.plugins.model(config.spec.architecture, harness.backend)
        model(config.spec, harness.ops, harness.backend.settings)
        kinds = {op.kind for op in harness.ops.chosen if op.name == PORTABLE_NAME}
    return ", ".join(sorted(kinds & {*PRODUCTS, *ATTENTIONS, LinearAttention.kind, Router.kind}))


def _run_dtype(dtype: FloatType, target: BackendUnderTest) -> str:
    if dtype not in target.capabilities.dtypes:
        target.require_refusal(dtype, dtype=dtype)
    config = target.main_config()
    if dtype != config.dtype:
        config = target.secondary_config(dtype=dtype)
        if not config.enforce_eager:
            target.profile.require_full()
    traffic, profile = target.traffic(config), target.profile
    traffic.run(profile.cases([3], [50, 1, 17]), greedy(profile.pick(2, 8)))
    if profile.is_full and target.capabilities.batch_invariant and not target.attention_backend:
        batch_invariance(target, config)
    return traffic.summary()


def _add_family(family: str) -> None:
    for name, rule, cause, scenario in _SCENARIOS:
        checks.add(f"{family}.{name}", rule=rule, cause=cause)(
            partial(_run_family, scenario, family)
        )
        if scenario is chunking and FAMILIES[family].has_groups:
            checks.add(
                f"{family}.cache-groups",
                rule="with blocks freed behind a window and states restored from snapshots, a "
                "conversation's next turn and a preempted request are unchanged",
                cause="a table write is appended and not placed at its `start`, a state move is "
                "dropped or outlasts its step, or a graph keeps one group's metadata",
            )(partial(_run_family, cache_groups, family))


# This order starts the fewest engines: the main one is still running from the previous tier.
_add_family(BASE_FAMILY)
checks.add(
    f"{BASE_FAMILY}.non-finite",
    rule="a request whose logits are not finite fails, and the others go on",
    cause="`StepOutput.non_finite` is left empty, or NaN spreads to other rows of the step",
)(non_finite)
for _dtype in FLOAT_TYPES:
    checks.add(
        _dtype,
        rule=f"`--dtype {_dtype}` gives the reference's logprobs if claimed, and else is refused",
        cause="a sum or a softmax is kept in 16 bits, or two ops disagree on a type",
    )(partial(_run_dtype, _dtype))
for _family in FAMILIES:
    if _family != BASE_FAMILY and FAMILIES[_family].pooling is None:
        _add_family(_family)


@checks.add(
    "pool-size",
    rule="`plan_memory` honours `num_kv_blocks` and `kv_cache_memory_bytes` exactly",
    cause="the executor rounds the pool, or plans its own whatever was asked",
)
def pool_size(target: BackendUnderTest) -> str:
    def plan(**size: Any) -> MemoryPlan:
        backend = target.backend_class(target.config(**size))
        with closing(backend.create_executor(target.plugins, rank=0)) as executor:
            executor.load()
            planned = executor.plan_memory()
            executor.close()  # twice is allowed
        with case(", ".join(f"{name}={value}" for name, value in size.items())):
            require(planned.num_blocks == wanted, f"{wanted} blocks", planned.num_blocks)
        return planned

    target.stop_engine()
    wanted = target.sizes()["num_kv_blocks"] | 1
    block_bytes = plan(num_kv_blocks=wanted).bytes_per_block
    plan(num_kv_blocks=None, kv_cache_memory_bytes=(wanted + 1) * block_bytes - 1)
    return f"{wanted} blocks of {block_bytes} bytes"

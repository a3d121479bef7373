"""Checks buckets, graph capture and replay, and warmup."""

from ferrule.backends.runner.buckets import edge_steps
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import Checks, NotApplicable, NotClaimed, case, require
from ferrule.conformance.families import BASE_FAMILY, POISON_TOKEN
from ferrule.conformance.harness.request_record import RequestRecord
from ferrule.conformance.harness.traffic import TrafficGenerator, greedy, uniform_sampling
from ferrule.conformance.memory_budget import require_within_budget

checks = Checks("graphs")


def _graph_traffic(target: BackendUnderTest, pool_tokens: int | None = None) -> TrafficGenerator:
    """Returns traffic for the main engine, or ends the check as not claimed without graphs."""
    recorder = target.engine().recorder
    if recorder.device is not None and not recorder.captured:
        raise NotClaimed("no graphs are captured")
    if recorder.device is None and not target.cached(_reports_replays):
        raise NotClaimed("the executor counts no replays")
    return target.traffic(None, pool_tokens)


def _reports_replays(target: BackendUnderTest) -> bool:
    """Whether a backend's own executor counts graph replays, the only sign that it has graphs."""
    traffic = target.traffic()
    traffic.run([1], greedy(2))
    return traffic.counters().graph_replays > 0


@checks.add(
    "coverage",
    rule="every step that can be scheduled gets a bucket that holds it, or a declared fallback",
    cause="the buckets stop short of the capacity, which need not be a round number",
)
def coverage(target: BackendUnderTest) -> str:
    with target.op_harness(target.config()) as harness:
        has_capturer = harness.backend.create_capturer(harness.device) is not None
    fallback = target.capabilities.eager_fallback
    require(has_capturer or fallback, "a capturer, since `eager_fallback` is false", None)
    if not has_capturer:
        raise NotClaimed("there is no capturer")
    limits, tried, eager = target.backend.step_limits(), 0, 0
    odd = {
        "max_num_seqs": min(20, limits.max_sequences),
        "max_num_batched_tokens": min(limits.chunk_alignment + 300, limits.max_tokens),
        "max_model_len": 5001,
    }
    for options in (target.sizes(), odd, {}):
        backend = target.runner_backend(target.unsized_config(BASE_FAMILY, **options))
        settings = backend.settings
        buckets = sorted(set(backend.buckets(settings)))
        with case(f"{settings.limits.capacity} sequences and {settings.limits.max_tokens} tokens"):
            for bucket in buckets:
                square = bucket.tokens == bucket.sequences or not bucket.decode_only
                require(square, "a token for each sequence of a decode bucket", bucket)
            for step in edge_steps(settings, buckets):
                chosen = backend.select(buckets, step)
                tried, eager = tried + 1, eager + (chosen is None)
                with case(str(step)):
                    require(chosen or fallback, "a bucket, since `eager_fallback` is false", None)
                    fits = chosen is None or (chosen in buckets and chosen.holds(step))
                    require(fits, "a listed bucket that holds it", chosen, "`select` is at fault")
    return f"{tried} shapes, {eager} of them run eagerly"


@checks.add(
    "eager",
    rule="with `--enforce-eager`, a whole model gives the reference's logprobs",
    cause="ops that are right apart disagree on a layout, or a warmup task fails",
)
def eager(target: BackendUnderTest) -> str:
    if not target.capabilities.eager_fallback:
        raise NotClaimed("the buckets hold every step")
    traffic = target.traffic(target.config(enforce_eager=True))
    traffic.run([5, 2], greedy(2))
    return traffic.summary()


@checks.add(
    "replay",
    rule="warmup captures the buckets, and their replays give the reference's logprobs",
    cause="a replay reads the inputs of the capture, or a scalar was frozen into the graph",
)
def replay(target: BackendUnderTest) -> str:
    traffic = _graph_traffic(target)
    traffic.run([3], greedy(3))
    captured = len(traffic.harness.recorder.captured)
    return (f"{captured} graphs; " if captured else "") + traffic.summary()


@checks.add(
    "stale-rows",
    rule="a batch is right after a larger or a smaller one, with its rows and blocks reassigned",
    cause="only the live rows of a static input are refreshed, so old ones still write and sample",
)
def stale_rows(target: BackendUnderTest) -> str:
    traffic = _graph_traffic(target)
    limit = traffic.harness.settings.limits.capacity
    sizes = target.profile.cases([limit, limit - 1, 1, limit], [2, limit - 1, 4, 3, 1, limit])
    traffic.decode_batches([min(max(size, 1), limit) for size in sizes])
    return traffic.summary()


@checks.add(
    "padding",
    rule="padded replays leave other requests' KV alone, in the pool's first and last block too",
    cause="a padding row has slot 0 or -1, or the slot of the row that stood there before",
)
def padding(target: BackendUnderTest) -> str:
    traffic, unit = _graph_traffic(target), target.prefix_unit
    last, used = traffic.harness.plan.num_blocks - 1, range(traffic.engine.stats().num_blocks)
    traffic.block_ids = [last - block // 2 if block % 2 else block // 2 for block in used]
    canary = traffic.prompt(2 * unit + 1)

    def run_canary() -> RequestRecord:
        """Runs a fixed prompt, whose cached blocks show whether padding has overwritten them."""
        return traffic.run([canary], greedy(1))[0]

    with case("filling the first and the last block"):
        run_canary()
        before, again = run_canary(), run_canary()
    limit = traffic.harness.settings.limits.capacity
    traffic.decode_batches(target.profile.pick([max(1, limit - 1)], range(limit, 0, -1)))
    with case("reading the first and the last block after padded steps"):
        after = run_canary()
        if before.logprobs == again.logprobs:  # the device is bitwise deterministic
            require(after.logprobs == before.logprobs, str(before.logprobs), after.logprobs)
    return f"blocks 0 and {last}; {traffic.summary()}"


@checks.add(
    "stale-slots",
    rule="NaN that an earlier request left in a block, or in a static buffer, changes nothing",
    cause="a replay reads as far as its bucket allows, and masks by multiplying",
)
def stale_slots(target: BackendUnderTest) -> str:
    pool = 3 * target.prefix_unit
    traffic = _graph_traffic(target, pool)
    traffic.run([[POISON_TOKEN] * (pool - 1)], greedy(1))
    traffic.run([1, 3, 2], greedy(2))
    return traffic.summary()


@checks.add(
    "full-context",
    rule="graphs that were captured on padding are right at the longest context",
    cause="a length or a table width was read at capture, and is frozen in the graph",
)
def full_context(target: BackendUnderTest) -> str:
    traffic = _graph_traffic(target)
    context = traffic.harness.settings.max_model_len
    traffic.add(context - 3, greedy(None))
    traffic.run([1], greedy(2))
    return f"{context} tokens; {traffic.summary()}"


@checks.add(
    "random-state",
    rule="successive replays of the sampler draw with different noise",
    cause="the noise, or the key that it is made from, was frozen at capture",
)
def random_state(target: BackendUnderTest) -> str:
    (drawn,) = _graph_traffic(target).run([1], uniform_sampling(target.profile.pick(4, 16), seed=0))
    replayed = drawn.token_ids[1:]
    different = len(set(replayed))
    require(different > len(replayed) // 2, "mostly different tokens", replayed)
    return f"{different} different tokens in {len(replayed)} draws"


@checks.add(
    "no-compilation",
    rule="after warmup, no step compiles anything",
    cause="a kernel is specialised on a size or an alignment that warmup did not meet",
)
def no_compilation(target: BackendUnderTest) -> str:
    traffic = target.traffic(overlap=target.capabilities.overlap)
    harness = traffic.harness
    if harness.device.count_compilations() is None:
        raise NotClaimed("the device does not count compilations")
    traffic.add(1, uniform_sampling(2, top_k=9, top_p=0.5, min_p=0.1))
    traffic.add(2, greedy(2, logprobs=None, frequency_penalty=1), constrained=True)
    traffic.add(3, greedy(1, prompt_logprobs=1))
    traffic.finish()
    for length in target.profile.cases([], [15, 16, 17, harness.settings.limits.max_tokens + 1]):
        traffic.run([length], greedy(2, logprobs=None))
    harness.require_no_compilation()
    return f"{harness.count_compilations()} compilations, all in start-up"


@checks.add(
    "outputs-last",
    rule="a graph's outputs last until it runs again, whichever other graphs run",
    cause="graphs share a buffer that one of them still needs",
)
def outputs_last(target: BackendUnderTest) -> str:
    traffic = _graph_traffic(target)
    recorder, limit = traffic.harness.recorder, traffic.harness.settings.limits.capacity
    recorder.held_outputs = {}
    try:
        traffic.add(2, greedy(1, prompt_logprobs=1))
        sizes = target.profile.cases([2, 1], [limit, 2, 4, 1, 3, limit, 1])
        traffic.decode_batches([min(size, limit) for size in sizes])
    finally:
        recorder.held_outputs = None
    return traffic.summary()


@checks.add(
    "memory-budget",
    rule="with its graphs and its largest step, the engine fills its memory budget and no more",
    cause="`GraphCapturer.estimate` is far off, or another process changed its use of the device",
)
def memory_budget(target: BackendUnderTest) -> str:
    if not target.has_own_memory:
        raise NotApplicable("the pool is not sized by measuring the device")
    return require_within_budget(target.traffic())

"""Tests op choice, memory planning and warmup through a small plugin."""

import logging
import subprocess
import sys

import pytest

from ferrule.backends.portable.ops import PortableAdd, PortableLinear
from ferrule.backends.portable.slot_rows import PortablePutRow
from ferrule.backends.sdk import (
    CAPTURE_ORDER,
    BackendError,
    ConfigError,
    Graph,
    GraphCapturer,
    MemoryReading,
    Plugins,
    Probe,
    RunnerBackend,
    StepShape,
    WarmupTask,
    hookimpl,
)
from ferrule.backends.sdk_torch import TorchDevice
from tests.support.engines import generate, greedy, open_engine, random_prompts

MIB = 2**20
BLOCK_BYTES = 2 * 2 * 16 * 32 * 4  # layers, keys and values, positions, features, float32


class FakeGpu(TorchDevice):
    """A CPU device that reports its memory as if it were a GPU of 100 MiB."""

    def __init__(self, held_by_others, overhead):
        super().__init__("cpu")
        self.shares_host_memory = False
        self.held_by_others = held_by_others
        self.overhead = overhead

    def memory(self):
        free = 90 * MIB - self.held_by_others - self.overhead
        return MemoryReading(100 * MIB, free, 10 * MIB, 13 * MIB, self.overhead)


class Replay(Graph):
    """A graph that calls its function again."""

    def __init__(self, function):
        self.function = function

    def run(self, params, state, inputs, live_rows):
        return self.function(params, state, inputs)


class Plugin:
    """Registers a backend on `FakeGpu` with the given ops, tasks and buckets."""

    def __init__(
        self, *, ops=(), tasks=(), held_by_others=0, overhead=0, buckets=None, host_reads=True
    ):
        self.ops, self.tasks, self.captured = ops, tasks, []
        plugin = self

        class Capturer(GraphCapturer):
            replays_host_reads = host_reads

            def estimate(self, keys, step_bytes):
                return 2 * step_bytes

            def capture(self, key, function, params, state, inputs):
                plugin.captured.append(key)
                return Replay(function)

        class FakeGpuBackend(RunnerBackend):
            name, contract_version, runtime = "fake-gpu", 1, "torch"

            @classmethod
            def probe(cls):
                return Probe(True, "")

            def create_device(self, rank):
                return FakeGpu(held_by_others, overhead)

            def create_capturer(self, device):
                return Capturer()

            def buckets(self, settings):
                return buckets or super().buckets(settings)

        self.backend = FakeGpuBackend

    @hookimpl
    def ferrule_register_backends(self):
        return [self.backend]

    @hookimpl
    def ferrule_register_ops(self):
        return self.ops

    @hookimpl
    def ferrule_register_warmup(self):
        return self.tasks

    def open(self, model, **options):
        plugins = Plugins.discover()
        plugins.add("fake-gpu", self)
        return open_engine(model, plugins, device="fake-gpu", max_num_seqs=4, **options)


@pytest.mark.parametrize(
    ("held_by_others", "options", "pool_mib"),
    [
        (0, {"gpu_memory_utilization": 0.5}, 50 - 10 - 3 - 6),
        (0, {"gpu_memory_utilization": 0.5, "enforce_eager": True}, 50 - 10 - 3),
        (50 * MIB, {"gpu_memory_utilization": 0.5}, 20 - 3 - 6),
    ],
)
def test_the_kv_cache_gets_what_the_rest_leaves(tiny_llama, held_by_others, options, pool_mib):
    with Plugin(held_by_others=held_by_others).open(tiny_llama, **options) as engine:
        assert engine.stats().num_blocks == pool_mib * MIB // BLOCK_BYTES - 1


def test_a_plugins_own_put_row_is_still_used(tiny_llama):
    class Own(PortablePutRow):
        name, priority, calls = "own", 0, 0

        def __call__(self, *arguments):
            Own.calls += 1
            return super().__call__(*arguments)

    with Plugin(ops=[Own]).open(tiny_llama) as engine:
        Own.calls = 0
        assert generate(engine, [[1]], greedy(1, logit_bias={7: 100}))[0].token_ids == [7]
    assert Own.calls == 1


def test_memory_that_libraries_took_counts_against_the_utilization(tiny_llama, caplog):
    with (
        caplog.at_level(logging.INFO),
        Plugin(overhead=7 * MIB).open(tiny_llama, gpu_memory_utilization=0.5) as engine,
    ):
        assert engine.stats().num_blocks == (50 - 10 - 7 - 3 - 6) * MIB // BLOCK_BYTES - 1
    assert "overhead 7.0 MiB" in caplog.text


@pytest.mark.parametrize(
    "option", [{"num_kv_blocks": 40}, {"kv_cache_memory_bytes": 41 * BLOCK_BYTES - 1}]
)
def test_a_given_cache_size_is_taken_exactly(tiny_llama, option):
    with Plugin().open(tiny_llama, **option) as engine:
        assert engine.stats().num_blocks == 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory_utilization": 0.15}, "too small.*--gpu-memory-utilization"),
        ({"num_kv_blocks": 10**6}, "--num-kv-blocks: a KV pool of 7.6 GiB does not fit"),
        ({"attention_backend": "flash"}, "'flash' is unknown; this device has portable"),
    ],
)
def test_what_cannot_start_names_the_flag(tiny_llama, options, message):
    with pytest.raises(ConfigError, match=message):
        Plugin().open(tiny_llama, **options)


def test_running_out_of_memory_names_the_flags(tiny_llama):
    class OutOfMemory(PortableAdd):
        priority = 1

        def __call__(self, x, y):
            raise MemoryError

    with pytest.raises(ConfigError, match=r"out of memory.*--max-num-batched-tokens"):
        Plugin(ops=[OutOfMemory]).open(tiny_llama)


def test_an_unsupported_case_falls_back_and_says_why(tiny_llama, caplog):
    class EvenWidthsOnly(PortableLinear):
        name, priority = "even", 1

        @classmethod
        def why_unsupported(cls, spec, ops):
            return "odd width" if sum(spec.out_features) % 2 else None

    with caplog.at_level(logging.WARNING), Plugin(ops=[EvenWidthsOnly]).open(tiny_llama) as engine:
        assert "even (linear)" in engine.executor.describe()["ops"]
    assert caplog.messages == ["linear falls back to portable (even: odd width)"]


def test_an_op_that_graphs_cannot_hold_turns_them_off(tiny_llama, caplog):
    plugin = Plugin(host_reads=False)
    with plugin.open(tiny_llama) as engine:
        assert engine.executor.describe()["graphs"] == "none"
    assert plugin.captured == []
    assert "portable attention reads device memory" in caplog.text


def test_warmup_runs_in_order_captures_largest_first_and_leaves_nothing(tiny_llama):
    seen = []

    def task(context):
        seen.append(len(plugin.captured))
        context.run_requests([10**6, 1], num_tokens=3)

    plugin = Plugin(tasks=[WarmupTask("late", task), WarmupTask("early", task, CAPTURE_ORDER - 1)])
    with plugin.open(tiny_llama, num_kv_blocks=5) as engine:
        assert seen == [0, len(plugin.captured)]
        assert [key.rows for key in plugin.captured if key.function == "body"] == [4, 2, 1]
        stats = engine.stats()
        assert (stats.num_blocks_held, stats.graph_replays, stats.graph_misses) == (0, 0, 0)
        generate(engine, [[0] * 40, [1], [2]], greedy(5, logprobs=1, prompt_logprobs=1))
        assert engine.stats().prefix_cache_hits == 0
        assert len(plugin.captured) == seen[1]


def test_a_failed_warmup_task_is_named(tiny_llama):
    with pytest.raises(BackendError, match="'divide' failed: ZeroDivisionError"):
        Plugin(tasks=[WarmupTask("divide", lambda _: 1 / 0)]).open(tiny_llama)


def test_prompt_buckets_give_the_eager_results(tiny_llama):
    buckets = [StepShape(tokens, 4, 32, decode_only=False) for tokens in (8, 64)]
    prompts, params = random_prompts(70, 3, 20), greedy(4, logprobs=0, prompt_logprobs=0)
    results = []
    for eager in (False, True):
        options = {"max_num_batched_tokens": 64, "enforce_eager": eager}
        with Plugin(buckets=buckets).open(tiny_llama, **options) as engine:
            generations = generate(engine, prompts, params)
            assert (engine.stats().graph_misses > 0) == eager
        results.append([e.logprob for g in generations for e in g.prompt_logprobs + g.logprobs])
    assert results[0] == pytest.approx(results[1], abs=1e-4)


def test_discovery_and_the_runner_import_no_device_runtime():
    script = (
        "import sys, ferrule.backends.sdk, ferrule.core.startup;"
        "from ferrule.backends.runner import generation, pooling;"
        "assert not ferrule.backends.sdk.Plugins.discover().errors;"
        "print(*{'torch', 'triton', 'transformers', 'jax'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []

"""Tests the bucket sizes, and which bucket a step is padded to."""

from itertools import pairwise

import pytest

from ferrule.backends.cpu.backend import CpuBackend
from ferrule.backends.runner.buckets import bucket_sizes
from ferrule.backends.runner.launcher import Launcher
from ferrule.backends.sdk import StepShape
from tests.support.engines import generate, greedy, open_engine, random_prompts


def test_buckets_end_at_every_capacity():
    for capacity in range(1, 1025):
        sizes = bucket_sizes(capacity)
        assert sizes[0] == 1
        assert sizes[-1] == capacity
        assert all(0 < larger - smaller <= 16 for smaller, larger in pairwise(sizes))


def test_the_default_sizes():
    assert bucket_sizes(70) == [1, 2, 4, 8, 16, 32, 48, 64, 70]


@pytest.mark.parametrize(
    ("limit", "prompt_rows"), [("max_num_seqs", 64), ("max_num_batched_tokens", 20)]
)
def test_a_batch_of_17_replays_the_graph_of_20(tiny_llama, monkeypatch, limit, prompt_rows):
    with open_engine(tiny_llama, device="cpu", **{limit: 20}) as engine:
        graphs = engine.executor.describe()["graphs"]
        assert graphs.startswith("decode steps of 1, 2, 4, 8, 16, 20 sequences;")
        steps, run = [], Launcher.run

        def spy(self, key, function, state, inputs, live_rows):
            steps.extend([(key.rows, live_rows)] * (key.function == "body"))
            return run(self, key, function, state, inputs, live_rows)

        monkeypatch.setattr(Launcher, "run", spy)
        generate(engine, random_prompts(*[1] * 17), greedy(3))
        assert steps == [(prompt_rows, 17), (20, 17), (20, 17)]
        assert (engine.stats().graph_misses, engine.stats().graph_replays) == (0, 3)


def test_a_decode_step_that_no_bucket_holds_runs_eagerly(tiny_llama, monkeypatch):
    prompts, narrow = random_prompts(40, 3, 5), [StepShape(4, 4, 1, decode_only=True)]
    with open_engine(tiny_llama, device="cpu") as engine:
        expected = generate(engine, prompts, greedy(3))
    monkeypatch.setattr(CpuBackend, "buckets", lambda self, settings: narrow)
    with open_engine(tiny_llama, device="cpu") as engine:
        assert generate(engine, prompts, greedy(3)) == expected
        assert engine.stats().graph_replays == 0


def test_a_step_takes_the_first_bucket_that_holds_it_and_of_its_own_kind_if_there_is_one():
    prompts = [StepShape(4, 4, 1, False), StepShape(32, 16, 1, False), StepShape(64, 16, 1, False)]
    decode = StepShape(8, 8, 1, True)

    def select(*step):
        return CpuBackend.select(None, sorted([*prompts, decode]), StepShape(*step))

    assert select(2, 2, 1, True) == decode
    assert select(9, 9, 1, True) == select(5, 1, 1, False) == prompts[1]
    assert select(2, 2, 2, True) is None

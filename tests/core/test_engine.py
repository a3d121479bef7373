"""Tests how the engine takes requests, and recovers from an interrupted step."""

import sys
from itertools import count
from pathlib import Path

import pytest

import ferrule.core
from ferrule.core.engine import Engine
from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from tests.core.harness import Harness, prompt_of
from tests.support.device_free import EOS, SPEC, VOCAB_SIZE


def seed_of(sample_index=0, engine_seed=0, **settings):
    harness = Harness(seed=engine_seed)
    harness.run([1], sample_index=sample_index, **settings)
    return harness.executor.seeds[0]


def assert_recovers(harness):
    harness.forget_requests()
    assert not harness.engine.has_work
    request_id = harness.add(prompt_of(7), max_tokens=2)
    harness.drain()
    assert harness.num_cached_tokens[request_id] == 0
    assert len(harness.executor.slots) == 1, "the executor still holds a dropped request"


def test_an_idle_engine_submits_nothing():
    harness = Harness()
    assert harness.step() == []
    assert harness.plans == []


def test_a_seeded_request_ignores_the_seed_of_the_engine():
    assert seed_of(seed=7, engine_seed=1) == seed_of(seed=7, engine_seed=2)


def test_every_seed_and_sample_has_noise_of_its_own():
    seeds = {seed_of(index, seed=seed) for seed in (-2, 0, 7, 8, 2**64 - 1) for index in (0, 1)}
    assert len(seeds) == 10


def test_unseeded_requests_draw_fresh_seeds_from_the_seed_of_the_engine():
    assert seed_of(engine_seed=0) == seed_of(engine_seed=0) != seed_of(engine_seed=1)
    assert seed_of(engine_seed=None) != seed_of(engine_seed=None)
    harness = Harness()
    assert harness.run([1], temperature=1) != harness.run([1], temperature=1)


def test_eos_stops_a_request_unless_it_is_ignored():
    settings = {"max_tokens": None, "temperature": 1, "seed": 0}
    stopped = Harness().run([1], ignore_eos=False, **settings)
    assert (stopped.token_ids[-1], stopped.finish_reason) == (EOS, "stop")
    ignored = Harness().run([1], ignore_eos=True, **settings)
    assert (len(ignored.token_ids), ignored.finish_reason) == (SPEC.max_length - 1, "length")


def test_an_eos_outside_the_vocabulary_never_reaches_the_executor():
    harness = Harness(spec=SPEC.model_copy(update={"eos_token_ids": (-1, EOS, VOCAB_SIZE)}))
    harness.run([1], ignore_eos=False, min_tokens=4)
    assert harness.plans[0].admitted[0].stop_token_ids == (EOS,)


@pytest.mark.parametrize(
    ("refused", "field"),
    [
        (Request(0, [1], SamplingParams()), "request_id"),
        (Request(9, [1], None), "model"),
        (Request(9, [], SamplingParams()), "prompt"),
        (Request(9, [1], SamplingParams(), priority=None), "priority"),
        (Request(9, [1], SamplingParams(), priority=float("nan")), "priority"),
    ],
)
def test_a_refused_request_disturbs_nothing(refused, field):
    harness = Harness()
    harness.add([1])
    with pytest.raises(InvalidRequestError) as caught:
        harness.engine.add(refused)
    assert caught.value.field == field
    harness.drain()


def test_closing_drops_the_requests_and_closes_the_executor():
    harness = Harness(async_scheduling=True)
    harness.add([1])
    harness.step()
    harness.engine.close()
    assert harness.executor.calls[-1] == "close"
    assert not harness.engine.has_work
    assert harness.engine.step() == []


def interrupt_at(line_number):
    """Returns a trace function that raises at the given executed line of a step."""
    lines, core = count(), str(Path(ferrule.core.__file__).parent)

    def trace(frame, event, _):
        if event == "line" and next(lines) == line_number:
            raise KeyboardInterrupt
        return trace

    def enter(frame, event, _):
        code, caller = frame.f_code, frame.f_back
        # A generator that is being closed swallows exceptions.
        if not code.co_filename.startswith(core) or code.co_name == "<genexpr>":
            return None
        return trace if caller.f_code is Engine.step.__code__ or caller.f_trace else None

    return enter


@pytest.mark.parametrize("overlap", [False, True])
def test_ctrl_c_at_any_line_of_a_step_leaves_a_working_engine(overlap):
    previous = sys.gettrace()
    for line_number in count():
        harness = Harness(block_size=2, num_kv_blocks=4, max_model_len=8, async_scheduling=overlap)
        harness.add(prompt_of(3), max_tokens=3)
        harness.add(prompt_of(3, salt=1), max_tokens=3)
        sys.settrace(interrupt_at(line_number))
        try:
            while harness.live:
                harness.step()
            break
        except KeyboardInterrupt:
            assert_recovers(harness)
        finally:
            sys.settrace(previous)
    assert line_number > 100
    assert harness.engine.stats().preemptions == 1

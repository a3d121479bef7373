"""Tests that priorities are obeyed, and that no client can shut the others out."""

import pytest

from tests.core.harness import Harness, prompt_of

ENGINES = {
    "plain": {},
    "overlap": {"async_scheduling": True},
    "no cache": {"enable_prefix_caching": False},
    "unmixed": {"backend_options": {"mixed_phases": False}, "async_scheduling": True},
    "one prefill": {"backend_options": {"max_prefills": 1}},
    "aligned": {"backend_options": {"chunk_alignment": 16}},
}
on_each_engine = pytest.mark.parametrize("options", ENGINES.values(), ids=ENGINES)
FULL = {
    "slots": {"max_num_seqs": 8},
    "blocks": {"block_size": 4, "num_kv_blocks": 24},
}
whatever_is_full = pytest.mark.parametrize("full", FULL.values(), ids=FULL)


def run_steps(harness, count):
    for _ in range(count):
        harness.step()


def victims(harness):
    return [victim for plan in harness.plans for victim in plan.preempted]


def computed_prompt_tokens(harness):
    return sum(
        row.length for plan in harness.plans for row in plan.context_chunks + plan.last_chunks
    )


@on_each_engine
@whatever_is_full
def test_a_more_urgent_request_preempts(options, full):
    harness = Harness(**options, **full)
    for salt in range(12):
        harness.add(prompt_of(9, salt), max_tokens=40, temperature=1)
    run_steps(harness, 18)
    urgent = harness.add(prompt_of(16, salt=20), priority=-100, max_tokens=2)
    assert harness.steps_until_output(urgent) <= 3
    harness.drain()
    assert urgent not in victims(harness)


@on_each_engine
def test_a_more_urgent_request_takes_the_token_budget_from_a_prompt_under_way(options):
    harness = Harness(max_num_batched_tokens=16, **options)
    harness.add(prompt_of(200), max_tokens=1)
    harness.step()
    urgent = harness.add(prompt_of(192, salt=1), priority=-1, max_tokens=1)
    assert harness.steps_until_output(urgent) <= 192 // 16 + 1
    harness.drain()
    assert not victims(harness)


def test_a_more_urgent_request_takes_the_token_budget_from_generation():
    harness = Harness(max_num_batched_tokens=16)
    for salt in range(15):
        harness.add(prompt_of(1, salt), max_tokens=80)
    harness.step()
    urgent = harness.add(prompt_of(64, salt=20), priority=-1, max_tokens=1)
    assert harness.steps_until_output(urgent) <= 2 * 64 // 16
    harness.drain()


def test_nobody_is_preempted_in_vain():
    harness = Harness(block_size=4, num_kv_blocks=16)
    harness.add(prompt_of(40), priority=-1, max_tokens=8)
    harness.add(prompt_of(3, salt=1), max_tokens=4)
    harness.step()
    harness.add(prompt_of(40, salt=2), priority=-1, max_tokens=1)
    harness.drain()
    assert not victims(harness)


@on_each_engine
@whatever_is_full
@pytest.mark.parametrize("delay", [0, 18], ids=["together", "later"])
def test_many_samples_do_not_shut_out_an_equal_priority(options, full, delay):
    harness = Harness(**options, **full)
    harness.add_samples(prompt_of(3), 12, max_tokens=40, temperature=1)
    run_steps(harness, delay)
    other = harness.add(prompt_of(16, salt=1), max_tokens=20)
    assert harness.steps_until_output(other) <= (4 if delay else 9)
    harness.drain()
    assert other not in victims(harness)


@whatever_is_full
def test_requests_of_many_prompts_do_not_shut_out_another(full):
    harness = Harness(**full)
    for group in (-1, -2):
        for salt in range(10):
            harness.add(prompt_of(10, salt + 10 * group), group=group, max_tokens=30)
        run_steps(harness, 2)
    other = harness.add(prompt_of(10, salt=1), max_tokens=2)
    assert harness.steps_until_output(other) == 1
    harness.drain()


def test_many_prompts_that_end_at_once_do_not_keep_the_token_budget():
    harness = Harness(max_num_batched_tokens=32)
    for salt in range(20):
        harness.add(prompt_of(32, salt), group=-1, max_tokens=1)
    harness.step()
    assert harness.steps_until_output(harness.add(prompt_of(32, salt=30), max_tokens=1)) <= 3
    harness.drain()


def test_with_one_slot_requests_take_turns():
    harness = Harness(max_num_seqs=1)
    harness.add_samples(prompt_of(3), 3)
    harness.add_samples(prompt_of(3, salt=1), 2)
    harness.drain()
    assert [new.request_id for plan in harness.plans for new in plan.admitted] == [0, 3, 1, 4, 2]


def test_a_stream_of_requests_does_not_starve_the_later_samples():
    harness = Harness(max_num_seqs=4)
    last = harness.add_samples(prompt_of(3), 8, max_tokens=3)[-1]
    for salt in range(40):
        if harness.engine.stats().num_waiting < 12:
            harness.add(prompt_of(3, salt), max_tokens=3)
        harness.step()
    assert last not in harness.live
    harness.drain()


@on_each_engine
@pytest.mark.parametrize("delay", [0, 1, 2])
def test_a_short_prompt_passes_long_ones(options, delay):
    harness = Harness(max_num_batched_tokens=16, **options)
    for salt in range(3):
        harness.add(prompt_of(200, salt), max_tokens=1)
    run_steps(harness, delay)
    short = harness.add(prompt_of(5, salt=9), max_tokens=2)
    assert harness.steps_until_output(short) <= 2 + harness.engine.settings.overlap
    harness.drain()


def test_a_prompt_that_is_mostly_cached_counts_as_short():
    harness = Harness(max_num_batched_tokens=16)
    harness.run(prompt_of(192), max_tokens=1)
    harness.add(prompt_of(200, salt=1), max_tokens=1)
    assert harness.steps_until_output(harness.add(prompt_of(200), max_tokens=1)) == 1
    harness.drain()


@on_each_engine
def test_a_stream_of_short_prompts_leaves_a_long_one_half_of_the_steps(options):
    harness = Harness(max_num_batched_tokens=16, max_num_seqs=4, **options)
    long = harness.add(prompt_of(160), max_tokens=1)
    for salt in range(1, 2 * 160 // 16 + 3):
        harness.add(prompt_of(8, salt), max_tokens=1)
        harness.add(prompt_of(8, -salt), max_tokens=1)
        harness.step()
    assert long not in harness.live
    harness.drain()


def test_short_prompts_pass_one_that_waits_for_blocks_and_do_not_starve_it():
    harness = Harness(block_size=4, num_kv_blocks=32)
    earlier = harness.add(prompt_of(60), max_tokens=12)
    long = harness.add(prompt_of(100, salt=1), max_tokens=1)
    harness.step()
    assert harness.steps_until_output(harness.add(prompt_of(4, salt=2), max_tokens=3)) <= 2
    while earlier in harness.live:
        harness.add(prompt_of(9, len(harness.plans)), max_tokens=3)
        harness.step()
    assert harness.steps_until_output(long) <= 2
    harness.drain()


def test_equal_prompts_run_one_after_another_in_full_steps():
    harness = Harness(max_num_batched_tokens=16)
    for salt in range(6):
        harness.add(prompt_of(40, salt), max_tokens=1)
    harness.drain()
    order = [row.request_id for plan in harness.plans for row in sorted(plan.rows)]
    assert order == sorted(order)
    assert len(harness.plans) == 6 * 40 // 16


@pytest.mark.parametrize("slots", [4, 32])
def test_a_batch_of_sampled_prompts_computes_each_prompt_once(slots):
    harness = Harness(block_size=4, num_kv_blocks=64, max_num_seqs=slots, max_num_batched_tokens=32)
    for salt in range(10):
        harness.add_samples(prompt_of(41, salt), 4, max_tokens=3, temperature=1)
    harness.drain()
    assert computed_prompt_tokens(harness) == 10 * (41 + 3)
    assert not victims(harness)

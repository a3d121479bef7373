"""Tests what windows and recurrent states save, on the device-free engine and its oracle."""

import pytest

from tests.core.harness import Harness, prompt_of

BLOCK = 4


def harness_for(layout, poison=None, **options):
    defaults = {"block_size": BLOCK, "num_kv_blocks": 128, "max_num_batched_tokens": 32}
    return Harness(poison, backend_options={"layout": layout}, **defaults | options)


def computed(harness, prompt, **settings):
    """Runs a request. Returns how many tokens of its prompt missed the cache, and its reply."""
    request_id = harness.add(prompt, **{"max_tokens": 1} | settings)
    harness.drain()
    return len(prompt) - harness.num_cached_tokens[request_id], harness.results[
        request_id
    ].token_ids


def test_a_window_holds_a_sequence_longer_than_its_pool():
    harness = harness_for("window", num_kv_blocks=10)
    assert harness.engine.settings.max_model_len == 512
    assert len(harness.run(prompt_of(400), max_tokens=100).token_ids) == 100


def test_a_waiting_prompt_takes_the_blocks_that_a_finished_prefill_gives_up():
    harness = harness_for("window", num_kv_blocks=14)
    first, second = (harness.add(prompt_of(70, salt), max_tokens=40) for salt in range(2))
    harness.steps_until_output(second)
    assert len(harness.results[first].token_ids) < 10


def test_groups_in_one_pool_take_the_blocks_that_a_window_frees():
    harness = harness_for("shared pool", num_kv_blocks=100, max_num_batched_tokens=16)
    for salt in range(3):  # 3 groups of 50 blocks each would fill the pool of 200 with one of them
        harness.add(prompt_of(150, salt), max_tokens=50)
    harness.drain()
    assert max(len(plan.generation) for plan in harness.plans) == 3
    assert harness.engine.stats().preemptions == 0


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("layout", ["window", "shared pool", "hybrid", "one of each"])
def test_the_next_turn_recomputes_a_few_blocks_at_most(layout, overlap):
    harness, text = harness_for(layout, async_scheduling=overlap), prompt_of(45)
    _, reply = computed(harness, text, max_tokens=30)
    for turn, dropped in enumerate([0, 3, 30 + 2, 0]):  # a stop string; all of the reasoning
        text = (text + reply)[: len(text) + 30 - dropped] + prompt_of(9, salt=turn + 1)
        count, reply = computed(harness, text, max_tokens=30)
        assert count <= 9 + 2 * BLOCK


@pytest.mark.parametrize("rewritten", [0, 2, 8])
@pytest.mark.parametrize("layout", ["window", "hybrid", "one of each"])
def test_a_tool_loop_finds_its_last_prompt_to_the_last_whole_block(layout, rewritten):
    harness, text = harness_for(layout, async_scheduling=True), prompt_of(45)
    computed(harness, text, max_tokens=20, may_call_tools=True)
    for turn in range(1, 9):  # the history does not have the reply's own tokens
        repeated = len(text) - rewritten
        text = text[:repeated] + [62 + turn % 2] * (16 + turn)
        count, _ = computed(harness, text, max_tokens=20, may_call_tools=True)
        assert len(text) - count >= (repeated - 6 * (rewritten == 2)) // BLOCK * BLOCK


def test_a_shared_system_prompt_gets_a_snapshot_where_the_questions_begin():
    harness, system = harness_for("hybrid", max_num_batched_tokens=128), prompt_of(42)
    counts = [computed(harness, system + prompt_of(20, salt))[0] for salt in range(1, 5)]
    assert counts == [62, 62, 22, 22]
    assert computed(harness, system + prompt_of(20, salt=2))[0] <= 2 * BLOCK, "it took one only"


def test_samples_wait_a_step_for_the_snapshot_of_their_prompt():
    harness = harness_for("hybrid", max_num_batched_tokens=128)
    samples = harness.add_samples(prompt_of(50), 4, max_tokens=2)
    harness.drain()
    assert [harness.num_cached_tokens[each] for each in samples] == [0, 44, 44, 44]


def test_a_long_reply_does_not_push_other_snapshots_out():
    harness, first = harness_for("hybrid", num_kv_blocks=100), prompt_of(30)
    computed(harness, first)
    computed(harness, prompt_of(5, salt=1), max_tokens=300)  # 75 blocks; the pool has 51 states
    assert computed(harness, first)[0] <= 2 * BLOCK


def test_long_prompts_do_not_push_the_windows_of_other_conversations_out():
    harness = harness_for("small window pool")  # it has 24 blocks
    texts = [prompt_of(150, salt) for salt in range(3)]
    for text in texts:
        computed(harness, text)
    assert [computed(harness, [*text, 1, 2])[0] for text in texts] == [4] * 3


def test_a_shared_system_prompt_keeps_its_window_once_it_is_seen_twice():
    harness, system = harness_for("small window pool", num_kv_blocks=200), prompt_of(202)
    counts = [computed(harness, system + prompt_of(150, salt))[0] for salt in range(1, 4)]
    assert counts[1] > counts[2] == 152


def test_a_hit_on_the_last_free_state_does_not_wait_for_another():
    harness, text = harness_for("hybrid", num_kv_blocks=40), prompt_of(14)
    computed(harness, text)
    for salt in range(1, 21):  # the pool has 21 states
        harness.add([salt], max_tokens=3)
    harness.step()
    assert harness.steps_until_output(request_id := harness.add(text, max_tokens=1)) == 1
    assert harness.num_cached_tokens[request_id] == 8


def test_a_preempted_sequence_resumes_from_its_snapshot():
    harness = harness_for("hybrid", max_num_seqs=1)
    victim = harness.add(prompt_of(10), max_tokens=60)
    while len(harness.results[victim].token_ids) < 40:
        harness.step()
    harness.add(prompt_of(3, salt=1), max_tokens=2, priority=-1)
    harness.drain()
    assert harness.engine.stats().preemptions == 1
    assert sum(row.length for row in harness.rows_of(victim)) <= 70 + BLOCK


@pytest.mark.parametrize("layout", ["window", "one of each"])
def test_what_an_overflow_spoiled_leaves_the_prefix_cache(layout):
    harness, text = harness_for(layout, poison=63), prompt_of(20)
    for rest in [], text:  # the first has a snapshot before the overflow, and in its chunk
        assert harness.run([*text, 63, *rest], max_tokens=1).finish_reason == "error"
    harness.run([*text, 5], max_tokens=1)
    harness.run([*text[:18], 6], max_tokens=1)
    harness.run([*text, *text], max_tokens=1)
    assert harness.engine.stats().preemptions == 0, "a request had to start again"

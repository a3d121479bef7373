"""Tests the scheduler case by case. The harness also compares every result with the oracle's."""

from math import nan

import pytest

from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from tests.core.harness import Harness, prompt_of
from tests.support.device_free import EOS, VOCAB_SIZE, ShiftingConstraint, start_device_free

with_and_without_overlap = pytest.mark.parametrize("overlap", [False, True])


def spans(rows):
    return [(row.start, row.length) for row in rows]


@with_and_without_overlap
def test_a_prompt_over_the_budget_is_chunked_and_sampled_once(overlap):
    harness = Harness(max_num_batched_tokens=4, async_scheduling=overlap)
    result = harness.run(prompt_of(10), max_tokens=1)
    assert [spans(plan.context_chunks) for plan in harness.plans] == [[(0, 4)], [(4, 4)], []]
    assert [spans(plan.sampled_rows) for plan in harness.plans] == [[], [], [(8, 2)]]
    assert len(result.token_ids) == 1


@pytest.mark.parametrize(("length", "cached"), [(8, 4), (9, 8), (4, 0)])
def test_a_wholly_cached_prompt_still_computes_a_token(length, cached):
    harness = Harness(block_size=4)
    assert harness.run(prompt_of(length)) == harness.run(prompt_of(length))
    assert spans(harness.rows_of(1))[0] == (cached, length - cached)
    assert harness.num_cached_tokens == {0: 0, 1: cached}
    stats = harness.engine.stats()
    assert (stats.prefix_cache_queries, stats.prefix_cache_hits) == (2 * length, cached)


def test_a_prefix_hit_turns_a_middle_chunk_into_the_last():
    harness = Harness(block_size=4, max_num_batched_tokens=4)
    harness.run(prompt_of(9))
    request_id = harness.add(prompt_of(11))
    assert [update.request_id for update in harness.step()] == [request_id]
    assert spans(harness.plans[-1].last_chunks) == [(8, 3)]
    harness.drain()


def test_a_warm_prompt_batched_with_a_new_one_equals_caching_off():
    def results(caching):
        harness = Harness(block_size=4, enable_prefix_caching=caching)
        harness.run(prompt_of(13))
        harness.add(prompt_of(13))
        harness.add(prompt_of(13, salt=1))
        harness.drain()
        assert harness.num_cached_tokens == {0: 0, 1: 12 * caching, 2: 0}
        return harness.results

    assert results(caching=True) == results(caching=False)


@with_and_without_overlap
@pytest.mark.parametrize("caching", [False, True])
def test_preempted_generations_with_penalties_equal_solo_runs(overlap, caching):
    settings = {"max_tokens": 150, "frequency_penalty": 1, "temperature": 1, "seed": 3}
    harness = Harness(num_kv_blocks=16, async_scheduling=overlap, enable_prefix_caching=caching)
    together = [harness.add(prompt_of(5, salt), **settings) for salt in range(4)]
    harness.drain()
    assert harness.engine.stats().preemptions > 0
    solo = [Harness().run(prompt_of(5, salt), **settings) for salt in range(4)]
    assert [harness.results[request_id] for request_id in together] == solo


@with_and_without_overlap
def test_prompts_near_the_size_of_the_pool_finish_or_are_refused(overlap):
    harness = Harness(num_kv_blocks=8, async_scheduling=overlap)
    accepted = {length: harness.add(prompt_of(length, length)) for length in range(112, 128)}
    for length in (128, 129, 200):
        with pytest.raises(InvalidRequestError, match="context length is 128"):
            harness.add(prompt_of(length))
    greeting = harness.add([1, 2])
    harness.drain()
    for length, request_id in accepted.items():
        assert len(harness.results[request_id].token_ids) == 128 - length
    assert len(harness.results[greeting].token_ids) == 16


def test_penalties_count_the_token_in_flight():
    def result(overlap):
        return Harness(async_scheduling=overlap).run(prompt_of(5), repetition_penalty=1.5)

    assert result(overlap=True) == result(overlap=False) != Harness().run(prompt_of(5))


def test_abort_while_queued():
    harness = Harness(max_num_seqs=1)
    harness.add(prompt_of(3))
    queued = harness.add(prompt_of(3, salt=1))
    harness.step()
    harness.abort(queued)
    harness.drain()
    assert harness.rows_of(queued) == []


@with_and_without_overlap
@pytest.mark.parametrize("steps", [1, 3, 5], ids=["mid-prompt", "last chunk", "generating"])
def test_abort_gives_no_further_token_and_frees_blocks_once(steps, overlap):
    harness = Harness(block_size=4, max_num_batched_tokens=4, async_scheduling=overlap)
    aborted = harness.add(prompt_of(10), prompt_logprobs=1)
    for _ in range(steps):
        harness.step()
    harness.abort(aborted)
    harness.abort(aborted)
    step_in_flight = overlap
    assert (harness.engine.stats().num_blocks_held > 0) == step_in_flight
    assert harness.step() == []
    assert harness.engine.stats().num_blocks_held == 0
    harness.run(prompt_of(10))
    assert [ended for plan in harness.plans for ended in plan.finished] == [aborted]


def test_with_overlap_a_stop_is_seen_one_step_late_and_the_extra_token_dropped():
    unstopped = Harness().run(prompt_of(5)).token_ids
    stop = next(token for token in unstopped[2:] if token not in unstopped[:2])
    harness = Harness(async_scheduling=True)
    result = harness.run(prompt_of(5), stop_token_ids=[stop])
    assert result.token_ids == unstopped[: unstopped.index(stop) + 1]
    assert result.finish_reason == "stop"
    assert len(harness.plans) == len(result.token_ids) + 1


@pytest.mark.parametrize(
    ("constraint", "late_masks", "overlapped"),
    [(None, False, 15), (ShiftingConstraint, True, 15), (ShiftingConstraint, False, 0)],
)
def test_constrained_steps_overlap_if_the_executor_takes_late_masks(
    constraint, late_masks, overlapped
):
    harness = Harness(async_scheduling=True, backend_options={"late_masks": late_masks})
    in_flight = []
    harness.executor.before_submit = lambda _: in_flight.append(len(harness.executor.uncollected))
    harness.run(prompt_of(5), constraint=constraint)
    assert sum(in_flight) == overlapped


def test_a_mask_is_computed_while_the_step_that_needs_it_runs():
    harness, running = Harness(async_scheduling=True), []

    class Watching(ShiftingConstraint):
        def advance(self, token_id):
            running.append(len(harness.executor.uncollected))
            super().advance(token_id)

    harness.add(prompt_of(5), constraint=Watching, max_tokens=6)
    while len(running) < 5:
        harness.step()
    assert running == [1] * 5


def test_samples_of_one_prompt_share_its_blocks_in_the_step_that_writes_them():
    harness = Harness(block_size=4)
    for index in range(3):
        harness.add(prompt_of(9), sample_index=index, temperature=1, seed=1)
    harness.step()
    assert spans(harness.plans[0].last_chunks) == [(0, 9), (8, 1), (8, 1)]
    assert harness.engine.stats().num_blocks_held == 2 + 3
    harness.drain()


@with_and_without_overlap
def test_generated_tokens_are_cached_for_the_next_turn(overlap):
    harness = Harness(block_size=4, async_scheduling=overlap)
    answer = harness.run(prompt_of(3), max_tokens=9).token_ids
    harness.run([*prompt_of(3), *answer, 1])
    assert harness.num_cached_tokens[1] == 8, "the answer's last token has no KV"


def test_a_reset_empties_the_prefix_cache():
    harness = Harness(block_size=4)
    harness.run(prompt_of(9))
    harness.engine.reset_prefix_cache()
    harness.run(prompt_of(9))
    assert harness.num_cached_tokens[1] == 0


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_a_scored_prompt_reads_nothing_from_the_prefix_cache(max_tokens):
    harness = Harness(block_size=4, max_num_batched_tokens=4)
    first, second = (
        harness.run(prompt_of(10), prompt_logprobs=1, max_tokens=max_tokens) for _ in range(2)
    )
    assert first == second
    assert [entry.token_id for entry in second.prompt_logprobs] == prompt_of(10)[1:]
    assert len(second.token_ids) == max_tokens


def test_a_prompt_preempted_while_it_is_scored_is_scored_afresh():
    harness = Harness(block_size=2, num_kv_blocks=8, max_num_batched_tokens=2)
    harness.add([1], max_tokens=12)
    scored = harness.add(prompt_of(12), prompt_logprobs=0, max_tokens=1)
    harness.drain()
    assert [row.start for row in harness.rows_of(scored)].count(0) == 2
    assert len(harness.results[scored].prompt_logprobs) == 11


def test_lower_priority_values_are_admitted_sooner():
    harness = Harness(max_num_seqs=1)
    for priority in (1, 0, -1, 0):
        harness.add(prompt_of(3), priority=priority)
    harness.drain()
    assert [new.request_id for plan in harness.plans for new in plan.admitted] == [2, 1, 3, 0]


def test_the_highest_priority_value_is_preempted_though_it_came_first():
    harness = Harness(block_size=4, num_kv_blocks=5)
    background = harness.add(prompt_of(3), priority=1)
    harness.step()
    harness.add(prompt_of(3, salt=1))
    harness.drain()
    assert {victim for plan in harness.plans for victim in plan.preempted} == {background}


def test_a_prefix_hit_is_cut_back_to_the_chunk_alignment():
    harness = Harness(block_size=4, backend_options={"chunk_alignment": 6})
    harness.run(prompt_of(23))
    harness.run(prompt_of(23))
    assert harness.num_cached_tokens[1] == 12


@pytest.mark.parametrize("limits", [{"mixed_phases": False}, {"chunk_alignment": 4}])
def test_phases_that_cannot_share_a_step_take_turns(limits):
    harness = Harness(max_num_batched_tokens=4, backend_options=limits)
    harness.add([1], max_tokens=100)
    harness.step()
    harness.step()
    harness.add(prompt_of(12))
    harness.drain()
    assert [bool(plan.generation) for plan in harness.plans[2:8]] == [False, True] * 3


def test_a_prefill_turn_leaves_the_blocks_that_generation_needs_next():
    harness = Harness(block_size=4, num_kv_blocks=3, backend_options={"mixed_phases": False})
    harness.add(prompt_of(3), max_tokens=4)
    harness.step()
    harness.step()
    harness.add(prompt_of(7, salt=1), max_tokens=4)
    harness.drain()
    assert harness.engine.stats().preemptions == 0


def test_a_request_that_waits_for_blocks_is_not_looked_up_in_every_step(monkeypatch):
    lookups = []
    monkeypatch.setattr(
        "ferrule.core.block_pool.BlockPool.find_prefix", lambda *call: lookups.append(call) or []
    )
    harness = Harness(block_size=4, num_kv_blocks=16)
    harness.add(prompt_of(5), max_tokens=50)
    harness.add(prompt_of(60, salt=1))
    harness.drain()
    assert len(lookups) <= 6
    assert len(harness.plans) > 50


@with_and_without_overlap
@pytest.mark.parametrize("owner", ["beside", "aborted", "before"])
def test_a_prefix_that_another_request_spoiled_is_computed_again(overlap, owner):
    harness = Harness(poison=63, block_size=4, async_scheduling=overlap)
    spoiler = harness.add([*prompt_of(8), 63])
    if owner == "before":
        harness.drain()
    others = [harness.add(prompt_of(9 + extra), max_tokens=2) for extra in range(2)]
    if owner == "aborted":
        harness.step()
        harness.abort(spoiler)
    harness.drain()
    assert [harness.results[other].finish_reason for other in others] == ["length"] * 2
    assert owner == "aborted" or harness.results[spoiler].finish_reason == "error"
    assert (harness.engine.stats().preemptions == 0) == (owner == "before")


@pytest.mark.parametrize("field", ["logprobs", "prompt_logprobs"])
def test_a_non_finite_logprob_fails_its_request_though_the_executor_names_none(field):
    harness = Harness(async_scheduling=True, max_num_batched_tokens=4)
    harness.engine.add(Request(7, prompt_of(12), SamplingParams(**{field: 1})))

    def spoil(plan):
        for entries in getattr(harness.executor.uncollected[0].output, field).values():
            entries[0].top_logprobs[0] = nan

    harness.executor.before_submit, harness.executor.before_result = lambda plan: None, spoil
    (update,) = [update for _ in range(6) for update in harness.engine.step()]
    assert (update.token_ids, update.finish_reason) == ([], "error")
    assert "not finite" in update.internal_error
    assert (harness.engine.has_work, harness.engine.stats().num_blocks_held) == (False, 0)


class Choices:
    """A constraint that allows only the given lists of tokens, each followed by EOS."""

    def __init__(self, *texts):
        self._rests = [[*text, *[EOS] * 9] for text in texts]

    def allowed_tokens(self):
        return sum({1 << rest[0] for rest in self._rests}).to_bytes(VOCAB_SIZE // 8, "little")

    def advance(self, token_id):
        self._rests = [rest[1:] for rest in self._rests if rest[0] == token_id]


A, DOT, B = 1, 2, 3


@pytest.mark.parametrize(
    ("texts", "settings", "expected", "reason"),
    [
        ([[A, DOT, B]], {}, [A, DOT, B, EOS], "stop"),
        ([[A, DOT]], {}, [A, DOT, EOS], "stop"),
        ([[A, DOT, B]], {"max_tokens": 2}, [A, DOT], "length"),
        ([[A, DOT, B]], {"ignore_eos": True, "max_tokens": 5}, [A, DOT, B, EOS, EOS], "length"),
        ([[A], [A, DOT, B]], {}, [A, DOT], "stop"),
        ([[A], [A, DOT, B]], {"ignore_eos": True}, [A, DOT], "stop"),
        ([[A], [A, DOT, B]], {"min_tokens": 2}, [A, DOT, B, EOS], "stop"),
        ([[A], [A, DOT], [A, B]], {"min_tokens": 2}, [A, B, EOS], "stop"),
        ([[A, DOT, B], [A, B]], {"min_tokens": 2}, [A, DOT, B, EOS], "stop"),
        ([[A], [A, DOT, B]], {"include_stop_str_in_output": True}, [A, DOT, B, EOS], "stop"),
        ([[A, DOT], [A, DOT, B]], {"include_stop_str_in_output": True}, [A, DOT], "stop"),
    ],
)
def test_a_stop_token_ends_constrained_output_only_where_it_may_end(
    monkeypatch, texts, settings, expected, reason
):
    def prefer_the_stop(hidden, params, seed, history, num_output, stop_token_ids, mask):
        allowed = [token for token in (DOT, A, B, EOS) if mask[0] >> token & 1]
        banned = stop_token_ids if num_output < params.min_tokens else ()
        return next((token for token in allowed if token not in banned), allowed[0])

    monkeypatch.setattr("tests.support.device_free._sample", prefer_the_stop)
    engine, updates = start_device_free(), []
    engine.add(Request(0, [5], SamplingParams(stop_token_ids=[DOT], **settings)), Choices(*texts))
    while engine.has_work:
        updates += engine.step()
    assert [token for update in updates for token in update.token_ids] == expected
    assert updates[-1].finish_reason == reason
    assert updates[0].is_mid_grammar

"""Tests that the device-free executor, which judges the scheduler, notices a bad plan."""

from dataclasses import replace

import pytest

from ferrule.core.plan import Admission, Row, StepPlan
from ferrule.core.sampling import SamplingParams
from tests.support.device_free import BrokenPlanError, oracle, start_device_free

PARAMS = SamplingParams(temperature=0, max_tokens=1)
FIRST = Admission(0, 0, (1, 2, 3), 3, (0, 1), PARAMS, seed=0)
SECOND = Admission(1, 1, (4, 5, 6), 3, (2, 3), PARAMS, seed=0)
WHOLE = Row(1, 1, 0, 3)


@pytest.fixture
def executor():
    """A device-free executor that has run the prompt of `FIRST`."""
    options = {"block_size": 2, "num_kv_blocks": 8, "max_num_batched_tokens": 3, "max_num_seqs": 2}
    executor = start_device_free(**options).executor
    executor.submit(StepPlan((FIRST,), last_chunks=(Row(0, 0, 0, 3),))).result()
    return executor


def prefill(row=WHOLE, **changes):
    return StepPlan((replace(SECOND, **changes),), last_chunks=(row,))


@pytest.mark.parametrize(
    ("plan", "complaint"),
    [
        (StepPlan(), "empty"),
        (replace(prefill(), generation=(Row(0, 0, 3, 1),)), "too many tokens"),
        (StepPlan((SECOND,), context_chunks=(WHOLE,)), "wrong list"),
        (StepPlan(last_chunks=(Row(0, 0, 3, 1),)), "wrong list"),
        (StepPlan(last_chunks=(WHOLE,)), "unknown slot"),
        (StepPlan(generation=(Row(0, 0, 4, 1),)), "a gap"),
        (StepPlan(generation=(Row(0, 0, 3, 1, (5,)),)), "too many or too few blocks"),
        (prefill(slot=0), "occupied slot"),
        (prefill(slot=2), "slot out of range"),
        (prefill(block_ids=(2, 8)), "block out of range"),
        (prefill(block_ids=(2, 1)), "another request holds"),
        (prefill(Row(1, 1, 2, 1)), "never written"),
        (replace(prefill(), token_masks=((0, b""),)), "mask with no sampled row"),
    ],
)
def test_a_plan_that_breaks_the_contract_is_rejected(executor, plan, complaint):
    with pytest.raises(BrokenPlanError, match=complaint):
        executor.submit(plan)


@pytest.mark.parametrize(("prompt", "right"), [((1, 2, 6), True), ((4, 5, 6), False)])
def test_a_borrowed_block_gives_the_right_token_only_if_it_holds_the_prefix(
    executor, prompt, right
):
    plan = prefill(Row(1, 1, 2, 1), token_ids=prompt, block_ids=(0, 3))
    assert (executor.submit(plan).result().token_ids == [oracle(prompt, PARAMS).token_ids]) == right

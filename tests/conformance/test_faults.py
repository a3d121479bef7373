"""Each planted fault is caught by the check that it names, and the same parts pass without it."""

from importlib import import_module
from pathlib import Path

import pytest

from ferrule.conformance import Status, check_names, run_conformance
from tests.conformance import broken_attention, broken_engines, broken_ops
from tests.conformance.faults import FAULTS, NAME, SoundBackend, WholeExecutor, plugins_with

for path in sorted(Path(__file__).parent.glob("broken_*.py")):
    import_module(f"tests.conformance.{path.stem}")

pytestmark = pytest.mark.slow

_NEED_MORE = {"packaging", "collectives", "checkpoint"}  # an installed plugin, ranks or a model
TIERS = [
    tier
    for tier in dict.fromkeys(name.partition(".")[0] for name in check_names())
    if tier not in _NEED_MORE
]


def run(part, only, profile="small"):
    return run_conformance(NAME, plugins=plugins_with(part), profile=profile, only=only)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.extended] * fault.extended)
        for name, fault in FAULTS.items()
    ],
)
def test_the_named_check_catches_the_fault(name):
    fault = FAULTS[name]
    (result,) = run(fault.part, fault.caught_by, fault.profile).results
    assert result.status is Status.FAILED, result.explain()
    assert result.failure.traceback is None, result.explain()


@pytest.mark.extended
@pytest.mark.parametrize("name", [name for name in FAULTS if FAULTS[name].profile == "small"])
def test_no_earlier_check_fails_for_the_fault(name):
    """Checks that the named check fails first, since vendors fix the first failure.

    Faults that need the full profile are left out, since each would take a run of it.
    """
    fault, names = FAULTS[name], check_names(TIERS)
    report = run(fault.part, names[: names.index(fault.caught_by) + 1], fault.profile)
    assert [result.name for result in report.failures] == [fault.caught_by]


@pytest.mark.parametrize("part", [SoundBackend, broken_engines.WorkspaceCapturer])
def test_without_a_fault_the_same_parts_pass(part):
    report = run(part, TIERS)
    assert report.passed, report.summary()
    assert report["graphs.outputs-last"].status is Status.PASSED
    has_own_memory = part is not SoundBackend
    assert (report["graphs.memory-budget"].status is Status.PASSED) == has_own_memory


def test_a_backend_with_its_own_executor_is_checked_through_the_engine():
    report = run(WholeExecutor, TIERS)
    assert report.passed, report.summary()
    assert report["ops.linear"].status is Status.NOT_APPLICABLE
    assert report["graphs.padding"].status is Status.NOT_CLAIMED
    assert report["engine.llama.preemption"].status is Status.PASSED


def test_a_row_for_an_unfinished_prompt_is_caught():
    plugins = plugins_with(broken_engines.UnfinishedPromptsArePooled)
    (failed,) = run_conformance(NAME, plugins=plugins, only="pooling.*.chunks").failures
    assert failed.failure.expected.startswith("rows for the requests")


def test_a_failure_names_the_rule_the_smallest_case_both_values_and_a_cause():
    (failed,) = run(broken_ops.EpsilonOutsideTheRoot, "ops.rms-norm").failures
    assert failed.failure.case == "dtype float32; 3 x 38; runs of 38"
    assert failed.failure.expected.startswith("result 0[2, 0] = ")
    assert failed.failure.actual.endswith("values are off")
    assert "epsilon" in failed.failure.likely_cause
    assert failed.rule in failed.explain()


def test_a_layout_that_ties_blocks_to_their_place_is_prefilled_and_passes():
    report = run(broken_attention.TagsKeysWithPositions, "attention.far-context")
    assert report["attention.far-context"].status is Status.PASSED, report.summary()


@pytest.mark.extended
def test_memory_that_grows_up_to_a_bound_is_no_leak():
    result = run(broken_engines.KeepsRecentPlans, "memory.host-leak", "full")["memory.host-leak"]
    assert result.status is Status.PASSED, result.explain()
    assert int(result.detail.split()[2]) > 500  # it waited for the growth to end

"""Each broken backend is caught, and the first check that fails is the one meant for it."""

import pytest

from ferrule.backends.sdk import Graph, GraphCapturer
from ferrule.conformance import Status, Suite, check_names, run_conformance
from tests.conformance import broken_engines, broken_ops, broken_precision  # noqa: F401
from tests.conformance.faults import FAULTS, NAME, SoundBackend, WholeExecutor, plugins_with

pytestmark = pytest.mark.slow

TIERS = ["ops", "attention", "graphs", "memory", "sampling", "engine", "pooling", "precision"]


def first_failure(part):
    with Suite(NAME, plugins=plugins_with(part), profile="small") as suite:
        # The first two tiers run no graph.
        tiers = TIERS[2:] if issubclass(part, Graph | GraphCapturer) else TIERS
        results = map(suite.run_check, check_names(tiers))
        return next((result for result in results if result.status is Status.FAILED), None)


@pytest.mark.parametrize("name", FAULTS)
def test_the_first_failure_is_the_check_meant_for_the_fault(name):
    failed = first_failure(FAULTS[name].part)
    assert failed is not None
    assert failed.name == FAULTS[name].caught_by, failed.explain()
    assert failed.failure.traceback is None, failed.explain()


@pytest.mark.parametrize("part", [SoundBackend, broken_engines.HungryCapturer])
def test_without_a_fault_the_same_parts_pass(part):
    report = run_conformance(NAME, plugins=plugins_with(part), profile="small", only=TIERS)
    assert report.passed, report.summary()
    assert report["graphs.outputs-last"].status is Status.PASSED
    has_own_memory = part is not SoundBackend
    assert (report["graphs.memory-budget"].status is Status.PASSED) == has_own_memory


def test_a_backend_with_its_own_executor_is_judged_through_the_engine():
    report = run_conformance(NAME, plugins=plugins_with(WholeExecutor), profile="small", only=TIERS)
    assert report.passed, report.summary()
    assert report["ops.linear"].status is Status.NOT_APPLICABLE
    assert report["graphs.padding"].status is Status.NOT_CLAIMED
    assert report["engine.llama.preemption"].status is Status.PASSED


def test_a_row_for_an_unfinished_prompt_is_caught():
    plugins = plugins_with(broken_engines.UnfinishedPromptsArePooled)
    (failed,) = run_conformance(NAME, plugins=plugins, only="pooling.*.chunks").failures
    assert failed.failure.expected.startswith("rows for the requests")


def test_a_failure_names_the_rule_the_smallest_case_both_values_and_a_cause():
    failed = first_failure(broken_ops.EpsilonOutsideTheRoot)
    assert failed.failure.case == "dtype float32; 3 x 38; runs of 38"
    assert failed.failure.expected.startswith("result 0[2, 0] = ")
    assert failed.failure.actual.endswith("values are off")
    assert "epsilon" in failed.failure.likely_cause
    assert failed.rule in failed.explain()

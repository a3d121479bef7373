"""The suite passes on a backend that can run nothing outside a graph, not even one op."""

import pytest

from ferrule.conformance import Status, run_conformance
from tests.conformance.faults import NAME, plugins_with
from tests.conformance.test_faults import TIERS
from tests.support.strict_backend import StrictBackend

OWN_CHECKS = [
    f"graphs.{name}" for name in ("no-eager-ops", "stable-shapes", "fingerprints", "cache")
]
WITH_STATE = ["ops.put-sparse-rows", "ops.penalties", "ops.short-conv", "graphs.memory-budget"]


@pytest.mark.parametrize(
    "only",
    [[*OWN_CHECKS, *WITH_STATE], pytest.param(TIERS, marks=pytest.mark.extended)],
    ids=["its own checks", "every tier"],
)
def test_the_suite_passes(only):
    report = run_conformance(NAME, plugins=plugins_with(StrictBackend), profile="small", only=only)
    assert report.passed, report.summary()
    assert {report[name].status for name in OWN_CHECKS + WITH_STATE} == {Status.PASSED}

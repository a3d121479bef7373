"""The conformance checks of collectives catch a faulty backend."""

import pytest

from ferrule.backends.sdk import Plugins
from ferrule.conformance import Status, run_conformance
from tests.conformance.faults import NAME, SoundBackend, WholeExecutor, plugins_with
from tests.distributed import faulty_collectives, sized_collectives


@pytest.mark.slow
def test_each_check_catches_its_fault():
    plugins = Plugins.discover()
    plugins.add("faulty", faulty_collectives)
    report = run_conformance("faulty", plugins=plugins, only="collectives", profile="small")
    reduce, in_place, gather, model = (result.failure for result in report.results)
    assert "works in place" in reduce.likely_cause
    assert in_place.expected.startswith("as in rank 0, the result")
    assert gather.expected.startswith("the result[0, 0] = ")
    assert model.traceback is None


@pytest.mark.extended
def test_faults_at_some_sizes_only_are_caught():
    plugins = Plugins.discover()
    plugins.add("sized", sized_collectives)
    report = run_conformance("sized", plugins=plugins, only="collectives", profile="small")
    assert [result.failure.case for result in report.failures] == [
        "dtype float32; 131 x 2050",
        "dtype bfloat16; 5 x 4104",
    ]


@pytest.mark.parametrize(
    ("part", "status"), [(WholeExecutor, Status.NOT_CLAIMED), (SoundBackend, Status.NOT_RUN)]
)
def test_a_backend_that_no_rank_can_run_does_not_pass(part, status):
    report = run_conformance(NAME, plugins=plugins_with(part), only="collectives")
    assert [result.status for result in report.results] == [status] * 4

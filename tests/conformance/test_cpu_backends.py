"""The cpu and portable backends and the flex plugin pass the suite."""

import pytest

from ferrule.conformance.testing import conformance_tests
from tests.conformance.backend_runs import assert_conforms

pytestmark = pytest.mark.slow

FLEX = "--device cpu --attention-backend flex --profile small"

TestAsAPluginWould = conformance_tests("portable", only=["ops.add", "graphs.replay"])


def test_cpu_passes_the_full_profile():
    assert_conforms("cpu", "--device cpu")


def test_portable_passes():
    assert_conforms("portable", "--device portable --profile small")


@pytest.mark.extended
def test_flex_passes():
    assert_conforms("flex", FLEX)

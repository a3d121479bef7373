"""The JAX plugin passes the suite."""

import pytest

from tests.conformance.backend_runs import assert_conforms

pytestmark = pytest.mark.slow

JAX = "--device jax --profile small"


def test_it_passes():
    assert_conforms("jax", JAX, without="precision")


@pytest.mark.extended
def test_it_passes_on_rescaled_models():
    assert_conforms("jax", JAX, only="precision")

"""The JAX plugin passes the suite."""

import pytest

from tests.conformance.backend_runs import assert_conforms

pytestmark = pytest.mark.slow

JAX = "--device jax --profile small"


def test_it_passes(monkeypatch):
    # Nearly all of the run is compilation, which XLA's older CPU emitters do in half the time.
    flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    monkeypatch.setenv("XLA_FLAGS", flags)
    assert_conforms("jax", JAX)


@pytest.mark.extended
def test_it_passes_with_the_default_emitters():
    assert_conforms("jax", JAX)

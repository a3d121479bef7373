"""The MLX plugin passes the suite."""

from importlib.util import find_spec

import pytest

from tests.conformance.backend_runs import assert_conforms

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("mlx"), reason="MLX has no wheel for this platform"),
]

MLX = "--device mlx --profile small"


def test_it_passes_with_no_compiler(monkeypatch):
    # g++ would take nine tenths of the run. tests/plugins/test_mlx.py runs compiled graphs.
    monkeypatch.setenv("PATH", "/nonexistent")
    assert_conforms("mlx", MLX)


@pytest.mark.extended
def test_it_passes_with_fused_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("MLX_CPU_CACHE_DIR", str(tmp_path))
    assert_conforms("mlx", MLX)
    assert list(tmp_path.glob("*.so"))

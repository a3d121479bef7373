"""The CUDA backend passes the suite, with its kernels in Triton's interpreter."""

import pytest

from tests.conformance.backend_runs import assert_conforms

pytestmark = pytest.mark.slow

CUDA = "--device cuda-emulated --backend-option self_check=true"
SMALL = f"{CUDA} --profile small --dtype bfloat16"


def test_it_passes_in_bfloat16():
    assert_conforms("cuda-emulated", SMALL, without="precision")


@pytest.mark.extended
@pytest.mark.parametrize(
    ("flags", "only"),
    [
        (SMALL, "precision"),
        (f"{CUDA} --profile small --dtype float32", ["ops", "attention"]),
        # The small profile has no MoE model, and captures graphs only for its main engine.
        (f"{CUDA} --dtype bfloat16", ["engine.qwen3-moe.chunking", "engine.qwen3-moe.abort"]),
    ],
    ids=["precision", "float32", "moe"],
)
def test_it_passes_the_slower_checks(flags, only):
    assert_conforms("cuda-emulated", flags, only=only)

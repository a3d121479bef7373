"""The built-in backends and the plugins pass, and the docs say what each of them claims."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ferrule.conformance import Status, run_conformance
from ferrule.conformance.testing import conformance_tests

pytestmark = pytest.mark.slow

TestAsAPluginWould = conformance_tests("portable", only=["ops.add", "graphs.replay"])

DOCS = Path(__file__).parents[2] / "docs/conformance.md"
RUNS = {
    "cpu": "--device cpu",
    "portable": "--device portable --profile small",
    "cuda-emulated": "--device cuda-emulated --profile small --dtype bfloat16 "
    "--backend-option self_check=true",
    "jax": "--device jax --profile small",
    "flex": "--device cpu --attention-backend flex --profile small",
}
WORDS = {"passed": "yes", "not claimed": "no", "not applicable": "n/a"}


def documented(column):
    """By check: the cell of the capability table."""
    table = DOCS.read_text().partition("## What the backends claim")[2].partition("\n## ")[0]
    lines = [line for line in table.splitlines() if line.startswith("|")]
    header, _, *rows = ([cell.strip(" `¹") for cell in line.split("|")] for line in lines)
    return {row[header.index("Check")]: row[header.index(column)] for row in rows}


@pytest.mark.parametrize("name", RUNS)
def test_the_command_passes_and_the_docs_hold_its_claims(name, tmp_path):
    report = tmp_path / "report.json"
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    del environment["TRITON_INTERPRET"]  # as a user starts it
    command = [sys.executable, "-m", "ferrule", "conformance", *RUNS[name].split()]
    done = subprocess.run(
        [*command, "--report", report], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    status = {each["name"]: each["status"] for each in json.loads(report.read_text())["results"]}
    assert status["engine.qwen3.chunking"] == "passed"
    for check, cell in documented(name).items():
        if status[check] != "not run":
            assert cell == WORDS[status[check]], check


@pytest.mark.parametrize(
    ("dtype", "profile", "only"),
    [
        ("float32", "small", ["ops", "attention"]),
        # The small profile has no mixture, and captures graphs for its main engine alone.
        ("bfloat16", "full", ["engine.qwen3-moe.chunking", "engine.qwen3-moe.abort"]),
    ],
)
def test_what_the_small_run_of_cuda_leaves_out(dtype, profile, only):
    report = run_conformance("cuda-emulated", dtype=dtype, profile=profile, only=only)
    assert report.passed, report.summary()
    assert (report.results[0].status, report.run["dtype"]) == (Status.PASSED, dtype)

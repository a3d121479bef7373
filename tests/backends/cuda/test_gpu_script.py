"""Tests `ci/gpu.sh` by running its steps on the emulated GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from ci.gpu.offline_install import PYPROJECT, install_missing
from ci.gpu.run import BY_NAME_ONLY, PARTS, StepRunner, main

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[3] / "ci/gpu.sh"


def read_steps(results):
    records = map(json.loads, (results / "results.jsonl").read_text().splitlines())
    return {record["step"]: record for record in records}


def test_a_dry_run_records_each_step(tmp_path):
    """Checks a dry run with `httpx` hidden, since the GPU machine lacks it."""
    (tmp_path / "httpx.py").write_text("raise ModuleNotFoundError('httpx')")
    environment = os.environ | {"PYTHON": sys.executable, "PYTHONPATH": str(tmp_path)}
    command = [SCRIPT, "--dry-run", "--only=tests", "--only=conformance", "--only=fault", "results"]
    code = subprocess.call(command, cwd=tmp_path, env=environment)
    steps = read_steps(tmp_path / "results")
    assert (code, {step["outcome"] for step in steps.values()}) == (0, {"passed"})
    assert [each["figure"] for each in steps["fault"]["figures"]] == ["raised", "closed"]
    assert {step["version"] for step in steps.values()} == {1}
    assert "the device has faulted" in (tmp_path / "results/log.txt").read_text()


FIGURES = {
    "machine": 4,
    "self-check": 3,
    "reference": 4,
    "throughput": 9,
    "tune": 13,
    "attention": 4,
    "sanitizer": 1,
    "nccl": 1,
    **dict.fromkeys(["decode-8b", "decode-8b-int4", "decode-8b-fp8", "decode-1b"], 11),
    **dict.fromkeys(["decode-1b-pdl", "experts", "int8", "decode-hybrid"], 11),
    "start-up": 2,
    "quantized-reference": 6,
    "family-reference": 10,
    "family-sanitizer": 1,
    "self-check-int4": 3,
    "self-check-fp8": 3,
    "throughput-transformers": 1,
    "op-times": 2,
}
"""The number of figures that each step reports."""


@pytest.mark.extended
def test_each_step_gives_its_figures(tmp_path):
    """Runs the steps in one process, since each would spend longer importing than working."""
    listed = {name for part in PARTS.values() for name in part}
    assert listed - set(FIGURES) == {"tests", "conformance", "fault"}
    command = [sys.executable, "-m", "ci.gpu.steps", "dry", tmp_path, *FIGURES]
    _, *outputs = re.split(r"(?m)^step ", subprocess.check_output(command, text=True))
    counts = {output.partition("\n")[0]: output.count('{"figure"') for output in outputs}
    assert counts == FIGURES


def test_the_docs_list_each_step_in_order():
    docs = (SCRIPT.parents[1] / "docs/cuda.md").read_text()
    table = docs.partition("| Part | Step |")[2].partition("\n\n")[0].splitlines()[2:]
    listed = [name for row in table for name in re.findall("`(.*?)`", row.split("|")[2])]
    assert listed == [*(name for part in PARTS.values() for name in part), *BY_NAME_ONLY]


def test_only_missing_wheels_are_installed(tmp_path):
    for name in ("Not_Here", "pytest"):
        with ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            files = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0", "RECORD": ""}
            for file, text in (files | {"WHEEL": "Wheel-Version: 1.0"}).items():
                wheel.writestr(f"{name}-1.0.dist-info/{file}", text)
    install_missing(tmp_path, tmp_path / "site")
    assert [path.name for path in tmp_path.glob("site/*.py")] == ["Not_Here.py"]


def run_programs(programs, results, monkeypatch, *flags):
    """Runs Python programs as steps. Each gets the lock's descriptor as its argument."""
    monkeypatch.setattr(
        StepRunner,
        "command",
        lambda _, name, lock: [sys.executable, "-c", programs[name], f"{lock}"],
    )
    only = [f"--only={name}" for name in programs]
    monkeypatch.setattr(sys, "argv", ["gpu.sh", *only, *flags, str(results)])
    code = main()
    return code, {name: step["outcome"] for name, step in read_steps(results).items()}


def test_a_step_that_fails_or_hangs_is_recorded_and_stops_no_other(tmp_path, monkeypatch):
    hang = "import threading; threading.Event().wait()"
    programs = {"machine": "raise SystemExit('no GPU')", "nccl": hang, "attention": "pass"}
    outcomes = {"machine": "failed", "nccl": "timed out", "attention": "passed"}
    assert run_programs(programs, tmp_path, monkeypatch, "--seconds=3") == (1, outcomes)
    log = (tmp_path / "log.txt").read_text()
    assert "no GPU" in log
    assert "in wait" in log


def test_steps_start_together_and_measure_one_at_a_time(tmp_path, monkeypatch):
    program = f"""
import pathlib, sys, time
from ci.gpu.context import StepContext
log = pathlib.Path({str(tmp_path / "order")!r})
def note(word):
    with log.open("a") as file:
        print(word, file=file)
    time.sleep(0.2)
note("started")
with StepContext(True, log.parent, int(sys.argv[1])).alone():
    note("began")
    note("ended")
"""
    run_programs(dict.fromkeys(["machine", "attention"], program), tmp_path, monkeypatch)
    assert (tmp_path / "order").read_text().split() == ["started"] * 2 + ["began", "ended"] * 2


def test_a_missing_dependency_stops_the_run_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(PYPROJECT["project"], "dependencies", ["numpy>=2", "Not.Here>=1"])
    with pytest.raises(SystemExit, match=r"lacks not-here, .* --prepare"):
        install_missing(tmp_path, tmp_path)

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
from ci.gpu.run import PARTS, schedule

pytestmark = pytest.mark.slow

SCRIPT = Path(__file__).parents[3] / "ci/gpu.sh"


def run_script(folder, *arguments, **environment):
    environment = os.environ | environment | {"PYTHON": sys.executable}
    code = subprocess.call([SCRIPT, *arguments, "results"], cwd=folder, env=environment)
    records = map(json.loads, (folder / "results/results.jsonl").read_text().splitlines())
    return code, {record["step"]: record for record in records}


def test_a_dry_run_records_each_step(tmp_path):
    code, steps = run_script(
        tmp_path, "--dry-run", "--only=tests", "--only=conformance", "--only=fault"
    )
    assert (code, {step["outcome"] for step in steps.values()}) == (0, {"passed"})
    assert [each["figure"] for each in steps["fault"]["figures"]] == ["raised", "closed"]
    assert {step["version"] for step in steps.values()} == {1}
    assert "the device has faulted" in (tmp_path / "results/log.txt").read_text()


def test_every_other_step_gives_its_figures(tmp_path):
    """Runs the steps in one process, since each would spend longer importing than working."""
    names = [name for part in PARTS.values() for name in part] + ["throughput-transformers"]
    names = [name for name in names if name not in ("tests", "conformance", "fault")]
    command = [sys.executable, "-m", "ci.gpu.steps", "dry", tmp_path, *names]
    _, *outputs = re.split(r"(?m)^step ", subprocess.check_output(command, text=True))
    counts = {output.partition("\n")[0]: output.count('{"figure"') for output in outputs}
    assert counts == dict.fromkeys(names, 8) | {
        "machine": 4,
        "self-check": 3,
        "reference": 4,
        "throughput": 4,
        "tune": 2,
        "attention": 3,
        "sampling": 4,
        "sanitizer": 1,
        "nccl": 1,
        "start-up": 2,
        "throughput-transformers": 1,
    }


@pytest.mark.parametrize("part", PARTS)
def test_each_part_ends_within_eight_minutes(part):
    assert max(end for _, end in schedule([part], [])) <= 470


def test_only_missing_wheels_are_installed(tmp_path):
    for name in ("Not_Here", "pytest"):
        with ZipFile(tmp_path / f"{name}-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr(f"{name}.py", "")
            files = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0", "RECORD": ""}
            for file, text in (files | {"WHEEL": "Wheel-Version: 1.0"}).items():
                wheel.writestr(f"{name}-1.0.dist-info/{file}", text)
    install_missing(tmp_path, tmp_path / "site")
    assert [path.name for path in tmp_path.glob("site/*.py")] == ["Not_Here.py"]


def test_a_failure_is_recorded_and_the_next_step_runs(tmp_path):
    only = "--only=machine", "--only=attention"
    code, steps = run_script(tmp_path, *only, CUDA_VISIBLE_DEVICES="")
    assert (code, [step["outcome"] for step in steps.values()]) == (1, ["failed", "failed"])
    assert "device 'cuda' cannot be used here" in (tmp_path / "results/log.txt").read_text()


def test_a_missing_dependency_stops_the_run_at_once(tmp_path, monkeypatch):
    monkeypatch.setitem(PYPROJECT["project"], "dependencies", ["numpy>=2", "Not.Here>=1"])
    with pytest.raises(SystemExit, match=r"lacks not-here, .* --prepare"):
        install_missing(tmp_path, tmp_path)

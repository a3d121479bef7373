"""Follows docs/porting.md: its edits apply, and its commands end as it says."""

import json
import re
import shlex
from pathlib import Path

import pytest

from ferrule.core.plugins import Plugins
from ferrule.new_backend import write_backend
from tests.plugins.installing import pip_install, run_ferrule

DOCS = Path(__file__).parents[2] / "docs"


def apply_diff(site, diff):
    header, _, hunks = diff.partition("\n")
    path = site / header.removeprefix("--- src/")
    source = path.read_text()
    for hunk in hunks.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != skip) for skip in "+-")
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source)


def words_of(text):
    """Returns the text without numbers, whose last digits depend on the processor."""
    return " ".join(re.sub(r"[\d.]+", "", text).split())


@pytest.mark.slow
@pytest.mark.extended
def test_the_guide_leads_through_a_failure_to_a_passing_report(tmp_path):
    site = pip_install(tmp_path / "site", write_backend("acme", tmp_path / "acme", Plugins()))
    (site / "torch_acme.py").touch()
    runs = []
    for language, code in re.findall(
        r"```(\w+)\n(.*?)```", (DOCS / "porting.md").read_text(), re.S
    ):
        if language == "python":
            (site / code.partition("\n")[0].removeprefix("# src/")).write_text(code)
        elif language == "diff":
            apply_diff(site, code)
        elif language == "text":
            assert words_of(code) in words_of(runs[-1].stdout), runs[-1].stdout
        elif code.startswith("ferrule conformance"):
            arguments = [*shlex.split(code)[1:], "--backend-option", "torch_device=cpu"]
            runs.append(run_ferrule(site, *arguments, cwd=tmp_path))
    assert [run.returncode for run in runs] == [1, 0], runs[-1].stdout + runs[-1].stderr
    results = json.loads((tmp_path / "acme.json").read_text())["results"]
    assert "on acme" in next(each["detail"] for each in results if each["name"] == "ops.rms-norm")

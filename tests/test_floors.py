"""Tests that each dependency has a lower bound, which keeps out the releases known to fail."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
VERSIONS = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


def test_every_dependency_has_a_floor_for_the_script_to_pin():
    for name, versions in VERSIONS.items():
        assert ">=" in {each.operator for each in versions}, name


@pytest.mark.parametrize(
    ("name", "versions"),
    [
        # A byte-level tokenizer that is labelled LlamaTokenizerFast loses its spaces.
        ("transformers", ["5.3.0", "5.13.0", "5.21.1"]),
        # With click 8.5, --help fails.
        ("typer", ["0.15.0", "0.25.1"]),
    ],
)
def test_releases_that_do_not_work_are_not_allowed(name, versions):
    assert list(VERSIONS[name].filter(versions)) == []

"""Tests that each dependency has a lower bound, which keeps out the releases known to fail."""

import tomllib
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
VERSIONS = {each.name: each.specifier for each in map(Requirement, PROJECT["dependencies"])}


def test_every_dependency_has_a_floor_for_the_script_to_pin():
    for name, versions in VERSIONS.items():
        assert ">=" in {each.operator for each in versions}, name


def test_transformers_releases_that_lose_a_tokenizers_spaces_are_not_allowed():
    assert list(VERSIONS["transformers"].filter(["5.3.0", "5.13.0", "5.21.1"])) == []

"""Fixtures for the checkpoint tests."""

import shutil

import pytest


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """A copy of the tiny model that a test may change."""
    return shutil.copytree(tiny_llama, tmp_path / "model")

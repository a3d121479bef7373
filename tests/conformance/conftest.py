"""Fixtures for the tests that run the conformance suite in process."""

import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def _quick_collections():
    """Freezes existing objects, so that the suite's `gc.collect` calls skip transformers."""
    gc.freeze()
    yield
    gc.unfreeze()

"""Tests that pausing the garbage collector puts it back as it was."""

import gc
from contextlib import suppress

import pytest

from ferrule.core.gc_control import gc_paused, gc_paused_for_start_up


@pytest.mark.parametrize("enabled", [True, False])
def test_a_pause_puts_the_collector_back_as_it_was_even_after_an_error(request, enabled):
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    with suppress(KeyError), gc_paused():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() == enabled


@pytest.fixture
def nothing_frozen():
    gc.unfreeze()
    yield
    gc.unfreeze()


def test_what_start_up_made_skips_the_young_collections(nothing_frozen):
    with gc_paused_for_start_up():
        made = []
    assert any(each is made for each in gc.get_objects(generation=2))


def test_start_up_leaves_frozen_what_the_caller_froze(nothing_frozen):
    frozen = []
    gc.freeze()
    with gc_paused_for_start_up():
        pass
    assert not any(each is frozen for each in gc.get_objects())

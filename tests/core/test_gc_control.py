"""Tests that pausing the garbage collector puts it back as it was."""

import gc
import sys
import weakref
from contextlib import suppress

import pytest

import ferrule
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


@pytest.fixture
def import_a_module(monkeypatch):
    return lambda: monkeypatch.setitem(sys.modules, "a_new_module", sys)


def test_what_start_up_made_skips_the_young_collections(nothing_frozen, import_a_module):
    with gc_paused_for_start_up():
        import_a_module()
        made = []
    assert any(each is made for each in gc.get_objects(generation=2))


def test_start_up_leaves_frozen_what_the_caller_froze(nothing_frozen, import_a_module):
    frozen = []
    gc.freeze()
    with gc_paused_for_start_up():
        import_a_module()
    assert not any(each is frozen for each in gc.get_objects())


def test_looking_up_a_public_name_again_leaves_the_callers_garbage_young(nothing_frozen):
    class Cycle:
        pass

    first = ferrule.SamplingParams
    gc.collect()
    cycle = Cycle()
    cycle.itself, reference = cycle, weakref.ref(cycle)
    del cycle
    assert ferrule.SamplingParams is first
    gc.collect(generation=0)
    assert reference() is None

import gc
from contextlib import suppress

import pytest

from ferrule.core.gc_control import gc_paused


def many_objects():
    return [[] for _ in range(100_000)]


def is_old(thing):
    return any(each is thing for each in gc.get_objects(generation=2))


@pytest.fixture
def nothing_frozen():
    gc.unfreeze()
    gc.collect()
    yield
    gc.unfreeze()
    gc.enable()


pytestmark = pytest.mark.usefixtures("nothing_frozen")


def test_what_a_long_pause_made_skips_the_young_collections():
    with gc_paused():
        made = many_objects()
    assert is_old(made[-1])
    assert gc.isenabled()
    assert gc.get_freeze_count() < 1000


def test_what_python_froze_by_itself_is_no_reason_to_stop(monkeypatch):
    monkeypatch.setattr(gc, "get_freeze_count", lambda: 375)  # as 3.12 starts
    with gc_paused():
        made = many_objects()
    assert is_old(made[-1])


def test_a_short_pause_leaves_garbage_young():
    with gc_paused():
        made = []
    assert not is_old(made)


def test_so_does_one_that_fails():
    with suppress(KeyError), gc_paused():
        made = many_objects()
        raise KeyError
    assert gc.isenabled()
    assert not is_old(made[-1])


def test_what_the_caller_froze_stays_frozen():
    frozen = []
    gc.freeze()
    with gc_paused():
        made = many_objects()
    visible = set(map(id, gc.get_objects()))
    assert id(frozen) not in visible
    assert id(made) in visible


def test_a_collector_that_was_off_is_left_alone():
    gc.disable()
    with gc_paused():
        made = many_objects()
    assert not gc.isenabled()
    assert not is_old(made[-1])

"""Tests that pausing the garbage collector puts it back as it was."""

import gc
from contextlib import suppress

import pytest

from ferrule.core.gc_control import gc_paused


@pytest.mark.parametrize("enabled", [True, False])
def test_a_pause_puts_the_collector_back_as_it_was_even_after_an_error(request, enabled):
    request.addfinalizer(gc.enable)
    (gc.enable if enabled else gc.disable)()
    with suppress(KeyError), gc_paused():
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled() == enabled

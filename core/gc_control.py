"""Keeps Python's garbage collector off the engine's critical paths."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000
_FROZEN_BY_PYTHON = 1000
"""3.12 keeps a few hundred immortal objects frozen. A `gc.freeze()` takes several thousand."""


def freeze_gc_heap() -> None:
    """For a process that is Ferrule's own, once it has started.

    A full collection over the runtime's objects would stall a step. And a large step's records,
    which die with it, would be promoted by collections in its midst and bring the full ones on.
    """
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@contextmanager
def gc_paused() -> Iterator[None]:
    """For imports and loading, which make many objects and little garbage."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
        if was_running:
            _skip_young_collections()
    finally:
        if was_running:
            gc.enable()


def _skip_young_collections() -> None:
    """Each would walk all that the pause made, and cost much of what it saved.

    Thawing puts objects in the oldest generation. It would thaw what the caller has frozen too.
    """
    if gc.get_count()[0] <= _OBJECTS_BETWEEN_COLLECTIONS:
        return
    if gc.get_freeze_count() < _FROZEN_BY_PYTHON:
        gc.freeze()
        gc.unfreeze()

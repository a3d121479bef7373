"""Keeps Python's garbage collector off the engine's critical paths."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def freeze_gc_heap() -> None:
    """Hides all existing objects from the garbage collector, and makes collections rarer.

    Call it once start-up is over, and only in a process that is Ferrule's own. A full collection
    over the runtime's objects would stall a step, and collections in the middle of a large step
    would promote its short-lived records and so bring full ones on.
    """
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turns the garbage collector off inside the block, and then puts it back as it was."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def gc_paused_for_start_up() -> Iterator[None]:
    """Pauses the garbage collector, and after imports moves all objects to its oldest generation.

    Imports make many objects that last. Walking them in the younger generations would add 0.2 s
    to the first token. The caller's garbage moves too, so doing it at every call would leak.
    """
    was_enabled, num_modules = gc.isenabled(), len(sys.modules)
    with gc_paused():
        yield
        # Unfreezing would also thaw what someone else has frozen.
        if was_enabled and len(sys.modules) > num_modules and not gc.get_freeze_count():
            gc.freeze()
            gc.unfreeze()

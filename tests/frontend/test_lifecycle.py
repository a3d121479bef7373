import pytest

from ferrule.frontend.lifecycle import Event, Lifecycle, State

# "!" is a bug in the caller, and "-" an event that comes too late and is dropped.
TABLE = """
           VALIDATE   TOKENIZE   QUEUE   OUTPUT     COMPLETE   FAIL    ABORT
RECEIVED   VALIDATED  !          !       !          !          FAILED  ABORTED
VALIDATED  !          TOKENIZED  !       !          !          FAILED  ABORTED
TOKENIZED  !          !          QUEUED  !          !          FAILED  ABORTED
QUEUED     !          !          !       STREAMING  !          FAILED  ABORTED
STREAMING  !          !          !       STREAMING  COMPLETED  FAILED  ABORTED
COMPLETED  -          -          -       -          -          -       -
FAILED     -          -          -       -          -          -       -
ABORTED    -          -          -       -          -          -       -
"""


def outcome(state, event):
    lifecycle = Lifecycle()
    lifecycle.state = state
    try:
        if lifecycle.advance(event):
            return lifecycle.state.name
        mark = "-"
    except RuntimeError:
        mark = "!"
    assert lifecycle.state is state
    return mark


@pytest.mark.parametrize("state", State)
def test_every_event_in_every_state(state):
    events, *rows = (line.split() for line in TABLE.strip().splitlines())
    (expected,) = (dict(zip(events, row[1:], strict=True)) for row in rows if row[0] == state.name)
    assert {event.name: outcome(state, event) for event in Event} == expected

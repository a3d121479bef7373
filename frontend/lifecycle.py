"""The states of a client's request. It passes through them in order and ends exactly once."""

from enum import Enum, auto


class State(Enum):
    RECEIVED = auto()
    VALIDATED = auto()
    TOKENIZED = auto()
    QUEUED = auto()
    STREAMING = auto()
    COMPLETED = auto()
    FAILED = auto()
    ABORTED = auto()


class Event(Enum):
    VALIDATE = auto()
    TOKENIZE = auto()
    QUEUE = auto()
    OUTPUT = auto()
    COMPLETE = auto()
    FAIL = auto()
    ABORT = auto()


_ENDS = frozenset({State.COMPLETED, State.FAILED, State.ABORTED})
_NEXT = {
    (State.RECEIVED, Event.VALIDATE): State.VALIDATED,
    (State.VALIDATED, Event.TOKENIZE): State.TOKENIZED,
    (State.TOKENIZED, Event.QUEUE): State.QUEUED,
    (State.QUEUED, Event.OUTPUT): State.STREAMING,
    (State.STREAMING, Event.OUTPUT): State.STREAMING,
    (State.STREAMING, Event.COMPLETE): State.COMPLETED,
    **{(state, Event.FAIL): State.FAILED for state in State if state not in _ENDS},
    **{(state, Event.ABORT): State.ABORTED for state in State if state not in _ENDS},
}


class Lifecycle:
    def __init__(self) -> None:
        self.state = State.RECEIVED

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDS

    def advance(self, event: Event) -> bool:
        """False once the request has ended: the engine and the client race, so events come late."""
        if self.has_ended:
            return False
        if (self.state, event) not in _NEXT:
            raise RuntimeError(f"a request cannot {event.name} when it is {self.state.name}")
        self.state = _NEXT[self.state, event]
        return True

"""The messages between the frontend and an engine process.

Start-up goes `DeviceFound`, `Start`, `GrammarSetup`, `Started`. The engine may send `Failed` at
any point.
"""

from dataclasses import replace
from typing import Any, Literal

from ferrule.core.config import EngineConfig
from ferrule.core.engine import EngineStats
from ferrule.core.grammar import Grammar
from ferrule.core.request import Request, RequestLimits, RequestUpdate
from ferrule.core.sampling import SamplingParams
from ferrule.distributed.codec import Message

Action = Literal["stats", "reset_prefix_cache"]


class Start(Message):
    """Tells the engine to load the model."""

    config: EngineConfig
    replica: int


class GrammarSetup(Message):
    """The arguments of the engine's grammar compiler."""

    vocabulary: Any
    """The frontend's `Vocabulary`, which arrives as a dict. None if the model has no tokenizer."""
    cpu_seconds: float


class Submit(Message):
    """Adds the sequences of one client request, which all have the same sampling parameters."""

    requests: list[Request]
    grammar: Grammar | None
    params: SamplingParams | None = None
    """The parameters of a packed message, whose requests hold none."""

    def packed(self) -> "Submit":
        """Returns the form that is sent, so that the parameters are encoded and checked once."""
        bare = [replace(request, params=None) for request in self.requests]
        return Submit(bare, self.grammar, self.requests[0].params)

    def unpacked_requests(self) -> list[Request]:
        return [replace(request, params=self.params) for request in self.requests]


class Abort(Message):
    """Ends requests early. Unknown ids are ignored."""

    request_ids: list[int]


class Call(Message):
    """Runs a utility action between two steps. It gets exactly one `Answer`."""

    call_id: int
    action: Action


class Shutdown(Message):
    """Tells the engine to free its device and exit."""


class DeviceFound(Message):
    """Reports that the requested device exists, so the checkpoint is worth downloading."""


class Started(Message):
    """The engine is ready for requests."""

    limits: RequestLimits
    stats: EngineStats
    cache_tokens: int
    """The number of tokens that the prefix cache can hold."""


class Progress(Message):
    """The output of one step."""

    updates: list[RequestUpdate]
    stats: EngineStats


class Refused(Message):
    """The engine could not add a request."""

    request_id: int
    reason: str
    field: str | None
    """The request's field that is at fault, or None if the fault is the server's."""


class Answer(Message):
    """The reply to a `Call`."""

    call_id: int
    stats: EngineStats


class Failed(Message):
    """The engine cannot go on, and waits to be killed."""

    reason: str


Command = Start | GrammarSetup | Submit | Abort | Call | Shutdown
Report = DeviceFound | Started | Progress | Refused | Answer | Failed

"""The interface through which a protocol renders a generation, whole or as a stream."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from ferrule.frontend.delta import Delta
from ferrule.frontend.request_state import RequestState
from ferrule.server.errors import ApiError
from ferrule.server.generation_request import GenerationRequest
from ferrule.server.json_encoding import Json, ServerEvent


class Reply(ABC):
    """Renders the reply to one request. It does no I/O.

    A stream is `opening`, then any mix of `events` and `keep_alive`, then `ending` or `failure`.
    Each event is encoded before the next is asked for. The usage is in `request_state`.
    """

    repeats_prompt = False
    """Whether a choice's first delta lists its prompt, and so may be slow to render."""
    headers: Mapping[str, str] = {}
    """The protocol's own HTTP headers."""

    def __init__(self, body: GenerationRequest, request_state: RequestState) -> None:
        self.body = body
        self.request_state = request_state

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Json:
        """Renders a reply that is not streamed, from each choice's joined deltas."""

    @abstractmethod
    def opening(self) -> Iterable[ServerEvent]:
        """Starts the stream. After a long wait, this comes before the engine has read anything."""

    @abstractmethod
    def events(self, delta: Delta) -> Iterable[ServerEvent]:
        """Renders a delta, which may have nothing to show."""

    @abstractmethod
    def keep_alive(self) -> Iterable[ServerEvent]:
        """Shows life when the stream has been silent for a while."""

    @abstractmethod
    def ending(self) -> Iterable[ServerEvent]:
        """Ends the stream after the last delta."""

    @abstractmethod
    def failure(self, error: ApiError) -> Iterable[ServerEvent]:
        """Ends the stream with an error that came too late for an HTTP status."""

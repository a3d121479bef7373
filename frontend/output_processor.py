"""Turns an engine's updates into each request's outputs, and ends requests.

A client's request is one or more engine sequences: the samples of a completion, or the inputs of
an embedding. `Dispatcher` and `InprocFrontend` both drive this module, and differ only in how they
reach an engine.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import monotonic
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.core.grammar import Grammar
from ferrule.core.request import Request, RequestUpdate
from ferrule.frontend.options import QueueOptions
from ferrule.frontend.output_queue import OutputQueue, SlowClientError
from ferrule.frontend.tokenizer import TokenizedPrompt

logger = logging.getLogger(__name__)

Outcome = Literal["completed", "failed", "aborted"]
"""How a request ended. Each queued request ends exactly once."""


class SequenceOutput(Protocol):
    """What one engine update adds to a sequence: a `Delta` or a `PoolingOutput`."""

    @property
    def index(self) -> int: ...

    @property
    def finish_reason(self) -> str | None: ...


_O = TypeVar("_O", bound=SequenceOutput, covariant=True)


class ClientRequest(Protocol[_O]):
    """A validated, tokenized request: a `RequestState` or a `PoolingSlice`."""

    received_at: float
    grammar: Grammar | None

    @property
    def num_sequences(self) -> int: ...

    def prompt_of(self, index: int) -> TokenizedPrompt:
        """Returns the prompt of the sequence whose outputs have this index."""

    def check_size(self, options: QueueOptions) -> None:
        """Raises `InvalidRequestError` if the request is too large to be queued at all."""

    def start(self, request_ids: Iterator[int]) -> list[Request]:
        """Makes an engine request for each sequence."""

    def accept(self, update: RequestUpdate) -> _O:
        """Turns an update into an output. A `FerruleError` means that its sequence has failed."""

    def error_output(self, request_id: int) -> _O:
        """Makes the last output of a sequence that has failed."""


class StatLogger(Protocol):
    """Observes each output and each request's end. The server's metrics implement it."""

    def record_output(
        self,
        request: ClientRequest[Any],
        output: SequenceOutput,
        now: float,
        last_output_at: float | None,
    ) -> None:
        """Records an output. `last_output_at` is None for a sequence's first."""

    def record_end(self, outcome: Outcome) -> None: ...


class ProcessedOutput(NamedTuple, Generic[_O]):
    """An output of a request that has no queue, and the error if its sequence failed."""

    request: ClientRequest[_O]
    output: _O
    error: FerruleError | None


@dataclass(slots=True)
class _OpenRequest:
    request: ClientRequest[Any]
    queue: OutputQueue[Any] | None
    unfinished: dict[int, float | None]
    """The time of each unfinished sequence's last output, by engine request id."""


class OutputProcessor:
    """Tracks the open requests of one engine. `abort` aborts sequences in that engine.

    A request with a queue has a client that waits for all of it, so one failed sequence fails it.
    A request without one is part of a batch, and its other sequences go on.

    A sequence is aborted before it is forgotten, so Ctrl-C cannot leave one running untracked.
    """

    def __init__(self, abort: Callable[[list[int]], None]) -> None:
        self.stat_logger: StatLogger | None = None
        self._abort = abort
        self._requests: dict[ClientRequest[Any], _OpenRequest] = {}
        self._by_request_id: dict[int, _OpenRequest] = {}

    @property
    def num_unfinished_sequences(self) -> int:
        return len(self._by_request_id)

    def add_request(
        self,
        request: ClientRequest[_O],
        sequences: Iterable[Request],
        queue: OutputQueue[_O] | None = None,
    ) -> None:
        """Tracks a request. Call it before `sequences` are sent to the engine."""
        request_ids = [sequence.request_id for sequence in sequences]
        self._requests[request] = entry = _OpenRequest(request, queue, dict.fromkeys(request_ids))
        self._by_request_id |= dict.fromkeys(request_ids, entry)

    def process_outputs(self, updates: Iterable[RequestUpdate]) -> list[ProcessedOutput[Any]]:
        """Puts one step's outputs in their requests' queues, and returns those that have none."""
        outputs, now = [], monotonic()
        for update in updates:
            request_id = update.request_id
            if (entry := self._by_request_id.get(request_id)) is None:
                continue  # the update crossed an abort
            request, queue = entry.request, entry.queue
            try:
                if update.failure is not None:
                    raise RequestFailedError(update.failure)
                output = request.accept(update)
                if queue is None:
                    outputs.append(ProcessedOutput(request, output, None))
                else:
                    queue.put(output)
            except Exception as error:
                if queue is not None:
                    outcome: Outcome = "aborted" if isinstance(error, SlowClientError) else "failed"
                    self.end_request(request, outcome, _error_for_client(error))
                    continue
                if not isinstance(error, FerruleError):
                    raise
                output = request.error_output(request_id)
                outputs.append(ProcessedOutput(request, output, error))
            if self.stat_logger is not None:
                self.stat_logger.record_output(request, output, now, entry.unfinished[request_id])
                entry.unfinished[request_id] = now
            if output.finish_reason is not None:
                self._finish_sequence(entry, update)
        return outputs

    def end_request(
        self, request: ClientRequest[Any], outcome: Outcome, error: FerruleError | None = None
    ) -> None:
        """Aborts a request's unfinished sequences and gives its reader `error`, if there is one.

        The engine and the client race, so a request that has already ended is ignored.
        """
        if (entry := self._requests.get(request)) is None:
            return
        if entry.unfinished:
            self._abort(list(entry.unfinished))
        for request_id in entry.unfinished:
            self._by_request_id.pop(request_id, None)
        del self._requests[request]
        if entry.queue is not None and error is not None:
            entry.queue.fail(error)
        if self.stat_logger is not None:
            self.stat_logger.record_end(outcome)

    def fail_sequence(self, request_id: int, error: FerruleError) -> None:
        """Fails the whole request that an engine request id belongs to."""
        if entry := self._by_request_id.get(request_id):
            self.end_request(entry.request, "failed", error)

    def open_requests(self) -> list[ClientRequest[Any]]:
        return list(self._requests)

    def _finish_sequence(self, entry: _OpenRequest, update: RequestUpdate) -> None:
        if update.finish_reason is None:  # a stop string, which the engine cannot see
            self._abort([update.request_id])
        del self._by_request_id[update.request_id]
        del entry.unfinished[update.request_id]
        if not entry.unfinished:
            self.end_request(entry.request, "completed")
            if entry.queue is not None:
                entry.queue.complete()


def _error_for_client(error: Exception) -> FerruleError:
    """Logs an error that is not the client's fault, and hides the details of a bug."""
    if isinstance(error, RequestFailedError):
        logger.error("a request failed: %s", error)
    if isinstance(error, RequestFailedError | InvalidRequestError | SlowClientError):
        return error
    logger.error("a request's output could not be handled", exc_info=error)
    return RequestFailedError("internal error; the log has the details")

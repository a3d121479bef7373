"""Turns an engine's updates into each request's outputs, and ends requests.

A client's request is one or more engine sequences: the samples of a completion, or the inputs of
an embedding. `Dispatcher` and `InprocFrontend` both drive this module, and differ only in how they
reach an engine.
"""

import logging
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from time import monotonic
from typing import Any, Literal, Protocol

from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.core.request import Request, RequestUpdate
from ferrule.frontend.delta import Delta
from ferrule.frontend.output_queue import OutputQueue, SlowClientError
from ferrule.frontend.pooling.request import PoolingOutput, PoolingSlice
from ferrule.frontend.request_state import RequestState

logger = logging.getLogger(__name__)

ClientRequest = RequestState | PoolingSlice
"""A validated, tokenized request. Its outputs are `Delta`s or `PoolingOutput`s, respectively."""
Output = Delta | PoolingOutput
BatchOutput = tuple[ClientRequest, Any, FerruleError | None]
"""A request that has no queue, one of its outputs, and the error if that sequence failed."""
Outcome = Literal["completed", "failed", "aborted"]
"""The way in which a request ended. Each queued request ends exactly once."""


class StatLogger(Protocol):
    """Observes each output and each request's end. The server's metrics implement it."""

    def record_output(
        self, request: ClientRequest, output: Output, now: float, last_output_at: float | None
    ) -> None:
        """Records an output. `last_output_at` is None for a sequence's first."""

    def record_end(self, outcome: Outcome) -> None: ...


@dataclass(slots=True)
class _OpenRequest:
    request: ClientRequest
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
        self._requests: dict[ClientRequest, _OpenRequest] = {}
        self._by_request_id: dict[int, _OpenRequest] = {}

    @property
    def num_unfinished_sequences(self) -> int:
        return len(self._by_request_id)

    def add_request(
        self,
        request: ClientRequest,
        sequences: Iterable[Request],
        queue: OutputQueue[Any] | None = None,
    ) -> None:
        """Tracks a request. Call it before `sequences` are sent to the engine."""
        request_ids = [sequence.request_id for sequence in sequences]
        self._requests[request] = entry = _OpenRequest(request, queue, dict.fromkeys(request_ids))
        self._by_request_id |= dict.fromkeys(request_ids, entry)

    def process_outputs(self, updates: Iterable[RequestUpdate]) -> list[BatchOutput]:
        """Puts one step's outputs in their requests' queues, and returns those that have none."""
        outputs: list[BatchOutput] = []
        now = monotonic()
        for update in updates:
            request_id = update.request_id
            if (entry := self._by_request_id.get(request_id)) is None:
                continue  # the update crossed an abort
            request, queue = entry.request, entry.queue
            try:
                if update.internal_error is not None:
                    raise RequestFailedError(update.internal_error)
                output = request.accept(update)
                if queue is None:
                    outputs.append((request, output, None))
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
                outputs.append((request, output, error))
            if self.stat_logger is not None:
                self.stat_logger.record_output(request, output, now, entry.unfinished[request_id])
                entry.unfinished[request_id] = now
            if output.finish_reason is not None:
                self._finish_sequence(entry, update)
        return outputs

    def end_request(
        self, request: ClientRequest, outcome: Outcome, error: FerruleError | None = None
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

    def end_all(self, outcome: Outcome, error: FerruleError | None = None) -> None:
        """Ends every open request. Each reader gets its own copy of `error` to raise."""
        for request in list(self._requests):
            self.end_request(request, outcome, copy(error))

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

"""Sends requests to the engine processes, and their reports to each one's output processor."""

import asyncio
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any

from ferrule.core.engine import EngineStats
from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.engine_client import EngineError
from ferrule.distributed.replicas import Replica, route, total_stats
from ferrule.frontend.options import QueueOptions
from ferrule.frontend.output_processor import ClientRequest, OutputProcessor, StatLogger
from ferrule.frontend.output_queue import OutputQueue
from ferrule.frontend.pooling.request import PoolingOutput, PoolingRequest
from ferrule.frontend.request_state import RequestState

logger = logging.getLogger(__name__)

_MAX_SLICE_PROMPTS = 128
_SLICES_IN_FLIGHT = 2  # the engine works on one while the next is on its way
_RETRY_SECONDS = 0.02

_Reply = asyncio.Future[EngineStats | None]
"""An engine's reply to a control call, or None if the engine died first."""


class QueueFullError(FerruleError):
    """The request queue is full. The same request may succeed later."""


class Dispatcher:
    """Admits requests, routes each to a replica, and survives the death of all but one.

    Use it from one event loop, on which `run` is running.
    """

    def __init__(self, replicas: Sequence[Replica], options: QueueOptions) -> None:
        self.options = options
        self.replicas = replicas
        self.error: EngineError | None = None
        """The reason why no more requests are taken."""
        self._ids = count()
        self._processors = {each: OutputProcessor(partial(_abort, each)) for each in replicas}
        self._calls: dict[int, tuple[Replica, _Reply]] = {}

    def set_stat_logger(self, stat_logger: StatLogger) -> None:
        for processor in self._processors.values():
            processor.stat_logger = stat_logger

    def check_engine(self) -> None:
        """Raises `EngineError` if no engine is left."""
        if self.error is not None:
            raise EngineError(str(self.error))  # a new one, or its traceback would grow for ever

    def check_capacity(self, num_sequences: int) -> None:
        """Raises `QueueFullError` unless that many more sequences could be submitted now."""
        self.check_engine()
        if num_sequences > self._free_capacity():
            limit = self.options.max_num_queued_reqs
            raise QueueFullError(f"the queue of {limit} sequences is full (--max-num-queued-reqs)")

    @contextmanager
    def submit(self, request: ClientRequest) -> Iterator[OutputQueue[Any]]:
        """Queues a request and yields its outputs' queue. Leaving the block aborts what is left."""
        if isinstance(request, RequestState):
            request.check_size(self.options)
        self.check_capacity(request.num_sequences)
        # One step gives an output for each sequence before the reader has any chance.
        queue = OutputQueue[Any](max(self.options.max_unread_chunks, 2 * request.num_sequences))
        sequences = request.start(self._ids)
        for replica, processor in self._processors.items():
            replica.num_open = processor.num_unfinished_sequences
        replica = route(self._live_replicas(), sequences[0])
        processor = self._processors[replica]
        try:
            processor.add_request(request, sequences, queue)
            replica.link.send(messages.Submit(sequences, request.grammar))
            yield queue
        finally:
            processor.end_request(request, "aborted")

    async def run_pooling(self, request: PoolingRequest) -> None:
        """Runs a pooling request a slice at a time, so that it never fills the queue.

        A full queue refuses only the first slice; later ones wait. Cancelling aborts what is left.
        """
        max_prompts = self.options.max_num_queued_reqs // (2 * _SLICES_IN_FLIGHT)
        in_flight: deque[OutputQueue[PoolingOutput]] = deque()

        async def collect_oldest() -> None:
            async for outputs in in_flight.popleft():
                request.outputs.update((output.index, output) for output in outputs)

        with ExitStack() as submitted:
            for part in request.slices(max(1, min(max_prompts, _MAX_SLICE_PROMPTS))):
                while len(in_flight) == _SLICES_IN_FLIGHT or (
                    part.indices.start and part.num_sequences > self._free_capacity()
                ):
                    await (collect_oldest() if in_flight else asyncio.sleep(_RETRY_SECONDS))
                in_flight.append(submitted.enter_context(self.submit(part)))
            while in_flight:
                await collect_oldest()

    def fail(self, request: ClientRequest) -> None:
        """Ends a submitted request as failed, where leaving its block would count an abort."""
        for processor in self._processors.values():
            processor.end_request(request, "failed")

    async def call(self, action: messages.Action) -> EngineStats:
        """Runs an action between two steps of each engine, and returns their summed statistics."""
        self.check_engine()
        calls = {next(self._ids): (replica, _Reply()) for replica in self._live_replicas()}
        self._calls |= calls
        try:
            for call_id, (replica, _) in calls.items():
                if action == "reset_prefix_cache":
                    replica.forget()
                replica.link.send(messages.Call(call_id, action))
            answers = [stats for _, reply in calls.values() if (stats := await reply)]
        finally:
            for call_id in calls:
                del self._calls[call_id]
        if not answers:
            self.check_engine()
        return total_stats(answers)

    async def run(self) -> EngineError:
        """Handles the engines' reports until the last engine dies, and returns the reason."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for replica in self.replicas:
                    tasks.create_task(self._listen_to(replica))
        finally:
            self.close(EngineError("the engine was shut down"))
        assert self.error is not None
        return self.error

    def close(self, error: EngineError) -> None:
        """Fails every open request and call, and refuses later ones."""
        self.error = self.error or error
        for replica in self.replicas:
            self._fail_all_on(replica, error)

    def _free_capacity(self) -> int:
        queued = sum(each.num_unfinished_sequences for each in self._processors.values())
        return self.options.max_num_queued_reqs - queued

    def _live_replicas(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_up]

    async def _listen_to(self, replica: Replica) -> None:
        try:
            async for report in replica.link.reports():
                self._handle_report(replica, report)
                await asyncio.sleep(0)  # a backlog of reports must not starve the readers
        except EngineError as error:
            self._mark_dead(replica, error)

    def _handle_report(self, replica: Replica, report: messages.Report) -> None:
        match report:
            case messages.Progress(updates, stats):
                replica.stats = stats
                self._processors[replica].process_outputs(updates)
            case messages.Refused(request_id, reason, field):
                error = InvalidRequestError(reason, field) if field else RequestFailedError(reason)
                self._processors[replica].fail_sequence(request_id, error)
            case messages.Answer(call_id, stats):
                replica.stats = stats
                if call_id in self._calls and not (reply := self._calls[call_id][1]).done():
                    reply.set_result(stats)

    def _mark_dead(self, replica: Replica, error: EngineError) -> None:
        replica.is_up = False
        if len(self.replicas) > 1:
            error = EngineError(f"replica {self.replicas.index(replica)}: {error}")
        if live := self._live_replicas():
            logger.error("%s; %d of %d serve on", error, len(live), len(self.replicas))
            self._fail_all_on(replica, error)
        else:
            self.close(error)

    def _fail_all_on(self, replica: Replica, error: EngineError) -> None:
        self._processors[replica].end_all("failed", error)
        for called, reply in self._calls.values():
            if called is replica and not reply.done():
                reply.set_result(None)


def _abort(replica: Replica, request_ids: list[int]) -> None:
    replica.link.send(messages.Abort(request_ids))

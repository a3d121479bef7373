"""Hands generations to the engine processes, and their output to each client's outbox."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from typing import Protocol

from ferrule.core.engine import EngineStats
from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.core.request import RequestUpdate
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.engine_client import EngineError
from ferrule.distributed.replicas import Replica, route, total_stats
from ferrule.frontend.delta import Delta
from ferrule.frontend.lifecycle import State
from ferrule.frontend.options import QueueOptions
from ferrule.frontend.output_queue import OutputQueue, SlowClientError
from ferrule.frontend.request_state import RequestState

logger = logging.getLogger(__name__)

_Reply = asyncio.Future[EngineStats | None]
"""None from an engine that died first."""


class QueueFullError(FerruleError):
    """Too much is waiting. The same request may succeed later."""


class StatLogger(Protocol):
    """Is told of each output and of each request's end. The server's metrics are one."""

    def count_output(
        self, request_state: RequestState, delta: Delta, last_at: float | None
    ) -> float: ...

    def count_end(self, request_state: RequestState) -> None: ...


@dataclass(slots=True)
class _Choice:
    request_state: RequestState
    output_queue: OutputQueue
    replica: Replica
    """The same for all choices of a generation."""
    last_output_at: float | None = None


class Dispatcher:
    """Lives on one event loop, where `run` must be running."""

    def __init__(self, replicas: Sequence[Replica], options: QueueOptions) -> None:
        self.options = options
        self.stat_logger: StatLogger | None = None
        self.error: EngineError | None = None
        self.replicas = replicas
        self._ids = count()
        self._choices: dict[int, _Choice] = {}  # by engine request id
        self._calls: dict[int, tuple[Replica, _Reply]] = {}

    def check_engine(self) -> None:
        if self.error is not None:
            raise EngineError(str(self.error))  # a new one, or its traceback would grow for ever

    def check_room(self, num_sequences: int) -> None:
        """Raises unless that many more could be submitted now."""
        self.check_engine()
        if len(self._choices) + num_sequences > (most := self.options.max_num_queued_reqs):
            raise QueueFullError(f"the queue of {most} sequences is full (--max-num-queued-reqs)")

    @contextmanager
    def submit(self, request_state: RequestState) -> Iterator[OutputQueue]:
        """Leaving the block aborts whatever is still running."""
        with request_state.preparing():
            self._check_size(request_state)
            self.check_room(request_state.num_choices)
        # One step gives a chunk for each choice, before the reader has any chance.
        output_queue = OutputQueue(
            max(self.options.max_unread_chunks, 2 * request_state.num_choices)
        )
        requests = request_state.start(self._ids)
        replica = route(self._live(), requests[0])
        try:
            self._choices |= {
                r.request_id: _Choice(request_state, output_queue, replica) for r in requests
            }
            replica.num_open += len(requests)
            replica.link.send(messages.Submit(requests, request_state.grammar))
            yield output_queue
        finally:
            self._abort(request_state.abort())
            if self.stat_logger:
                self.stat_logger.count_end(request_state)

    def fail(self, request_state: RequestState) -> None:
        """Ends a submitted generation as failed, where leaving its block would count an abort."""
        self._abort(request_state.fail())

    async def call(self, action: messages.Action) -> EngineStats:
        """Runs between two steps of each engine. The reply is their summed statistics after it."""
        self.check_engine()
        calls = {next(self._ids): (replica, _Reply()) for replica in self._live()}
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
        """Returns once every engine has died and every open request has failed, with the reason."""
        try:
            async with asyncio.TaskGroup() as tasks:
                for replica in self.replicas:
                    tasks.create_task(self._listen_to(replica))
        finally:
            self.close(EngineError("the engine was shut down"))
        assert self.error is not None
        return self.error

    def close(self, error: EngineError) -> None:
        """Fails all that is open, and all that comes later."""
        self.error = self.error or error
        for replica in self.replicas:
            self._fail_all_on(replica, error)

    def _check_size(self, request_state: RequestState) -> None:
        if request_state.num_choices > (most := self.options.max_num_queued_reqs):
            raise InvalidRequestError(
                f"n: the prompts times n exceed {most} (--max-num-queued-reqs)", "n"
            )
        # Each sequence has its own copy of these, which is sent, checked and kept.
        params, most = request_state.params, self.options.max_request_tokens
        listed = len(params.logit_bias or ()) + len(params.stop_token_ids)
        tokens = request_state.num_prompt_tokens * params.n + listed * request_state.num_choices
        if request_state.num_choices > 1 and tokens > most:
            field = "n" if params.n > 1 else "prompt"
            raise InvalidRequestError(
                f"{field}: the request's {request_state.num_choices} sequences hold {tokens} token "
                f"ids, and the most is {most} (--max-request-tokens); send fewer at once",
                field,
            )

    def _live(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.is_up]

    async def _listen_to(self, replica: Replica) -> None:
        try:
            async for report in replica.link.reports():
                self._take(replica, report)
                await asyncio.sleep(0)  # a backlog of reports must not starve the readers
        except EngineError as cause:
            self._bury(replica, cause)

    def _bury(self, replica: Replica, error: EngineError) -> None:
        replica.is_up = False
        if len(self.replicas) > 1:
            error = EngineError(f"replica {self.replicas.index(replica)}: {error}")
        if live := self._live():
            logger.error("%s; %d of %d serve on", error, len(live), len(self.replicas))
            self._fail_all_on(replica, error)
        else:
            self.close(error)

    def _fail_all_on(self, replica: Replica, error: EngineError) -> None:
        for request_id, choice in list(self._choices.items()):
            if choice.replica is replica and request_id in self._choices:  # siblings end as one
                self._fail(choice, EngineError(str(error)))
        for asked, reply in self._calls.values():
            if asked is replica and not reply.done():
                reply.set_result(None)

    def _take(self, replica: Replica, report: messages.Report) -> None:
        match report:
            case messages.Progress(updates, stats):
                replica.stats = stats
                for update in updates:
                    if choice := self._choices.get(update.request_id):  # else it crossed an abort
                        self._deliver(choice, update)
            case messages.Refused(request_id, reason, field) if request_id in self._choices:
                error = InvalidRequestError(reason, field) if field else RequestFailedError(reason)
                self._fail(self._choices[request_id], error)
            case messages.Answer(call_id, stats):
                replica.stats = stats
                if call_id in self._calls and not (reply := self._calls[call_id][1]).done():
                    reply.set_result(stats)

    def _deliver(self, choice: _Choice, update: RequestUpdate) -> None:
        request_state = choice.request_state
        try:
            delta = request_state.accept(update)
            assert delta is not None
            choice.output_queue.put(delta)
        except SlowClientError as error:
            self._abort(request_state.abort())
            choice.output_queue.fail(error)
            return
        except RequestFailedError as error:
            logger.error("a request failed: %s", error)
            self._fail(choice, error)
            return
        except InvalidRequestError as error:
            self._fail(choice, error)
            return
        except Exception:  # a bug, which must not end other requests
            logger.exception("a request's output could not be handled")
            self._fail(choice, RequestFailedError("internal error; the log has the details"))
            return
        if self.stat_logger:
            choice.last_output_at = self.stat_logger.count_output(
                request_state, delta, choice.last_output_at
            )
        if delta.finish_reason is None:
            return
        if update.finish_reason is None:  # a stop string, which the engine cannot see
            self._abort([update.request_id])
        else:
            self._drop(update.request_id)
        request_state.finish(update.request_id)
        if request_state.lifecycle.state is State.COMPLETED:
            choice.output_queue.complete()

    def _fail(self, choice: _Choice, error: FerruleError) -> None:
        self.fail(choice.request_state)
        choice.output_queue.fail(error)

    def _abort(self, request_ids: list[int]) -> None:
        """They are all of one generation."""
        if replicas := [self._drop(request_id) for request_id in request_ids]:
            replicas[0].link.send(messages.Abort(request_ids))

    def _drop(self, request_id: int) -> Replica:
        replica = self._choices.pop(request_id).replica
        replica.num_open -= 1
        return replica

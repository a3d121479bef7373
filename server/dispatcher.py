"""Hands generations to the engine processes, and their output to each client's outbox."""

import asyncio
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

from ferrule.core.engine import EngineStats
from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.core.request import RequestUpdate
from ferrule.server import wire
from ferrule.server.egress import Outbox, SlowClientError
from ferrule.server.generation import Generation
from ferrule.server.lifecycle import State
from ferrule.server.metrics import Metrics
from ferrule.server.options import QueueOptions
from ferrule.server.process import EngineError
from ferrule.server.replicas import Replica, route, total_stats

logger = logging.getLogger(__name__)

_Reply = asyncio.Future[EngineStats | None]
"""None from an engine that died first."""


class QueueFullError(FerruleError):
    """Too much is waiting. The same request may succeed later."""


@dataclass(slots=True)
class _Choice:
    generation: Generation
    outbox: Outbox
    replica: Replica
    """The same for all choices of a generation."""
    last_output_at: float | None = None


class Dispatcher:
    """Lives on one event loop, where `run` must be running."""

    def __init__(self, replicas: Sequence[Replica], options: QueueOptions, model_name: str) -> None:
        self.options = options
        self.metrics = Metrics(model_name, replicas)
        self.error: EngineError | None = None
        self._replicas = replicas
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
    def submit(self, generation: Generation) -> Iterator[Outbox]:
        """Leaving the block aborts whatever is still running."""
        with generation.preparing():
            self._check_size(generation)
            self.check_room(generation.num_choices)
        # One step gives a chunk for each choice, before the reader has any chance.
        outbox = Outbox(max(self.options.max_unread_chunks, 2 * generation.num_choices))
        requests = generation.start(self._ids)
        replica = route(self._live(), requests[0])
        try:
            self._choices |= {r.request_id: _Choice(generation, outbox, replica) for r in requests}
            replica.num_open += len(requests)
            replica.link.send(wire.Submit(requests, generation.grammar))
            yield outbox
        finally:
            self._abort(generation.abort())
            self.metrics.count_end(generation)

    def fail(self, generation: Generation) -> None:
        """Ends a submitted generation as failed, where leaving its block would count an abort."""
        self._abort(generation.fail())

    async def call(self, action: wire.Action) -> EngineStats:
        """Runs between two steps of each engine. The reply is their summed statistics after it."""
        self.check_engine()
        calls = {next(self._ids): (replica, _Reply()) for replica in self._live()}
        self._calls |= calls
        try:
            for call_id, (replica, _) in calls.items():
                if action == "reset_prefix_cache":
                    replica.forget()
                replica.link.send(wire.Call(call_id, action))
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
                for replica in self._replicas:
                    tasks.create_task(self._listen_to(replica))
        finally:
            self.close(EngineError("the engine was shut down"))
        assert self.error is not None
        return self.error

    def close(self, error: EngineError) -> None:
        """Fails all that is open, and all that comes later."""
        self.error = self.error or error
        for replica in self._replicas:
            self._fail_all_on(replica, error)

    def _check_size(self, generation: Generation) -> None:
        if generation.num_choices > (most := self.options.max_num_queued_reqs):
            raise InvalidRequestError(
                f"n: the prompts times n exceed {most} (--max-num-queued-reqs)", "n"
            )
        # Each sequence has its own copy of these, which is sent, checked and kept.
        params, most = generation.params, self.options.max_request_tokens
        listed = len(params.logit_bias or ()) + len(params.stop_token_ids)
        tokens = generation.num_prompt_tokens * params.n + listed * generation.num_choices
        if generation.num_choices > 1 and tokens > most:
            field = "n" if params.n > 1 else "prompt"
            raise InvalidRequestError(
                f"{field}: the request's {generation.num_choices} sequences hold {tokens} token "
                f"ids, and the most is {most} (--max-request-tokens); send fewer at once",
                field,
            )

    def _live(self) -> list[Replica]:
        return [replica for replica in self._replicas if replica.is_up]

    async def _listen_to(self, replica: Replica) -> None:
        try:
            async for report in replica.link.reports():
                self._take(replica, report)
                await asyncio.sleep(0)  # a backlog of reports must not starve the readers
        except EngineError as cause:
            self._bury(replica, cause)

    def _bury(self, replica: Replica, error: EngineError) -> None:
        replica.is_up = False
        if len(self._replicas) > 1:
            error = EngineError(f"replica {self._replicas.index(replica)}: {error}")
        if live := self._live():
            logger.error("%s; %d of %d serve on", error, len(live), len(self._replicas))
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

    def _take(self, replica: Replica, report: wire.Report) -> None:
        match report:
            case wire.Progress(updates, stats):
                replica.stats = stats
                for update in updates:
                    if choice := self._choices.get(update.request_id):  # else it crossed an abort
                        self._deliver(choice, update)
            case wire.Refused(request_id, reason, field) if request_id in self._choices:
                error = InvalidRequestError(reason, field) if field else RequestFailedError(reason)
                self._fail(self._choices[request_id], error)
            case wire.Answer(call_id, stats):
                replica.stats = stats
                if call_id in self._calls and not (reply := self._calls[call_id][1]).done():
                    reply.set_result(stats)

    def _deliver(self, choice: _Choice, update: RequestUpdate) -> None:
        generation = choice.generation
        try:
            delta = generation.accept(update)
            assert delta is not None
            choice.outbox.put(delta)
        except SlowClientError as error:
            self._abort(generation.abort())
            choice.outbox.fail(error)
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
        choice.last_output_at = self.metrics.count_output(generation, delta, choice.last_output_at)
        if delta.finish_reason is None:
            return
        if update.finish_reason is None:  # a stop string, which the engine cannot see
            self._abort([update.request_id])
        else:
            self._drop(update.request_id)
        generation.finish(update.request_id)
        if generation.lifecycle.state is State.COMPLETED:
            choice.outbox.complete()

    def _fail(self, choice: _Choice, error: FerruleError) -> None:
        self.fail(choice.generation)
        choice.outbox.fail(error)

    def _abort(self, request_ids: list[int]) -> None:
        """They are all of one generation."""
        if replicas := [self._drop(request_id) for request_id in request_ids]:
            replicas[0].link.send(wire.Abort(request_ids))

    def _drop(self, request_id: int) -> Replica:
        replica = self._choices.pop(request_id).replica
        replica.num_open -= 1
        return replica

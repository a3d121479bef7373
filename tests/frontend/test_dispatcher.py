"""The races between a client and the engine, with the engine's part played from a script."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import fields

import pytest

from ferrule.core.engine import EngineStats
from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.core.grammar import Grammar
from ferrule.core.request import RequestLimits, RequestUpdate
from ferrule.core.sampling import SamplingParams
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.engine_client import EngineError
from ferrule.distributed.replicas import Replica
from ferrule.frontend.dispatcher import Dispatcher, QueueFullError
from ferrule.frontend.lifecycle import State
from ferrule.frontend.options import QueueOptions
from ferrule.frontend.output_queue import SlowClientError
from ferrule.frontend.params import RequestOptions
from ferrule.frontend.request_state import RequestState
from ferrule.server.errors import ApiError
from ferrule.server.metrics import Metrics

pytestmark = pytest.mark.anyio

MAX_UNREAD_DELTAS = 20
OPTIONS = QueueOptions(max_unread_chunks=MAX_UNREAD_DELTAS, max_num_queued_reqs=4)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class ScriptedEngine:
    def __init__(self, tokenizer):
        self.commands = []
        self.dispatcher = Dispatcher([Replica(self, None)], OPTIONS)
        self.dispatcher.stat_logger = Metrics("model", [])
        self._tokenizer = tokenizer
        self._reports = asyncio.Queue()

    @property
    def aborted(self):
        return [
            i
            for sent in self.commands
            if isinstance(sent, messages.Abort)
            for i in sent.request_ids
        ]

    def send(self, command):
        self.commands.append(messages.decode_command(messages.encode(command)))

    async def reports(self):
        while True:
            report = await self._reports.get()
            self._reports.task_done()
            if isinstance(report, EngineError):
                raise report
            yield report

    async def report(self, *reports):
        for report in reports:
            self._reports.put_nowait(report)
        await self._reports.join()

    def step(self, request_id, text, finish_reason=None):
        token_ids = self._tokenizer.encode(text).token_ids
        return messages.Progress([RequestUpdate(request_id, token_ids, finish_reason)], None)

    def request_state(self, prompts="a", **params):
        request_state = RequestState(self._tokenizer, RequestLimits(259, 2**20, 5))
        request_state.set_params(SamplingParams(**params), RequestOptions(priority=-3))
        request_state.set_prompts([self._tokenizer.encode(prompt) for prompt in prompts])
        return request_state


@asynccontextmanager
async def scripted(tokenizer):
    engine = ScriptedEngine(tokenizer)
    running = asyncio.create_task(engine.dispatcher.run())
    async with asyncio.timeout(60):
        yield engine
    running.cancel()


async def read(output_queue):
    return [(delta.index, delta.text) async for deltas in output_queue for delta in deltas]


async def test_each_sample_of_each_prompt_reaches_the_engine_whole(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        request_state = engine.request_state(
            "!#", n=2, seed=2**64 - 1, max_tokens=None, logit_bias={7: 1}
        )
        with engine.dispatcher.submit(request_state):
            requests = engine.commands[0].requests
    assert [(r.request_id, r.prompt_token_ids, r.sample_index) for r in requests] == [
        (0, [3], 0),
        (1, [3], 1),
        (2, [5], 0),
        (3, [5], 1),
    ]
    assert all((r.params, r.priority) == (request_state.params, -3) for r in requests)


async def test_a_stop_string_aborts_its_sample_alone_and_late_output_is_dropped(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        request_state = engine.request_state(n=2, stop=".")
        with engine.dispatcher.submit(request_state) as output_queue:
            await engine.report(
                engine.step(0, "a."), engine.step(0, "late"), engine.step(1, "b", "length")
            )
            assert await read(output_queue) == [(0, "a"), (1, "b")]
    assert engine.aborted == [0]
    assert (request_state.lifecycle.state, request_state.num_output_tokens) == (State.COMPLETED, 3)


async def test_leaving_early_aborts_what_still_runs(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        request_state = engine.request_state(n=3)
        with engine.dispatcher.submit(request_state):
            await engine.report(engine.step(1, "a", "length"))
        await engine.report(engine.step(0, "late"))
        assert engine.dispatcher.error is None
    assert (engine.aborted, request_state.lifecycle.state) == ([0, 2], State.ABORTED)


async def test_a_client_that_stops_reading_is_aborted_and_sees_no_success(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        submit = engine.dispatcher.submit
        with submit(engine.request_state()) as stalled, submit(engine.request_state()) as other:
            reading = asyncio.create_task(read(other))
            backlog = [engine.step(0, "a"), engine.step(1, "b")] * (MAX_UNREAD_DELTAS + 1)
            await engine.report(
                *backlog, engine.step(0, "a", "stop"), engine.step(1, "b", "length")
            )
            assert engine.aborted == [0]
            assert len(await reading) == MAX_UNREAD_DELTAS + 2
            with pytest.raises(SlowClientError):
                await read(stalled)


async def test_a_refusal_by_the_engine_fails_the_whole_request(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        with engine.dispatcher.submit(engine.request_state(n=2)) as output_queue:
            await engine.report(
                messages.Refused(0, "no", "prompt"), messages.Refused(1, "no", "prompt")
            )
            with pytest.raises(InvalidRequestError, match="no"):
                await read(output_queue)
        assert (engine.aborted, engine.dispatcher.error) == ([0, 1], None)


async def test_a_dead_engine_fails_open_and_later_requests(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        request_state = engine.request_state()
        with engine.dispatcher.submit(request_state) as output_queue:
            await engine.report(EngineError("gone"))
            with pytest.raises(EngineError, match="gone"):
                await read(output_queue)
        assert request_state.lifecycle.state is State.FAILED
        with (
            pytest.raises(EngineError, match="gone"),
            engine.dispatcher.submit(engine.request_state()),
        ):
            pass


async def test_a_full_queue_refuses_until_a_request_ends(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        submit, refused = engine.dispatcher.submit, engine.request_state(n=2)
        with submit(engine.request_state(n=3)), pytest.raises(QueueFullError), submit(refused):
            pass
        assert (refused.lifecycle.state, len(engine.commands)) == (State.FAILED, 2)
        with submit(engine.request_state(n=4)):
            pass
        with pytest.raises(InvalidRequestError, match="n: "), submit(engine.request_state(n=5)):
            pass


async def test_a_last_chunk_that_does_not_fit_is_no_success(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        request_state = engine.request_state()
        with engine.dispatcher.submit(request_state) as output_queue:
            backlog = [engine.step(0, "a")] * MAX_UNREAD_DELTAS
            await engine.report(*backlog, engine.step(0, "a", "length"))
            with pytest.raises(SlowClientError):
                await read(output_queue)
        assert request_state.lifecycle.state is State.ABORTED


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (RequestUpdate(0, [5], "error", error="too complex"), "tools: .*too complex"),
        (RequestUpdate(0, None), "internal error"),
    ],
)
async def test_a_failure_in_one_requests_output_ends_it_alone(byte_tokenizer, update, message):
    async with scripted(byte_tokenizer) as engine:
        submit, request_state = engine.dispatcher.submit, engine.request_state(n=2)
        request_state.grammar = Grammar("", "tools")
        with submit(request_state) as failing, submit(engine.request_state()) as other:
            await engine.report(messages.Progress([update], None), engine.step(2, "b", "length"))
            with pytest.raises(FerruleError, match=message):
                await read(failing)
            assert await read(other) == [(0, "b")]
        assert (engine.aborted, request_state.lifecycle.state) == ([0, 1], State.FAILED)


@pytest.mark.parametrize(
    "report",
    [messages.Refused(0, "no memory", None), messages.Progress([RequestUpdate(0, None)], None)],
)
async def test_a_failure_that_is_not_the_clients_is_a_500_and_is_counted(byte_tokenizer, report):
    async with scripted(byte_tokenizer) as engine:
        with engine.dispatcher.submit(engine.request_state()) as output_queue:
            await engine.report(
                report, messages.Progress([], EngineStats(*[0] * len(fields(EngineStats))))
            )
            with pytest.raises(RequestFailedError) as failure:
                await read(output_queue)
    failed = engine.dispatcher.stat_logger.registry.get_sample_value(
        "ferrule:requests_ended_total", {"model_name": "model", "outcome": "failed"}
    )
    assert (ApiError.of(failure.value).status, failed) == (500, 1)


async def test_each_control_call_gets_one_reply_whatever_happens(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        first, second, given_up, stranded = (
            asyncio.create_task(engine.dispatcher.call("stats")) for _ in range(4)
        )
        await asyncio.sleep(0)
        given_up.cancel()
        ids = [command.call_id for command in engine.commands]
        answers = [(1, "second"), (0, "first"), (0, "again"), (2, "late")]
        await engine.report(*(messages.Answer(ids[call], stats) for call, stats in answers))
        assert (await first, await second, stranded.done()) == ("first", "second", False)
        await engine.report(EngineError("gone"))
        for call in (stranded, engine.dispatcher.call("reset_prefix_cache")):
            with pytest.raises(EngineError, match="gone"):
                await call

"""The races between a client and the engine, with the engine's part played from a script."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import fields

import pytest

from ferrule.core.engine import EngineStats
from ferrule.core.errors import FerruleError, InvalidRequestError, RequestFailedError
from ferrule.core.request import RequestLimits, RequestUpdate
from ferrule.core.sampling import SamplingParams
from ferrule.server import wire
from ferrule.server.dispatcher import Dispatcher, QueueFullError
from ferrule.server.egress import SlowClientError
from ferrule.server.generation import Generation
from ferrule.server.grammar.definition import Grammar
from ferrule.server.http.errors import ApiError
from ferrule.server.lifecycle import State
from ferrule.server.options import QueueOptions
from ferrule.server.params import Handling
from ferrule.server.process import EngineError
from ferrule.server.replicas import Replica

pytestmark = pytest.mark.anyio

MAX_UNREAD_DELTAS = 20
OPTIONS = QueueOptions(max_unread_chunks=MAX_UNREAD_DELTAS, max_num_queued_reqs=4)


@pytest.fixture
def anyio_backend():
    return "asyncio"


class ScriptedEngine:
    def __init__(self, tokenizer):
        self.commands = []
        self.dispatcher = Dispatcher([Replica(self, None)], OPTIONS, "model")
        self._tokenizer = tokenizer
        self._reports = asyncio.Queue()

    @property
    def aborted(self):
        return [
            i for sent in self.commands if isinstance(sent, wire.Abort) for i in sent.request_ids
        ]

    def send(self, command):
        self.commands.append(wire.decode_command(wire.encode(command)))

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
        return wire.Progress([RequestUpdate(request_id, token_ids, finish_reason)], None)

    def generation(self, prompts="a", **params):
        generation = Generation(self._tokenizer, RequestLimits(259, 2**20, 5))
        generation.set_params(SamplingParams(**params), Handling(priority=-3))
        generation.set_prompts([self._tokenizer.encode(prompt) for prompt in prompts])
        return generation


@asynccontextmanager
async def scripted(tokenizer):
    engine = ScriptedEngine(tokenizer)
    running = asyncio.create_task(engine.dispatcher.run())
    async with asyncio.timeout(60):
        yield engine
    running.cancel()


async def read(outbox):
    return [(delta.index, delta.text) async for deltas in outbox for delta in deltas]


async def test_each_sample_of_each_prompt_reaches_the_engine_whole(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        generation = engine.generation(
            "!#", n=2, seed=2**64 - 1, max_tokens=None, logit_bias={7: 1}
        )
        with engine.dispatcher.submit(generation):
            requests = engine.commands[0].requests
    assert [(r.request_id, r.prompt_token_ids, r.sample_index) for r in requests] == [
        (0, [3], 0),
        (1, [3], 1),
        (2, [5], 0),
        (3, [5], 1),
    ]
    assert all((r.params, r.priority) == (generation.params, -3) for r in requests)


async def test_a_stop_string_aborts_its_sample_alone_and_late_output_is_dropped(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        generation = engine.generation(n=2, stop=".")
        with engine.dispatcher.submit(generation) as outbox:
            await engine.report(
                engine.step(0, "a."), engine.step(0, "late"), engine.step(1, "b", "length")
            )
            assert await read(outbox) == [(0, "a"), (1, "b")]
    assert engine.aborted == [0]
    assert (generation.lifecycle.state, generation.num_output_tokens) == (State.COMPLETED, 3)


async def test_leaving_early_aborts_what_still_runs(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        generation = engine.generation(n=3)
        with engine.dispatcher.submit(generation):
            await engine.report(engine.step(1, "a", "length"))
        await engine.report(engine.step(0, "late"))
        assert engine.dispatcher.error is None
    assert (engine.aborted, generation.lifecycle.state) == ([0, 2], State.ABORTED)


async def test_a_client_that_stops_reading_is_aborted_and_sees_no_success(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        submit = engine.dispatcher.submit
        with submit(engine.generation()) as stalled, submit(engine.generation()) as other:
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
        with engine.dispatcher.submit(engine.generation(n=2)) as outbox:
            await engine.report(wire.Refused(0, "no", "prompt"), wire.Refused(1, "no", "prompt"))
            with pytest.raises(InvalidRequestError, match="no"):
                await read(outbox)
        assert (engine.aborted, engine.dispatcher.error) == ([0, 1], None)


async def test_a_dead_engine_fails_open_and_later_requests(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        generation = engine.generation()
        with engine.dispatcher.submit(generation) as outbox:
            await engine.report(EngineError("gone"))
            with pytest.raises(EngineError, match="gone"):
                await read(outbox)
        assert generation.lifecycle.state is State.FAILED
        with (
            pytest.raises(EngineError, match="gone"),
            engine.dispatcher.submit(engine.generation()),
        ):
            pass


async def test_a_full_queue_refuses_until_a_request_ends(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        submit, refused = engine.dispatcher.submit, engine.generation(n=2)
        with submit(engine.generation(n=3)), pytest.raises(QueueFullError), submit(refused):
            pass
        assert (refused.lifecycle.state, len(engine.commands)) == (State.FAILED, 2)
        with submit(engine.generation(n=4)):
            pass
        with pytest.raises(InvalidRequestError, match="n: "), submit(engine.generation(n=5)):
            pass


async def test_a_last_chunk_that_does_not_fit_is_no_success(byte_tokenizer):
    async with scripted(byte_tokenizer) as engine:
        generation = engine.generation()
        with engine.dispatcher.submit(generation) as outbox:
            backlog = [engine.step(0, "a")] * MAX_UNREAD_DELTAS
            await engine.report(*backlog, engine.step(0, "a", "length"))
            with pytest.raises(SlowClientError):
                await read(outbox)
        assert generation.lifecycle.state is State.ABORTED


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (RequestUpdate(0, [5], "error", error="too complex"), "tools: .*too complex"),
        (RequestUpdate(0, None), "internal error"),
    ],
)
async def test_a_failure_in_one_requests_output_ends_it_alone(byte_tokenizer, update, message):
    async with scripted(byte_tokenizer) as engine:
        submit, generation = engine.dispatcher.submit, engine.generation(n=2)
        generation.grammar = Grammar("", "tools")
        with submit(generation) as failing, submit(engine.generation()) as other:
            await engine.report(wire.Progress([update], None), engine.step(2, "b", "length"))
            with pytest.raises(FerruleError, match=message):
                await read(failing)
            assert await read(other) == [(0, "b")]
        assert (engine.aborted, generation.lifecycle.state) == ([0, 1], State.FAILED)


@pytest.mark.parametrize(
    "report", [wire.Refused(0, "no memory", None), wire.Progress([RequestUpdate(0, None)], None)]
)
async def test_a_failure_that_is_not_the_clients_is_a_500_and_is_counted(byte_tokenizer, report):
    async with scripted(byte_tokenizer) as engine:
        with engine.dispatcher.submit(engine.generation()) as outbox:
            await engine.report(
                report, wire.Progress([], EngineStats(*[0] * len(fields(EngineStats))))
            )
            with pytest.raises(RequestFailedError) as failure:
                await read(outbox)
    failed = engine.dispatcher.metrics.registry.get_sample_value(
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
        await engine.report(*(wire.Answer(ids[call], stats) for call, stats in answers))
        assert (await first, await second, stranded.done()) == ("first", "second", False)
        await engine.report(EngineError("gone"))
        for call in (stranded, engine.dispatcher.call("reset_prefix_cache")):
            with pytest.raises(EngineError, match="gone"):
                await call

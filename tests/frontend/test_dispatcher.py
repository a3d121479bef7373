"""Tests the races between clients and engines, through the dispatcher and its output processors."""

import asyncio

import pytest

from ferrule.core.errors import InvalidRequestError, RequestFailedError
from ferrule.core.grammar import Grammar
from ferrule.core.request import RequestUpdate
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.engine_client import EngineError
from ferrule.frontend.dispatcher import QueueFullError
from ferrule.frontend.output_queue import SlowClientError
from tests.support.scripted_engine import MAX_UNREAD, STATS, scripted_frontend

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def step(byte_tokenizer):
    """Makes the report of a step in which one sequence writes `text`."""

    def make(request_id, text, finish_reason=None):
        token_ids = byte_tokenizer.encode(text).token_ids
        return messages.Progress([RequestUpdate(request_id, token_ids, finish_reason)], STATS)

    return make


async def read(queue):
    return [(delta.index, delta.text) async for deltas in queue for delta in deltas]


async def test_each_sample_of_each_prompt_reaches_the_engine_whole(byte_tokenizer):
    async with scripted_frontend(byte_tokenizer) as frontend:
        request = frontend.request("!#", n=2, seed=2**64 - 1, max_tokens=None, logit_bias={7: 1})
        with frontend.dispatcher.submit(request):
            sequences = frontend.engine.submitted
    assert [(r.request_id, r.prompt_token_ids, r.sample_index) for r in sequences] == [
        (0, [3], 0),
        (1, [3], 1),
        (2, [5], 0),
        (3, [5], 1),
    ]
    assert all((r.params, r.priority) == (request.params, -3) for r in sequences)


async def test_a_stop_string_aborts_its_sample_and_late_output_is_dropped(byte_tokenizer, step):
    async with scripted_frontend(byte_tokenizer) as frontend:
        with frontend.submit(n=2, stop=".") as queue:
            await frontend.engine.report(
                step(0, "a"), step(0, "."), step(0, "late"), step(1, "b", "length")
            )
            assert await read(queue) == [(0, "a"), (0, ""), (1, "b")]
    assert (frontend.engine.aborted, frontend.outcomes()) == ([0], {"completed": 1})
    expected = {
        "generation_tokens_total": 3,
        "prompt_tokens_total": 2,
        "time_to_first_token_seconds_count": 2,
        "inter_token_latency_seconds_count": 1,
        "e2e_request_latency_seconds_count": 2,
    }
    assert {name: frontend.metric(name) for name in expected} == expected


async def test_leaving_early_aborts_what_still_runs(byte_tokenizer, step):
    async with scripted_frontend(byte_tokenizer) as frontend:
        with frontend.submit(n=3):
            await frontend.engine.report(step(1, "a", "length"))
        await frontend.engine.report(step(0, "late"))
        assert frontend.dispatcher.error is None
    assert (frontend.engine.aborted, frontend.outcomes()) == ([0, 2], {"aborted": 1})


async def test_a_reply_that_cannot_be_written_counts_as_failed(byte_tokenizer):
    async with scripted_frontend(byte_tokenizer) as frontend:
        with frontend.dispatcher.submit(request := frontend.request()):
            frontend.dispatcher.fail(request)
    assert (frontend.engine.aborted, frontend.outcomes()) == ([0], {"failed": 1})


@pytest.mark.parametrize("overflow", [None, "length"], ids=["midway", "last chunk"])
async def test_a_client_that_stops_reading_is_aborted_alone(byte_tokenizer, step, overflow):
    async with scripted_frontend(byte_tokenizer) as frontend:
        with frontend.submit() as stalled, frontend.submit() as other:
            reading = asyncio.create_task(read(other))
            backlog = [step(0, "a"), step(1, "b")] * MAX_UNREAD
            await frontend.engine.report(
                *backlog, step(0, "a", overflow), step(0, "a", "stop"), step(1, "b", "length")
            )
            assert frontend.engine.aborted == [0]
            assert len(await reading) == MAX_UNREAD + 1
            with pytest.raises(SlowClientError):
                await read(stalled)
    assert frontend.outcomes() == {"completed": 1, "aborted": 1}


def progress(update):
    return messages.Progress([update], STATS)


@pytest.mark.parametrize(
    ("report", "kind", "message"),
    [
        (messages.Refused(0, "no", "prompt"), InvalidRequestError, "no"),
        (messages.Refused(0, "no memory", None), RequestFailedError, "no memory"),
        (
            progress(RequestUpdate(0, [5], "error", grammar_error="dead")),
            InvalidRequestError,
            "tools.*dead",
        ),
        (progress(RequestUpdate(0, [], "error", internal_error="NaN")), RequestFailedError, "NaN"),
        (progress(RequestUpdate(0, None)), RequestFailedError, "internal error"),
    ],
    ids=["refused", "not compiled", "grammar", "engine", "bug"],
)
async def test_a_failed_sequence_fails_its_whole_request_and_no_other(
    byte_tokenizer, step, report, kind, message
):
    async with scripted_frontend(byte_tokenizer) as frontend:
        with frontend.submit(n=2, grammar=Grammar("", "tools")) as bad, frontend.submit() as other:
            await frontend.engine.report(report, report, step(2, "b", "length"))
            with pytest.raises(kind, match=message):
                await read(bad)
            assert await read(other) == [(0, "b")]
    assert frontend.engine.aborted == [0, 1]
    assert frontend.outcomes() == {"completed": 1, "failed": 1}


async def test_a_dead_engine_fails_open_and_later_requests(byte_tokenizer):
    async with scripted_frontend(byte_tokenizer) as frontend:
        with frontend.submit() as queue:
            await frontend.engine.report(EngineError("gone"))
            with pytest.raises(EngineError, match=r"^gone$"):
                await read(queue)
        with pytest.raises(EngineError, match="gone"), frontend.submit():
            pass
    assert frontend.outcomes() == {"failed": 1}


async def test_a_dead_replica_fails_only_its_requests_and_leaves_no_call_waiting(byte_tokenizer):
    async with scripted_frontend(byte_tokenizer, num_engines=2) as frontend:
        dying, living = frontend.engines
        with frontend.submit(n=2) as doomed, frontend.submit(n=2) as spared:
            call = asyncio.create_task(frontend.dispatcher.call("stats"))
            await asyncio.sleep(0)
            await living.report(messages.Answer(living.commands[-1].call_id, STATS))
            await dying.report(EngineError("it broke"))
            assert await call == STATS
            with pytest.raises(EngineError, match=r"^replica 0: it broke$"):
                await read(doomed)
            with frontend.submit(n=2):
                assert (len(dying.submitted), len(living.submitted)) == (2, 4)

            await living.report(EngineError("so did this"))
            assert str(await frontend.task) == "replica 1: so did this"
            with pytest.raises(EngineError, match="so did this"):
                await read(spared)


async def test_a_full_queue_refuses_until_a_request_ends(byte_tokenizer):
    async with scripted_frontend(byte_tokenizer) as frontend:
        with frontend.submit(n=3), pytest.raises(QueueFullError), frontend.submit(n=2):
            pass
        assert len(frontend.engine.submitted) == 3
        with frontend.submit(n=4):
            pass
        with pytest.raises(InvalidRequestError, match="n: "), frontend.submit(n=5):
            pass


async def test_each_control_call_gets_one_reply_whatever_happens(byte_tokenizer):
    async with scripted_frontend(byte_tokenizer) as frontend:
        dispatcher, engine = frontend.dispatcher, frontend.engine
        first, second, cancelled, stranded = (
            asyncio.create_task(dispatcher.call("stats")) for _ in range(4)
        )
        await asyncio.sleep(0)
        cancelled.cancel()
        ids = [command.call_id for command in engine.commands]
        answers = [(1, "second"), (0, "first"), (0, "again"), (2, "late")]
        await engine.report(*(messages.Answer(ids[call], stats) for call, stats in answers))
        assert (await first, await second, stranded.done()) == ("first", "second", False)
        await engine.report(EngineError("gone"))
        for call in (stranded, dispatcher.call("reset_prefix_cache")):
            with pytest.raises(EngineError, match="gone"):
                await call

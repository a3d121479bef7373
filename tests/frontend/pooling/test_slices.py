"""Tests how a pooling request's slices enter a queue of four sequences."""

import asyncio

import numpy as np
import pytest

from ferrule.core.config import PoolingSpec
from ferrule.core.request import RequestUpdate
from ferrule.distributed import engine_messages as messages
from ferrule.frontend.dispatcher import QueueFullError
from ferrule.frontend.pooling.request import PoolingRequest
from ferrule.frontend.tokenizer import TokenizedPrompt
from tests.support.scripted_engine import STATS, scripted_frontend

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


def make_request(number, length=1):
    prompts = [TokenizedPrompt([index] * length) for index in range(number)]
    spec = PoolingSpec(task="embed", mode="last", causal=True)
    return PoolingRequest(spec, prompts, cache_salts=[None] * number)


def answer(*sequences):
    """Makes a report in which each sequence's row is its prompt's token."""
    rows = {each.request_id: np.array(each.prompt_token_ids, "<f4").tobytes() for each in sequences}
    return messages.Progress([RequestUpdate(i, [], "stop", pooled=rows[i]) for i in rows], STATS)


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


def test_a_slice_is_bounded_in_prompts_and_in_tokens():
    assert [part.indices.start for part in make_request(7).slices(3)] == [0, 3, 6]
    assert [part.indices.start for part in make_request(5, 4096).slices(3)] == [0, 2, 4]


async def test_a_full_queue_refuses_a_new_request_and_delays_one_that_has_begun(byte_tokenizer):
    async with scripted_frontend(byte_tokenizer) as frontend:
        request, dispatcher, engine = make_request(3), frontend.dispatcher, frontend.engine
        running = asyncio.create_task(dispatcher.run_pooling(request))
        await until(lambda: len(engine.submitted) == 2)
        assert [sequence.params for sequence in engine.submitted] == [None, None]
        # Handled without a pause, so that the queue is full again before `running` wakes.
        dispatcher._handle_report(dispatcher.replicas[0], answer(*reversed(engine.submitted)))
        with frontend.submit("abcd"):
            with pytest.raises(QueueFullError):
                await dispatcher.run_pooling(make_request(3))
            await asyncio.sleep(0.05)
            assert not running.done()
        await until(lambda: len(engine.submitted) == 7)
        await engine.report(answer(engine.submitted[-1]))
        await running
    assert [result.values.item() for result in request.results()] == [0, 1, 2]
    assert frontend.metric("prompt_tokens_total") == 3


async def test_cancelling_aborts_what_is_queued_and_sends_no_more(byte_tokenizer):
    async with scripted_frontend(byte_tokenizer) as frontend:
        engine = frontend.engine
        running = asyncio.create_task(frontend.dispatcher.run_pooling(make_request(9)))
        await until(lambda: engine.submitted)
        running.cancel()
        await asyncio.wait([running])
        assert sorted(engine.aborted) == [each.request_id for each in engine.submitted] == [0, 1]

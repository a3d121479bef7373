"""Slices against a queue of four, with the engine's part played from a script."""

import asyncio

import numpy as np
import pytest

from ferrule.core.config import EngineOptions, PoolingSpec
from ferrule.core.request import RequestLimits, RequestUpdate
from ferrule.distributed import engine_messages as messages
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.frontend.dispatcher import QueueFullError
from ferrule.frontend.params import RequestOptions
from ferrule.frontend.pooling.batching import run_pooling
from ferrule.frontend.pooling.request import Pooler, PoolingParams
from ferrule.frontend.tokenizer import TokenizedPrompt
from ferrule.frontend.tokenizer_loader import load_tokenizer
from tests.frontend.test_dispatcher import scripted

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
def pooler(tiny_llama):
    config = resolve_config(EngineOptions(model=str(tiny_llama)))
    pooling = PoolingSpec(task="embed", mode="last", causal=True)
    return Pooler(load_tokenizer(config), config.spec.model_copy(update={"pooling": pooling}))


def request(pooler, number, length=1):
    prompts = [TokenizedPrompt([index] * length) for index in range(number)]
    return pooler.embedding(prompts, PoolingParams(), RequestOptions(), RequestLimits(259, 4096, 0))


def submitted(engine):
    return [
        r for sent in engine.commands if isinstance(sent, messages.Submit) for r in sent.requests
    ]


def answer(*requests):
    """Each row is its prompt's token."""
    rows = {each.request_id: np.array(each.prompt_token_ids, "<f4").tobytes() for each in requests}
    return messages.Progress([RequestUpdate(i, [], "length", pooled=rows[i]) for i in rows], None)


async def until(condition):
    while not condition():
        await asyncio.sleep(0)


def test_a_slice_is_bounded_in_prompts_and_in_tokens(pooler):
    assert [part.start for part in request(pooler, 7).slices(3)] == [0, 3, 6]
    assert [part.start for part in request(pooler, 5, 4096).slices(3)] == [0, 2, 4]


async def test_a_full_queue_refuses_a_new_request_and_delays_one_that_has_begun(pooler):
    async with scripted(pooler.tokenizer) as engine:
        pooling, dispatcher = request(pooler, 3), engine.dispatcher
        running = asyncio.create_task(run_pooling(dispatcher, pooling))
        await until(lambda: len(submitted(engine)) == 2)
        dispatcher._take(dispatcher.replicas[0], answer(*reversed(submitted(engine))))
        with dispatcher.submit(engine.request_state("abcd")):  # before `running` can see the room
            with pytest.raises(QueueFullError):
                await run_pooling(dispatcher, request(pooler, 3))
            await asyncio.sleep(0.05)
            assert not running.done()
        await until(lambda: len(submitted(engine)) == 7)
        await engine.report(answer(submitted(engine)[-1]))
        await running
    assert [result.values.item() for result in pooling.results()] == [0, 1, 2]


async def test_cancelling_aborts_what_is_queued_and_sends_no_more(pooler):
    async with scripted(pooler.tokenizer) as engine:
        running = asyncio.create_task(run_pooling(engine.dispatcher, request(pooler, 9)))
        await until(lambda: submitted(engine))
        running.cancel()
        await asyncio.wait([running])
        assert sorted(engine.aborted) == [each.request_id for each in submitted(engine)] == [0, 1]

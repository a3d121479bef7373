"""Routing, and a replica's death, with the engines' part played from a script."""

import asyncio
from contextlib import ExitStack
from random import Random

import pytest

from ferrule.core.config import EngineOptions
from ferrule.core.engine import EngineStats
from ferrule.core.request import Request, RequestLimits
from ferrule.core.sampling import SamplingParams
from ferrule.distributed import engine_messages as messages
from ferrule.distributed.engine_client import EngineError
from ferrule.distributed.replicas import Replica, route
from ferrule.frontend.dispatcher import Dispatcher
from ferrule.frontend.options import QueueOptions
from ferrule.frontend.params import RequestOptions
from ferrule.frontend.request_state import RequestState
from ferrule.frontend.tokenizer_loader import load_tokenizer

STATS = EngineStats(1, 0, 10, 2, 0, 0, 0, 0, 0)


class Link:
    def __init__(self):
        self.commands, self.queue = [], asyncio.Queue()

    def send(self, command):
        self.commands.append(command)

    async def reports(self):
        while not isinstance(report := await self.queue.get(), EngineError):
            yield report
        raise report


def prompt(seed, length=512):
    return Random(seed).choices(range(1000), k=length)


def send(replicas, tokens, **settings):
    """The number of the replica that takes it. The request stays open."""
    replica = route(replicas, Request(0, tokens, SamplingParams(), **settings))
    replica.num_open += 1
    return replicas.index(replica)


def idle(count, cache_tokens=4096):
    return [Replica(Link(), STATS, cache_tokens) for _ in range(count)]


def test_new_prompts_spread_out_and_a_conversation_stays_with_its_cache():
    replicas = idle(3)
    assert [send(replicas, prompt(seed)) for seed in range(6)] == [0, 1, 2, 0, 1, 2]
    assert [send(replicas, prompt(seed) + [5] * 40) for seed in (2, 5, 1)] == [2, 2, 1]
    assert send(replicas, prompt(2), cache_salt="another tenant") == 0


def test_a_long_shared_prefix_does_not_pile_all_work_on_one_replica():
    replicas = idle(2, 2**20)
    for seed in range(40):
        send(replicas, prompt(0, 8192) + prompt(seed, 32))
    assert [replica.num_open for replica in replicas] == [20, 20]


@pytest.mark.parametrize(("cache_tokens", "expected"), [(4096, 1), (512, 0), (0, 0)])
def test_a_prefix_draws_requests_only_while_the_cache_can_hold_it(cache_tokens, expected):
    replicas = idle(2, cache_tokens)
    replicas[0].num_open = 9
    assert [send(replicas, prompt(seed)) for seed in (1, 2)] == [1, 1]
    replicas[0].num_open = 1
    assert send(replicas, prompt(1)) == expected


def test_a_death_fails_only_that_replicas_requests_and_leaves_no_call_waiting(tiny_llama):
    tokenizer = load_tokenizer(EngineOptions(model=str(tiny_llama)))

    def request_state():
        made = RequestState(tokenizer, RequestLimits(259, 512, 5))
        made.set_params(SamplingParams(n=2), RequestOptions())
        made.set_prompts([tokenizer.encode("a")])
        return made

    async def scenario(stack):
        dying, living = replicas = idle(2)
        dispatcher = Dispatcher(replicas, QueueOptions())
        running = asyncio.create_task(dispatcher.run())
        doomed, spared = (stack.enter_context(dispatcher.submit(request_state())) for _ in range(2))
        call = asyncio.create_task(dispatcher.call("stats"))
        await asyncio.sleep(0)
        living.link.queue.put_nowait(messages.Answer(living.link.commands[-1].call_id, STATS))
        dying.link.queue.put_nowait(EngineError("it broke"))
        assert await call == STATS
        with pytest.raises(EngineError, match=r"^replica 0: it broke$"):
            await anext(aiter(doomed))
        stack.enter_context(dispatcher.submit(request_state()))
        assert (dying.num_open, living.num_open) == (0, 4)

        living.link.queue.put_nowait(EngineError("so did this"))
        assert str(await running) == "replica 1: so did this"
        with pytest.raises(EngineError, match="so did this"):
            await anext(aiter(spared))

    with ExitStack() as stack:
        asyncio.run(asyncio.wait_for(scenario(stack), 60))

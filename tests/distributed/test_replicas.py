"""How requests are routed among replicas."""

from random import Random

import pytest

from ferrule.core.engine import EngineStats
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from ferrule.distributed.replicas import Replica, route

STATS = EngineStats(1, 0, 10, 2, 0, 0, 0, 0, 0)


def prompt(seed, length=512):
    return Random(seed).choices(range(1000), k=length)


def send(replicas, tokens, **settings):
    """Routes a request, which stays open, and returns the number of its replica."""
    replica = route(replicas, Request(0, tokens, SamplingParams(), **settings))
    replica.num_open += 1
    return replicas.index(replica)


def idle(count, cache_tokens=4096):
    return [Replica(None, STATS, cache_tokens) for _ in range(count)]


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

"""Short runs of the soak and of its heavy inputs."""

import asyncio
from collections import Counter
from random import Random

import pytest

from tests.server.pauses import HEAVY_INPUTS, measure
from tests.server.soak import KINDS, check_outcomes, count_outcomes, run_round, soak

pytestmark = pytest.mark.slow


def test_one_round_of_mixed_clients_answers_every_request_once(server):
    kinds, before = KINDS * 3, count_outcomes(server)
    asyncio.run(run_round(server, kinds, 20, Random(0)))
    server.wait_until_idle()
    check_outcomes(Counter(kinds), count_outcomes(server) - before)


@pytest.mark.extended
def test_a_short_soak_with_preemptions_leaks_nothing(tmp_path):
    assert soak(tmp_path, num_requests=500, num_clients=100)["ended"]["completed"] == 350


def test_a_stream_outlives_a_small_copy_of_each_heavy_input(server):
    names = [name for name in HEAVY_INPUTS if "stopped" not in name]  # that one waits for a timeout
    statuses = {name: row["outcome"][:3] for name, row in measure(server, names, scale=0.005)}
    assert {name: status for name, status in statuses.items() if status != "200"} == {
        "nothing": "",
        "n: 128, top_logprobs: 20, max_tokens: 500": "400",
        "a foreign Host": "403",
        "a foreign Origin": "403",
    }

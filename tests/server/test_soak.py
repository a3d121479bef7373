import pytest

from tests.server.pauses import HEAVY_INPUTS, measure
from tests.server.soak import soak


@pytest.mark.slow
def test_a_short_soak_answers_every_request_once(tmp_path):
    assert soak(tmp_path, num_requests=500, num_clients=100)["ended"]["completed"] == 350


@pytest.mark.slow
def test_a_stream_outlives_a_small_copy_of_each_heavy_input(server):
    names = [name for name in HEAVY_INPUTS if "stopped" not in name]  # that one waits for a timeout
    statuses = {name: row["outcome"][:3] for name, row in measure(server, names, scale=0.005)}
    assert {name: status for name, status in statuses.items() if status != "200"} == {
        "nothing": "",
        "n: 128, top_logprobs: 20, max_tokens: 500": "400",
        "a foreign Host": "403",
        "a foreign Origin": "403",
    }

"""Tests of the traffic and the statistics of `ferrule bench serve`, and of its docs."""

import re
from pathlib import Path

import numpy as np
import pytest

from ferrule.bench.report import Report, WorkloadResult
from ferrule.bench.serving.client import Reply, RequestFailed, Usage
from ferrule.bench.serving.options import LoadOptions
from ferrule.bench.serving.report import Failures, Latency, RequestResult, ServingReport, summarize
from ferrule.bench.serving.traffic import PlannedRequest, TokenEstimator, plan_requests
from tests.support.cli import run_cli

LOAD = LoadOptions(
    num_prompts=2001, random_input_len=20, random_output_len=10, request_rate=50, seed=0
)


def plan(**changes):
    return plan_requests(LOAD.model_copy(update=changes), TokenEstimator(fixed_tokens=4))


@pytest.mark.parametrize(("burstiness", "variation"), [(0.25, 2), (1, 1), (float("inf"), 0)])
def test_arrivals_have_the_rate_and_the_burstiness(burstiness, variation):
    gaps = np.diff([request.due for request in plan(burstiness=burstiness)])
    assert gaps.mean() == pytest.approx(1 / 50)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, abs=0.15)


def test_the_prompts_depend_on_the_seed_and_not_on_the_rate():
    def prompts(**changes):
        return [request.prompt for request in plan(num_prompts=9, **changes)]

    assert prompts() == prompts(request_rate=float("inf"))
    assert set(prompts()).isdisjoint(prompts(seed=1))
    assert [request.due for request in plan(num_prompts=1)] == [0]


def test_lengths_cover_their_range_after_the_shared_prefix():
    requests = plan(random_range_ratio=0.2, random_prefix_len=7)
    assert {request.prompt_tokens - 7 for request in requests} == set(range(16, 25))
    assert {request.output_tokens for request in requests} == set(range(8, 13))
    words = [tuple(request.prompt.split()) for request in requests]
    assert [len({each[:length] for each in words}) for length in (7, 8, 12)] == [1, 128, 2001]


def test_each_figure_follows_its_definition():
    request = PlannedRequest(due=0, prompt="", prompt_tokens=9, output_tokens=5)
    results = [
        RequestResult(request, 1, Reply(1, [2, 3, 6], finished=6, usage=Usage(10, 5, 4))),
        RequestResult(request, 1, Reply(3, [6], finished=7, usage=Usage(20, 1, 0))),
        RequestResult(request, 1, RequestFailed("timeout", "late")),
    ]
    report = summarize(
        results, url="", model="", load=LOAD, seconds=4, cpu_seconds=1, percentiles=[25, 99.9]
    )
    means = {name: latency.mean / 1000 for name, latency in report.latency_ms.items()}
    assert means == {"ttft": 2, "itl": 2, "tpot": 1, "e2el": 4.5, "send_delay": 1}
    assert report.latency_ms["ttft"].percentiles == pytest.approx({"25": 1500, "99.9": 2998})
    assert (report.requests_per_second, report.output_tokens_per_second) == (2 / 4, 6 / 4)
    assert (report.total_tokens_per_second, report.cached_prompt_tokens) == (36 / 4, 4)
    assert (report.failed, report.short_replies) == (1, 1)


def test_the_manual_names_every_flag_and_field():
    manual = (Path(__file__).parents[3] / "docs/benchmarks.md").read_text()
    helps = [run_cli("bench", command, "-h").output for command in ("compare", "serve")]
    own = "".join(text.partition("engine options:")[0] for text in helps)
    flags = set(re.findall(r"--(?!help|no-)[a-z][a-z-]+[a-z]", own))
    assert {"--repeats", "--gguf", "--num-prompts"} < flags
    formats = Report, WorkloadResult, ServingReport, Latency, Failures
    fields = {field for each in formats for field in each.model_fields}
    assert (flags | fields) - set(re.findall(r"`([\w-]+)", manual)) == set()

"""An installed backend with its own executor passes the suite and matches transformers."""

import shutil
from pathlib import Path

import pytest

from ferrule.conformance import run_conformance
from tests.plugins.installing import pip_install
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Reference, generate, greedy, open_engine, random_prompts

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("whole")
    project = shutil.copytree(Path(__file__).with_name("ferrule-whole"), root / "project")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(pip_install(root / "site", project))
        yield


@pytest.mark.parametrize("profile", ["small", pytest.param("full", marks=pytest.mark.extended)])
def test_it_passes_the_suite_without_the_runner(profile):
    report = run_conformance("whole", profile=profile)
    assert report.passed, report.summary()
    passed = {result.tier for result in report.results if result.status == "passed"}
    assert passed >= {"packaging", "engine"}
    assert report["ops.linear"].status == "not applicable"


def test_it_matches_transformers_through_chunks_prefix_hits_and_preemption(tmp_path):
    window = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
    model = save_tiny_model(tmp_path, "qwen3", tie_word_embeddings=True, **window)
    shared, *tails = random_prompts(16, 1, 3, 9, 30)
    prompts, reference = [shared + tail for tail in tails], Reference(model)
    params = [greedy(30, logprobs=2)] * 3 + [greedy(30, logprobs=0, prompt_logprobs=2)]
    with open_engine(model, device="whole", num_kv_blocks=8, max_num_batched_tokens=24) as engine:
        generations = generate(engine, prompts, params)
        assert engine.stats().preemptions > 0 < engine.stats().prefix_cache_hits
    assert len(generations[-1].prompt_logprobs) == len(prompts[-1]) - 1
    assert max(map(reference.largest_error, prompts, generations)) < 2e-4

"""Tensor parallelism with real worker processes and gloo."""

from contextlib import closing
from ipaddress import ip_address

import psutil
import pytest

from ferrule import LLM
from ferrule.core.config import EngineOptions
from ferrule.core.errors import BackendError
from ferrule.core.plugins import Plugins
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from ferrule.distributed.launch import launch_engine
from ferrule.distributed.tensor_parallel.local_workers import WORKER_MODULE
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.distributed import faulty_rank
from tests.support.checkpoints import SMOLLM2, save_tiny_model
from tests.support.engines import ForcedTokens, generate, greedy, random_prompts
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow

OPTIONS = {"device": "cpu", "dtype": "float32", "async_scheduling": True, "max_num_seqs": 4}


def launch(model, **options):
    return closing(launch_engine(resolve_config(EngineOptions(model=str(model), **options))))


def worker_processes():
    children = sorted(psutil.Process().children(), key=lambda child: child.pid)
    return [child for child in children if WORKER_MODULE in child.cmdline()]


def values(generation):
    entries = generation.prompt_logprobs + generation.logprobs
    return [value for entry in entries for value in (entry.logprob, *entry.top_logprobs)]


def assert_matches_one_worker(engine, model):
    # Long enough for the large sums, which take another route from three ranks on.
    prompts = random_prompts(470, 9, 20, vocab_size=engine.request_limits.vocab_size)
    params = [
        greedy(6, logprobs=5),
        greedy(6, logprobs=5, prompt_logprobs=5),
        SamplingParams(seed=1, max_tokens=6, logprobs=5, repetition_penalty=1.2, ignore_eos=True),
    ]
    sharded = generate(engine, prompts, params)
    assert engine.settings.overlap
    assert engine.stats().graph_replays >= 5
    assert generate(engine, prompts[1:2], params[1:2]) == sharded[1:2]  # the same bits alone
    (spelt,) = generate(engine, prompts[1:2], greedy(4), ForcedTokens([258, 0, 8, 31]))
    assert spelt.token_ids == [258, 0, 8, 31]
    with launch(model, **OPTIONS) as single:
        for one, other in zip(generate(single, prompts, params), sharded, strict=True):
            assert one.token_ids == other.token_ids
            assert values(other) == pytest.approx(values(one), abs=3e-4)


@pytest.mark.extended
@pytest.mark.parametrize(("model", "size"), [(SMOLLM2, 3), ("openai-community/gpt2", 2)])
def test_a_real_model_gives_the_same_logprobs_as_on_one_worker(model, size):
    with launch(model, tensor_parallel_size=size, **OPTIONS) as engine:
        assert_matches_one_worker(engine, model)
    assert worker_processes() == []


def test_three_workers_match_one_stay_on_loopback_and_end_when_one_is_killed(tmp_path):
    sizes = {"hidden_size": 576, "num_attention_heads": 6, "num_key_value_heads": 3}
    model = save_tiny_model(tmp_path, **sizes)
    with LLM(model, tensor_parallel_size=3, **OPTIONS) as llm:
        engine, workers = llm.engine, worker_processes()
        assert_matches_one_worker(engine, model)
        sockets = [each for worker in workers for each in worker.net_connections("inet")]
        assert sockets
        assert all(ip_address(each.laddr.ip).is_loopback for each in sockets)
        engine.add(Request(-1, [1, 2, 3], greedy(9)))
        engine.step()
        workers[1].kill()
        with pytest.raises(
            BackendError, match=r"^rank 1 failed: its process was killed by signal 9"
        ):
            generate(engine, [[1]], greedy(9))
        wait_until(lambda: not any(worker.is_running() for worker in workers))


def test_one_ranks_bad_graph_turns_graphs_off_on_all_and_its_hang_is_named(
    tiny_llama, caplog, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    plugins = Plugins.discover()
    plugins.add("faulty-rank", faulty_rank)
    options = {"device": "faulty-rank", "tensor_parallel_size": 2, "max_num_seqs": 4}
    options = EngineOptions(model=str(tiny_llama), step_timeout_seconds=3, **options)
    with closing(launch_engine(resolve_config(options, plugins), plugins)) as engine:
        assert len(generate(engine, random_prompts(2, 3, 4), greedy(3))[0].token_ids) == 3
        assert engine.stats().graph_replays == 0
        assert "no graph is replayed: another rank has none" in caplog.text
        (tmp_path / "hang").touch()
        message = r"3 s \(--step-timeout-seconds\): rank 1 is in HangingDevice.upload \S+$"
        with pytest.raises(BackendError, match=message):  # and not rank 0, which waits in gloo
            generate(engine, [[1]], greedy(1))
    assert worker_processes() == []

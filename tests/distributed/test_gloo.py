"""Real ranks over gloo."""

import os
import signal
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
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.distributed import lopsided
from tests.support.checkpoints import SMOLLM2
from tests.support.engines import Spelling, generate, greedy, random_prompts
from tests.support.servers import wait_until

pytestmark = pytest.mark.slow


def launch(model, **options):
    return closing(launch_engine(resolve_config(EngineOptions(model=str(model), **options))))


def rank_processes():
    children = sorted(psutil.Process().children(), key=lambda child: child.pid)
    return [
        child for child in children if "ferrule.distributed.tensor_parallel.rank" in child.cmdline()
    ]


def values(generation):
    entries = generation.prompt_logprobs + generation.logprobs
    return [value for entry in entries for value in (entry.logprob, *entry.top_logprobs)]


@pytest.mark.parametrize(("model", "size"), [(SMOLLM2, 3), ("openai-community/gpt2", 2)])
def test_a_real_model_gives_the_same_logprobs_split_as_whole(model, size):
    options = {"device": "cpu", "dtype": "float32", "async_scheduling": True, "max_num_seqs": 4}
    # Long enough for the large sums, which take another route from three ranks on.
    prompts = [list(range(300, 770)), *random_prompts(9, 20, vocab_size=40_000)]
    params = [
        greedy(6, logprobs=5),
        greedy(6, logprobs=5, prompt_logprobs=5),
        SamplingParams(seed=1, max_tokens=6, logprobs=5, repetition_penalty=1.2, ignore_eos=True),
    ]
    with launch(model, **options) as engine:
        whole = generate(engine, prompts, params)
    with launch(model, tensor_parallel_size=size, **options) as engine:
        split = generate(engine, prompts, params)
        assert engine.settings.overlap
        assert engine.stats().graph_replays >= 5
        assert generate(engine, prompts[1:2], params[1:2]) == split[1:2]  # the same bits alone
        (spelt,) = generate(engine, prompts[1:2], greedy(4), Spelling([258, 0, 8, 31]))
        assert spelt.token_ids == [258, 0, 8, 31]
    for one, other in zip(whole, split, strict=True):
        assert one.token_ids == other.token_ids
        assert values(other) == pytest.approx(values(one), abs=3e-4)
    assert rank_processes() == []


@pytest.mark.parametrize(
    ("how", "message"),
    [
        (signal.SIGKILL, "^rank 1 failed: its process was killed by signal 9"),
        (signal.SIGSTOP, r"^a step took more than 3 s .*: rank 1 does not respond$"),
    ],
)
def test_no_rank_is_stranded_in_a_collective(tiny_llama, how, message):
    options = {"tensor_parallel_size": 2, "step_timeout_seconds": 3, "max_num_seqs": 1}
    with LLM(tiny_llama, device="portable", **options) as llm:
        (output,) = llm.generate("Hi", greedy(3), use_tqdm=False)
        assert len(output.outputs[0].token_ids) == 3
        engine, ranks = llm.engine, rank_processes()
        sockets = [each for rank in ranks for each in rank.net_connections("inet")]
        assert sockets
        assert all(ip_address(each.laddr.ip).is_loopback for each in sockets)
        engine.add(Request(-1, [1, 2, 3], greedy(9)))
        engine.step()
        os.kill(ranks[1].pid, how)
        with pytest.raises(BackendError, match=message):
            engine.step()
        wait_until(lambda: not any(rank.is_running() for rank in ranks))


def test_if_one_ranks_graphs_fail_the_self_check_no_rank_pads_its_steps(tiny_llama, caplog):
    plugins = Plugins.discover()
    plugins.add("lopsided", lopsided)
    options = {"device": "lopsided", "tensor_parallel_size": 2, "max_num_seqs": 4}
    config = resolve_config(EngineOptions(model=str(tiny_llama), **options), plugins)
    with closing(launch_engine(config, plugins)) as engine:
        assert len(generate(engine, random_prompts(2, 3, 4), greedy(3))[0].token_ids) == 3
        assert engine.stats().graph_replays == 0
    assert "no graph is replayed: another rank has none" in caplog.text

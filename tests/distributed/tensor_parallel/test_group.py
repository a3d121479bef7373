"""How a worker group starts, runs and ends. The workers are real processes with no device."""

import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
from itertools import filterfalse
from queue import SimpleQueue
from time import monotonic

import psutil
import pytest

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins
from ferrule.core.request import Request
from ferrule.core.sampling import SamplingParams
from ferrule.core.startup import start_engine
from ferrule.distributed.launch import launch_engine
from ferrule.distributed.tensor_parallel.group import GRACE_SECONDS
from tests.distributed.groups import live_workers, read_states, scripted_config, scripted_plugins
from tests.support.device_free import BackendPlugin, DeviceFreeBackend, device_free_config, oracle
from tests.support.engines import generate, greedy
from tests.support.servers import TIMEOUT, has_exited, wait_until

PROMPTS = [[1, 2, 3], list(range(40)), [7] * 9]
SEEDED = SamplingParams(seed=5, max_tokens=12, logprobs=2, prompt_logprobs=1, logit_bias={3: 1.5})


def launch(folder, size=2, script=None, on_failure=None, **options):
    config = scripted_config(folder, size, script, **options)
    return closing(launch_engine(config, scripted_plugins(), on_failure=on_failure))


def on_one_worker(prompts, params):
    plugins = Plugins()
    plugins.add("tests:device-free", BackendPlugin(DeviceFreeBackend))
    return generate(start_engine(device_free_config(), plugins), prompts, params)


def test_every_option_reaches_every_rank(tmp_path):
    chosen = {
        "num_kv_blocks": 77,
        "revision": "v2",
        "download_dir": "models",
        "runner": "generate",
        "convert": "none",
        "task": "generate",
        "attention_backend": "other",
        "dtype": "float16",
        "quantization": "int8",
        "kv_cache_dtype": "fp8",
        "load_format": "dummy",
        "hf_overrides": {"rope_theta": 5.0},
        "model_impl": "ferrule",
        "max_model_len": 99,
        "max_num_seqs": 20,
        "max_num_batched_tokens": 37,
        "max_logprobs": 3,
        "block_size": 4,
        "gpu_memory_utilization": 0.5,
        "enable_prefix_caching": False,
        "async_scheduling": True,
        "enforce_eager": True,
        "seed": 2**64 - 1,
        "data_parallel_size": 3,
        "master_addr": "localhost",
        "master_port": 1234,
        "distributed_timeout_seconds": 500.5,
        "step_timeout_seconds": 400.5,
    }
    config = scripted_config(tmp_path, **chosen)
    fields = EngineOptions.model_fields
    untried = {name for name in fields if getattr(config, name) == fields[name].default}
    # The tests of several nodes read two of these back. The third excludes `num_kv_blocks`.
    assert untried == {"nnodes", "node_rank", "kv_cache_memory_bytes"}

    with closing(launch_engine(config, scripted_plugins(), replica=2)) as engine:
        assert engine.stats().num_blocks == 77
    for rank, state in zip((0, 1), read_states(tmp_path), strict=True):
        assert EngineConfig(**state["config"]) == config
        assert (state["limits"]["max_sequences"], state["limits"]["max_tokens"]) == (20, 37)
        assert (state["num_blocks"], state["plugins"]) == (77, ["tests:scripted"])
        place = [state["placement"][name] for name in ("rank", "size", "local_rank", "local_size")]
        assert place == [rank, 2, 4 + rank, 6]
        assert state["closed"]
    assert live_workers(tmp_path) == []


def test_all_ranks_and_the_scheduler_hold_the_same_blocks(tmp_path):
    options = {"num_kv_blocks": None, "block_size": 3, "async_scheduling": True}
    with launch(tmp_path, 3, {"room": [900, 700, 800]}, **options) as engine:
        assert engine.stats().num_blocks == 700
        assert [state["num_blocks"] for state in read_states(tmp_path)] == [700] * 3
        assert generate(engine, PROMPTS, SEEDED) == on_one_worker(PROMPTS, SEEDED)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "fault", "faulty_rank", "kind", "message"),
    [
        ("step 3", "raise", 1, BackendError, "^rank 1 failed: ZeroDivisionError: its own error$"),
        ("load", "refuse", 0, ConfigError, "^rank 0 failed: its own refusal$"),
        ("step 3", "die", 1, BackendError, "^rank 1 failed: its process exited with status 7$"),
    ],
)
def test_a_failure_ends_the_group_with_that_ranks_error(
    tmp_path, moment, fault, faulty_rank, kind, message
):
    script = {"fault": fault, "moment": moment, "faulty_rank": faulty_rank}
    with pytest.raises(kind, match=message), launch(tmp_path, script=script) as engine:
        generate(engine, PROMPTS, greedy(9))
    assert live_workers(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "faulty_rank", "option", "seconds"),
    [
        pytest.param("load", 1, "distributed_timeout_seconds", 8, marks=pytest.mark.extended),
        ("step 3", 0, "step_timeout_seconds", 2),
    ],
)
def test_a_hang_names_the_rank_that_the_others_wait_for(
    tmp_path, moment, faulty_rank, option, seconds
):
    script = {"fault": "hang", "moment": moment, "faulty_rank": faulty_rank}
    message = (
        rf"took more than {seconds} s \(--{option.replace('_', '-')}\): "
        rf"rank {faulty_rank} is in ScriptedExecutor._inject_fault \(\S+scripted.py:\d+\)$"
    )
    with (
        pytest.raises(BackendError, match=message),
        launch(tmp_path, script=script, **{option: seconds}) as engine,
    ):
        generate(engine, PROMPTS, greedy(9))
    assert live_workers(tmp_path) == []


@pytest.mark.slow
def test_a_frozen_rank_is_named_though_it_reads_none_of_a_large_plan(tmp_path):
    with launch(tmp_path, step_timeout_seconds=1) as engine:
        os.kill(read_states(tmp_path)[0]["pid"], signal.SIGSTOP)
        began = monotonic()
        with pytest.raises(BackendError, match=r": rank 0 does not respond$"):
            generate(engine, [[1]], greedy(2, stop=["x" * 2**22]))
        assert monotonic() - began >= 1 + GRACE_SECONDS
        wait_until(lambda: live_workers(tmp_path) == [])
        with pytest.raises(BackendError, match="rank 0 does not respond"):
            generate(engine, [[1]], greedy(2))


@pytest.mark.slow
def test_a_rank_killed_while_idle_ends_the_others_at_once(tmp_path):
    failures = SimpleQueue()
    with launch(tmp_path, on_failure=failures.put):
        os.kill(read_states(tmp_path)[1]["pid"], signal.SIGKILL)
        assert "rank 1 failed: its process was killed by signal 9" in str(
            failures.get(True, TIMEOUT)
        )
        wait_until(lambda: live_workers(tmp_path) == [])
    assert failures.empty()


@pytest.mark.slow
def test_ranks_that_sample_differently_are_not_left_to_run_on(tmp_path):
    with (
        launch(tmp_path, script={"fault": "diverge"}) as engine,
        pytest.raises(BackendError, match="rank 1 sampled other tokens than rank 0"),
    ):
        generate(engine, PROMPTS, greedy(2))


@pytest.mark.slow
def test_ctrl_c_leaves_the_group_usable_and_dropping_the_engine_ends_it(tmp_path):
    engine = launch(tmp_path, async_scheduling=True).thing
    frozen = read_states(tmp_path)[1]["pid"]
    os.kill(frozen, signal.SIGSTOP)  # so that the signal finds a step in flight
    engine.add(Request(-1, [1, 2], greedy(400)))
    engine.step()
    threading.Timer(0.3, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    os.kill(frozen, signal.SIGCONT)
    assert generate(engine, [[4, 5]], greedy(6))[0].token_ids == oracle([4, 5], greedy(6)).token_ids
    del engine
    gc.collect()
    assert live_workers(tmp_path) == []


PARENT = """
import sys
from ferrule.distributed.launch import launch_engine
from tests.distributed.groups import scripted_config, scripted_plugins
config = scripted_config(sys.argv[1], 2, {"fault": "hold the GIL", "moment": "load"})
launch_engine(config, scripted_plugins())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a death signal")
def test_a_rank_that_holds_the_gil_dies_with_a_parent_that_is_killed(tmp_path):
    (temp := tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temp), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen([sys.executable, "-c", PARENT, tmp_path], env=environment) as parent:
        try:
            wait_until(lambda: (tmp_path / "holding").exists())
            ranks = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    assert len(ranks) == 2
    try:
        wait_until(lambda: all(map(has_exited, ranks)))
    finally:
        for rank in filterfalse(has_exited, ranks):
            rank.kill()
    assert list(temp.iterdir()) == []


def test_what_cannot_run_on_workers_is_refused_before_any_process_starts(tmp_path):
    plugins = scripted_plugins()
    plugins.add("tests:object", BackendPlugin(DeviceFreeBackend))
    with pytest.raises(ConfigError, match="device 'device-free' has no collectives"):
        launch_engine(device_free_config(tensor_parallel_size=2), plugins)
    with pytest.raises(ConfigError, match="the plugin tests:object exists only in this process"):
        launch_engine(scripted_config(tmp_path), plugins)
    with pytest.raises(ConfigError, match="replicas need `ferrule serve` or `AsyncLLM`"):
        launch_engine(scripted_config(tmp_path, data_parallel_size=2), plugins)
    with pytest.raises(ConfigError, match="only node 0 takes requests"):
        launch_engine(scripted_config(tmp_path, nnodes=2, node_rank=1), plugins)
    with pytest.raises(ConfigError, match="launch_engine"):
        start_engine(scripted_config(tmp_path), plugins)
    assert read_states(tmp_path) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_parallel_size": 3, "nnodes": 2}, "2 nodes cannot share 3 ranks"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "node_rank": 2}, "less than --nnodes"),
        ({"tensor_parallel_size": 2, "nnodes": 2, "data_parallel_size": 2}, "on one machine"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size"),
    ],
)
def test_sizes_that_contradict_each_other_are_refused(options, message):
    with pytest.raises(ConfigError, match=message):
        EngineOptions(model="any", **options)

"""What every rank is told, and how a group ends. The ranks are real processes with no device."""

import gc
import os
import signal
import subprocess
import sys
import threading
from contextlib import closing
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
from tests.distributed.groups import notes, scripted_config, scripted_plugins, survivors
from tests.support.device_free import BackendPlugin, DeviceFreeBackend, device_free_config, oracle
from tests.support.engines import generate, greedy
from tests.support.servers import PATIENCE, has_exited, wait_until

PROMPTS = [[1, 2, 3], list(range(40)), [7] * 9]
SEEDED = SamplingParams(seed=5, max_tokens=12, logprobs=2, prompt_logprobs=1, logit_bias={3: 1.5})


def launch(folder, size=2, script=None, on_failure=None, **options):
    config = scripted_config(folder, size, script, **options)
    return closing(launch_engine(config, scripted_plugins(), on_failure=on_failure))


def unsplit(prompts, params):
    plugins = Plugins()
    plugins.add("tests:device-free", BackendPlugin(DeviceFreeBackend))
    return generate(start_engine(device_free_config(), plugins), prompts, params)


@pytest.mark.parametrize(
    "pool",
    [
        {"num_kv_blocks": 77},
        pytest.param({"kv_cache_memory_bytes": 77 * 64}, marks=pytest.mark.slow),
    ],
)
def test_every_option_reaches_every_rank(tmp_path, pool):
    chosen = pool | {
        "revision": "v2",
        "download_dir": "models",
        "runner": "generate",
        "convert": "none",
        "task": "generate",
        "attention_backend": "other",
        "dtype": "float16",
        "quantization": "int8",
        "load_format": "dummy",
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
    # Those two are read back in the tests of several nodes.
    assert untried | pool.keys() == {
        "nnodes",
        "node_rank",
        "num_kv_blocks",
        "kv_cache_memory_bytes",
    }

    with closing(launch_engine(config, scripted_plugins(), replica=2)) as engine:
        assert engine.stats().num_blocks == 77
    for rank, told in zip((0, 1), notes(tmp_path), strict=True):
        assert EngineConfig(**told["config"]) == config
        assert (told["limits"]["max_sequences"], told["limits"]["max_tokens"]) == (20, 37)
        assert (told["num_blocks"], told["plugins"]) == (77, ["tests:scripted"])
        place = [told["placement"][name] for name in ("rank", "size", "local_rank", "local_size")]
        assert place == [rank, 2, 4 + rank, 6]
        assert told["closed"]
    assert survivors(tmp_path) == []


@pytest.mark.parametrize(
    ("asked", "blocks"), [(None, 700), pytest.param(23, 23, marks=pytest.mark.slow)]
)
def test_all_ranks_and_the_scheduler_hold_the_same_blocks(tmp_path, asked, blocks):
    options = {"num_kv_blocks": asked, "block_size": 3, "async_scheduling": True}
    with launch(tmp_path, 3, {"room": [900, 700, 800]}, **options) as engine:
        assert engine.stats().num_blocks == blocks
        assert [told["num_blocks"] for told in notes(tmp_path)] == [blocks] * 3
        assert generate(engine, PROMPTS, SEEDED) == unsplit(PROMPTS, SEEDED)


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["load", "step 3"])
@pytest.mark.parametrize(
    ("fault", "culprit", "kind", "message"),
    [
        ("raise", 1, BackendError, "^rank 1 failed: ZeroDivisionError: its own error$"),
        ("refuse", 0, ConfigError, "^rank 0 failed: its own refusal$"),
        ("die", 1, BackendError, "^rank 1 failed: its process exited with status 7$"),
    ],
)
def test_a_failure_ends_the_group_with_that_ranks_error(
    tmp_path, moment, fault, culprit, kind, message
):
    script = {"fault": fault, "moment": moment, "culprit": culprit}
    with pytest.raises(kind, match=message), launch(tmp_path, script=script) as engine:
        generate(engine, PROMPTS, greedy(9))
    assert survivors(tmp_path) == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "culprit", "option", "seconds"),
    [("load", 1, "distributed_timeout_seconds", 8), ("step 3", 0, "step_timeout_seconds", 2)],
)
def test_a_hang_names_the_rank_that_the_others_wait_for(tmp_path, moment, culprit, option, seconds):
    script = {"fault": "hang", "moment": moment, "culprit": culprit}
    message = (
        rf"took more than {seconds} s \(--{option.replace('_', '-')}\): "
        rf"rank {culprit} is in ScriptedExecutor._misbehave \(\S+scripted.py:\d+\)$"
    )
    with (
        pytest.raises(BackendError, match=message),
        launch(tmp_path, script=script, **{option: seconds}) as engine,
    ):
        generate(engine, PROMPTS, greedy(9))
    assert survivors(tmp_path) == []


@pytest.mark.slow
def test_a_frozen_rank_is_named_though_a_large_plan_cannot_be_sent_to_it(tmp_path):
    with launch(tmp_path, step_timeout_seconds=1) as engine:
        os.kill(notes(tmp_path)[0]["pid"], signal.SIGSTOP)
        began = monotonic()
        with pytest.raises(BackendError, match=r": rank 0 does not respond$"):
            generate(engine, [[1]], greedy(2, stop=["x" * 2**22]))
        assert monotonic() - began >= 1 + GRACE_SECONDS
        wait_until(lambda: survivors(tmp_path) == [])
        with pytest.raises(BackendError, match="rank 0 does not respond"):
            generate(engine, [[1]], greedy(2))


@pytest.mark.slow
def test_a_rank_killed_while_idle_ends_the_others_at_once(tmp_path):
    failures = SimpleQueue()
    with launch(tmp_path, on_failure=failures.put):
        os.kill(notes(tmp_path)[1]["pid"], signal.SIGKILL)
        assert "rank 1 failed: its process was killed by signal 9" in str(
            failures.get(True, PATIENCE)
        )
        wait_until(lambda: survivors(tmp_path) == [])
    assert failures.empty()


@pytest.mark.slow
def test_ranks_that_sample_differently_are_not_left_to_run_on(tmp_path):
    with (
        launch(tmp_path, script={"fault": "stray"}) as engine,
        pytest.raises(BackendError, match="rank 1 sampled other tokens than rank 0"),
    ):
        generate(engine, PROMPTS, greedy(2))


@pytest.mark.slow
def test_ctrl_c_leaves_the_group_usable_and_dropping_the_engine_ends_it(tmp_path):
    engine = launch(tmp_path, async_scheduling=True).thing
    frozen = notes(tmp_path)[1]["pid"]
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
    assert survivors(tmp_path) == []


ORPHAN_MAKER = """
import sys
from ferrule.distributed.launch import launch_engine
from tests.distributed.groups import scripted_config, scripted_plugins
config = scripted_config(sys.argv[1], 2, {"fault": "hang", "moment": "load"})
launch_engine(config, scripted_plugins())
"""


@pytest.mark.slow
def test_stuck_ranks_leave_with_a_parent_that_is_killed(tmp_path):
    (temp := tmp_path / "tmp").mkdir()
    environment = os.environ | {"TMPDIR": str(temp), "PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-c", ORPHAN_MAKER, tmp_path], env=environment
    ) as parent:
        try:
            wait_until(lambda: (tmp_path / "load.0").exists())
            ranks = psutil.Process(parent.pid).children()
        finally:
            parent.kill()
    assert len(ranks) == 2
    wait_until(lambda: all(map(has_exited, ranks)))
    assert list(temp.iterdir()) == []


def test_what_cannot_be_split_is_refused_before_any_process_starts(tmp_path):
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
    assert notes(tmp_path) == []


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

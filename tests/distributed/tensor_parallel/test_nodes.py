"""Several nodes on loopback. Headless nodes are threads here, with real worker processes."""

import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import psutil
import pytest

from ferrule.core.config import EngineConfig, EngineOptions
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins
from ferrule.distributed.channel import ParentChannel
from ferrule.distributed.launch import launch_engine
from ferrule.distributed.placement import first_placement, with_torchrun_settings
from ferrule.distributed.tensor_parallel import messages
from ferrule.distributed.tensor_parallel.fingerprint import find_mismatch, fingerprint
from ferrule.distributed.tensor_parallel.headless import run_headless
from ferrule.distributed.tensor_parallel.network import reachable_address
from ferrule.distributed.tensor_parallel.rendezvous import (
    _listen,
    admit_nodes,
    bind_channel,
    host_store,
    join,
)
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.distributed import groups
from tests.distributed.groups import (
    free_port,
    live_workers,
    read_states,
    scripted_config,
    scripted_plugins,
)
from tests.support.device_free import oracle
from tests.support.engines import generate, greedy
from tests.support.servers import TIMEOUT, wait_until

pytestmark = pytest.mark.slow


def node_configs(folder, size=2, script=None, **options):
    first = scripted_config(folder, size, script, nnodes=2, master_port=free_port(), **options)
    return first, first.model_copy(update={"node_rank": 1})


@contextmanager
def in_background(work, *arguments):
    with ThreadPoolExecutor(1) as thread:
        yield thread.submit(work, *arguments)


def listening():
    return {c.laddr for c in psutil.Process().net_connections() if c.status == psutil.CONN_LISTEN}


def test_two_nodes_serve_and_end_together(tmp_path):
    configs = node_configs(tmp_path, 4, {"room": [90, 80, 70, 60]}, async_scheduling=True)
    before = listening()
    params = greedy(5, stop=["x" * 9 * 2**20])  # a large message
    with in_background(run_headless, configs[1], scripted_plugins(), 0) as other:
        with closing(launch_engine(configs[0], scripted_plugins())) as engine:
            assert engine.stats().num_blocks == 60
            assert [host for host, _ in listening() - before] == ["127.0.0.1"] * 3
            (done,) = generate(engine, [[1, 2, 3]], params)
        assert other.result(TIMEOUT) is None
    assert done.token_ids == oracle([1, 2, 3], params).token_ids
    for rank, state in zip(range(4), read_states(tmp_path), strict=True):
        assert EngineConfig(**state["config"]) == configs[rank // 2]
        assert (state["placement"]["local_rank"], state["num_blocks"]) == (rank % 2, 60)
    assert live_workers(tmp_path) == []
    assert listening() <= before


@pytest.mark.parametrize(
    ("fault", "moment", "message"),
    [
        ("die", "step 1", "rank 1 on node 1 failed: its process exited with status 7"),
        ("hang", "step 1", r"than 3 s .*: rank 1 on node 1 is in ScriptedExecutor._inject_fault"),
    ],
)
def test_every_node_ends_with_the_error_of_a_remote_rank(tmp_path, fault, moment, message):
    script = {"fault": fault, "moment": moment}
    first, second = node_configs(tmp_path, script=script, step_timeout_seconds=3)
    with in_background(run_headless, second, scripted_plugins(), 0) as other:
        with (
            pytest.raises(BackendError, match=message),
            closing(launch_engine(first, scripted_plugins())) as engine,
        ):
            generate(engine, [[1]], greedy(4))
        with pytest.raises(BackendError, match=message):
            other.result(TIMEOUT)
    assert live_workers(tmp_path) == []


def test_a_node_that_falls_silent_ends_the_group(tmp_path):
    first, second = node_configs(tmp_path, step_timeout_seconds=1)
    with (
        in_background(join, second, scripted_plugins()),
        pytest.raises(BackendError, match="node 1 is lost: it has been silent for 1 s"),
    ):
        launch_engine(first, scripted_plugins())


@pytest.mark.parametrize(
    ("how", "timeout"), [("the connection broke", TIMEOUT), ("it has been silent for 1 s", 1)]
)
def test_a_headless_node_ends_when_node_0_is_lost(tmp_path, how, timeout):
    first, second = node_configs(tmp_path, step_timeout_seconds=timeout)
    plugins = scripted_plugins()
    store = host_store(first)
    with (
        in_background(run_headless, second, plugins, 0) as other,
        closing(ParentChannel(messages.Report)) as channel,
    ):
        assert list(admit_nodes(first, plugins, "session", bind_channel(first, channel))) == [1]
        wait_until(lambda: channel.receive(1) == messages.Heartbeat(1))
        if how == "the connection broke":
            channel.close()
        assert str(other.exception(TIMEOUT)) == f"node 0 is lost: {how}"
    del store


def test_a_node_with_other_plugins_is_refused_on_both_sides_before_any_rank_loads(tmp_path):
    (first, second), more = node_configs(tmp_path), scripted_plugins()
    more.add("tests:more", groups)
    message = "node 1 is refused: the set of plugins is tests:scripted, tests:more there, and"
    with in_background(run_headless, second, more, 0) as other:
        with pytest.raises(ConfigError, match=message):
            launch_engine(first, scripted_plugins())
        with pytest.raises(ConfigError, match=message):
            other.result(TIMEOUT)
    assert read_states(tmp_path) == []


def test_a_node_that_restarts_first_is_not_misled_by_what_a_store_still_holds(tmp_path):
    (first, second), plugins = node_configs(tmp_path), scripted_plugins()
    store = host_store(first)  # as torchrun's, it outlives both attempts
    for session, port in (("first", "1"), ("second", "2")):
        with in_background(join, second, plugins) as joined:
            time.sleep(0.3)
            assert list(admit_nodes(first, plugins, session, (None, [port, port]))) == [1]
            assert joined.result(TIMEOUT) == (session, (f"tcp://127.0.0.1:{port}",) * 2)
    del store


def test_two_nodes_with_one_number_are_refused(tmp_path):
    first = scripted_config(tmp_path, 3, nnodes=3, master_port=free_port())
    arguments = run_headless, first.model_copy(update={"node_rank": 1}), scripted_plugins(), 0
    with in_background(*arguments) as one, in_background(*arguments) as other:
        with pytest.raises(ConfigError, match="two nodes have --node-rank 1"):
            launch_engine(first, scripted_plugins())
        for node in (one, other):
            assert "two nodes have --node-rank 1" in str(node.exception(TIMEOUT))


def test_a_rendezvous_that_cannot_happen_says_why(tmp_path):
    first, second = node_configs(tmp_path, distributed_timeout_seconds=0.3)
    with pytest.raises(
        BackendError, match=r"node 0 did not come to 127.0.0.1, port \d+ within 0.3"
    ):
        run_headless(second, scripted_plugins(), 0)
    with pytest.raises(BackendError, match="node 1 did not come"):
        launch_engine(first, scripted_plugins())
    with (
        socket.create_server(("127.0.0.1", first.master_port)),
        pytest.raises(ConfigError, match="Choose another --master-port"),
    ):
        launch_engine(first, scripted_plugins())


def test_nodes_must_have_one_version_model_and_set_of_flags(tiny_llama, tmp_path, monkeypatch):
    def of(model, **options):
        config = resolve_config(EngineOptions(model=str(model), **options))
        return fingerprint(config, Plugins.discover())

    first, copy = of(tiny_llama), shutil.copytree(tiny_llama, tmp_path / "elsewhere")
    assert find_mismatch(first, of(copy, backend_options={"threads": 1}), 1) is None
    sent = EngineConfig.model_validate_json(
        resolve_config(EngineOptions(model=str(copy))).model_dump_json()
    )
    assert find_mismatch(first, fingerprint(sent, Plugins.discover()), 1) is None
    assert "--max-num-seqs is 3 there, and None" in find_mismatch(
        first, of(copy, max_num_seqs=3), 1
    )

    with (copy / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(bytes(4))
    assert "the model's weights" in find_mismatch(first, of(copy), 1)
    config = copy / "config.json"
    config.write_text(config.read_text().replace("512", "256"))
    assert "the model's config" in find_mismatch(first, of(copy), 1)
    monkeypatch.setattr(
        "ferrule.distributed.tensor_parallel.fingerprint.version", lambda name: "99"
    )
    assert "the version of Ferrule is 99 there" in find_mismatch(first, of(copy), 1)


def test_torchruns_variables_take_the_place_of_the_flags(monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "a", "MASTER_ADDR": "localhost", "MASTER_PORT": 7}
    variables |= {"WORLD_SIZE": 4, "RANK": 3, "LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    assert with_torchrun_settings(EngineOptions(model="m")).tensor_parallel_size == 4
    options = with_torchrun_settings(EngineOptions(model="m", tensor_parallel_size=8))
    assert (options.master_addr, options.master_port) == ("localhost", 7)
    place = first_placement(options)
    assert (place.rank, place.size, place.local_rank, place.local_size) == (6, 8, 2, 4)
    with pytest.raises(ConfigError, match="--nnodes: torchrun has set WORLD_SIZE=4"):
        with_torchrun_settings(EngineOptions(model="m", tensor_parallel_size=2, nnodes=2))


def test_localhost_is_not_announced_to_torchruns_other_machines(monkeypatch):
    assert reachable_address("localhost") in ("127.0.0.1", "::1")
    monkeypatch.setenv("GROUP_WORLD_SIZE", "2")
    assert reachable_address("localhost") is None


def test_localhost_keeps_the_store_on_loopback():
    with _listen("localhost", 0) as listener:
        assert listener.getsockname()[0] == "127.0.0.1"

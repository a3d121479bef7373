"""`ferrule serve` with replicas, under torchrun, and across two network namespaces."""

import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import openai
import psutil
import pytest

from tests.support.checkpoints import save_tiny_model
from tests.support.engines import generate, greedy, open_engine
from tests.support.servers import FERRULE, TIMEOUT, has_exited, run_server, wait_until

# The client marks /v1/completions as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

PROMPT = list(range(3, 90))
FLAGS = ["--device", "cpu", "--max-num-seqs", "2"]
CLIENT = """
import sys, urllib.request as web
request = web.Request(sys.argv[1], sys.argv[2].encode(), {"Content-Type": "application/json"})
print(web.build_opener(web.ProxyHandler({})).open(request).read().decode())
"""


@contextmanager
def running(command, log_path):
    with log_path.open("w") as log:
        environment = os.environ | {"OMP_NUM_THREADS": "1"}
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, env=environment)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()
        process.wait()


def assert_serves(model, process, log_path, prefix=()):
    def url():
        assert process.poll() is None, log_path.read_text()
        return re.search(r"serving .* at (http://\S+)", log_path.read_text())

    body = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    address = f"{wait_until(url)[1]}/v1/completions"
    command = [*prefix, sys.executable, "-c", CLIENT, address, json.dumps(body)]
    (choice,) = json.loads(subprocess.check_output(command, timeout=TIMEOUT))["choices"]
    with open_engine(model, device="cpu", max_num_seqs=1) as engine:
        (whole,) = generate(engine, [PROMPT], greedy(8, logprobs=0))
    expected = [entry.logprob for entry in whole.logprobs]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=5e-3)


def test_tensor_parallel_replicas_outlive_one_another(tmp_path):
    model = save_tiny_model(tmp_path, max_position_embeddings=2**18)
    with run_server(model, *FLAGS, "-dp", 2, "-tp", 2) as server:

        def gauges(name):
            text = server.http.get("/metrics").text
            return list(map(float, re.findall(rf"^ferrule:{name}{{.*}} (\S+)$", text, re.M)))

        def complete(**settings):
            body = {"model": str(model), "extra_body": {"ignore_eos": True}}
            return server.client.completions.create(**body | settings)

        engines = sorted(psutil.Process(server.process.pid).children(), key=lambda each: each.pid)
        ranks = [sorted(engine.children(), key=lambda each: each.pid) for engine in engines]
        assert [len(each) for each in ranks] == [2, 2]
        for first in (3, 4, 3, 4):
            usage = complete(prompt=[first, *PROMPT], max_tokens=1).usage
        assert usage.prompt_tokens_details.cached_tokens == 80
        assert gauges("prefix_cache_hits_total") == [80, 80]

        failing, surviving = (
            complete(prompt=[first, *PROMPT], max_tokens=2**17, stream=True) for first in (3, 4)
        )
        wait_until(lambda: gauges("num_requests_running") == [1, 1])
        ranks[0][1].kill()
        with pytest.raises(openai.APIError, match=r"replica 0: rank 1 failed: .* by signal 9"):
            list(failing)
        assert (gauges("engine_up"), gauges("num_requests_running")) == ([0, 1], [0, 1])
        assert server.http.get("/health").status_code == 200
        assert complete(prompt=[3, *PROMPT], max_tokens=2).usage.completion_tokens == 2
        assert next(surviving).choices
        surviving.close()
        wait_until(lambda: all(map(has_exited, [engines[0], *ranks[0]])))

        server.wait_until_idle()
        ranks[1][0].kill()
        assert server.process.wait(TIMEOUT) == 1
        assert "ferrule: error: replica 1: rank 0 failed" in server.log
        wait_until(lambda: all(map(has_exited, [engines[1], *ranks[1]])))
        assert list(server.temp_folder.glob("ferrule-*")) == []


@contextmanager
def two_namespaces(folder):
    """Makes two network namespaces, joined only to each other. Yields a command to enter each."""

    def enter(holder):
        wait_until(lambda: holder.name() == "sleep" or holder.poll() is not None)
        if holder.poll() is not None:
            pytest.skip("this machine gives its users no network namespaces")
        return ["nsenter", "-t", str(holder.pid), "--user", "--net", "--preserve-credentials"]

    with ExitStack() as stack:
        hold = ["unshare", "--net", "sleep", "infinity"]
        first = enter(stack.enter_context(running(["unshare", "-r", *hold], folder / "first")))
        holder = stack.enter_context(running([*first, *hold], folder / "second"))
        second = enter(holder)
        cable = f"link add cable type veth peer name cable netns {holder.pid}"
        subprocess.run([*first, "ip", *cable.split()], check=True)
        for number, inside in enumerate((first, second), 1):
            script = f"addr add 10.77.0.{number}/24 dev cable\nlink set cable up\nlink set lo up\n"
            subprocess.run([*inside, "ip", "-batch", "-"], input=script, text=True, check=True)
            assert subprocess.check_output([*inside, "ip", "route", "show", "default"]) == b""
        yield first, second


@pytest.mark.extended
def test_two_nodes_in_two_namespaces_serve_until_their_cable_is_cut(tiny_llama, tmp_path):
    flags = [*FLAGS, "-tp", 2, "--nnodes", 2, "--master-addr", "10.77.0.1"]
    command = [*FERRULE, "serve", tiny_llama, *flags, "--step-timeout-seconds", 5]
    logs = tmp_path / "0.log", tmp_path / "1.log"
    with (
        two_namespaces(tmp_path) as (first, second),
        running([*second, *command, "--node-rank", 1, "--headless"], logs[1]) as other,
        running([*first, *command], logs[0]) as head,
    ):
        assert_serves(tiny_llama, head, logs[0], first)
        family = head.children(recursive=True) + other.children(recursive=True)
        assert len(family) == 3
        subprocess.run([*second, "ip", "link", "set", "cable", "down"], check=True)
        assert [node.wait(TIMEOUT) for node in (head, other)] == [1, 1]
        assert "error: node 1 is lost: it has been silent" in logs[0].read_text()
        assert "error: node 0 is lost: it has been silent" in logs[1].read_text()
        wait_until(lambda: all(map(has_exited, family)))


@pytest.mark.extended
def test_torchrun_launches_it_and_stops_it(tiny_llama, tmp_path):
    # In a namespace, since torchrun's store listens on every interface.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    torchrun += ["--master-addr", "10.77.0.1", "--master-port", 29500]
    command, log = [*torchrun, "-m", "ferrule", "serve", tiny_llama, *FLAGS], tmp_path / "log"
    with two_namespaces(tmp_path) as (inside, _), running([*inside, *command], log) as launcher:
        assert_serves(tiny_llama, launcher, log, inside)
        family = launcher.children(recursive=True)
        assert len(family) == 5
        launcher.terminate()
        launcher.wait(TIMEOUT)
        wait_until(lambda: all(map(has_exited, family)))
    assert "ferrule: error" not in log.read_text()

"""How the server and its engine process start, idle and end."""

import shutil
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import openai
import psutil
import pytest
import trustme

from tests.support.servers import ENDLESS, TIMEOUT, has_exited, run_server, wait_until

# The client marks /v1/completions as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

PORTABLE = ["--device", "portable", "--max-num-seqs", "2"]


def open_stream(server, **fields):
    stream = server.client.completions.create(
        model="", prompt="Hi", stream=True, extra_body=ENDLESS | fields
    )
    next(stream)
    return stream


def test_start_up_is_reported_and_prompts_are_not_logged(server):
    server.http.post("/v1/completions", json={"prompt": "a private matter"})
    for topic in ("model:", "device:", "memory:", "engine started", "POST /v1/completions"):
        assert topic in server.log
    assert "private" not in server.log


def test_the_engine_opens_no_network_socket(server):
    assert server.engine_process.net_connections("inet") == []


def test_an_idle_engine_sleeps(server):
    engine = server.engine_process
    assert wait_until(lambda: engine.cpu_percent(interval=0.3) == 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_aborts_running_and_waiting_samples(server, stream):
    with server.send_unread(ENDLESS | {"n": 6, "stream": stream}):
        wait_until(lambda: server.stats()["num_waiting"] == 2)
    server.wait_until_idle()


def test_a_disconnect_leaves_other_clients_running(server):
    with open_stream(server) as staying:
        open_stream(server).close()
        wait_until(lambda: server.stats()["num_running"] == 1)
        assert all(next(staying).choices[0].finish_reason is None for _ in range(50))


def test_a_compiler_may_fail_to_start_and_no_child_outlives_a_killed_server(endless_llama):
    constrained = {"prompt": "Hi", "structured_outputs": {"regex": "a"}}
    with run_server(endless_llama, *PORTABLE) as server, open_stream(server) as other:
        engine = server.engine_process
        soft, hard = engine.rlimit(psutil.RLIMIT_NOFILE)
        engine.rlimit(psutil.RLIMIT_NOFILE, (engine.num_fds(), hard))
        assert server.http.post("/v1/completions", json=constrained).status_code == 500
        engine.rlimit(psutil.RLIMIT_NOFILE, (soft, hard))
        assert server.http.post("/v1/completions", json=constrained).status_code == 200
        assert (server.stats()["num_running"], next(other).choices[0].finish_reason) == (1, None)

        (compile_check,) = engine.children()
        server.process.kill()
        wait_until(lambda: has_exited(engine) and has_exited(compile_check))
        assert not list(server.temp_folder.glob("ferrule-*"))


def test_when_the_engine_dies_requests_fail_and_the_server_exits(endless_llama):
    with run_server(endless_llama, *PORTABLE) as server, ThreadPoolExecutor() as background:
        whole = background.submit(server.http.post, "/v1/completions", json=ENDLESS)
        stream = open_stream(server)
        wait_until(lambda: server.stats()["num_running"] == 2)
        server.engine_process.kill()
        with pytest.raises(openai.APIError, match="killed by signal 9"):
            list(stream)
        assert whole.result().status_code == 503
        with suppress(httpx.TransportError):  # it may have stopped listening already
            assert server.http.get("/health").status_code == 503
        assert server.process.wait(TIMEOUT) == 1
        assert server.log.splitlines()[-1].startswith("ferrule: error: the engine process was")
        assert "Traceback" not in server.log


def test_sigterm_lets_requests_finish_and_fails_those_that_outlast_the_drain(endless_llama):
    with run_server(endless_llama, *PORTABLE, "--shutdown-timeout", 4) as server:
        engine = server.engine_process
        endless, short = open_stream(server), open_stream(server, max_tokens=100)
        server.process.terminate()
        engine.terminate()  # as systemd does, to every process of the service
        assert list(short)[-1].choices[0].finish_reason == "length"
        with pytest.raises(openai.APIError, match="shut down before"):
            list(endless)
        assert server.process.wait(TIMEOUT) == 0
        assert has_exited(engine)
        assert not list(server.temp_folder.glob("ferrule-*"))
        assert "Traceback" not in server.log


def failed_start(model, *flags):
    """Starts a server that must fail, and returns its one error message."""
    with run_server(model, *flags, wait=False) as server:
        assert server.process.wait(TIMEOUT) == 1
        assert "Traceback" not in server.log
        assert server.log.count("ferrule: error: ") == 1
        assert not list(server.temp_folder.glob("ferrule-*"))
        return server.log.splitlines()[-1]


def test_the_port_is_claimed_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        assert f"port {port}: Address already in use" in failed_start("./none", "--port", port)


def test_a_bad_certificate_is_refused_before_the_model_is_looked_for(tmp_path):
    (tmp_path / "cert").write_text("not PEM")
    assert "--ssl-certfile" in failed_start("./none", "--ssl-certfile", tmp_path / "cert")


def test_a_server_takes_vllms_key_certificate_cache_and_tokenizer_and_ends_on_ctrl_c(
    tiny_llama, tmp_path
):
    stored, commit = tmp_path / "models--org--tiny", "0" * 40
    snapshot = shutil.copytree(tiny_llama, stored / "snapshots" / commit)
    (snapshot / "tokenizer.json").unlink()
    (stored / "refs").mkdir()
    (stored / "refs" / "main").write_text(commit)
    authority, certificate = trustme.CA(), tmp_path / "server.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    trust = ssl.create_default_context(cadata=authority.cert_pem.bytes().decode())
    flags = ["--download-dir", tmp_path, "--tokenizer", tiny_llama, "--ssl-certfile", certificate]
    env = {"HF_HUB_OFFLINE": "1", "FERRULE_API_KEY": "", "VLLM_API_KEY": "moved"}
    with (
        run_server(
            "org/tiny", *PORTABLE, *flags, "--disable-uvicorn-access-log", env=env
        ) as server,
        httpx.Client(base_url=server.url, verify=trust, trust_env=False) as client,
    ):
        assert server.url.startswith("https://")
        assert client.post("/v1/completions", json={"prompt": "Hi"}).status_code == 401
        client.headers["Authorization"] = "Bearer moved"
        assert client.post("/v1/completions", json={"prompt": "Hi"}).status_code == 200
        assert "POST" not in server.log
        server.process.send_signal(signal.SIGINT)
        assert server.process.wait(20) == 130  # the client's idle TLS connection is not waited for
        assert "Traceback" not in server.log


def test_an_unknown_device_is_refused_before_the_model_is_looked_for():
    assert "unknown device 'abacus'" in failed_start("./none", "--device", "abacus")


def test_a_damaged_checkpoint_stops_the_server(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs")
    assert "model.safetensors is damaged" in failed_start(folder, *PORTABLE)

"""Starts real `ferrule serve` processes on loopback.

A start costs several seconds of CPU time, so prefer the fixtures in `shared_servers.py`.
"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

FERRULE = [sys.executable, "-m", "ferrule"]
TIMEOUT = 120
"""The seconds after which a wait counts as a hang."""
ENDLESS = {"prompt": "Hi", "max_tokens": 2**17, "ignore_eos": True}
"""A completion request that only an abort ends, on a model with a long enough context."""
_COMMON_LABELS = ("model_name", "engine")


def error_of(response, status=400):
    """Checks that the response is an error of its API with this status, and returns the error."""
    assert response.status_code == status, response.text[:300]
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    is_anthropic = "/v1/messages" in response.url.path
    assert error.keys() == {"message", "type", *(() if is_anthropic else ("param", "code"))}
    return error


def wait_until(condition):
    """Polls until `condition` is true. It must then stay true, or a busy machine may miss it."""
    deadline = time.monotonic() + TIMEOUT
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return outcome


def has_exited(process):
    """Whether the process has ended. A zombie has: many containers never reap orphans."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
    """A server process with its log, an httpx client (`http`) and an OpenAI one (`client`)."""

    def __init__(self, process, log_path, temp_folder, api_key):
        self.api_key = api_key
        self.process = process
        self.temp_folder = temp_folder
        self._log_path = log_path

    @property
    def log(self):
        return self._log_path.read_text()

    @property
    def engine_process(self):
        (child,) = wait_until(psutil.Process(self.process.pid).children)
        return child

    def wait_until_ready(self):
        def url():
            assert self.process.poll() is None, self.log
            return re.search(r"serving .* at (https?://\S+)", self.log)

        self.url = wait_until(url)[1]
        headers = {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, timeout=TIMEOUT, trust_env=False
        )

    @cached_property
    def client(self):
        import openai  # it takes a second, and many users of this file never need it

        return openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.api_key or "unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(timeout=TIMEOUT, trust_env=False),
        )

    def stats(self):
        return self.http.get("/stats").json()

    def metrics(self):
        """Returns each sample's value, keyed by its name and its uncommon labels' values."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            " ".join([name, *(v for k, v in labels.items() if k not in _COMMON_LABELS)]): value
            for family in families
            for name, labels, value, *_ in family.samples
        }

    def connect(self):
        return socket.create_connection(("127.0.0.1", urlsplit(self.url).port), TIMEOUT)

    def send_unread(self, body, length=None, path="/v1/completions"):
        """Sends a request on a raw socket, and returns the socket unread."""
        connection, content = self.connect(), json.dumps(body)
        connection.sendall(
            f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Authorization: Bearer {self.api_key}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {length or len(content)}\r\n\r\n{content}".encode()
        )
        return connection

    def occupancy(self):
        """Returns the numbers of running and of waiting sequences, at one moment."""
        stats = self.stats()
        return stats["num_running"], stats["num_waiting"]

    def load(self):
        """Returns the engine's requests plus its held KV blocks, which is 0 when it is idle."""
        stats = self.stats()
        return stats["num_running"] + stats["num_waiting"] + stats["num_blocks_held"]

    def wait_until_idle(self):
        wait_until(lambda: self.load() == 0)


@contextmanager
def run_server(model, *flags, wait=True, api_key=None, env=None):
    """Runs a server until the block ends.

    `api_key` is only what the clients send. Give it to the server in `flags` or `env`.
    """
    inherited = {name: value for name, value in os.environ.items() if "_API_KEY" not in name}
    with tempfile.TemporaryDirectory() as folder:
        log_path, temp_folder = Path(folder, "log"), Path(folder, "tmp")
        temp_folder.mkdir()
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [*FERRULE, "serve", str(model), "--port", "0", *map(str, flags)],
                stdout=log,
                stderr=log,
                # torch's threads would compete with the frontend and the test for the cores.
                env=inherited | {"TMPDIR": str(temp_folder), "OMP_NUM_THREADS": "1"} | (env or {}),
            )
        server = Server(process, log_path, temp_folder, api_key)
        try:
            if wait:
                server.wait_until_ready()
            yield server
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()
            process.wait()


def checked_after_test(server):
    """Yields a shared server to one test, and then checks that it is idle and logged no crash."""
    log_start = len(server.log)
    yield server
    server.wait_until_idle()
    assert "Traceback" not in server.log[log_start:]


def read_to_end(connection):
    received = bytearray()
    with suppress(ConnectionError):
        while data := connection.recv(2**16):
            received += data
    return received

"""Real `ferrule serve` processes on loopback."""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

FERRULE = [sys.executable, "-m", "ferrule"]
PATIENCE = 120
"""Seconds after which something is taken to hang."""
ENDLESS = {"prompt": "Hi", "max_tokens": 2**17, "ignore_eos": True}
_COMMON_LABELS = ("model_name", "engine")


def error_of(response, status=400):
    assert response.status_code == status, response.text[:300]
    assert response.headers["content-type"] == "application/json"
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return outcome


def has_exited(process):
    """An orphan stays a zombie where nothing reaps it, as in many containers."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Server:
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
            base_url=self.url, headers=headers, timeout=PATIENCE, trust_env=False
        )
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.api_key or "unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(timeout=PATIENCE, trust_env=False),
        )

    def stats(self):
        return self.http.get("/stats").json()

    def metrics(self):
        """Each sample by its name, followed by the values of labels of its own."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {
            " ".join([name, *(v for k, v in labels.items() if k not in _COMMON_LABELS)]): value
            for family in families
            for name, labels, value, *_ in family.samples
        }

    def connect(self):
        return socket.create_connection(("127.0.0.1", urlsplit(self.url).port), PATIENCE)

    def send_unread(self, body, length=None):
        """A connection that has sent a completion request, and reads only if told to."""
        connection, content = self.connect(), json.dumps(body)
        connection.sendall(
            "POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            f"Authorization: Bearer {self.api_key}\r\nContent-Type: application/json\r\n"
            f"Content-Length: {length or len(content)}\r\n\r\n{content}".encode()
        )
        return connection

    def load(self):
        stats = self.stats()
        return stats["num_running"] + stats["num_waiting"] + stats["num_blocks_held"]

    def wait_until_idle(self):
        wait_until(lambda: self.load() == 0)


@contextmanager
def run_server(model, *flags, wait=True, api_key=None, env=None):
    """`api_key` is what the clients send; `flags` or `env` must tell the server."""
    inherited = {name: value for name, value in os.environ.items() if "_API_KEY" not in name}
    with tempfile.TemporaryDirectory() as folder:
        log_path, temp_folder = Path(folder, "log"), Path(folder, "tmp")
        temp_folder.mkdir()
        with log_path.open("w") as log:
            process = subprocess.Popen(
                [*FERRULE, "serve", str(model), "--port", "0", *map(str, flags)],
                stdout=log,
                stderr=log,
                # torch's threads would fight the front and the test for the cores.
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

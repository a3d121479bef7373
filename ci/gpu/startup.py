"""The GPU step that measures how long `ferrule serve` takes to become healthy."""

import os
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from time import perf_counter, sleep

import transformers
from tokenizers import Tokenizer, models

from ci.gpu.context import StepContext, report


def startup(context: StepContext) -> None:
    """Times the command until `/health` answers, with the caches empty and then filled."""
    folder = context.model_folder("qwen3-0.6b")
    words = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    flags = [f"--{name}={value}" for name, value in context.options.items()]
    caches = {"TRITON_CACHE_DIR": f"{folder}/kernels", "FERRULE_CACHE_DIR": f"{folder}/cache"}
    for cache in ("empty", "filled"):
        arguments = [str(folder), "--load-format=dummy", *flags]
        with context.alone():
            seconds = _seconds_to_serve(arguments, os.environ | caches)
        report(f"seconds to serve, caches {cache}", seconds, at_most=20)


def _seconds_to_serve(arguments: list[str], environment: dict[str, str]) -> float:
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "ferrule", "serve", *arguments, "--port", str(port)]
    start = perf_counter()
    with subprocess.Popen(command, env=environment) as server:
        try:
            while not _is_healthy(port):
                if server.poll() is not None:
                    raise SystemExit("the server did not start")
                sleep(0.05)
            return perf_counter() - start
        finally:
            server.terminate()


def _is_healthy(port: int) -> bool:
    with closing(HTTPConnection("127.0.0.1", port, timeout=1)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False

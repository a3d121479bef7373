"""Measures how heavy inputs delay a live stream: `python -m tests.server.pauses [MODEL]`.

It reports the stream's longest pause, the slowest answer of `/health`, the most CPU time that the
HTTP process used during one such answer, and that process's growth. The CPU time shows how long the
event loop was held, even on a busy machine. Times are reported and never asserted.
"""

import argparse
import json
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import pairwise

import httpx
import psutil

from tests.support.checkpoints import save_tiny_model
from tests.support.servers import ENDLESS, run_server, wait_until

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
SHORT = {"prompt": "Hi", "max_tokens": 2, "ignore_eos": True}
HELLO = {"messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
_LONGEST_REQUEST_SECONDS = 3600


class Sender:
    """Sends the heavy inputs at `scale` times their size. Each method returns the outcome."""

    def __init__(self, server, scale):
        self.server = server
        self.scale = scale
        tokens = server.http.post("/tokenize", json={"prompt": "a", "add_special_tokens": False})
        (self.letter,) = tokens.json()["tokens"]

    def scaled(self, size):
        return max(2, int(size * self.scale))

    def post(self, path, body, **headers):
        """Posts a body. Parsing the reply would hold this process's GIL, and look like a pause."""
        with self.server.http.stream(
            "POST",
            path,
            content=body if isinstance(body, str) else json.dumps(body),
            headers={"content-type": "application/json"} | headers,
            timeout=_LONGEST_REQUEST_SECONDS,
        ) as response:
            size = sum(map(len, response.iter_raw()))
        return f"{response.status_code}" + (f", {size / 1e6:.0f} MB" if size > 1e6 else "")

    def post_repeated(self, path, field, item, size=8_000_000, **fields):
        items = f"{item}," * (self.scaled(size) // (len(item) + 1))
        rest = "".join(f", {json.dumps(k)}: {json.dumps(v)}" for k, v in fields.items())
        return self.post(path, f'{{"{field}": [{items}{item}]{rest}}}')

    def short_request_behind(self, first, **fields):
        """Times a short request while `first` is in the engine."""
        before = self.server.stats()["prefix_cache_queries"]
        with self.server.send_unread(first):
            wait_until(lambda: self.server.stats()["prefix_cache_queries"] > before)
            began = time.monotonic()
            status = self.post(COMPLETIONS, SHORT | fields)
            return f"{status} after {time.monotonic() - began:.2f} s"

    def many_samples(self, **fields):
        return self.short_request_behind(
            SHORT | {"n": self.scaled(128), "max_tokens": self.scaled(200)}, **fields
        )

    def near_stops(self):
        stops = [f"{'a' * 510}{index:02}" for index in range(32)]
        forced = {"logit_bias": {self.letter: 100}, "max_tokens": self.scaled(1000), "n": 8}
        return self.post(COMPLETIONS, SHORT | forced | {"stop": stops})

    def logprobs(self, n, max_tokens):
        fields = {"n": n, "logprobs": True, "top_logprobs": 20, "max_tokens": max_tokens}
        return self.post(CHAT, HELLO | fields)

    def grammar(self, text):
        return self.post(COMPLETIONS, SHORT | {"structured_outputs": {"grammar": text}})

    def grammar_with_its_process_stopped(self):
        self.grammar('start: "b"')
        with ExitStack() as stack:
            for child in self.server.engine_process.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.suspend()
                    stack.callback(_resume, child)
            return self.grammar('start: "c"')

    def long_lists(self):
        ids = list(range(3, 203))
        lists = {"logit_bias": dict.fromkeys(ids, 1), "stop_token_ids": ids, "max_tokens": 1}
        stops = [f"{index:02}" * 256 for index in range(32)]
        return self.post(COMPLETIONS, lists | {"prompt": ["a"] * self.scaled(4000), "stop": stops})

    def tiny_chunks(self):
        head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n"
        body = json.dumps(SHORT).ljust(self.scaled(200_000))
        chunks = "".join(f"1\r\n{char}\r\n" for char in body)
        with self.server.connect() as connection:
            connection.sendall(
                f"{head}Content-Type: application/json\r\n\r\n{chunks}0\r\n\r\n".encode()
            )
            return connection.recv(12)[-3:].decode()

    def many_bodies(self):
        body = json.dumps(SHORT | {"user": "a" * self.scaled(8_000_000)})
        with ThreadPoolExecutor(clients := self.scaled(80)) as pool:
            statuses = Counter(pool.map(self.post, [COMPLETIONS] * clients, [body] * clients))
        return ", ".join(f"{status} for {count}" for status, count in sorted(statuses.items()))

    def idle_connections(self):
        frontend = psutil.Process(self.server.process.pid)
        soft, hard = frontend.rlimit(psutil.RLIMIT_NOFILE)
        with ExitStack() as stack:
            frontend.rlimit(psutil.RLIMIT_NOFILE, (128, hard))
            stack.callback(frontend.rlimit, psutil.RLIMIT_NOFILE, (soft, hard))
            for _ in range(self.scaled(150)):
                stack.enter_context(self.server.connect())
            began = time.monotonic()
            with self.server.send_unread(SHORT) as last:
                return f"{last.recv(12)[-3:].decode()} after {time.monotonic() - began:.2f} s"


HEAVY_INPUTS = {
    "nothing": lambda s: time.sleep(2 * s.scale) or "",
    "n: 128, then two tokens at priority -100": lambda s: s.many_samples(priority=-100),
    "n: 128, then two tokens at equal priority": Sender.many_samples,
    "a prompt of 2,000 tokens, then a short one": lambda s: s.short_request_behind(
        SHORT | {"prompt": [s.letter] * s.scaled(2000)}
    ),
    "a grammar of 20,000 newlines and one rule": lambda s: s.grammar(
        "\n" * s.scaled(20_000) + 'start: "a"'
    ),
    "a grammar whose process is stopped": Sender.grammar_with_its_process_stopped,
    "32 stop strings of 512 characters that nearly match": Sender.near_stops,
    "n: 128, top_logprobs: 20, max_tokens: 500": lambda s: s.logprobs(128, 500),
    "the same with the largest max_tokens allowed, 390": lambda s: s.logprobs(
        s.scaled(128), s.scaled(390)
    ),
    "4,000 prompts with long lists of stops and biases": Sender.long_lists,
    "8 MB of [] in metadata": lambda s: s.post_repeated(COMPLETIONS, "metadata", "[]", **SHORT),
    "as many [] as are allowed": lambda s: s.post_repeated(
        COMPLETIONS, "metadata", "[]", 786_000, **SHORT
    ),
    "8 MB of floats": lambda s: s.post_repeated(COMPLETIONS, "metadata", "1e-99", **SHORT),
    "8 MB of token ids as a prompt, cut to 100": lambda s: s.post_repeated(
        COMPLETIONS, "prompt", "5", truncate_prompt_tokens=100
    ),
    "8 MB of token ids to detokenize": lambda s: s.post_repeated("/detokenize", "tokens", "5"),
    "8 MB of text to tokenize": lambda s: s.post(
        "/tokenize", {"prompt": "1 " * s.scaled(4_000_000), "return_token_strs": True}
    ),
    "50,000 messages": lambda s: s.post_repeated(
        "/tokenize", "messages", '{"role":"user","content":"a"}', 1_500_000
    ),
    "a body in 200,000 chunks of one byte": Sender.tiny_chunks,
    "80 bodies of 8 MB at once": Sender.many_bodies,
    "150 idle connections with 128 descriptors": Sender.idle_connections,
    "a foreign Host": lambda s: s.post("/reset_prefix_cache", {}, host="other.example"),
    "a foreign Origin": lambda s: s.post("/reset_prefix_cache", {}, origin="http://other.example"),
    "control characters in X-Forwarded-For": lambda s: s.post(
        COMPLETIONS, SHORT, **{"x-forwarded-for": "a\x1b[2Jb"}
    ),
}


def _resume(process):
    with suppress(psutil.NoSuchProcess):
        process.resume()


def beside_a_stream(server, send):
    """Calls `send` while one client reads a stream and another polls `/health`."""
    frontend, is_over = psutil.Process(server.process.pid), threading.Event()
    arrivals, probes, held, memory = [], [], [], [frontend.memory_info().rss]

    def read_streams():
        body = ENDLESS | {"stream": True, "return_token_ids": True, "max_tokens": 4000}
        while True:
            with server.http.stream("POST", COMPLETIONS, json=body) as response:
                for line in filter(None, response.iter_lines()):
                    assert line.startswith(('data: {"id"', "data: [DONE]")), line
                    was_over = is_over.is_set()
                    arrivals.append(time.monotonic())
                    if was_over:
                        return

    def poll_health():
        with httpx.Client(
            base_url=server.url, timeout=None, verify=False, trust_env=False
        ) as client:
            while not probes or not is_over.wait(0.01):
                began, used = time.monotonic(), sum(frontend.cpu_times()[:2])
                client.get("/health").raise_for_status()
                held.append(sum(frontend.cpu_times()[:2]) - used)
                probes.append(time.monotonic() - began)
                memory.append(frontend.memory_info().rss)

    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(read_streams), pool.submit(poll_health)]
        try:
            wait_until(lambda: (arrivals and probes) or any(each.done() for each in watchers))
            outcome = send()
        finally:
            is_over.set()
        for watcher in watchers:
            watcher.result()
    server.wait_until_idle()
    return {
        "outcome": outcome,
        "longest pause": max(later - earlier for earlier, later in pairwise(arrivals)),
        "slowest /health": max(probes),
        "loop held": max(held),
        "growth": (max(memory) - memory[0]) / 2**20,
    }


def measure(server, names=HEAVY_INPUTS, scale=1):
    sender = Sender(server, scale)
    for name in names:
        yield name, beside_a_stream(server, lambda name=name: HEAVY_INPUTS[name](sender))
    assert "Traceback" not in server.log, server.log


def report(model=None, only=""):
    """Prints a Markdown table. The default model has two layers and random weights."""
    with ExitStack() as stack:
        if model is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            model = save_tiny_model(folder, max_position_embeddings=8192)
        server = stack.enter_context(run_server(model))
        print(
            "| Input | Outcome | Stream's longest pause | Slowest `/health` | Loop held | Growth |"
        )
        print("|---|---|---|---|---|---|")
        row = "| {} | {} | {:.2f} s | {:.2f} s | {:.2f} s | {:.0f} MiB |"
        for name, figures in measure(
            server, [name for name in HEAVY_INPUTS if re.search(only, name)]
        ):
            print(row.format(name, *figures.values()), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?")
    parser.add_argument("--only", default="", help="Send the inputs whose name matches this regex.")
    report(**vars(parser.parse_args()))

"""A bounded soak on loopback: `python -m tests.server.soak [REQUESTS [CLIENTS]]`.

A fifth of the requests disconnect and a tenth are invalid. Each of the others asks for a text that
is its own, so an answer that is lost, doubled or sent to another client shows. Then each
heavy input of `pauses` is sent beside a live stream.
"""

import asyncio
import json
import sys
import tempfile
import time
from collections import Counter
from random import Random

import aiohttp
import psutil

from tests.server import pauses
from tests.support.checkpoints import save_tiny_model
from tests.support.servers import TIMEOUT, run_server, wait_until

ROUNDS = 5
MAX_GROWTH_MIB = 16
"""The memory that all processes may gain between the ends of the first and last rounds."""

KINDS = ["stream"] * 7 + ["whole"] * 5 + ["grammar"] * 2 + ["leave early", "leave midway"] * 2
KINDS += ["bad field", "bad grammar"]
BAD_FIELDS = [{"top_p": 2}, {"prompt": [-1]}, {"n": 10**6}, {"stop": 5}, {"suffix": "x"}]
# A pool of one full sequence is too small for a full batch, so requests are preempted too.
FLAGS = ["--max-num-seqs", 64, "--block-size", 16, "--num-kv-blocks", 256, "--api-key", "key"]
# What glibc keeps of freed memory otherwise moves the readings by 10 MiB from round to round.
TIGHT_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}


async def send(session, server, kind, random):
    token_id, length = random.randrange(3, 97), random.randrange(1, 48)
    # New prompts of old words: the tokenizer caches 10,000 words, which would look like a leak.
    digits = " ".join(str(random.randrange(10**9)))
    body = {
        "prompt": "shared prefix " * random.randrange(4) + digits,
        "logit_bias": {token_id: 100},
        "max_tokens": length,
        "n": random.choice([1, 1, 1, 2]),
        "stream": kind != "whole",
    }
    expected = [(chr(token_id + 30) * length, "length")] * body["n"]
    if kind == "grammar":
        text = str(random.randrange(10**6))
        body |= {"structured_outputs": {"choice": [text]}, "max_tokens": 8}
        expected = [(text, "stop")] * body["n"]
    elif kind.startswith("leave"):
        body["max_tokens"] = 4000
    elif kind.startswith("bad"):
        bad_grammar = {"structured_outputs": {"regex": "("}}
        body |= random.choice(BAD_FIELDS) if kind == "bad field" else bad_grammar

    if kind == "leave early":  # before it is read, while it is tokenized, or in the queue
        with server.send_unread(body | {"stream": random.random() < 0.5}):
            await asyncio.sleep(random.choice([0, 0.002, 0.05]))
        return
    async with session.post("/v1/completions", json=body) as response:
        assert response.status == (400 if kind.startswith("bad") else 200), await response.text()
        if kind == "leave midway":
            await response.content.readline()
            response.close()
        elif kind.startswith("bad"):
            assert (await response.json())["error"]["param"]
        else:
            assert choices_in(await response.text(), body) == expected


def choices_in(reply, body):
    chunks = [reply]
    if body["stream"]:
        *chunks, last = (event.removeprefix("data: ") for event in reply.strip().split("\n\n"))
        assert last == "[DONE]"
    texts, reasons = [""] * body["n"], [None] * body["n"]
    for choice in (choice for chunk in chunks for choice in json.loads(chunk)["choices"]):
        assert reasons[choice["index"]] is None, "output after the end"
        texts[choice["index"]] += choice["text"]
        reasons[choice["index"]] = choice["finish_reason"]
    return list(zip(texts, reasons, strict=True))


async def run_round(server, kinds, num_clients, random):
    async def client():
        async with aiohttp.ClientSession(
            server.url,
            headers={"Authorization": f"Bearer {server.api_key}"},
            timeout=aiohttp.ClientTimeout(TIMEOUT),
        ) as session:
            for kind, seed in work:
                await send(session, server, kind, Random(seed))

    work = iter([(kind, random.random()) for kind in random.sample(kinds, len(kinds))])
    await asyncio.gather(*(client() for _ in range(num_clients)))


def count_outcomes(server):
    metrics, outcomes = server.metrics(), ("completed", "failed", "aborted")
    return Counter({o: int(metrics[f"ferrule:requests_ended_total {o}"]) for o in outcomes})


def check_outcomes(sent, ended):
    """Checks the server's counts of ended requests against the kinds that were sent."""
    assert ended["completed"] == sent["stream"] + sent["whole"] + sent["grammar"]
    assert ended["failed"] == sent["bad grammar"]  # the other refusals are never queued
    assert 0 <= ended["aborted"] - sent["leave midway"] <= sent["leave early"]


def soak(folder, num_requests, num_clients):
    """Runs the soak on a new server and returns its figures. A fault raises `AssertionError`."""
    kinds, random = KINDS * (num_requests // ROUNDS // len(KINDS)), Random(0)
    model = save_tiny_model(folder, max_position_embeddings=4096)
    with run_server(model, *FLAGS, api_key="key", env=TIGHT_MALLOC) as server:
        frontend, began, memory = psutil.Process(server.process.pid), time.monotonic(), []
        server.wait_until_idle()
        open_files = frontend.num_fds()
        for _ in range(ROUNDS):
            asyncio.run(run_round(server, kinds, num_clients, random))
            wait_until(lambda: frontend.num_fds() <= open_files and server.load() == 0)
            processes = [frontend, *frontend.children(recursive=True)]
            memory.append(round(sum(each.memory_info().rss for each in processes) / 2**20, 1))
        ended, stats = count_outcomes(server), server.stats()
        assert "Traceback" not in server.log

    sent = Counter(kinds * ROUNDS)
    check_outcomes(sent, ended)
    assert stats["num_blocks_held"] == 0
    assert memory[-1] - memory[0] < MAX_GROWTH_MIB, memory
    return {
        "sent": dict(sent),
        "ended": dict(ended),
        "preemptions": stats["preemptions"],
        "resident MiB after each round": memory,
        "seconds": round(time.monotonic() - began),
    }


def main(num_requests=5000, num_clients=200):
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(soak(folder, num_requests, num_clients), indent=2))
    pauses.report()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

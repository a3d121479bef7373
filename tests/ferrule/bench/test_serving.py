"""Tests of `ferrule bench serve`, against a real server and against scripted ones on loopback."""

import json
import re
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from ferrule.core.errors import ConfigError, FerruleError
from tests.support.cli import run_cli
from tests.support.servers import TIMEOUT, run_server

STREAM = b"HTTP/1.0 200 OK\r\nContent-Type: text/event-stream\r\n\r\n"


def events(*chunks):
    return b"".join(b"data: %s\n\n" % json.dumps(chunk).encode() for chunk in chunks)


def text(piece, finish_reason=None):
    return {"choices": [{"text": piece, "finish_reason": finish_reason}]}


def status(code, body, headers=""):
    return f"HTTP/1.0 {code} X\r\n{headers}\r\n{json.dumps(body)}".encode()


def good_reply(body):
    """Returns a valid stream, whose usage counts a token for each word of the prompt plus 3."""
    count, prompt = body["max_tokens"], body.get("prompt") or body["messages"][0]["content"]
    usage = {"prompt_tokens": 3 + len(prompt.split()), "completion_tokens": count}
    chunks = [*[text("a")] * count, text("", "length"), {"choices": [], "usage": usage}]
    return STREAM + events(*chunks) + b"data: [DONE]\n\n"


class Scripted(BaseHTTPRequestHandler):
    def do_GET(self):
        self.wfile.write(self.server.list_models())

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append((self.path, self.headers, body))
        is_calibration = body["max_tokens"] == 1
        reply = (self.server.answer_calibration if is_calibration else self.server.answer)(body)
        with suppress(ConnectionError):
            self.wfile.write(reply)


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture
def scripted():
    with ScriptedServer(("127.0.0.1", 0), Scripted) as server:
        server.url, server.seen = f"http://127.0.0.1:{server.server_port}", []
        server.list_models = lambda: status(200, {"data": [{"id": "first"}, {"id": "second"}]})
        server.answer = server.answer_calibration = good_reply
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def _in_an_empty_folder_with_no_key(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("FERRULE_API_KEY", "OPENAI_API_KEY"):
        monkeypatch.delenv(name, raising=False)


def invoke(*arguments):
    return run_cli("bench", "serve", *arguments)


def bench(server, *flags):
    done = invoke("--base-url", server.url, "--json", "report.json", *flags)
    report = json.loads(Path("report.json").read_text())
    assert done.exit_code == bool(report["failed"])
    return report | {"printed": done.output}


@pytest.fixture(scope="module")
def real(tiny_llama):
    with run_server(tiny_llama, "--served-model-name", "tiny") as server:
        yield server


@pytest.mark.slow
def test_the_batch_workload_runs_on_a_real_server(real):
    # This tokenizer counts bytes, and n words are 4n - 1 of them.
    report = bench(real, "--input-len", 127)
    assert (report["version"], report["model"], report["completed"]) == (1, "tiny", 32)
    assert (report["prompt_tokens"], report["output_tokens"]) == (32 * 127, 32 * 64)
    assert report["cached_prompt_tokens"] == report["short_replies"] == 0
    assert report["output_tokens_per_second"] == pytest.approx(32 * 64 / report["seconds"])
    latency = report["latency_ms"]
    assert 0 < latency["ttft"]["mean"] < latency["e2el"]["mean"] < 1000 * report["seconds"]
    assert re.search(r"time to first token.*inter-token.*end-to-end", report["printed"], re.S)


@pytest.mark.slow
def test_only_a_repeated_seed_or_a_shared_prefix_finds_the_cache(real):
    few = ["--num-prompts", 2, "--output-len", 2, "--num-warmups", 2]
    first, second = bench(real, *few), bench(real, *few)
    assert first["cached_prompt_tokens"] == second["cached_prompt_tokens"] == 0
    assert bench(real, *few, "--seed", first["load"]["seed"])["cached_prompt_tokens"] >= 2 * 96
    shared = bench(real, *few, "--random-prefix-len", 64, "--max-concurrency", 1)
    assert shared["cached_prompt_tokens"] == 64


@pytest.mark.slow
def test_chat_prompts_have_their_length_with_the_template(real):
    flags = ["--backend", "openai-chat", "--num-prompts", 4, "--request-rate", 100]
    report = bench(real, *flags, "--output-len", 5, "--extra-body", '{"min_tokens": 5}')
    assert report["url"] == f"{real.url}/v1/chat/completions"
    assert report["prompt_tokens"] == pytest.approx(4 * 128, abs=4 * 2)
    assert report["output_tokens"] == 4 * 5


@pytest.mark.slow
def test_a_real_servers_refusals_are_shown(real):
    report = bench(real, "--num-prompts", 3, "--input-len", 600)
    assert report["failures"]["http 400"]["count"] == 3
    assert "512" in report["failures"]["http 400"]["first_message"]
    assert report["latency_ms"]["ttft"] is None
    with pytest.raises(FerruleError, match=r"http 404: .*'other'.*Check .*--model"):
        bench(real, "--model", "other")


def test_the_default_load_is_the_batch_workload(scripted):
    together = threading.Barrier(32, timeout=TIMEOUT)
    scripted.answer = lambda body: (together.wait(), good_reply(body))[1]
    report = bench(scripted)
    assert (report["prompt_tokens"], report["output_tokens"]) == (32 * 128, 32 * 64)
    assert report["latency_ms"]["itl"]["samples"] == 32 * 63
    path, headers, body = scripted.seen[-1]
    assert (path, headers["Authorization"]) == ("/v1/completions", None)
    assert body | {"prompt": ""} == {
        "model": "first",
        "prompt": "",
        "max_tokens": 64,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert len({body["prompt"].split()[0] for *_, body in scripted.seen[2:]}) == 32


def test_flags_reach_the_request_and_secrets_stay_out_of_the_report(scripted, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "secret-key")
    flags = ["--base-url", f"{scripted.url}/v1/", "--endpoint", "/x/chat/completions"]
    flags += ["--model", "org/m", "--served-model-name", "m", "--header", "X-Team=secret=team"]
    report = bench(scripted, *flags, "--no-ignore-eos", "--extra-body", '{"temperature": 2}')
    path, headers, body = scripted.seen[-1]
    assert (path, body["model"], body["temperature"]) == ("/x/chat/completions", "m", 2)
    assert (headers["Authorization"], headers["X-Team"]) == ("Bearer secret-key", "secret=team")
    assert {"prompt", "ignore_eos"}.isdisjoint(body)
    assert "secret" not in str(report)


@pytest.mark.parametrize(("limit", "flags"), [(3, ["--max-concurrency", 3]), (120, [])])
def test_exactly_as_many_requests_are_open_as_is_allowed(scripted, limit, flags):
    together, inside, peaks = threading.Barrier(limit, timeout=TIMEOUT), [], []

    def answer(body):
        inside.append(body)
        peaks.append(len(inside))
        together.wait()
        inside.remove(body)
        return good_reply(body)

    scripted.answer = answer
    report = bench(scripted, "--num-prompts", 120, "--output-len", 2, *flags)
    assert (report["completed"], max(peaks)) == (120, limit)
    # Requests in the server's backlog are open too. At any speed, their times must fit the limit.
    assert 120 * report["latency_ms"]["e2el"]["mean"] <= limit * 1000 * report["seconds"]


def test_no_request_is_sent_before_it_is_due(scripted):
    report = bench(scripted, "--num-prompts", 5, "--request-rate", 20, "--output-len", 2)
    assert report["seconds"] >= 4 / 20


@pytest.mark.parametrize(
    ("reply", "kind", "message"),
    [
        (status(429, {"error": {"message": "[/full]"}}), "http 429", "[/full]"),
        (b"HTTP/1.0 502 X\r\n\r\n<h1>\xff\n</h1>", "http 502", "<h1>\ufffd </h1>"),
        (status(307, "", "Location: /elsewhere\r\n"), "http 307", "X"),
        (b"", "connection", "disconnected"),
        (b"SSH-2.0\r\n\r\n", "malformed", "SSH"),
        (status(200, text("a", "stop")), "malformed", "not a stream"),
        (STREAM + b"data: {oops\n\n", "malformed", "JSON"),
        (STREAM + events({"choices": "a"}), "malformed", "$.choices"),
        (STREAM + events(text("a")) + b"data: [DONE]\n\n", "truncated", "no finish_reason"),
        (STREAM[:-2] + b"Content-Length: 999\r\n\r\n" + events(text("a")), "truncated", "closed"),
        (STREAM + events(text("a"), {"error": {"message": "died"}}), "stream error", "died"),
        (STREAM + events(text("a", "abort")), "stream error", "abort"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_failures_are_counted_by_kind_and_left_out_of_the_figures(scripted, reply, kind, message):
    fails = iter([True, False, True])
    scripted.answer = lambda body: reply if next(fails) else good_reply(body)
    report = bench(scripted, "--num-prompts", 3)
    assert (report["completed"], report["failed"], report["output_tokens"]) == (1, 2, 64)
    assert report["failures"][kind]["count"] == 2
    assert message in report["failures"][kind]["first_message"]
    assert message in report["printed"]


def test_a_server_that_hangs_is_given_up_on(scripted):
    ended = threading.Event()
    scripted.answer_calibration = lambda body: ended.wait(TIMEOUT) and b""
    with pytest.raises(FerruleError, match=r"timeout: no end within 0\.05 s \(--request-timeout"):
        bench(scripted, "--request-timeout", 0.05)
    ended.set()


def test_other_servers_stream_formats_are_read(scripted):
    deltas = [{"role": "assistant", "content": ""}, {"reasoning_content": "a"}, {"content": "b"}]
    chunks = [{"choices": [{"delta": delta}], "usage": {}} for delta in deltas]
    last = b': ping\n\nevent: x\ndata:{"choices":\ndata: [{"finish_reason": "stop"}]}\n\n'
    reply = STREAM + (events(*chunks) + last).replace(b"\n", b"\r\n")
    scripted.answer = scripted.answer_calibration = lambda body: reply
    report = bench(scripted, "--backend", "openai-chat", "--num-prompts", 1)
    assert (report["prompt_tokens"], report["output_tokens"]) == (128, 2)
    assert (report["tokens_are_estimated"], report["cached_prompt_tokens"]) == (True, None)
    assert "reported no usage" in report["printed"]


def test_replies_that_end_early_are_pointed_out(scripted):
    scripted.answer = lambda body: good_reply(body | {"max_tokens": 5})
    assert "32 replies ended early" in bench(scripted)["printed"]


def test_it_waits_for_a_server_that_is_starting_only_if_asked(scripted):
    replies = iter([status(503, "loading")] * 2 + [scripted.list_models()])
    scripted.list_models = lambda: next(replies)
    with pytest.raises(FerruleError, match=r"/v1/models failed \(http 503: loading\)"):
        bench(scripted)
    assert bench(scripted, "--ready-check-timeout-sec", TIMEOUT)["completed"] == 32


@pytest.mark.parametrize(
    ("models", "complaint"),
    [
        (status(401, {"error": "no"}), r"http 401: no\)\. Check --api-key"),
        (status(200, {"data": []}), "lists no model; name one with --model"),
        (status(200, []), "malformed"),
    ],
)
def test_a_server_that_cannot_be_measured_is_an_error(scripted, models, complaint):
    scripted.list_models = lambda: models
    with pytest.raises(FerruleError, match=complaint):
        bench(scripted)
    assert not any(Path().iterdir())


def test_the_default_host_is_loopback_and_a_closed_port_gets_advice():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        port = not_listening.getsockname()[1]
        with pytest.raises(FerruleError, match=rf"^http://127.0.0.1:{port}/v1/models .*Start the"):
            invoke("--port", port)


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--base-url", "127.0.0.1"),
        ("--base-url", "http://127.0.0.1:port"),
        ("--base-url", "http://me:secret@127.0.0.1:0"),
        ("--backend", "tgi"),
        ("--endpoint", "v1/completions"),
        ("--api-key", "secret\n"),
        ("--header", "secret"),
        ("--dataset-name", "sharegpt"),
        ("--num-prompts", 0),
        ("--random-input-len", 3),
        ("--random-range-ratio", 1),
        ("--request-rate", 0),
        ("--request-rate", "nan"),
        ("--burstiness", 0),
        ("--max-concurrency", 0),
        ("--extra-body", "{"),
        ("--extra-body", "[]"),
        ("--extra-body", '{"n": 2}'),
        ("--metric-percentiles", "p99"),
        ("--metric-percentiles", "50,101"),
        ("--json", "no/folder.json"),
    ],
)
def test_a_bad_flag_is_named_before_any_load(scripted, flag, value):
    with pytest.raises(ConfigError, match=f"^{flag}") as refusal:
        bench(scripted, flag, value)
    assert "secret" not in str(refusal.value)
    assert all(body["max_tokens"] == 1 for *_, body in scripted.seen)


def test_results_are_saved_as_vllms_flags_say(scripted):
    Path("out").mkdir()
    flags = ["--base-url", scripted.url, "--num-prompts", 1, "--result-dir", "out", "--save-result"]
    invoke(*flags)
    invoke(*flags, "--result-filename", "mine.json")
    timed, named = sorted(path.name for path in Path("out").iterdir())
    assert re.fullmatch(r"bench-serve-\d{8}-\d{6}\.json", timed)
    assert named == "mine.json"


@pytest.mark.slow
def test_it_imports_no_runtime(scripted):
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "bench", "serve"]
    done = subprocess.run([*command, "--base-url", scripted.url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"\| +(aiohttp|torch|transformers)$", done.stderr, re.M) == ["aiohttp"]

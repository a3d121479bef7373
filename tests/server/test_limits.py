"""Limits and misbehaving clients, against a real server process."""

import json
import logging
import socket
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack

import httpx
import psutil
import pytest

from ferrule.core.logs import _EscapingFormatter
from tests.support.servers import ENDLESS, TIMEOUT, error_of, read_to_end, run_server, wait_until

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
JSON = {"content-type": "application/json"}
SHORT = {"prompt": "Hi", "max_tokens": 1}
# About 1 kB a token and sample, to fill the sockets' buffers soon.
FLOOD = ENDLESS | {"stream": True, "logprobs": 20, "n": 3}


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@pytest.mark.parametrize(
    ("field", "most", "more", "flag"),
    [
        ("n", 8, 9, "--max-n"),
        ("stop", ["a", "b"], ["a", "b", "c"], "--max-stop-strings"),
        ("stop", "abcd", "abcde", "--max-stop-length"),
        ("prompt", ["a"] * 12, ["a"] * 13, "--max-num-queued-reqs"),
        ("metadata", nested(15), nested(16), "--max-json-depth"),
        (
            "structured_outputs",
            {"json": json.dumps({"examples": nested(15)})},
            {"json": json.dumps({"examples": nested(16)})},
            "--max-json-depth",
        ),
    ],
)
def test_a_limit_is_exact_and_names_its_flag(guarded, field, most, more, flag):
    error = error_of(guarded.http.post(COMPLETIONS, json=SHORT | {field: more}))
    assert (error["param"], flag in error["message"]) == (field, True)
    assert guarded.http.post(COMPLETIONS, json=SHORT | {field: most}).status_code == 200


def test_a_body_past_the_limit_is_refused_announced_or_not(guarded):
    largest = json.dumps(SHORT).encode().ljust(2**20)
    assert guarded.http.post(COMPLETIONS, content=largest, headers=JSON).status_code == 200
    unannounced = guarded.http.post(COMPLETIONS, content=iter([largest, b" "]), headers=JSON)
    assert "--max-body-bytes" in error_of(unannounced, 413)["message"]
    with guarded.send_unread(SHORT, length=2**40) as connection:  # so the rest is not awaited
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_body_or_headers_that_never_end_time_out(guarded):
    guarded.send_unread(SHORT, length=999).close()
    with (
        guarded.send_unread(SHORT, length=999) as partial_body,
        guarded.connect() as silent,
        guarded.connect() as partial_headers,
    ):
        partial_headers.sendall(b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert partial_headers.recv(12) == b"HTTP/1.1 200"
        partial_headers.sendall(b"GET /hea")
        assert read_to_end(partial_body).startswith(b"HTTP/1.1 408")
        assert read_to_end(silent) == b""
        assert read_to_end(partial_headers).endswith(b'{"status":"ok"}')


def filled(item, size=8 * 10**6):
    return "[" + f"{item}," * (size // (len(item) + 1)) + "0]"


@pytest.mark.parametrize(
    ("item", "size"),
    [
        ("[]", 8 * 10**6),
        ('"\\\\"', 8 * 10**6),
        ("0", 10**6),
    ],
)
def test_a_body_of_too_many_values_is_refused(server, item, size):
    body = f'{{"prompt": "Hi", "max_tokens": 1, "metadata": {filled(item, size)}}}'
    error = error_of(server.http.post(COMPLETIONS, content=body, headers=JSON))
    assert "more than 262144 JSON keys and values" in error["message"]


def test_json_text_inside_a_body_counts_towards_its_values(server):
    call = {"id": "a", "function": {"name": "f", "arguments": filled("[]", 300_000)}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call, call]}], "max_tokens": 1}
    error = error_of(server.http.post("/v1/chat/completions", json=body))
    assert (error["param"], "262144" in error["message"]) == ("messages", True)


def test_text_and_token_ids_do_not_count_as_values(server):
    text = '\\"[{,:' * 2**18 + "\\"
    assert server.http.post(COMPLETIONS, json=SHORT | {"metadata": [text, text]}).is_success
    assert server.http.post("/detokenize", json={"tokens": [5] * (2**18 + 1)}).is_success


def test_a_long_prompt_times_n_is_bounded(server):
    response = server.http.post(COMPLETIONS, json=SHORT | {"prompt": [5] * 16385, "n": 128})
    assert "--max-request-tokens" in error_of(response)["message"]


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_NOFILE"), reason="needs another process's limits")
def test_idle_connections_past_the_descriptor_limit_make_way(server):
    frontend, log_start = psutil.Process(server.process.pid), len(server.log)
    soft, hard = frontend.rlimit(psutil.RLIMIT_NOFILE)
    with ExitStack() as stack:
        busy = stack.enter_context(server.send_unread(SHORT, length=999))
        frontend.rlimit(psutil.RLIMIT_NOFILE, (128, hard))
        stack.callback(frontend.rlimit, psutil.RLIMIT_NOFILE, (soft, hard))
        for _ in range(150):
            stack.enter_context(server.connect())
        wait_until(lambda: server.log[log_start:])
        assert "Traceback" not in server.log
        for path in ("/version", "/metrics"):  # both open files
            assert httpx.get(server.url + path, timeout=TIMEOUT, trust_env=False).is_success
        busy.sendall(b" " * (999 - len(json.dumps(SHORT))))
        assert busy.recv(12) == b"HTTP/1.1 200"
    (line,) = (line for line in server.log[log_start:].splitlines() if "HTTP/1.1" not in line)
    assert "128 open files (ulimit -n)" in line


def test_a_clients_control_characters_are_escaped_in_the_log(server):
    log_start = len(server.log)
    with server.connect() as connection:
        connection.sendall(
            b"GET /health?%0a%1b HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
            b"X-Forwarded-For: a\x1b[2J\x08\x7f\x85\x9bz\r\n\r\n"
        )
        assert read_to_end(connection).startswith(b"HTTP/1.1 200")
    (line,) = server.log[log_start:].splitlines()
    assert line.isprintable()
    assert r"a\x1b[2J\x08\x7f\x85\x9bz" in line


def test_no_message_or_exception_can_forge_a_log_record():
    text = "a\n12:00:00 INFO b\r\x1b[0m\u2028\u202e é"
    record = logging.makeLogRecord({"msg": text, "exc_info": (ValueError, ValueError(text), None)})
    first, *others = _EscapingFormatter().format(record).split("\n")
    assert (first, others[0]) == ("a", r"  12:00:00 INFO b\r\x1b[0m\u2028\u202e é")
    assert all(line.isprintable() and line.startswith("  ") for line in others)


def test_text_that_cannot_fit_is_refused_untokenized(server):
    response = server.http.post(COMPLETIONS, json={"prompt": "a" * 2**22})
    assert "4194304 characters" in error_of(response)["message"]


def test_a_full_queue_answers_429_until_there_is_room(guarded):
    with guarded.send_unread(ENDLESS | {"n": 8}):
        wait_until(lambda: guarded.stats()["num_waiting"] == 4)
        too_many = guarded.http.post(COMPLETIONS, json=SHORT | {"n": 5})
        with guarded.send_unread(ENDLESS | {"n": 4}):
            wait_until(lambda: guarded.stats()["num_waiting"] == 8)
            for response in (too_many, guarded.http.post(COMPLETIONS, json=SHORT)):
                assert error_of(response, 429)["code"] == "queue_full"
                assert response.headers["retry-after"] == "1"
            assert guarded.http.get("/health").status_code == 200
    guarded.wait_until_idle()
    assert guarded.http.post(COMPLETIONS, json=SHORT).status_code == 200


def test_a_huge_prompt_holds_up_no_other_request(server):
    """Small requests are served while large prompts are being tokenized."""

    def served_meanwhile():
        with ThreadPoolExecutor() as background:
            huge = [
                background.submit(server.http.post, COMPLETIONS, json={"prompt": "a b" * 2**17})
                for _ in range(5)  # more than there are threads for small ones
            ]
            wait(huge, return_when=FIRST_COMPLETED)
            served = 0
            while not all(each.done() for each in huge):
                served += server.http.post(COMPLETIONS, json=SHORT).status_code == 200
        assert all("no room" in error_of(each.result())["message"] for each in huge)
        return served

    # A busy machine may spoil one round. A server that blocks spoils them all.
    wait_until(lambda: served_meanwhile() > 5)


def test_a_slow_grammar_holds_up_no_other_request(guarded):
    slow = SHORT | {"structured_outputs": {"regex": "a?" * 100_000}}

    def served_meanwhile():
        with ThreadPoolExecutor() as background:
            compiling = background.submit(guarded.http.post, COMPLETIONS, json=slow)
            served = 0
            while not wait([compiling], timeout=0.05).done:
                served += guarded.http.post(COMPLETIONS, json=SHORT).status_code == 200
        assert "--grammar-timeout" in error_of(compiling.result())["message"]
        return served

    wait_until(lambda: served_meanwhile() > 5)


def test_a_client_that_leaves_while_its_grammar_compiles_runs_nothing(guarded):
    def aborted():
        return guarded.metrics()["ferrule:requests_ended_total aborted"]

    before = aborted()
    with guarded.send_unread(SHORT | {"structured_outputs": {"regex": "a?" * 100_000}}):
        with guarded.send_unread(ENDLESS | {"structured_outputs": {"regex": ".*"}}):
            guarded.http.post(COMPLETIONS, json=SHORT)
        wait_until(lambda: aborted() > before)
    last = guarded.http.post(COMPLETIONS, json=SHORT | {"structured_outputs": {"regex": "a"}})
    assert (last.json()["choices"][0]["text"], guarded.load()) == ("a", 0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_is_noticed_behind_the_key_check(guarded, stream):
    with guarded.send_unread(ENDLESS | {"stream": stream}):
        wait_until(guarded.load)
    guarded.wait_until_idle()


def check_a_stalled_reader(server):
    """Checks that a client which stops reading is aborted, and returns what it can still read."""
    with server.send_unread(FLOOD) as stalled:
        wait_until(server.load)
        assert server.http.post(COMPLETIONS, json=SHORT).status_code == 200
        server.wait_until_idle()
        received = read_to_end(stalled)
    assert b"data: " in received
    assert b"[DONE]" not in received
    return received


@pytest.mark.skipif(not hasattr(socket, "TCP_USER_TIMEOUT"), reason="only Linux has this timeout")
def test_a_client_that_stops_reading_is_dropped_in_time(guarded):
    assert b"--max-unread-chunks" not in check_a_stalled_reader(guarded)


@pytest.mark.extended
def test_a_client_that_falls_too_far_behind_gets_an_error(endless_llama):
    flags = ["--max-num-seqs", 4, "--max-unread-chunks", 64, "--api-key", "key"]
    with run_server(endless_llama, *flags, api_key="key") as server:
        assert b"--max-unread-chunks" in check_a_stalled_reader(server)

"""Tests of `ferrule run-batch` as a real process, which is really killed."""

import json
import os
import pty
import resource
import signal
import subprocess
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.ferrule.batch.files import encode, read_results, request
from tests.support.pooling_checkpoints import module_files, save_pooling_model
from tests.support.servers import ENDLESS, FERRULE, TIMEOUT, has_exited, run_server, wait_until

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Grüße"}]
GENERATION = {
    "/v1/completions": {"prompt": ["a", "b"], "n": 2, "max_tokens": 5, "temperature": 0},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 5, "temperature": 0},
    "/v1/responses": {"input": "Grüße", "max_output_tokens": 16, "temperature": 0},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 5, "temperature": 0},
}


class Batch:
    """A folder with an input and an output, and the command that runs them."""

    def __init__(self, folder, model):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.model = model

    @contextmanager
    def start(self, *flags, **options):
        command = [*FERRULE, "run-batch", "-i", self.input, "-o", self.output]
        command += ["--model", self.model, "--device", "portable", "--max-num-seqs", "4", *flags]
        options = {
            "stderr": subprocess.PIPE,
            "env": os.environ | {"OMP_NUM_THREADS": "1"},
        } | options
        with subprocess.Popen(command, text=True, **options) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *flags, status=0):
        with self.start(*flags) as process:
            return log_of(process, status)

    def num_results(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0


def log_of(process, status):
    _, log = process.communicate(timeout=TIMEOUT)
    assert process.returncode == status, log
    assert "Traceback" not in log
    return log


def stable(value):
    """Leaves out what differs between two answers to one request."""
    if isinstance(value, list):
        return list(map(stable, value))
    if not isinstance(value, dict):
        return value
    return {
        key: stable(item)
        for key, item in value.items()
        if key not in ("id", "request_id", "created", "created_at", "completed_at")
        and "cache" not in key
        and (key != "input_tokens" or "total_tokens" in value)  # Anthropic's leaves out cached ones
    }


def check_against(server, requests, results):
    by_id = {result["custom_id"]: result for result in results}
    for each in requests:
        expected = server.http.post(
            "/v1" + each["url"].removeprefix("/v1"),
            content=json.dumps(each["body"]),
            headers={"Content-Type": "application/json"},
        )
        result = by_id[each["custom_id"]]
        assert result.keys() == {"id", "custom_id", "response", "error"}
        assert result["response"]["status_code"] == expected.status_code
        assert stable(result["response"]["body"]) == stable(expected.json())
        assert (result["error"] is None) == expected.is_success


@pytest.fixture
def batch(tmp_path, endless_llama):
    return Batch(tmp_path, endless_llama)


def test_each_line_gets_the_servers_answer_through_a_queue_that_is_too_small(batch, server):
    good = [
        request(f"{url} {i}", url, **body) for i in range(4) for url, body in GENERATION.items()
    ]
    good += [request("azure", "/chat/completions", **GENERATION["/v1/chat/completions"])]
    refused = [request(url, url, **body, model="other") for url, body in GENERATION.items()]
    refused += [request("surrogate", prompt="\ud800"), request("task", "/v1/embeddings", input="a")]
    unsent = [b"{", good[0], request("admin", "/reset_prefix_cache"), request("s", stream=True)]
    batch.input.write_bytes(encode(*unsent[:1], *good, *unsent[1:], *refused))
    log = batch.run("--served-model-name", "tiny", "--max-num-queued-reqs", "5", status=3)
    results = read_results(batch.output)
    check_against(server, good + refused, results)
    num_lines = len(good + refused + unsent)
    assert len({result["id"] for result in results}) == len(results) == num_lines
    errors = {each["error"]["line"]: each["error"]["code"] for each in results if each["error"]}
    assert errors.keys() == {1, *range(len(good) + 2, num_lines + 1)}
    assert [errors[len(good) + after] for after in (2, 3, 4, 5)] == [
        "duplicate_custom_id",
        "invalid_url",
        "invalid_body",
        "model_not_found",
    ]
    assert f"of {num_lines} lines, {len(good)} succeeded, {len(errors)} failed" in log


def stop_and_resume(batch, stops):
    """Stops a run in each way while lines are open, and then checks that a last one finishes."""
    requests, kept = [], b""
    for stop, status, message in stops:
        requests += [request(len(requests) + index) for index in range(100)]
        batch.input.write_bytes(encode(request("long", **ENDLESS), *requests))
        with batch.start() as process:
            enough = kept.count(b"\n") + 5
            wait_until(lambda: batch.num_results() >= enough or process.poll())  # noqa: B023
            (engine,) = psutil.Process(process.pid).children()
            stop(process, engine)
            assert message in log_of(process, status)
        wait_until(lambda: has_exited(engine))  # noqa: B023
        assert batch.output.read_bytes().startswith(kept)
        assert not any(result["error"] for result in read_results(batch.output))
        kept = batch.output.read_bytes()
        batch.output.write_bytes(kept + kept[:70])  # as if the stop had torn a line
    batch.input.write_bytes(encode(request("long"), *requests))
    num_kept = kept.count(b"\n")
    assert f"{len(requests) + 1 - num_kept} succeeded, 0 failed, {num_kept} done" in batch.run()
    assert batch.output.read_bytes().startswith(kept)
    ids = [result["custom_id"] for result in read_results(batch.output)]
    assert sorted(ids, key=str) == sorted([*range(len(requests)), "long"], key=str)


def test_a_rerun_after_a_kill_or_a_dead_engine_loses_and_repeats_nothing(batch):
    def kill_beside_a_second_run(process, _):
        assert "is being written by another" in batch.run(status=1)
        process.kill()

    stop_and_resume(
        batch,
        [
            (kill_beside_a_second_run, -signal.SIGKILL, ""),
            (lambda _, engine: engine.kill(), 1, "ferrule: error: the engine"),
            (lambda process, _: process.send_signal(signal.SIGINT), 130, "same command resumes"),
        ],
    )


@pytest.mark.extended
def test_a_rerun_after_sigterm_loses_and_repeats_nothing(batch):
    stop_and_resume(batch, [(lambda process, _: process.terminate(), 143, "same command resumes")])


@pytest.mark.extended
def test_a_full_disk_stops_the_run_at_a_whole_line(batch):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    batch.input.write_bytes(encode(*map(request, range(100))))
    with batch.start(preexec_fn=limit_files) as process:
        assert "out.jsonl: File too large" in log_of(process, 1)
    assert 0 < len(kept := read_results(batch.output)) < 100
    batch.run()
    results = read_results(batch.output)
    assert results[: len(kept)] == kept
    assert sorted(result["custom_id"] for result in results) == list(range(100))


@pytest.mark.extended
def test_the_lines_of_a_dead_replica_go_to_another(batch):
    requests = [request(index, prompt="Hi", max_tokens=9, ignore_eos=True) for index in range(400)]
    batch.input.write_bytes(encode(*requests))
    with batch.start("--data-parallel-size", "2") as process:
        wait_until(lambda: batch.num_results() or process.poll())
        psutil.Process(process.pid).children()[0].kill()
        assert "400 succeeded" in log_of(process, 0)


@pytest.mark.extended
def test_edits_between_runs(batch):
    batch.input.write_bytes(encode(request("a"), request("b"), request("c", top_p=9)))
    batch.run(status=3)
    before = batch.output.read_bytes()
    changed = request("b", prompt="new", max_tokens=1, echo=True)
    batch.input.write_bytes(encode(request("c"), changed, request("a")))
    assert "earlier version of line 2" in batch.run(status=1)
    assert "2 stale results" in batch.run("--dtype", "float16", status=1)
    assert batch.output.read_bytes() == before
    assert "1 succeeded, 0 failed, 2 done earlier" in batch.run("--stale-results", "keep")
    assert "1 succeeded, 0 failed, 2 done earlier" in batch.run("--stale-results", "drop")
    results = read_results(batch.output)
    assert [result["custom_id"] for result in results] == ["a", "c", "b"]
    assert results[2]["response"]["body"]["choices"][0]["text"].startswith("new")
    assert "every line of" in batch.run()
    assert read_results(batch.output) == results


@pytest.mark.extended
def test_pipes_carry_the_files_and_a_terminal_gets_a_bar(batch):
    batch.input = batch.output = "-"
    screen, terminal = pty.openpty()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": terminal}
    with batch.start(**pipes, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(terminal)
        output, _ = process.communicate(encode(request("a"), request("b")).decode(), TIMEOUT)
    shown = b""
    with open(screen, "rb", buffering=0) as file, suppress(OSError):  # Linux ends it with EIO
        while data := file.read(2**16):
            shown += data
    assert process.returncode == 0
    assert {json.loads(line)["custom_id"] for line in output.splitlines()} == {"a", "b"}
    assert b"2/2" in shown


@pytest.mark.extended
@pytest.mark.parametrize("is_reranker", [False, True])
def test_pooling_lines_get_the_servers_answer(tmp_path, is_reranker):
    (folder := tmp_path / "model").mkdir()
    if is_reranker:
        save_pooling_model(folder, head="ForSequenceClassification")
        requests = [
            request("score", "/v1/score", text_1="a", text_2="b"),
            request("rerank", "/rerank", query="a", documents=["b", "cd"]),
            request("classify", "/classify", input="a"),
        ]
    else:
        save_pooling_model(folder, files=module_files())
        requests = [request(size, "/v1/embeddings", input=["ab"] * size) for size in range(1, 20)]
    batch = Batch(tmp_path, folder)
    batch.input.write_bytes(encode(*requests))
    # One sequence in a step, or the last bits of a row could depend on its neighbours.
    flags = ["--device", "portable", "--max-num-seqs", "1", "--max-num-queued-reqs", "8"]
    batch.run(*flags)
    with run_server(folder, *flags) as server:
        check_against(server, requests, read_results(batch.output))

"""What the three protocols share: keep-alives, errors, aborts, limits and metrics."""

import asyncio
import json
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

import pytest
import transformers

from ferrule.distributed.engine_messages import Refused
from ferrule.frontend.options import QueueOptions
from ferrule.server.keep_alive import SilenceTimer
from tests.support.scripted_chat import ScriptedModel, add_markers
from tests.support.scripted_server import scripted_server, server_events
from tests.support.servers import error_of, wait_until

pytestmark = pytest.mark.slow

HELLO = [{"role": "user", "content": "Hello"}]
FRIEND = "https://friend.example"
ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "api_error",
}


class Protocol(NamedTuple):
    path: str
    body: dict
    opening: list
    """The names of the events before the first keep-alive."""
    keep_alive: str
    last_event: str | None
    failure: list


PROTOCOLS = {
    "chat": Protocol("/v1/chat/completions", {"messages": HELLO}, [], ":", None, [None]),
    "responses": Protocol(
        "/v1/responses",
        {"input": HELLO},
        ["response.created", "response.in_progress"],
        "response.in_progress",
        "response.completed",
        ["error", "response.failed"],
    ),
    "messages": Protocol(
        "/v1/messages",
        {"messages": HELLO},
        ["message_start"],
        "ping",
        "message_stop",
        ["error"],
    ),
}


@pytest.fixture(params=PROTOCOLS.values(), ids=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture(scope="module")
def servers(tiny_llama):
    model = ScriptedModel(add_markers(transformers.AutoTokenizer.from_pretrained(tiny_llama)))
    limits = {"max_body_bytes": 2000, "max_stop_strings": 1}
    access = {"api_key": ["key"], "allowed_origins": [FRIEND], "allowed_hosts": ["localhost"]}
    queue = QueueOptions(max_num_queued_reqs=1)
    with (
        scripted_server(model, sse_keep_alive_interval=0.01) as lively,
        scripted_server(model, queue, sse_keep_alive_interval=0, **limits, **access) as strict,
    ):
        yield lively, strict


@pytest.fixture
def lively(servers):
    """A server whose streams show life at once, and whose engine leaves requests waiting."""
    servers[0].engine.script = None
    return servers[0]


@pytest.fixture
def strict(servers):
    """A server with a key, low limits, a queue of one and no keep-alives."""
    servers[1].engine.script, servers[1].engine.refusal = "Hi", None
    return servers[1]


@contextmanager
def stream(server, protocol, **fields):
    body = protocol.body | {"stream": True} | fields
    with server.http.stream("POST", protocol.path, json=body) as response:
        assert response.status_code == 200
        yield server_events(response.iter_lines())


def names(events):
    return [name for name, _ in events]


def assert_error(response, status):
    error = error_of(response, status)
    if "param" not in error:
        assert error["type"] == ANTHROPIC_TYPES.get(status, "invalid_request_error")
        assert response.json()["request_id"] == response.headers["request-id"]
    return error["message"]


def test_a_waiting_stream_shows_life_and_then_goes_on(lively, protocol):
    with stream(lively, protocol) as events:
        expected = protocol.opening + [protocol.keep_alive] * 3
        assert names(islice(events, len(expected))) == expected
        lively.report(*lively.engine.steps(lively.last_request, "Z"))
        rest = list(events)
    assert '"Z"' in json.dumps(rest)
    assert rest[-1][0] == protocol.last_event
    assert not {"message_start", "response.created"} & set(names(rest))


def test_the_clients_read_past_keep_alives(lively):
    def answer():
        lively.report(*lively.engine.steps(lively.last_request, "Z"))

    lively.engine.num_cached_tokens = 4
    with lively.client.chat.completions.stream(model="scripted", messages=HELLO) as chat:
        answer()
        assert chat.get_final_completion().choices[0].message.content == "Z"
    with lively.client.responses.stream(model="scripted", input=HELLO) as response:
        answer()
        assert response.get_final_response().output_text == "Z"
    with lively.anthropic.messages.stream(model="scripted", messages=HELLO, max_tokens=9) as reply:
        answer()
        message = reply.get_final_message()
    assert message.content[0].text == "Z"
    size = len(lively.last_request.prompt_token_ids)  # its start came before the cache was read
    assert (message.usage.input_tokens, message.usage.cache_read_input_tokens) == (size - 4, 4)


def test_a_reset_postpones_the_keep_alive(monkeypatch):
    now, wakes = [0.0], []
    monkeypatch.setattr("ferrule.server.keep_alive.monotonic", lambda: now[0])

    async def main():
        with SilenceTimer(0.001, lambda: wakes.append(now[0])) as timer:
            now[0] = 5.0
            timer.reset()
            await asyncio.sleep(0.005)
            assert not wakes
            now[0] = 6.0
            await asyncio.sleep(0.005)
            assert timer.is_too_long
        count = len(wakes)
        await asyncio.sleep(0.005)
        assert len(wakes) == count > 0

    asyncio.run(main())


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("field", "status"), [("tools", 400), (None, 500)])
def test_an_early_failure_gets_its_status(strict, protocol, is_stream, field, status):
    strict.engine.refusal = "tools: it does not compile", field
    body = protocol.body | {"stream": is_stream}
    response = strict.http.post(protocol.path, json=body, headers={"origin": FRIEND})
    assert assert_error(response, status) == "tools: it does not compile"
    assert response.headers["access-control-allow-origin"] == FRIEND


def test_a_late_failure_ends_the_stream(lively, protocol):
    with stream(lively, protocol) as events:
        lively.report(Refused(lively.last_request.request_id, "tools: too late", "tools"))
        ending = list(events)[-len(protocol.failure) :]
    assert names(ending) == protocol.failure
    assert ending[0][1]["error"]["message"] == "tools: too late"
    assert ending[0][1]["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_bug_in_a_reply_is_logged_and_hidden(strict, protocol, is_stream, monkeypatch, caplog):
    monkeypatch.setattr("ferrule.server.generation._num_entries", lambda *_: 1 / 0)
    response = strict.http.post(protocol.path, json=protocol.body | {"stream": is_stream})
    assert "internal error" in (response.text if is_stream else assert_error(response, 500))
    assert "a reply could not be written" in caplog.text


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_disconnect_aborts_and_a_full_queue_refuses(strict, protocol, is_stream):
    strict.engine.script, count = None, len(strict.engine.submitted)
    before = strict.metrics()["ferrule:requests_ended_total aborted"]
    with strict.send_unread(protocol.body | {"stream": is_stream}, path=protocol.path):
        wait_until(lambda: len(strict.engine.submitted) > count)
        refused = strict.http.post(protocol.path, json=protocol.body)
        assert "--max-num-queued-reqs" in assert_error(refused, 429)
        assert refused.headers["retry-after"] == "1"
    wait_until(lambda: strict.last_request.request_id in strict.engine.aborted)
    assert strict.metrics()["ferrule:requests_ended_total aborted"] == before + 1


@pytest.mark.parametrize("is_stream", [False, True])
def test_metrics_count_each_protocol(strict, protocol, is_stream):
    before = strict.metrics()
    assert strict.http.post(protocol.path, json=protocol.body | {"stream": is_stream}).is_success
    after = strict.metrics()
    expected = {
        "prompt_tokens_total": len(strict.last_request.prompt_token_ids),
        "generation_tokens_total": 3,
        "requests_ended_total completed": 1,
        "time_to_first_token_seconds_count": 1,
    }
    assert {n: after[f"ferrule:{n}"] - before[f"ferrule:{n}"] for n in expected} == expected


@pytest.mark.parametrize(
    ("changes", "status", "expected"),
    [
        ({"headers": {"authorization": "Bearer wrong"}}, 401, "x-api-key"),
        ({"headers": {"host": "other.example"}}, 403, "--allowed-hosts"),
        ({"headers": {"content-type": "text/plain"}}, 400, "application/json"),
        ({"method": "GET"}, 405, "it takes POST"),
        ({"suffix": "/batches"}, 404, "/batches'"),
        ({"fields": {"model": "other"}}, 404, "'scripted' is"),
        ({"fields": {"user": "x" * 2000}}, 413, "--max-body-bytes"),
        ({"fields": {"stop": ["a", "b"]}}, 400, "--max-stop-strings"),
        ({"fields": {"temprature": 1}}, 400, "did you mean temperature?"),
        ({"fields": {"\ud800": 1}}, 400, "surrogate"),
    ],
)
def test_a_refusal_has_the_shape_of_its_api(strict, protocol, changes, status, expected):
    response = strict.http.request(
        changes.get("method", "POST"),
        protocol.path + changes.get("suffix", ""),
        content=json.dumps(protocol.body | changes.get("fields", {})),
        headers={"content-type": "application/json"} | changes.get("headers", {}),
    )
    assert expected in assert_error(response, status)


@pytest.mark.parametrize(
    ("path", "is_anthropic"),
    [("/v1/v1/messages", True), ("/v1/models/other", True), ("/v1/chat/completions", False)],
)
def test_a_route_that_no_api_owns_answers_in_the_clients_shape(strict, path, is_anthropic):
    response = strict.http.get(path, headers={"anthropic-version": "2023-06-01"})
    assert (response.json().get("type") == "error") == is_anthropic
    assert "param" in strict.http.get(path).json()["error"]


def test_a_browser_may_send_the_key_and_read_the_request_id(strict):
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "x-api-key"}
    headers = {"origin": FRIEND, "authorization": ""}
    assert strict.http.options("/v1/messages", headers=headers | asked).status_code == 200
    response = strict.http.post(
        "/v1/messages", json={"messages": HELLO}, headers=headers | {"x-api-key": "key"}
    )
    assert response.status_code == 200
    assert "request-id" in response.headers["access-control-expose-headers"]

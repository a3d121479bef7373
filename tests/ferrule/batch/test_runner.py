"""Tests of how many lines a batch keeps open, against an application with a small queue."""

import asyncio

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse

from ferrule.batch.app_client import AppClient
from ferrule.batch.request_line import parse_line
from ferrule.batch.runner import BatchRunner
from tests.ferrule.batch.files import encode, request


def run(bodies, capacity=10**6, max_lines=16, max_bytes=10**6):
    """Returns each line's status in the order of their ends, and the load that each one met."""
    app, statuses, loads, load, tried = FastAPI(), {}, [], 0, set()

    @app.exception_handler(Exception)
    async def fail(_, __, status=500):
        return JSONResponse({"error": {"type": "error", "message": "no"}}, status)

    @app.post("/v1/completions", openapi_extra={"requestBody": {"content": {}}})
    async def complete(request: Request):
        nonlocal load
        body = await request.json()
        if "replica" in body and body["replica"] not in tried:
            tried.add(body["replica"])
            return await fail(None, None, 503)
        if load + body["n"] > capacity:
            return await fail(None, None, 429)
        loads.append(load := load + body["n"])
        for _ in range(10 + len(loads) % 7):
            await asyncio.sleep(0)
        load -= body["n"]
        return {}

    def finish(line, response, error):
        assert line.custom_id not in statuses
        statuses[line.custom_id] = response.status

    lines = (parse_line(at, encode(request(at, **body))) for at, body in enumerate(bodies))
    asyncio.run(BatchRunner(AppClient(app), finish, max_lines, max_bytes).run(lines))
    return statuses, loads


def test_the_open_lines_stay_near_their_limits_and_within_them():
    _, loads = run([{"n": 1}] * 200)
    assert max(loads) == 16
    assert min(loads[16:]) > 8
    _, loads = run([{"n": 1}] * 50, max_bytes=3 * len('{"n":1}'))
    assert max(loads) == 3


def test_a_line_that_needs_the_whole_queue_waits_and_is_not_starved():
    statuses, loads = run([{"n": 1}] * 20 + [{"n": 8}] + [{"n": 1}] * 300, capacity=8)
    assert statuses == dict.fromkeys(range(321), 200)
    assert list(statuses).index(20) < 100
    assert max(loads[-50:]) == 8


def test_a_crash_fails_one_line_and_a_dead_replica_none():
    statuses, _ = run([{"no n": 1}, {"n": 1, "replica": 0}, {"n": 1}])
    assert statuses == {0: 500, 1: 200, 2: 200}

"""Tests of how many lines a batch keeps open, against a stand-in for the engine's queue."""

import asyncio

from ferrule.batch.request_line import RequestLine
from ferrule.batch.runner import BatchRunner
from ferrule.frontend.dispatcher import QueueFullError


def run(sizes, capacity=10**6, max_lines=16, max_bytes=10**6):
    """Runs lines of these sizes. Returns their numbers as they end, and the load that each met."""
    ended, loads, load = [], [], 0

    async def handle(line):
        nonlocal load
        await asyncio.sleep(0)
        if load + len(line.body) > capacity:
            raise QueueFullError
        loads.append(load := load + len(line.body))
        for _ in range(50 + 9 * (len(loads) % 7)):
            await asyncio.sleep(0)
        load -= len(line.body)
        ended.append(line.number)

    lines = (RequestLine(number, body=bytes(size)) for number, size in enumerate(sizes))
    asyncio.run(BatchRunner(handle, max_lines, max_bytes).run(lines))
    assert sorted(ended) == list(range(len(sizes)))
    return ended, loads


def test_the_open_lines_stay_near_their_limit_and_within_it():
    _, loads = run([1] * 200)
    assert max(loads) == 16
    assert min(loads[16:]) > 8


def test_the_open_bytes_are_bounded_and_a_larger_line_still_runs():
    assert max(run([10] * 50, max_bytes=30)[1]) == 30
    assert max(run([50] * 5, max_bytes=30)[1]) == 50


def test_a_line_that_needs_the_whole_queue_waits_and_is_not_starved():
    ended, loads = run([1] * 20 + [8] + [1] * 300, capacity=8)
    assert ended.index(20) < 100
    assert max(loads[-50:]) == 8

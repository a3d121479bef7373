"""Feeds a pooling request to the engine a slice at a time, so that it never fills the queue."""

import asyncio
from collections import deque
from contextlib import ExitStack

from ferrule.frontend.dispatcher import Dispatcher, QueueFullError
from ferrule.frontend.output_queue import OutputQueue
from ferrule.frontend.pooling.request import Pooling, Slice

MOST_SLICE_PROMPTS = 128
_SLICES_IN_FLIGHT = 2  # the engine works on one while the next is on its way
_RETRY_SECONDS = 0.02


async def run_pooling(dispatcher: Dispatcher, pooling: Pooling) -> None:
    """Only the first slice can be refused for a full queue. Cancelling aborts what is left."""
    share = dispatcher.options.max_num_queued_reqs // (2 * _SLICES_IN_FLIGHT)
    in_flight: deque[tuple[Slice, OutputQueue]] = deque()

    async def collect_oldest() -> None:
        part, output_queue = in_flight.popleft()
        async for deltas in output_queue:
            for delta in deltas:
                pooling.take(part, delta)

    with ExitStack() as submitted:
        for part in pooling.slices(max(1, min(share, MOST_SLICE_PROMPTS))):
            while len(in_flight) == _SLICES_IN_FLIGHT or (
                part.start and not _has_room(dispatcher, part)
            ):
                await (collect_oldest() if in_flight else asyncio.sleep(_RETRY_SECONDS))
            in_flight.append((part, submitted.enter_context(dispatcher.submit(part.request_state))))
        while in_flight:
            await collect_oldest()


def _has_room(dispatcher: Dispatcher, part: Slice) -> bool:
    try:
        dispatcher.check_room(part.request_state.num_choices)
    except QueueFullError:
        return False
    return True

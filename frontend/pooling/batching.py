"""Feeds a pooling request to the engine a slice at a time, so that it never fills the queue."""

import asyncio
from collections import deque
from contextlib import ExitStack

from ferrule.frontend.dispatcher import Dispatcher, QueueFullError
from ferrule.frontend.output_queue import OutputQueue
from ferrule.frontend.pooling.request import PoolingOutput, PoolingRequest

_MAX_SLICE_PROMPTS = 128
_SLICES_IN_FLIGHT = 2  # the engine works on one while the next is on its way
_RETRY_SECONDS = 0.02


async def run_pooling(dispatcher: Dispatcher, request: PoolingRequest) -> None:
    """Runs a request until every prompt has its output. Cancelling aborts what is left.

    A full queue refuses only the first slice. Later slices wait.
    """
    max_prompts = dispatcher.options.max_num_queued_reqs // (2 * _SLICES_IN_FLIGHT)
    in_flight: deque[OutputQueue[PoolingOutput]] = deque()

    async def collect_oldest() -> None:
        async for outputs in in_flight.popleft():
            request.outputs.update((output.index, output) for output in outputs)

    with ExitStack() as submitted:
        for part in request.slices(max(1, min(max_prompts, _MAX_SLICE_PROMPTS))):
            while len(in_flight) == _SLICES_IN_FLIGHT or (
                part.indices.start and not _has_capacity(dispatcher, part.num_sequences)
            ):
                await (collect_oldest() if in_flight else asyncio.sleep(_RETRY_SECONDS))
            in_flight.append(submitted.enter_context(dispatcher.submit(part)))
        while in_flight:
            await collect_oldest()


def _has_capacity(dispatcher: Dispatcher, num_sequences: int) -> bool:
    try:
        dispatcher.check_capacity(num_sequences)
    except QueueFullError:
        return False
    return True

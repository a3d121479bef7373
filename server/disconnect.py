"""Stops the work on a request when its client disconnects."""

import asyncio
from collections.abc import Coroutine

from starlette.types import Receive


async def cancel_on_disconnect(receive: Receive, respond: Coroutine[None, None, None]) -> None:
    """Runs `respond` until it ends or the client disconnects. Its error is raised as it is."""
    try:
        async with asyncio.TaskGroup() as tasks:
            responding = tasks.create_task(respond)
            watching = tasks.create_task(_wait_for_disconnect(receive))
            responding.add_done_callback(lambda _: watching.cancel())
            watching.add_done_callback(lambda _: responding.cancel())
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass

"""The limit on the memory that the bodies of all open requests hold."""

import asyncio
from contextlib import suppress

from ferrule.frontend.dispatcher import QueueFullError
from ferrule.server.access.body_budget import BodyBudgetMiddleware
from ferrule.server.options import HttpOptions


def test_open_requests_share_a_budget_of_which_large_bodies_get_half():
    async def scenario():
        async def read_and_hold(scope, receive, send):
            await receive()
            await asyncio.Event().wait()

        budget = BodyBudgetMiddleware(read_and_hold, HttpOptions(max_total_body_bytes=2**21))

        async def post(body):
            """Returns the open request's task, or None if it was refused."""

            async def receive():
                return {"type": "http.request", "body": body}

            request = asyncio.create_task(budget({}, receive, None))
            await asyncio.sleep(0)
            with suppress(QueueFullError):
                return request.result() if request.done() else request

        async def admitted(body, tries):
            return [request for _ in range(tries) if (request := await post(body))]

        async def end(requests):
            for request in requests:
                request.cancel()
            await asyncio.wait(requests)
            return len(requests)

        large, small = await admitted(b" " * 2**19, 3), await admitted(b" " * 2**18, 9)
        assert (await end(large), await end(small)) == (2, 4)
        assert await end(await admitted(b" " * 2**22, 2)) == 1
        assert await end(await admitted(b"[]," * 5000, 2)) == 1

    asyncio.run(scenario())

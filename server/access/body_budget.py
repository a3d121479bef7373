"""Bounds the memory that the bodies of all open requests hold together."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.frontend.dispatcher import QueueFullError
from ferrule.frontend.frontend import LARGE_BYTES
from ferrule.server.json_body import MAX_VALUES
from ferrule.server.options import HttpOptions

_CONTAINER_BYTES = 128
"""The approximate memory of a parsed JSON array or object, however short its text."""


class BodyBudgetMiddleware:
    """Refuses a request whose body would take the total past `--max-total-body-bytes`.

    Bytes count from their arrival to the end of the response. `Content-Length` does not count, or a
    client could fill the budget without sending. Large bodies may fill only half of the budget, so
    they cannot shut small ones out.
    """

    def __init__(self, app: ASGIApp, options: HttpOptions) -> None:
        self._app = app
        self._budget = options.max_total_body_bytes
        self._used = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = num_brackets = cost = 0

        async def receive_counted() -> Message:
            nonlocal size, num_brackets, cost
            message = await receive()
            if chunk := message.get("body"):
                size += len(chunk)
                num_brackets += chunk.count(b"[") + chunk.count(b"{")
                new_cost = size + _CONTAINER_BYTES * min(num_brackets, MAX_VALUES)
                self._check(self._used - cost, new_cost)
                self._used += new_cost - cost
                cost = new_cost
            return message

        try:
            await self._app(scope, receive_counted, send)
        finally:
            self._used -= cost

    def _check(self, others: int, cost: int) -> None:
        """Raises if `cost` does not fit beside `others`. A body that is alone always fits."""
        if others and others + cost > (self._budget // 2 if cost > LARGE_BYTES else self._budget):
            raise QueueFullError(
                "the bodies of open requests leave no room for this one (--max-total-body-bytes)"
            )

"""Bounds the memory that the bodies of all open requests hold together."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ferrule.frontend.dispatcher import QueueFullError
from ferrule.frontend.frontend import LARGE_BYTES
from ferrule.server.json_body import MAX_VALUES
from ferrule.server.options import HttpOptions

_CONTAINER_BYTES = 128
"""About what an array or an object takes once parsed, however short its text."""


class BodyBudget:
    """Middleware that counts a body from each byte's arrival to the end of its reply.

    An announced length counts for nothing, or a client could fill the budget without sending.
    Large bodies may fill only half of it, so they cannot shut small ones out.
    """

    def __init__(self, app: ASGIApp, options: HttpOptions) -> None:
        self._app = app
        self._most = options.max_total_body_bytes
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = num_brackets = cost = 0

        async def receive_counted() -> Message:
            nonlocal size, num_brackets, cost
            message = await receive()
            if chunk := message.get("body"):
                size += len(chunk)
                num_brackets += chunk.count(b"[") + chunk.count(b"{")
                new_cost = size + _CONTAINER_BYTES * min(num_brackets, MAX_VALUES)
                self._check(self._held - cost, new_cost)
                self._held += new_cost - cost
                cost = new_cost
            return message

        try:
            await self._app(scope, receive_counted, send)
        finally:
            self._held -= cost

    def _check(self, others: int, cost: int) -> None:
        """A body that is alone always fits: --max-body-bytes is its limit."""
        if others and others + cost > (self._most // 2 if cost > LARGE_BYTES else self._most):
            raise QueueFullError(
                "the bodies of open requests leave no room for this one (--max-total-body-bytes)"
            )

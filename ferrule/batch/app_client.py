"""Calls the server's application inside this process, so a line gets just what a client would."""

import asyncio
import json
import logging
from dataclasses import dataclass

from fastapi import FastAPI
from starlette.types import Message

from ferrule.batch.request_line import LineError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Response:
    """An HTTP status and a JSON body."""

    status: int
    body: bytes

    def error(self) -> LineError | None:
        """Returns the error in the body. Every protocol puts its message in the same place."""
        if self.status == 200:
            return None
        error = json.loads(self.body)["error"]
        return LineError(error.get("code") or error["type"], error["message"])


class AppClient:
    """An ASGI client for the routes that take a JSON body."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self.paths = [
            path
            for path, methods in app.openapi()["paths"].items()
            if "requestBody" in methods.get("post", ())
        ]

    def find_route(self, path: str) -> str | None:
        """Returns the route that a line's path names. Azure's batch files leave out `/v1`."""
        return next((each for each in (path, f"/v1{path}") if each in self.paths), None)

    async def post(self, path: str, body: bytes) -> Response:
        """Sends a request and returns the whole response. Cancelling aborts the request."""
        scope = {
            "type": "http",
            "http_version": "1.1",
            "method": "POST",
            "path": path,
            "query_string": b"",
            "headers": [(b"content-type", b"application/json")],
        }
        unread: asyncio.Queue[Message] = asyncio.Queue()  # a second read waits: nobody disconnects
        unread.put_nowait({"type": "http.request", "body": body})
        sent: list[Message] = []

        async def send(message: Message) -> None:
            sent.append(message)

        try:
            await self._app(scope, unread.get, send)
        except Exception:  # Starlette has sent a 500, and raises again for its server to log
            logger.exception("a request to %s failed", path)
        return Response(sent[0]["status"], b"".join(each.get("body", b"") for each in sent))

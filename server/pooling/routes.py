"""The routes for embeddings, classes, scores and rankings."""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from ferrule.frontend.frontend import Frontend
from ferrule.server.context import ServerContext
from ferrule.server.disconnect import cancel_on_disconnect
from ferrule.server.json_body import openapi_body
from ferrule.server.pooling.protocol import (
    BasePoolingRequest,
    ClassificationRequest,
    EmbeddingRequest,
    RerankRequest,
    ScoreRequest,
)

TRUNCATED_HEADER = "Ferrule-Truncated-Inputs"


@dataclass(frozen=True, slots=True)
class PoolingEndpoint:
    """Runs the requests of one body type, for a route or without HTTP."""

    body_type: type[BasePoolingRequest]

    def add_route(self, router: APIRouter, context: ServerContext, path: str) -> None:
        name, schema = path.rpartition("/")[2], openapi_body(self.body_type)

        @router.post(path, name=name, openapi_extra=schema)
        async def pool(request: Request) -> Response:
            prepare = partial(_PoolingResponse, context.frontend, time.monotonic())
            return await context.handle(request, self.body_type, prepare)

    async def run(self, context: ServerContext, content: bytes) -> bytes:
        """Runs a JSON body without HTTP, and returns its reply."""
        prepare = partial(_PoolingResponse, context.frontend, time.monotonic())
        response = await context.parse(content, self.body_type, prepare)
        return bytes((await response.run()).body)


ENDPOINTS = {
    "/v1/embeddings": PoolingEndpoint(EmbeddingRequest),
    **dict.fromkeys(("/classify", "/v1/classify"), PoolingEndpoint(ClassificationRequest)),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), PoolingEndpoint(RerankRequest)),
    **dict.fromkeys(("/v1/score", "/score"), PoolingEndpoint(ScoreRequest)),
}


def create_router(context: ServerContext) -> APIRouter:
    router = APIRouter()
    for path, endpoint in ENDPOINTS.items():
        endpoint.add_route(router, context, path)
    return router


class _PoolingResponse(Response):
    """A response that runs its inputs through the engine while its client is connected."""

    def __init__(self, frontend: Frontend, received_at: float, body: BasePoolingRequest) -> None:
        """Validates and tokenizes the inputs, so it belongs in a worker thread."""
        super().__init__()
        self._dispatcher = frontend.dispatcher
        self._request_body = body
        self._pooling = body.prepare(frontend.input_processor)
        self._pooling.received_at = received_at

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await cancel_on_disconnect(receive, self._respond(scope, receive, send))

    async def run(self) -> Response:
        await self._dispatcher.run_pooling(self._pooling)
        return await asyncio.to_thread(self._render)

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self.run()
        await response(scope, receive, send)

    def _render(self) -> Response:
        results = self._pooling.results()
        num_cut = sum(result.is_truncated for result in results)
        return Response(
            msgspec.json.encode(self._request_body.reply(results)),
            headers={TRUNCATED_HEADER: str(num_cut)} if num_cut else None,
            media_type="application/json",
        )

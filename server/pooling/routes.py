"""The routes for embeddings, classes, scores and rankings."""

import asyncio
import time

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from ferrule.core.errors import FerruleError
from ferrule.frontend.dispatcher import Dispatcher
from ferrule.frontend.pooling.request import PoolingRequest
from ferrule.server.context import ServerContext
from ferrule.server.disconnect import cancel_on_disconnect
from ferrule.server.errors import ApiError
from ferrule.server.json_body import openapi_body
from ferrule.server.pooling.protocol import (
    BasePoolingRequest,
    ClassificationRequest,
    EmbeddingRequest,
    RerankRequest,
    ScoreRequest,
)

TRUNCATED_HEADER = "Ferrule-Truncated-Inputs"
_BODY_TYPES: dict[str, type[BasePoolingRequest]] = {
    "/v1/embeddings": EmbeddingRequest,
    **dict.fromkeys(("/classify", "/v1/classify"), ClassificationRequest),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankRequest),
    **dict.fromkeys(("/v1/score", "/score"), ScoreRequest),
}


def create_router(context: ServerContext) -> APIRouter:
    router, frontend = APIRouter(), context.frontend

    def add_route(path: str, body_type: type[BasePoolingRequest]) -> None:
        @router.post(path, name=path.rpartition("/")[2], openapi_extra=openapi_body(body_type))
        async def pool(request: Request) -> Response:
            def prepare(body: BasePoolingRequest) -> Response:
                prepared = body.prepare(frontend.input_processor)
                prepared.received_at = received_at
                return _PoolingResponse(frontend.dispatcher, body, prepared)

            received_at = time.monotonic()
            return await context.handle(request, body_type, prepare)

    for path, body_type in _BODY_TYPES.items():
        add_route(path, body_type)
    return router


class _PoolingResponse(Response):
    """A response that runs its inputs through the engine while its client is connected."""

    def __init__(
        self, dispatcher: Dispatcher, body: BasePoolingRequest, prepared: PoolingRequest
    ) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._request_body = body
        self._pooling = prepared

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await cancel_on_disconnect(receive, self._respond(scope, receive, send))

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._dispatcher.run_pooling(self._pooling)
            response = await asyncio.to_thread(self._render)
        except FerruleError as error:
            response = ApiError.of(error).response()
        await response(scope, receive, send)

    def _render(self) -> Response:
        results = self._pooling.results()
        num_cut = sum(result.is_truncated for result in results)
        return Response(
            msgspec.json.encode(self._request_body.reply(results)),
            headers={TRUNCATED_HEADER: str(num_cut)} if num_cut else None,
            media_type="application/json",
        )

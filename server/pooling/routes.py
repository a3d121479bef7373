"""The routes for embeddings, scores and rankings."""

import asyncio
import time

import msgspec
from fastapi import APIRouter, Request, Response
from starlette.types import Receive, Scope, Send

from ferrule.core.errors import FerruleError
from ferrule.frontend.dispatcher import Dispatcher
from ferrule.frontend.pooling.batching import run_pooling
from ferrule.frontend.pooling.request import Pooling
from ferrule.server.errors import ApiError
from ferrule.server.json_body import documented
from ferrule.server.openai.streaming import while_connected
from ferrule.server.pooling.protocol import EmbeddingBody, PoolingBody, RerankBody, ScoreBody
from ferrule.server.service import Service

TRUNCATED_HEADER = "Ferrule-Truncated-Inputs"
_BODY_OF_PATH: dict[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingBody,
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
    **dict.fromkeys(("/v1/score", "/score"), ScoreBody),
}


def pooling(service: Service) -> APIRouter:
    router, frontend = APIRouter(), service.frontend

    def add(path: str, body_type: type[PoolingBody]) -> None:
        @router.post(path, name=path.rpartition("/")[2], openapi_extra=documented(body_type))
        async def answer(request: Request) -> Response:
            def prepare(body: PoolingBody) -> Response:
                prepared = body.prepare(frontend.input_processor)
                prepared.received_at = received_at
                return _PoolingResponse(frontend.dispatcher, body, prepared)

            received_at = time.monotonic()
            return await service.read(request, body_type, prepare)

    for path, body_type in _BODY_OF_PATH.items():
        add(path, body_type)
    return router


class _PoolingResponse(Response):
    """Like `GenerationResponse`, it runs only while it is being sent."""

    def __init__(self, dispatcher: Dispatcher, body: PoolingBody, prepared: Pooling) -> None:
        super().__init__()
        self._dispatcher = dispatcher
        self._request_body = body
        self._pooling = prepared

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await while_connected(receive, self._answer(scope, receive, send))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await run_pooling(self._dispatcher, self._pooling)
            response = await asyncio.to_thread(self._whole)
        except FerruleError as error:
            response = ApiError.of(error).response()
        await response(scope, receive, send)

    def _whole(self) -> Response:
        results = self._pooling.results()
        num_cut = sum(result.is_truncated for result in results)
        return Response(
            msgspec.json.encode(self._request_body.reply(results)),
            headers={TRUNCATED_HEADER: str(num_cut)} if num_cut else None,
            media_type="application/json",
        )

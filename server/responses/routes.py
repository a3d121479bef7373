"""The routes of the Responses API. Those that need stored state say what to do instead."""

from typing import Any

from fastapi import APIRouter, HTTPException, Request

from ferrule.server.context import ServerContext
from ferrule.server.generation import GenerationEndpoint
from ferrule.server.json_body import openapi_body
from ferrule.server.json_encoding import Json
from ferrule.server.responses.items import WRITE_A_SUMMARY
from ferrule.server.responses.protocol import SEND_THE_HISTORY, ResponsesRequest
from ferrule.server.responses.reply import ResponsesReply


def _prepare(context: ServerContext, body: ResponsesRequest) -> ResponsesReply:
    return ResponsesReply(body, body.prepare(context.frontend.input_processor, context.options))


ENDPOINTS: dict[str, GenerationEndpoint[Any]] = {
    "/v1/responses": GenerationEndpoint(ResponsesRequest, _prepare)
}

_NOT_STORED = f"Ferrule stores no responses or conversations; {SEND_THE_HISTORY}"
_ABSENT_ROUTES = {
    "/v1/responses/compact": WRITE_A_SUMMARY,
    "/v1/responses/resp_{rest:path}": _NOT_STORED,
    "/v1/conversations": _NOT_STORED,
    "/v1/conversations/{rest:path}": _NOT_STORED,
}


def create_router(context: ServerContext) -> APIRouter:
    router, input_processor = APIRouter(), context.frontend.input_processor
    for path, endpoint in ENDPOINTS.items():
        endpoint.add_route(router, context, path)

    @router.post("/v1/responses/input_tokens", openapi_extra=openapi_body(ResponsesRequest))
    async def count_input_tokens(request: Request) -> Json:
        def count(body: ResponsesRequest) -> Json:
            prompt = input_processor.render(body.chat_request(input_processor))
            return {"object": "response.input_tokens", "input_tokens": len(prompt.token_ids)}

        return await context.handle(request, ResponsesRequest, count)

    for path, reason in _ABSENT_ROUTES.items():
        _add_absent_route(router, path, reason)
    return router


def _add_absent_route(router: APIRouter, path: str, reason: str) -> None:
    @router.api_route(path, methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def refuse() -> None:
        raise HTTPException(404, reason)

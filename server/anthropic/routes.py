"""The routes of the Messages API."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from ferrule.server.anthropic.errors import REQUEST_ID_HEADER, new_request_id
from ferrule.server.anthropic.protocol import MessagesRequest
from ferrule.server.anthropic.replies import MessageReply
from ferrule.server.context import ServerContext
from ferrule.server.generation import GenerationEndpoint
from ferrule.server.json_body import openapi_body

PATH = "/v1/messages"


def _prepare(context: ServerContext, body: MessagesRequest) -> MessageReply:
    input_processor, options = context.frontend.input_processor, context.options
    request_state = body.prepare(input_processor, options)
    max_model_len = input_processor.limits.max_model_len
    return MessageReply(body, request_state, max_model_len, options.max_json_depth)


ENDPOINTS = {PATH: GenerationEndpoint(MessagesRequest, _prepare)}


def create_router(context: ServerContext) -> APIRouter:
    router, input_processor = APIRouter(), context.frontend.input_processor
    ENDPOINTS[PATH].add_route(router, context, PATH)

    @router.post(f"{PATH}/count_tokens", openapi_extra=openapi_body(MessagesRequest))
    async def count_tokens(request: Request) -> Response:
        def count(body: MessagesRequest) -> int:
            return len(input_processor.render(body.chat_request()).token_ids)

        num_tokens = await context.handle(request, MessagesRequest, count)
        headers = {REQUEST_ID_HEADER: new_request_id()}
        return JSONResponse({"input_tokens": num_tokens}, headers=headers)

    return router

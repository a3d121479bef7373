"""The routes for completions and chat completions."""

from typing import Any

from fastapi import APIRouter

from ferrule.server.context import ServerContext
from ferrule.server.generation import GenerationEndpoint
from ferrule.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from ferrule.server.openai.replies import ChatReply, CompletionReply


def _prepare_completion(context: ServerContext, body: CompletionRequest) -> CompletionReply:
    frontend = context.frontend
    max_prompts = frontend.dispatcher.options.max_num_queued_reqs
    request_state = body.prepare(frontend.input_processor, context.options, max_prompts)
    return CompletionReply(body, request_state)


def _prepare_chat(context: ServerContext, body: ChatCompletionRequest) -> ChatReply:
    return ChatReply(body, body.prepare(context.frontend.input_processor, context.options))


ENDPOINTS: dict[str, GenerationEndpoint[Any]] = {
    "/v1/completions": GenerationEndpoint(CompletionRequest, _prepare_completion),
    "/v1/chat/completions": GenerationEndpoint(ChatCompletionRequest, _prepare_chat),
}


def create_router(context: ServerContext) -> APIRouter:
    router = APIRouter()
    for path, endpoint in ENDPOINTS.items():
        endpoint.add_route(router, context, path)
    return router

"""The routes for completions, chat completions and the list of models."""

import time
from typing import Any

from fastapi import APIRouter

from ferrule.server.context import ServerContext
from ferrule.server.generation import GenerationEndpoint
from ferrule.server.json_encoding import Json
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
    router, started_at = APIRouter(), int(time.time())
    input_processor = context.frontend.input_processor
    for path, endpoint in ENDPOINTS.items():
        endpoint.add_route(router, context, path)

    def model_card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "ferrule",
            "max_model_len": input_processor.limits.max_model_len,
            "tasks": input_processor.tasks,
        }

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [model_card(name) for name in context.model_names]}

    @router.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        return model_card(context.resolve_model(name))

    return router

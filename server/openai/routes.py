"""The routes for completions, chat completions and the list of models."""

import time

from fastapi import APIRouter, Request, Response

from ferrule.server.context import ServerContext
from ferrule.server.json_body import openapi_body
from ferrule.server.json_encoding import Json
from ferrule.server.openai.protocol import ChatCompletionRequest, CompletionRequest
from ferrule.server.openai.replies import ChatReply, CompletionReply, Reply
from ferrule.server.openai.streaming import GenerationResponse


def create_router(context: ServerContext) -> APIRouter:
    router, frontend, started_at = APIRouter(), context.frontend, int(time.time())
    input_processor = frontend.input_processor

    def respond(reply: Reply, received_at: float) -> Response:
        reply.request_state.received_at = received_at
        return GenerationResponse(frontend, reply)

    @router.post("/v1/completions", openapi_extra=openapi_body(CompletionRequest))
    async def complete(request: Request) -> Response:
        def prepare(body: CompletionRequest) -> Reply:
            max_prompts = frontend.dispatcher.options.max_num_queued_reqs
            return CompletionReply(
                body, body.prepare(input_processor, context.options, max_prompts)
            )

        received_at = time.monotonic()
        return respond(await context.handle(request, CompletionRequest, prepare), received_at)

    @router.post("/v1/chat/completions", openapi_extra=openapi_body(ChatCompletionRequest))
    async def chat(request: Request) -> Response:
        def prepare(body: ChatCompletionRequest) -> Reply:
            return ChatReply(body, body.prepare(input_processor, context.options))

        received_at = time.monotonic()
        return respond(await context.handle(request, ChatCompletionRequest, prepare), received_at)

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

"""The list of models. OpenAI's and Anthropic's APIs share its URL, so it has the fields of both."""

from datetime import UTC, datetime

from fastapi import APIRouter

from ferrule.server.context import ServerContext
from ferrule.server.json_encoding import Json


def create_router(context: ServerContext) -> APIRouter:
    router, started_at = APIRouter(), datetime.now(UTC).replace(microsecond=0)
    input_processor, names = context.frontend.input_processor, context.model_names
    max_model_len = input_processor.limits.max_model_len

    def model_card(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": int(started_at.timestamp()),
            "owned_by": "ferrule",
            "max_model_len": max_model_len,
            "tasks": input_processor.tasks,
            # Anthropic's
            "type": "model",
            "display_name": name,
            "created_at": started_at,
            "lifecycle": "active",
            "max_input_tokens": max_model_len,
        }

    @router.get("/v1/models")
    async def list_models() -> Json:
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return {"object": "list", "data": list(map(model_card, names)), **page}

    @router.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        return model_card(context.resolve_model(name))

    return router

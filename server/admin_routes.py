"""The routes for operators: health, version, engine statistics and the prefix cache's reset."""

from dataclasses import asdict
from importlib.metadata import version

from fastapi import APIRouter

from ferrule.server.context import ServerContext
from ferrule.server.json_encoding import Json


def create_router(context: ServerContext) -> APIRouter:
    router, dispatcher = APIRouter(), context.frontend.dispatcher

    @router.get("/health")
    async def health() -> Json:
        dispatcher.check_engine()
        return {"status": "ok"}

    @router.get("/version")
    async def show_version() -> Json:
        return {"version": version("ferrule")}

    @router.get("/stats")
    async def stats() -> Json:
        return asdict(await dispatcher.call("stats"))

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Json:
        await dispatcher.call("reset_prefix_cache")
        return {"success": True}

    return router

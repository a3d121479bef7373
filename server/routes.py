"""The routes, in groups."""

import time
from dataclasses import asdict
from importlib.metadata import version
from importlib.resources import files

from fastapi import APIRouter, Request, Response

from ferrule.server.json_body import documented
from ferrule.server.json_encoding import encoded_in_slices, json_pieces
from ferrule.server.openai.protocol import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from ferrule.server.openai.responses import ChatReply, CompletionReply, Json, Reply
from ferrule.server.openai.streaming import GenerationResponse
from ferrule.server.service import Service

_PAGE_FOLDER = files("ferrule.server") / "page"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
PAGE_FILES = {
    "/" if file.name == "index.html" else f"/{file.name}": (file.name, media_type)
    for file in _PAGE_FOLDER.iterdir()
    if (media_type := _MEDIA_TYPES.get(file.name.rpartition(".")[2]))
}
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def generation(service: Service) -> APIRouter:
    router, frontend = APIRouter(), service.frontend

    def respond(reply: Reply, received_at: float) -> Response:
        reply.request_state.received_at = received_at
        return GenerationResponse(frontend, reply)

    @router.post("/v1/completions", openapi_extra=documented(CompletionBody))
    async def complete(request: Request) -> Response:
        def prepare(body: CompletionBody) -> Reply:
            most_choices = frontend.dispatcher.options.max_num_queued_reqs
            return CompletionReply(
                body, body.prepare(frontend.input_processor, service.options, most_choices)
            )

        received_at = time.monotonic()
        return respond(await service.read(request, CompletionBody, prepare), received_at)

    @router.post("/v1/chat/completions", openapi_extra=documented(ChatBody))
    async def chat(request: Request) -> Response:
        def prepare(body: ChatBody) -> Reply:
            return ChatReply(body, body.prepare(frontend.input_processor, service.options))

        received_at = time.monotonic()
        return respond(await service.read(request, ChatBody, prepare), received_at)

    return router


def tokens(service: Service) -> APIRouter:
    router, input_processor = APIRouter(), service.frontend.input_processor

    @router.post("/tokenize", openapi_extra=documented(TokenizeBody))
    async def tokenize(request: Request) -> Response:
        def answer(body: TokenizeBody) -> Response:
            token_ids = body.encode(input_processor).token_ids
            names = (
                encoded_in_slices(input_processor.tokenizer.token_names, token_ids)
                if body.return_token_strs
                else None
            )
            return _json(
                count=len(token_ids),
                max_model_len=input_processor.limits.max_model_len,
                tokens=token_ids,
                token_strs=names,
            )

        return await service.read(request, TokenizeBody, answer)

    @router.post("/detokenize", openapi_extra=documented(DetokenizeBody))
    async def detokenize(request: Request) -> Response:
        def answer(body: DetokenizeBody) -> Response:
            return _json(prompt=input_processor.decode(body.tokens))

        return await service.read(request, DetokenizeBody, answer)

    return router


def models(service: Service) -> APIRouter:
    router, started_at = APIRouter(), int(time.time())

    def describe(name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": started_at,
            "owned_by": "ferrule",
            "max_model_len": service.frontend.input_processor.limits.max_model_len,
            "tasks": service.frontend.input_processor.tasks,
        }

    @router.get("/v1/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [describe(name) for name in service.model_names]}

    @router.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Json:
        return describe(service.served(name))

    return router


def operation(service: Service) -> APIRouter:
    router, dispatcher = APIRouter(), service.frontend.dispatcher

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


def page() -> APIRouter:
    router = APIRouter(include_in_schema=False)

    def add(path: str, name: str, media_type: str) -> None:
        content = (_PAGE_FOLDER / name).read_bytes()

        @router.get(path)
        async def send_file() -> Response:
            return Response(content, headers=_PAGE_HEADERS, media_type=media_type)

    for path, (name, media_type) in PAGE_FILES.items():
        add(path, name, media_type)
    return router


def _json(**fields: object) -> Response:
    return Response(b"".join(json_pieces(fields)), media_type="application/json")

"""Builds the FastAPI application from the routers and the access middleware."""

from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ferrule.core.errors import FerruleError
from ferrule.frontend.frontend import Frontend
from ferrule.server import admin_routes, metrics, model_routes, page_routes
from ferrule.server.access.auth import ApiKeyMiddleware
from ferrule.server.access.body_budget import BodyBudgetMiddleware
from ferrule.server.access.origins import HostMiddleware, OriginMiddleware
from ferrule.server.anthropic import routes as anthropic_routes
from ferrule.server.anthropic.errors import REQUEST_ID_HEADER
from ferrule.server.context import ServerContext
from ferrule.server.error_response import error_response
from ferrule.server.errors import ApiError
from ferrule.server.openai import routes as openai_routes
from ferrule.server.options import HttpOptions
from ferrule.server.pooling import routes as pooling_routes
from ferrule.server.responses import routes as responses_routes
from ferrule.server.tokenization import routes as tokenization_routes


def create_app(
    frontend: Frontend,
    options: HttpOptions,
    model_names: Sequence[str],
    *,
    is_loopback: bool = True,
) -> FastAPI:
    """Builds the application. `is_loopback` says whether only this machine can reach its port."""
    app = FastAPI(
        title="Ferrule",
        version=version("ferrule"),
        root_path=options.root_path,
        docs_url=None,  # these two pages would load their scripts from a third party
        redoc_url=None,
    )
    context = ServerContext(frontend, options, model_names)
    # A new route goes in one of these routers. A new protocol gets a folder and a line here.
    for router in (
        openai_routes.create_router(context),
        responses_routes.create_router(context),
        anthropic_routes.create_router(context),
        model_routes.create_router(context),
        pooling_routes.create_router(context),
        tokenization_routes.create_router(context),
        admin_routes.create_router(context),
        metrics.create_router(context),
        page_routes.create_router(),
    ):
        app.include_router(router)
    for error_type in (FerruleError, HTTPException, Exception):
        app.add_exception_handler(error_type, _handle_error)
    _add_middleware(app, options, is_loopback=is_loopback)
    return app


def _add_middleware(app: FastAPI, options: HttpOptions, *, is_loopback: bool) -> None:
    """Adds the access checks, which cover every route. The last one added runs first."""
    app.add_middleware(BodyBudgetMiddleware, options)
    if options.api_key:
        app.add_middleware(ApiKeyMiddleware, options.api_key, {"/health", *page_routes.PAGE_FILES})
    if options.allowed_origins:  # before the key check: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", REQUEST_ID_HEADER, pooling_routes.TRUNCATED_HEADER],
        )
    if not options.api_key:  # a key keeps other sites' pages out by itself
        # Behind an unknown proxy, the chat page needs its scripts to explain the 403.
        scripts = {path for path in page_routes.PAGE_FILES if path.endswith(".js")}
        app.add_middleware(
            OriginMiddleware, options.allowed_origins, options.allowed_hosts, scripts
        )
    # On an interface other than loopback, clients use host names that the server cannot know.
    if options.allowed_hosts or (is_loopback and not options.api_key):
        app.add_middleware(HostMiddleware, (*options.allowed_hosts, options.host))


async def _handle_error(request: Request, error: Exception) -> Response:
    failure = ApiError.of(error)
    if failure.message in ("Not Found", "Method Not Allowed"):  # all that the router says
        route = f"{request.method:.20} {request.scope['path']!r:.200}"
        allowed = (failure.headers or {}).get("Allow")
        advice = f"it takes {allowed}" if allowed else "/openapi.json lists the routes"
        failure = replace(failure, message=f"there is no route {route}; {advice}")
    return error_response(failure, request.scope)

"""Puts the routes and the guards together."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from ferrule.core.errors import FerruleError
from ferrule.frontend.frontend import Frontend
from ferrule.server import metrics, routes
from ferrule.server.access.auth import RequireKey
from ferrule.server.access.body_budget import BodyBudget
from ferrule.server.access.origins import RequireKnownHost, RequireKnownOrigin
from ferrule.server.errors import ApiError
from ferrule.server.options import HttpOptions
from ferrule.server.pooling.routes import TRUNCATED_HEADER, pooling
from ferrule.server.service import Service


def create_app(
    frontend: Frontend,
    options: HttpOptions,
    model_names: Sequence[str],
    *,
    is_loopback: bool = True,
) -> FastAPI:
    """`is_loopback` says whether only this machine can reach the port."""
    app = FastAPI(
        title="Ferrule",
        version=version("ferrule"),
        root_path=options.root_path,
        docs_url=None,  # these two pages would load their scripts from a third party
        redoc_url=None,
    )
    for kind in (FerruleError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_with_error)
    service = Service(frontend, options, model_names)
    for make_router in (routes.generation, pooling, routes.tokens, routes.models, routes.operation):
        app.include_router(make_router(service))
    app.include_router(metrics.router(frontend.dispatcher, model_names[0]))
    app.include_router(routes.page())

    app.add_middleware(BodyBudget, options)  # each later one wraps those before it
    if options.api_key:
        app.add_middleware(RequireKey, options.api_key, {"/health", *routes.PAGE_FILES})
    if options.allowed_origins:  # outside the key check: a browser's preflight carries no key
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.allowed_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", TRUNCATED_HEADER],
        )
    # A key keeps web pages out by itself. On other interfaces, clients use names unknown to us.
    if not options.api_key:
        # Behind an unknown proxy, the chat page needs its scripts to explain what is refused.
        scripts = {path for path in routes.PAGE_FILES if path.endswith(".js")}
        app.add_middleware(
            RequireKnownOrigin, options.allowed_origins, options.allowed_hosts, scripts
        )
    if options.allowed_hosts or (is_loopback and not options.api_key):
        app.add_middleware(RequireKnownHost, (*options.allowed_hosts, options.host))
    return app


async def _answer_with_error(request: Request, error: Exception) -> Response:
    return ApiError.of(error).response()

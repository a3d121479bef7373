"""Answers with an error in the format of the API that the request was meant for."""

from fastapi import Response
from starlette.datastructures import Headers
from starlette.types import Scope

from ferrule.server.anthropic import errors as anthropic_errors
from ferrule.server.anthropic import routes as anthropic_routes
from ferrule.server.endpoints import ENDPOINTS
from ferrule.server.errors import ApiError
from ferrule.server.route_path import route_path


def error_response(error: ApiError, scope: Scope) -> Response:
    if _is_anthropic(scope):
        return anthropic_errors.error_response(error)
    return Response(error.encode(), error.status, error.headers, "application/json")


def _is_anthropic(scope: Scope) -> bool:
    """The path decides. If no one API owns it, the header that Anthropic's clients send does."""
    path = route_path(scope)
    if f"{path}/".startswith(f"{anthropic_routes.PATH}/"):
        return True
    return path not in ENDPOINTS and "anthropic-version" in Headers(scope=scope)

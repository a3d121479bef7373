"""API key authentication."""

import hmac
from collections.abc import Collection, Sequence
from hashlib import sha256

from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.server.errors import ApiError

_UNAUTHORIZED = ApiError(
    401,
    "send a valid API key in the header 'Authorization: Bearer KEY'",
    code="invalid_api_key",
    headers={"WWW-Authenticate": "Bearer"},
)


class ApiKeyMiddleware:
    """Requires an API key on every path outside `open_paths`, so a new route is protected.

    This is plain ASGI, because Starlette's `BaseHTTPMiddleware` hides disconnects from routes.
    """

    def __init__(self, app: ASGIApp, keys: Sequence[str], open_paths: Collection[str]) -> None:
        self._app = app
        # Digests have one length, so comparing them does not give away a key's.
        self._digests = [sha256(key.encode(errors="surrogateescape")).digest() for key in keys]
        self._open_paths = open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_allowed = scope["type"] == "lifespan" or self._is_open(scope) or self._has_key(scope)
        await (self._app if is_allowed else _UNAUTHORIZED.response())(scope, receive, send)

    def _is_open(self, scope: Scope) -> bool:
        return route_path(scope) in self._open_paths

    def _has_key(self, scope: Scope) -> bool:
        header: bytes = dict(scope["headers"]).get(b"authorization", b"")
        scheme, _, key = header.partition(b" ")
        digest = sha256(key.strip()).digest()
        matches = sum(hmac.compare_digest(digest, known) for known in self._digests)
        return scheme.lower() == b"bearer" and matches > 0


def route_path(scope: Scope) -> str:
    """Returns the request's path without the prefix of --root-path, which a proxy may keep."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path

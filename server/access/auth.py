"""API key authentication."""

import hmac
from collections.abc import Collection, Sequence
from hashlib import sha256
from itertools import product, starmap

from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.server.error_response import error_response
from ferrule.server.errors import ApiError
from ferrule.server.route_path import route_path

_UNAUTHORIZED = ApiError(
    401,
    "send a valid API key in the header 'Authorization: Bearer KEY' or 'x-api-key: KEY'",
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
        respond = self._app if is_allowed else error_response(_UNAUTHORIZED, scope)
        await respond(scope, receive, send)

    def _is_open(self, scope: Scope) -> bool:
        return route_path(scope) in self._open_paths

    def _has_key(self, scope: Scope) -> bool:
        """Whether either header has a key. Some clients fill the other with a placeholder."""
        headers: dict[bytes, bytes] = dict(scope["headers"])
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")
        digests = [sha256(key.strip()).digest() for key in keys]
        return sum(starmap(hmac.compare_digest, product(digests, self._digests))) > 0

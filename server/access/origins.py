"""Keeps other sites' web pages from using a server through its user's browser.

A page has two ways in. It can send a request across origins, which the browser marks with `Origin`
or `Sec-Fetch-Site`. Or it can point its own name at this machine (DNS rebinding), and then `Host`
holds that name. Programs such as curl send neither header, and name the server by its address.
"""

from collections.abc import Collection
from fnmatch import fnmatchcase
from ipaddress import ip_address
from typing import NamedTuple
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from ferrule.server.error_response import error_response
from ferrule.server.errors import ApiError
from ferrule.server.route_path import route_path

_DEFAULT_PORTS = {"http": 80, "https": 443}


class _Host(NamedTuple):
    """A host name and its port, as parsed from `Host` or `Origin`."""

    name: str
    """The name in lower case, without brackets or a last dot. Empty if it was malformed."""
    port: int | None = None


class HostMiddleware:
    """Refuses a `Host` which is neither this machine's loopback nor allowed."""

    def __init__(self, app: ASGIApp, hosts: Collection[str]) -> None:
        self._app = app
        self._patterns = [_parse_host(host).name for host in hosts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # A browser always sends one. Some health checks speak HTTP/1.0, and do not.
        host = Headers(scope=scope).get("host") if scope["type"] == "http" else None
        if not host or self._is_allowed(_parse_host(host).name):
            await self._app(scope, receive, send)
            return
        reason = (
            f"the host {host!r:.200} is not a name of this server. If it is a proxy's or a "
            "tunnel's, start the server with that name in --allowed-hosts"
        )
        error = ApiError(403, reason, code="host_not_allowed")
        await error_response(error, scope)(scope, receive, send)

    def _is_allowed(self, name: str) -> bool:
        return _is_local(name) or any(fnmatchcase(name, pattern) for pattern in self._patterns)


class OriginMiddleware:
    """Refuses a browser's request for a page which is neither ours nor allowed.

    CORS alone only hides the reply: the request would still run.
    """

    def __init__(
        self,
        app: ASGIApp,
        origins: Collection[str],
        hosts: Collection[str],
        open_paths: Collection[str],
    ) -> None:
        self._app = app
        self._open_paths = open_paths
        self._origins = origins
        self._proxies = [_parse_host(host) for host in hosts]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_allowed(scope):
            await self._app(scope, receive, send)
            return
        origin = Headers(scope=scope).get("origin")
        page = f"a web page of {origin!r:.200}" if origin else "a web page of another origin"
        reason = (
            f"{page} may not use this server. To let it, start the server with its origin in "
            "--allowed-origins"
        )
        error = ApiError(403, reason, code="origin_not_allowed")
        await error_response(error, scope)(scope, receive, send)

    def _is_allowed(self, scope: Scope) -> bool:
        headers, is_get = Headers(scope=scope), scope["method"] == "GET"
        if is_get and route_path(scope) in self._open_paths:
            return True
        # Pages cannot set the Sec- headers. Browsers send them to loopback and over HTTPS only.
        origin, fetch_site = headers.get("origin"), headers.get("sec-fetch-site")
        if "*" in self._origins or origin in self._origins or fetch_site == "same-origin":
            return True
        if fetch_site in ("cross-site", "same-site"):
            return (
                is_get and headers.get("sec-fetch-dest") == "document"
            )  # the user followed a link
        return origin is None or self._is_same_origin(origin, _parse_host(headers.get("host", "")))

    def _is_same_origin(self, origin: str, host: _Host) -> bool:
        scheme, _, authority = origin.partition("://")
        name, port = _parse_host(authority)
        if scheme not in _DEFAULT_PORTS or not name:
            return False
        page = _Host(name, port or _DEFAULT_PORTS[scheme])
        if page == (host.name, host.port or _DEFAULT_PORTS[scheme]) or page in self._proxies:
            return True
        # A proxy may drop the port from `Host`, or put our address there. But on this machine, or
        # when `Host` has the port, another port is another program.
        if _is_local(name) or (name == host.name and host.port):
            return False
        return _Host(name) in self._proxies


def _parse_host(authority: str) -> _Host:
    try:
        parts = urlsplit(f"//{authority}")
        if parts.netloc != authority or "@" in authority:
            return _Host("")
        return _Host((parts.hostname or "").removesuffix("."), parts.port)
    except ValueError:
        return _Host("")


def _is_local(name: str) -> bool:
    """Whether the name means this machine whatever DNS says."""
    try:
        address = ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified

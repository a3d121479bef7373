"""Which web pages and host names can reach a server."""

import asyncio
from functools import cache
from unittest.mock import Mock

import httpx
import pytest

from ferrule.core.errors import ConfigError
from ferrule.server.app import create_app
from ferrule.server.options import HttpOptions
from tests.support.servers import error_of

METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE", "OPTIONS")
FOREIGN = "https://other.example"


def every_route(server):
    paths = {*server.http.get("/openapi.json").json()["paths"], "/", "/chat.css", "/unknown"}
    return [(method, path) for path in sorted(paths) for method in METHODS]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("headers", "flag"),
    [
        ({"host": "other.example"}, "--allowed-hosts"),
        ({"origin": FOREIGN, "content-type": "text/plain"}, "--allowed-origins"),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}, "--allowed-origins"),
    ],
)
def test_a_foreign_page_reaches_no_route_of_a_keyless_server(server, headers, flag):
    for method, path in every_route(server):
        response = server.http.request(method, path, headers=headers)
        assert response.status_code == 403, (method, path)
        assert method == "HEAD" or flag in error_of(response, 403)["message"]


@pytest.mark.slow
def test_the_servers_own_page_and_a_holder_of_the_key_get_in(server, guarded):
    assert server.http.post("/reset_prefix_cache", headers={"origin": server.url}).is_success
    assert server.http.get("/chat.js", headers={"origin": "http://proxy.example"}).is_success
    headers = {"host": "llm.example", "origin": "chrome-extension://abc"}
    assert guarded.http.post("/reset_prefix_cache", headers=headers).is_success


@cache
def app_with(is_loopback=True, **options):
    return create_app(Mock(), HttpOptions(**options), ["model"], is_loopback=is_loopback)


def error_code(app, host="localhost:8000", **headers):
    """Calls a route that needs no engine, and returns the error's code, or None for a 200."""

    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            named = {name.replace("_", "-"): value for name, value in headers.items()}
            return await client.get("http://localhost/version", headers=named | {"host": host})

    response = asyncio.run(get())
    return None if response.status_code == 200 else response.json()["error"]["code"]


def test_only_loopbacks_names_are_known_by_default():
    local = ["localhost", "LocalHost.:1", "a.localhost", "127.8.9.1:80", "[::1]:8000", "0.0.0.0:1"]
    for host in [*local, "[::ffff:127.0.0.1]"]:
        assert error_code(app_with(), host) is None, host
    lookalikes = ["localhost.example", "127.0.0.1.example", "notlocalhost", "a@localhost"]
    for host in [*lookalikes, "localhost/x", "localhost:x", "[::1", "192.0.2.1", "*"]:
        assert error_code(app_with(), host) == "host_not_allowed", host


def test_only_the_same_name_and_port_are_the_same_origin():
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert error_code(app_with(), host, origin=f"http://{host}") is None
    others = ["http://localhost:3000", "http://localhost", "http://127.0.0.1:8000", "null", ""]
    for origin in [*others, "http://localhost:8000.example", "app://localhost:8000"]:
        assert error_code(app_with(), origin=origin) == "origin_not_allowed", origin


def test_sec_fetch_site_is_trusted_over_the_origin():
    assert error_code(app_with(), sec_fetch_site="none") is None
    assert error_code(app_with(), sec_fetch_site="cross-site", sec_fetch_dest="document") is None
    assert error_code(app_with(), sec_fetch_site="same-site", sec_fetch_dest="iframe")
    tunnelled = {"origin": "http://localhost:9000", "sec_fetch_site": "same-origin"}
    assert error_code(app_with(), **tunnelled) is None


def test_a_named_proxy_works_whatever_it_does_to_the_host():
    app = app_with(allowed_hosts=("https://LLM.example/", "*.lab.example", "localhost:9000"))
    for host in ("llm.example:8443", "llm.example", "127.0.0.1:8000"):
        assert error_code(app, host, origin="https://llm.example:8443") is None
    assert error_code(app, "gpu.lab.example", origin="http://gpu.lab.example") is None
    assert error_code(app, origin="http://localhost:9000") is None
    assert error_code(app, "lab.example") == error_code(app, "xllm.example") == "host_not_allowed"
    for origin in (FOREIGN, "https://llm.example:3000", "http://localhost:3000"):
        assert error_code(app, "llm.example:8443", origin=origin) == "origin_not_allowed"


def test_each_flag_opens_only_what_it_names():
    friendly = app_with(allowed_origins=("https://Friend.example:443/",))
    assert (
        error_code(friendly, origin="https://friend.example", sec_fetch_site="cross-site") is None
    )
    assert error_code(friendly, origin="http://friend.example") == "origin_not_allowed"
    any_host, any_origin = app_with(allowed_hosts=("*",)), app_with(allowed_origins=("*",))
    assert error_code(any_host, "other.example") is error_code(any_origin, origin=FOREIGN) is None
    assert error_code(any_host, origin=FOREIGN) == "origin_not_allowed"
    assert error_code(any_origin, "other.example") == "host_not_allowed"


def test_other_interfaces_take_any_name_unless_some_are_listed():
    public = app_with(is_loopback=False)
    assert error_code(public, "service:8000") is None
    assert error_code(public, "service:8000", origin=FOREIGN) == "origin_not_allowed"
    listed = app_with(is_loopback=False, api_key=("key",), allowed_hosts=("llm.example",))
    assert error_code(listed, "service:8000", authorization="Bearer key") == "host_not_allowed"


@pytest.mark.parametrize("host", ["a.example,b.example", "a.example/llm", "::1", "a*.example"])
def test_a_host_that_could_never_match_is_refused(host):
    with pytest.raises(ConfigError, match="is not a host like"):
        HttpOptions(allowed_hosts=[host])

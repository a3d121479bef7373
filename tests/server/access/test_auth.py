"""API keys and CORS, against a real server process."""

import httpx
import pytest

from tests.support.servers import error_of

pytestmark = pytest.mark.slow

COMPLETIONS = "/v1/completions"
SHORT = {"prompt": "Hi", "max_tokens": 1}


@pytest.fixture(scope="module")
def keyless_client(shared_guarded):
    with httpx.Client(base_url=shared_guarded.url, trust_env=False) as client:
        yield client


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_every_route_but_health_and_the_page_needs_a_key(guarded, keyless_client, prefix):
    paths = guarded.http.get("/openapi.json").json()["paths"]
    assert {COMPLETIONS, "/metrics", "/tokenize", "/version"} <= paths.keys()
    for path in {*paths, "/openapi.json", "/unknown", "/health/", "/health/x"} - {"/health"}:
        for method in ("GET", "POST", "OPTIONS"):
            response = keyless_client.request(method, prefix + path)
            key, value = "code", "invalid_api_key"
            if path.startswith("/v1/messages"):
                key, value = "type", "authentication_error"
            assert error_of(response, 401)[key] == value
            assert response.headers["www-authenticate"] == "Bearer"
    for path in ("/health", "/", "/chat.js", "/chat.css"):
        assert keyless_client.get(prefix + path).status_code == 200
    assert guarded.http.post(prefix + COMPLETIONS, json=SHORT).status_code == 200


@pytest.mark.parametrize(
    ("header", "status"),
    [
        *((good, 200) for good in (b"Bearer first-key", b"bearer second-key")),
        *((bad, 401) for bad in (b"Bearer first", b"Bearer first-key2", b"Bearer", b"first-key")),
        *((bad, 401) for bad in (b"Basic first-key", b"Bearer \xff\xfe")),
    ],
)
def test_only_an_exact_key_is_accepted(guarded, keyless_client, header, status):
    assert keyless_client.get("/v1/models", headers={"authorization": header}).status_code == status
    assert "first-key" not in guarded.log


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"X-Api-Key": "first-key"}, 200),
        ({"x-api-key": "placeholder", "authorization": "Bearer first-key"}, 200),
        ({"x-api-key": "first-key", "authorization": "Bearer placeholder"}, 200),
        *(({"x-api-key": bad}, 401) for bad in ("", "first", "Bearer first-key")),
    ],
)
def test_a_key_may_come_in_either_header(guarded, keyless_client, headers, status):
    assert keyless_client.get("/v1/models", headers=headers).status_code == status


def test_only_listed_origins_may_call_from_a_browser(server, keyless_client):
    def allowed(client, origin):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        response = client.options(COMPLETIONS, headers=headers)
        return response.headers.get("access-control-allow-origin") == origin

    assert allowed(keyless_client, "https://friend.example")
    assert not allowed(keyless_client, "https://other.example")
    assert not allowed(server.http, "https://friend.example")

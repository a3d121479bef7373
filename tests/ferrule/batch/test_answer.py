"""Tests of what a bug in an endpoint does to a batch."""

import asyncio
from unittest.mock import AsyncMock

from ferrule.batch.answer import answer
from ferrule.batch.request_line import RequestLine
from ferrule.server.endpoints import ENDPOINTS


def test_a_crash_fails_only_its_line(monkeypatch):
    monkeypatch.setitem(ENDPOINTS, "/crash", AsyncMock(**{"run.side_effect": KeyError("secret")}))
    outcome = asyncio.run(answer(None, RequestLine(1, "a", "/crash")))
    assert (outcome.status, outcome.error.code) == (500, "server_error")
    assert b"secret" not in outcome.body

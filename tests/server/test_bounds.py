"""The parts that bound the HTTP process's memory and pauses, without a server."""

import asyncio
import json
import logging
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.core.errors import InvalidRequestError
from ferrule.core.logs import _EscapingFormatter
from ferrule.frontend.dispatcher import QueueFullError
from ferrule.server import json_body as reading
from ferrule.server.access.body_budget import BodyBudgetMiddleware
from ferrule.server.json_encoding import encode_in_pieces
from ferrule.server.options import HttpOptions

TEXTS = st.text('"\\[]{},:aé\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS | st.just("choices"), inner),
    max_leaves=12,
)
quickly = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def count(value):
    inside = [*value, *value.values()] if isinstance(value, dict) else value
    return 1 + (sum(map(count, inside)) if isinstance(inside, list) else 0)


@quickly
@given(VALUES)
def test_the_limit_on_values_is_exact_whatever_the_strings_hold(value):
    body = bytearray(json.dumps({"metadata": value}).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "MAX_VALUES", count({"metadata": value}))
        assert reading.parse_object(body, 64) == {"metadata": value}
        patch.setattr(reading, "MAX_VALUES", reading.MAX_VALUES - 1)
        with pytest.raises(InvalidRequestError, match="keys and values"):
            reading.parse_object(body, 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_too_many_values_are_refused_before_they_are_parsed(encoding):
    assert reading.parse_object(bytearray('{"a": "∢"}', encoding), 64) == {"a": "∢"}
    unfinished = '{"a": "∢", "b": [' + "[]," * reading.MAX_VALUES  # one byte of ∢ is a quote
    with pytest.raises(InvalidRequestError, match="keys and values"):
        reading.parse_object(bytearray(unfinished, encoding), 64)


@quickly
@given(st.dictionaries(TEXTS | st.just("choices"), VALUES))
def test_a_reply_in_pieces_is_the_same_json(reply):
    assert b"".join(encode_in_pieces(reply)) == msgspec.json.encode(reply)


def test_no_piece_of_a_reply_grows_with_it():
    reply = {"choices": [{"logprobs": {"content": [{7: [0.5]}] * 10_000}}] * 3}
    pieces = encode_in_pieces(reply)
    assert b"".join(pieces) == msgspec.json.encode(reply)
    assert max(map(len, pieces)) < 10_000


def test_open_requests_share_a_budget_of_which_large_bodies_get_half():
    async def scenario():
        async def read_and_hold(scope, receive, send):
            await receive()
            await asyncio.Event().wait()

        budget = BodyBudgetMiddleware(read_and_hold, HttpOptions(max_total_body_bytes=2**21))

        async def post(body):
            """The open request, or None if it was refused."""

            async def receive():
                return {"type": "http.request", "body": body}

            request = asyncio.create_task(budget({}, receive, None))
            await asyncio.sleep(0)
            with suppress(QueueFullError):
                return request.result() if request.done() else request

        async def admitted(body, tries):
            return [request for _ in range(tries) if (request := await post(body))]

        async def end(requests):
            for request in requests:
                request.cancel()
            await asyncio.wait(requests)
            return len(requests)

        large, small = await admitted(b" " * 2**19, 3), await admitted(b" " * 2**18, 9)
        assert (await end(large), await end(small)) == (2, 4)
        assert await end(await admitted(b" " * 2**22, 2)) == 1
        assert await end(await admitted(b"[]," * 5000, 2)) == 1

    asyncio.run(scenario())


def test_no_message_or_exception_can_forge_a_log_record():
    text = "a\n12:00:00 INFO b\r\x1b[0m\u2028\u202e é"
    record = logging.makeLogRecord({"msg": text, "exc_info": (ValueError, ValueError(text), None)})
    first, *others = _EscapingFormatter().format(record).split("\n")
    assert (first, others[0]) == ("a", r"  12:00:00 INFO b\r\x1b[0m\u2028\u202e é")
    assert all(line.isprintable() and line.startswith("  ") for line in others)

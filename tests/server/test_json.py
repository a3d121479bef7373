"""Parsing and encoding JSON within the limits on memory and pauses, without a server."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferrule.core.errors import InvalidRequestError
from ferrule.server import json_body
from ferrule.server.json_encoding import encode_in_pieces

TEXTS = st.text('"\\[]{},:aé\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers(-9, 9) | TEXTS,
    lambda inner: st.lists(inner) | st.dictionaries(TEXTS | st.just("choices"), inner),
    max_leaves=12,
)
few_examples = settings(max_examples=50, derandomize=True, deadline=None, database=None)


def count(value):
    inside = [*value, *value.values()] if isinstance(value, dict) else value
    return 1 + (sum(map(count, inside)) if isinstance(inside, list) else 0)


@few_examples
@given(VALUES)
def test_the_limit_on_values_is_exact_whatever_the_strings_hold(value):
    body = bytearray(json.dumps({"metadata": value}).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_body, "MAX_VALUES", count({"metadata": value}))
        assert json_body.parse_object(body, 64) == {"metadata": value}
        patch.setattr(json_body, "MAX_VALUES", json_body.MAX_VALUES - 1)
        with pytest.raises(InvalidRequestError, match="keys and values"):
            json_body.parse_object(body, 64)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32-be"])
def test_too_many_values_are_refused_before_they_are_parsed(encoding):
    assert json_body.parse_object(bytearray('{"a": "∢"}', encoding), 64) == {"a": "∢"}
    unfinished = '{"a": "∢", "b": [' + "[]," * json_body.MAX_VALUES  # one byte of ∢ is a quote
    with pytest.raises(InvalidRequestError, match="keys and values"):
        json_body.parse_object(bytearray(unfinished, encoding), 64)


@few_examples
@given(st.dictionaries(TEXTS | st.just("choices"), VALUES))
def test_a_reply_in_pieces_is_the_same_json(reply):
    assert b"".join(encode_in_pieces(reply)) == msgspec.json.encode(reply)


def test_no_piece_of_a_reply_grows_with_it():
    reply = {"choices": [{"logprobs": {"content": [{7: [0.5]}] * 10_000}}] * 3}
    pieces = encode_in_pieces(reply)
    assert b"".join(pieces) == msgspec.json.encode(reply)
    assert max(map(len, pieces)) < 10_000

"""The parts of the Messages API that only a real engine can show."""

import pytest

from tests.server.anthropic.helpers import error_of, events_of, message_of, post
from tests.support.scripted_chat import ID_OF

pytestmark = pytest.mark.slow


def test_no_output_only_fills_the_cache(guarded):
    fields = {"model": "guarded", "system": "A rule to warm the cache with.", "max_tokens": 0}
    message = message_of(post(guarded, **fields))
    assert (message.content, message.stop_reason) == ([], "max_tokens")
    *_, end, _ = events_of(post(guarded, **fields, stream=True))
    assert end.usage.cache_read_input_tokens > end.usage.output_tokens == 0


def test_the_budget_ends_the_thinking(guarded):
    (letter,) = guarded.http.post("/tokenize", json={"prompt": "a"}).json()["tokens"][-1:]
    response = post(
        guarded,
        model="guarded",
        max_tokens=20,
        thinking={"type": "enabled", "budget_tokens": 5},
        output_config={"effort": "high"},
        logit_bias={letter: 100, ID_OF["</think>"]: -100},
    )
    thinking, text = message_of(response).content
    assert (thinking.thinking, set(text.text)) == ("aaaaa", {"a"})


def test_a_schema_that_does_not_compile_gets_a_400_in_a_stream(guarded):
    schema = {"type": "string", "pattern": "("}
    config = {"format": {"type": "json_schema", "schema": schema}}
    error = error_of(post(guarded, model="guarded", output_config=config, stream=True))
    assert error.message.startswith("output_config.format: ")

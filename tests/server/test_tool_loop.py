"""A ten-turn tool loop on a real engine, through each protocol's own client."""

from itertools import pairwise

import pytest

from tests.support.scripted_chat import ID_OF, WEATHER
from tests.support.scripted_server import anthropic_client

pytestmark = pytest.mark.slow

NUM_TURNS = 10
BLOCK_SIZE = 16
RULE, QUESTION = "Use the tool.", {"role": "user", "content": "Is it raining?"}
FUNCTION = {"name": "weather", "description": "The forecast.", "parameters": WEATHER}


def chat_turns(server, common):
    """Yields each turn's prompt tokens and cached tokens, as the next two do."""
    messages, choice = [{"role": "system", "content": RULE}, QUESTION], {"name": "weather"}
    for turn in range(NUM_TURNS):
        reply = server.client.chat.completions.create(
            messages=messages,
            tools=[{"type": "function", "function": FUNCTION}],
            tool_choice={"type": "function", "function": choice},
            **common,
        )
        (call,) = (message := reply.choices[0].message).tool_calls
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": f"{turn} mm"}]
        yield reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def responses_turns(server, common):
    items = [QUESTION]
    for turn in range(NUM_TURNS):
        reply = server.client.responses.create(
            instructions=RULE,
            input=items,
            tools=[{"type": "function", **FUNCTION}],
            tool_choice={"type": "function", "name": "weather"},
            **common,
        )
        result = {"call_id": reply.output[-1].call_id, "output": f"{turn} mm"}
        items += [*reply.output, {"type": "function_call_output", **result}]
        yield reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def messages_turns(server, common):
    client, messages = anthropic_client(server), [QUESTION]
    for turn in range(NUM_TURNS):
        with client.messages.stream(
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: cch={turn};"},
                {"type": "text", "text": RULE},
            ],
            messages=messages,
            tools=[{"name": "weather", "description": "The forecast.", "input_schema": WEATHER}],
            tool_choice={"type": "tool", "name": "weather"},
            max_tokens=32_000,
            **common,
        ) as stream:
            reply = stream.get_final_message()
        result = {"tool_use_id": reply.content[-1].id, "content": f"{turn} mm"}
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [{"type": "tool_result", **result}]},
        ]
        cached = reply.usage.cache_read_input_tokens
        yield reply.usage.input_tokens + cached, cached


def test_each_turn_finds_the_previous_prompt_cached(guarded):
    sizes = set()
    for turns in (chat_turns, responses_turns, messages_turns):
        # The random model would otherwise think until the reply's limit.
        fields = {"cache_salt": turns.__name__, "logit_bias": {ID_OF["<think>"]: -100}}
        usage = list(turns(guarded, {"model": "guarded", "extra_body": fields}))
        assert usage[0][1] == 0
        for (previous, _), (_, cached) in pairwise(usage):
            assert cached >= previous - previous % BLOCK_SIZE
        sizes.add(tuple(size for size, _ in usage))
    assert len(sizes) == 1

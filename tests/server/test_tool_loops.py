"""Ten-turn tool loops through each protocol's real client, which must stay in the prefix cache."""

import json
from itertools import pairwise
from typing import NamedTuple

import anthropic
import pytest

from tests.support.chat_templates import QWEN3_5
from tests.support.scripted_chat import save_chat_model
from tests.support.servers import TIMEOUT, run_server

pytestmark = pytest.mark.slow

BLOCK, BUDGET, TURNS = 16, 12, 10
NOTE_TURN = 4
"""The turn after whose result the client adds a system message, which the template refuses."""
RULE, QUESTION, NOTE = "Be brief.", "How is the weather?", "Mind the time."
FUNCTION = {"name": "weather", "description": "Reports the weather.", "strict": True}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
    "required": ["city"],
    "additionalProperties": False,
}
SAMPLING = {"temperature": 0, "repetition_penalty": 5}  # or a seeded Gemma repeats the newline


class Turn(NamedTuple):
    num_prompt_tokens: int
    num_cached_tokens: int
    reasoning: str
    arguments: dict


def weather(number):
    return "Rain" + "!" * number  # so that prompts end all over a block


def chat_loop(server, salt):
    messages = [{"role": "system", "content": RULE}, {"role": "user", "content": QUESTION}]
    request = {
        "model": "tiny",
        "messages": messages,
        "tools": [{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "extra_body": SAMPLING | {"thinking_token_budget": BUDGET, "cache_salt": salt},
    }
    for number in range(TURNS):
        if number % 2:
            options = {"include_usage": True}
            with server.client.chat.completions.stream(**request, stream_options=options) as stream:
                reply = stream.get_final_completion()
        else:
            reply = server.client.chat.completions.create(**request)
        message, usage = reply.choices[0].message, reply.usage
        (call,) = message.tool_calls
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": weather(number)}]
        messages += [{"role": "system", "content": NOTE}] * (number == NOTE_TURN)
        cached, arguments = usage.prompt_tokens_details.cached_tokens, call.function.arguments
        yield Turn(usage.prompt_tokens, cached, message.reasoning, json.loads(arguments))


def responses_loop(server, salt):
    items = [{"role": "user", "content": QUESTION}]
    request = {
        "model": "tiny",
        "instructions": RULE,
        "input": items,
        "tools": [FUNCTION | {"type": "function", "parameters": SCHEMA}],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "extra_body": SAMPLING | {"thinking_token_budget": BUDGET, "cache_salt": salt},
    }
    for number in range(TURNS):
        if number % 2:
            with server.client.responses.stream(**request) as stream:
                reply = stream.get_final_response()
        else:
            reply = server.client.responses.create(**request)
        (thought, call), usage = reply.output, reply.usage
        result = {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": weather(number),
        }
        items += [*reply.output, result]
        items += [{"role": "developer", "content": NOTE}] * (number == NOTE_TURN)
        cached = usage.input_tokens_details.cached_tokens
        yield Turn(usage.input_tokens, cached, thought.content[0].text, json.loads(call.arguments))


def messages_loop(server, salt):
    http_client = anthropic.DefaultHttpxClient(timeout=TIMEOUT, trust_env=False)
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", http_client=http_client)
    messages = [{"role": "user", "content": QUESTION}]
    request = {
        "model": "tiny",
        "max_tokens": 400,
        "messages": messages,
        "tools": [FUNCTION | {"input_schema": SCHEMA}],
        "tool_choice": {"type": "any", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": BUDGET},
        "extra_body": SAMPLING | {"cache_salt": salt},
    }
    for number in range(TURNS):
        header = f"x-anthropic-billing-header: cch={number};"  # as Claude Code sends it
        request["system"] = [{"type": "text", "text": text} for text in (header, RULE)]
        if number % 2:
            with client.messages.stream(**request) as stream:
                reply = stream.get_final_message()
        else:
            reply = client.messages.create(**request)
        (thought, call), cached = reply.content, reply.usage.cache_read_input_tokens
        result = {"type": "tool_result", "tool_use_id": call.id, "content": weather(number)}
        messages += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": [result]},
        ]
        messages += [{"role": "system", "content": NOTE}] * (number == NOTE_TURN)
        yield Turn(reply.usage.input_tokens + cached, cached, thought.thinking, call.input)


LOOPS = [chat_loop, responses_loop, messages_loop]


@pytest.fixture(
    scope="module",
    params=[
        "qwen3_5_text",
        *(pytest.param(family, marks=pytest.mark.extended) for family in ("gemma3_text", "llama")),
    ],
)
def agent_server(request, tmp_path_factory):
    """A server on a hybrid, a windowed or a plain model, whose results are alike in any batch."""
    folder = tmp_path_factory.mktemp("agent")
    save_chat_model(folder, family=request.param, max_position_embeddings=4096)
    (folder / "chat_template.jinja").write_text(QWEN3_5)
    flags = ["--device", "cpu", "--block-size", BLOCK, "--async-scheduling"]
    with run_server(folder, *flags, "--served-model-name", "tiny") as server:
        yield server


@pytest.mark.parametrize("loop", LOOPS)
def test_each_turn_finds_all_of_the_prompt_before_it(agent_server, loop):
    turns = list(loop(agent_server, salt=loop.__name__))
    assert turns[0].num_cached_tokens == 0
    for earlier, later in pairwise(turns):
        assert later.num_cached_tokens >= earlier.num_prompt_tokens // BLOCK * BLOCK
    assert all(0 < len(turn.reasoning) <= BUDGET for turn in turns)


def test_a_conversation_has_the_same_prompts_in_every_protocol(agent_server):
    """A cache hit proves that the ids are the same, and the next turn's covers the last block."""
    for first, *others in zip(*(loop(agent_server, salt="shared") for loop in LOOPS), strict=True):
        for turn in others:
            assert turn._replace(num_cached_tokens=0) == first._replace(num_cached_tokens=0)
            assert turn.num_cached_tokens >= turn.num_prompt_tokens - BLOCK

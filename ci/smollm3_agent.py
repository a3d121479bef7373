"""Runs the real SmolLM3-3B as an agent: `.venv/bin/python -m ci.smollm3_agent [DEVICE]`.

Through each protocol's own client, the model must call a tool by itself and use the result, with
its first prompt cached, and must answer once its thinking budget is spent. It downloads 6 GB.
"""

import json
import sys
from typing import NamedTuple

import anthropic
import transformers

from ci.smollm3 import MODEL
from tests.support.servers import run_server

BUDGET, MAX_TOKENS, BLOCK = 24, 200, 16
RULE = "You are a helpful assistant."
FUNCTION = {"name": "get_weather", "description": "Gets the current weather in a city."}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = '{"temperature_celsius": 17, "sky": "hail"}'


class Reply(NamedTuple):
    reasoning: str
    text: str
    calls: list
    """Each call's name and arguments."""
    num_prompt_tokens: int
    num_cached_tokens: int


def chat(server, question, has_tools):
    """Yields the reply to a question, and then the reply to its calls' results."""
    messages = [{"role": "system", "content": RULE}, {"role": "user", "content": question}]
    while True:
        reply = server.client.chat.completions.create(
            model=MODEL,
            messages=messages,
            tools=[{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}] * has_tools,
            max_tokens=MAX_TOKENS,
            extra_body={"temperature": 0, "thinking_token_budget": BUDGET},
        )
        message, usage = reply.choices[0].message, reply.usage
        calls = message.tool_calls or []
        yield Reply(
            getattr(message, "reasoning", ""),
            message.content or "",
            [(call.function.name, json.loads(call.function.arguments)) for call in calls],
            usage.prompt_tokens,
            usage.prompt_tokens_details.cached_tokens,
        )
        results = [{"role": "tool", "tool_call_id": call.id, "content": WEATHER} for call in calls]
        messages += [message, *results]


def responses(server, question, has_tools):
    items = [{"role": "user", "content": question}]
    while True:
        reply = server.client.responses.create(
            model=MODEL,
            instructions=RULE,
            input=items,
            tools=[FUNCTION | {"type": "function", "parameters": SCHEMA}] * has_tools,
            max_output_tokens=MAX_TOKENS,
            extra_body={"temperature": 0, "thinking_token_budget": BUDGET},
        )
        calls = [item for item in reply.output if item.type == "function_call"]
        yield Reply(
            "".join(item.content[0].text for item in reply.output if item.type == "reasoning"),
            reply.output_text,
            [(call.name, json.loads(call.arguments)) for call in calls],
            reply.usage.input_tokens,
            reply.usage.input_tokens_details.cached_tokens,
        )
        result = {"type": "function_call_output", "output": WEATHER}
        items += [*reply.output, *(result | {"call_id": call.call_id} for call in calls)]


def messages(server, question, has_tools):
    http_client = anthropic.DefaultHttpxClient(trust_env=False)
    client = anthropic.Anthropic(base_url=server.url, api_key="unused", http_client=http_client)
    turns = [{"role": "user", "content": question}]
    while True:
        reply = client.messages.create(
            model=MODEL,
            system=RULE,
            messages=turns,
            tools=[FUNCTION | {"input_schema": SCHEMA}] * has_tools,
            max_tokens=MAX_TOKENS,
            thinking={"type": "enabled", "budget_tokens": BUDGET},
            extra_body={"temperature": 0},
        )
        calls = [block for block in reply.content if block.type == "tool_use"]
        yield Reply(
            "".join(block.thinking for block in reply.content if block.type == "thinking"),
            "".join(block.text for block in reply.content if block.type == "text"),
            [(call.name, call.input) for call in calls],
            reply.usage.input_tokens + reply.usage.cache_read_input_tokens,
            reply.usage.cache_read_input_tokens,
        )
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": WEATHER} for c in calls]
        turns += [
            {"role": "assistant", "content": reply.content},
            {"role": "user", "content": results},
        ]


def check(server, protocol, tokenizer):
    """Prints a protocol's replies and its checks, and returns whether all passed."""
    server.http.post("/reset_prefix_cache").raise_for_status()
    loop = protocol(server, "What is the weather in Oslo right now?", has_tools=True)
    call, answer = next(loop), next(loop)
    thought = next(protocol(server, "What is the capital of Australia?", has_tools=False))
    checks = {
        "calls the tool": call.calls == [("get_weather", {"city": "Oslo"})],
        "uses the result": "17" in answer.text and "hail" in answer.text and not answer.calls,
        "stays cached": answer.num_cached_tokens >= call.num_prompt_tokens // BLOCK * BLOCK,
        "spends its budget": BUDGET - 2 <= len(tokenizer.encode(thought.reasoning)) <= BUDGET,
        "then answers": "Canberra" in thought.text[:80] and "think>" not in thought.text,
    }
    print(protocol.__name__, call, answer, thought, sep="\n  ")
    for name, has_passed in checks.items():
        print(f"  {'ok' if has_passed else 'FAILED'}: {name}", flush=True)
    return all(checks.values())


def main(device="cpu"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    flags = ["--device", device, "--max-model-len", 2048, "--block-size", BLOCK]
    with run_server(MODEL, *flags) as server:
        passed = [check(server, protocol, tokenizer) for protocol in (chat, responses, messages)]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

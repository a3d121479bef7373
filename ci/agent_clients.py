"""Runs a tool loop through the OpenAI Agents SDK, pydantic-ai and LiteLLM, at their defaults.

The clients are heavy, so they get an environment of their own:

    python3 -m venv /tmp/clients
    /tmp/clients/bin/pip install openai-agents 'pydantic-ai-slim[openai,anthropic]' 'litellm>=1.115'
    ferrule serve HuggingFaceTB/SmolLM3-3B --max-model-len 4096 \
        --default-chat-template-kwargs '{"enable_thinking": false}' \
        --override-generation-config '{"temperature": 0}' &
    /tmp/clients/bin/python ci/agent_clients.py http://127.0.0.1:8000 [PART_OF_A_NAME]

Each loop runs whole and streamed. It passes if the model calls the tool by itself, and its answer
has the number that only the tool knows. The clients are set up as `docs/clients.md` says.
"""

import asyncio
import json
import logging
import os
import sys
from functools import partial
from importlib.metadata import version

# The clients read these as they are imported. They turn off tracing and every remote fetch.
os.environ |= {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_MODE": "PRODUCTION",  # or it loads a .env file
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "PYDANTIC_AI_NO_BANNER": "1",
}

import agents
import litellm
import openai
import pydantic
import pydantic_ai

PACKAGES = ("openai", "anthropic", "openai-agents", "pydantic-ai-slim", "litellm")
QUESTION = "Use the tool to find the temperature in Oslo, and tell me what it is."
CELSIUS = 23
MAX_TURNS = 4
TIMEOUT = 600

asked_cities = []


def get_temperature(city: str) -> str:
    """Returns the current temperature in a city."""
    asked_cities.append(city)
    return f"{CELSIUS} degrees Celsius"


TOOL = {"name": get_temperature.__name__, "description": get_temperature.__doc__}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


class Report(pydantic.BaseModel):
    city: str
    celsius: int


async def agents_sdk(model, stream, output_type=None):
    agent = agents.Agent(
        name="Assistant",
        model=f"openai/{model}",
        tools=[agents.function_tool(get_temperature)],
        output_type=output_type,
    )
    if not stream:
        return (await agents.Runner.run(agent, QUESTION, max_turns=MAX_TURNS)).final_output
    result = agents.Runner.run_streamed(agent, QUESTION, max_turns=MAX_TURNS)
    async for _ in result.stream_events():
        pass
    return result.final_output


async def pydantic_agent(prefix, model, stream):
    async def read(_, events):
        async for _ in events:
            pass

    agent = pydantic_ai.Agent(f"{prefix}:{model}", tools=[get_temperature])
    return (await agent.run(QUESTION, event_stream_handler=read if stream else None)).output


async def litellm_responses(model, stream):
    items = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", **TOOL, "parameters": SCHEMA}]
    for _ in range(MAX_TURNS):
        reply = await litellm.aresponses(
            model=f"openai/{model}", input=items, tools=tools, stream=stream
        )
        if stream:
            reply = [event async for event in reply][-1].response
        output = reply.model_dump()["output"]
        items += output
        if not (calls := [item for item in output if item["type"] == "function_call"]):
            return reply.output_text
        for call in calls:
            result = get_temperature(**json.loads(call["arguments"]))
            items.append(
                {"type": "function_call_output", "call_id": call["call_id"], "output": result}
            )
    return None


async def litellm_registered(model, stream):
    """For a model that it does not know, LiteLLM asks for a whole response and mimics a stream."""
    known = {"litellm_provider": "openai", "supports_native_streaming": True}
    litellm.register_model({f"openai/{model}": known})
    return await litellm_responses(model, stream)


async def litellm_completion(model, stream):
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "function": {**TOOL, "parameters": SCHEMA}}]
    for _ in range(MAX_TURNS):
        reply = await litellm.acompletion(f"openai/{model}", messages, tools=tools, stream=stream)
        if stream:
            reply = litellm.stream_chunk_builder([chunk async for chunk in reply])
        message = reply.choices[0].message
        messages.append(message)
        if not message.tool_calls:
            return message.content
        for call in message.tool_calls:
            result = get_temperature(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


async def litellm_messages(model, stream):
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": f"anthropic/{model}", "tools": [{**TOOL, "input_schema": SCHEMA}]}
    for _ in range(MAX_TURNS):
        reply = await litellm.anthropic.messages.acreate(
            max_tokens=1024, messages=messages, stream=stream, **request
        )
        blocks = blocks_of(b"".join([part async for part in reply])) if stream else reply["content"]
        if not (calls := [block for block in blocks if block["type"] == "tool_use"]):
            return "".join(block.get("text", "") for block in blocks)
        results = [
            {
                "type": "tool_result",
                "tool_use_id": c["id"],
                "content": get_temperature(**c["input"]),
            }
            for c in calls
        ]
        messages += [{"role": "assistant", "content": blocks}, {"role": "user", "content": results}]
    return None


def blocks_of(stream):
    """Joins a Messages stream, which LiteLLM hands over as bytes, into its content blocks."""
    blocks = []
    for line in stream.splitlines():
        match json.loads(line.removeprefix(b"data:")) if line.startswith(b"data:") else None:
            case {"type": "content_block_start", "content_block": block}:
                blocks.append(block)
            case {"type": "content_block_delta", "delta": delta}:
                for key in delta.keys() - {"type"}:
                    blocks[-1][key] = blocks[-1].get(key, "") + delta[key]
            case {"type": "content_block_stop"} if "partial_json" in blocks[-1]:
                blocks[-1]["input"] = json.loads(blocks[-1].pop("partial_json") or "{}")
    return blocks


LOOPS = {
    "Agents SDK": agents_sdk,
    "Agents SDK, typed output": partial(agents_sdk, output_type=Report),
    "pydantic-ai, Responses": partial(pydantic_agent, "openai-responses"),
    "pydantic-ai, chat": partial(pydantic_agent, "openai-chat"),
    "pydantic-ai, Messages": partial(pydantic_agent, "anthropic"),
    "LiteLLM, Responses": litellm_responses,
    "LiteLLM, chat": litellm_completion,
    "LiteLLM, Messages": litellm_messages,
    "LiteLLM, Responses, registered model": litellm_registered,  # last, since it leaves a trace
}


async def run_loop(loop, model, stream):
    """Returns whether the loop passed, and its answer or its error."""
    asked_cities.clear()
    try:
        answer = await asyncio.wait_for(loop(model, stream), TIMEOUT)
    except Exception as error:
        return False, f"{type(error).__name__}: {error}"
    return "Oslo" in "".join(asked_cities) and str(CELSIUS) in str(answer), repr(answer)


async def main(url, part_of_name=""):
    url, key = url.rstrip("/"), os.environ.get("FERRULE_API_KEY", "unused")
    # Each of these is replaced, so that no request or key of the user's goes to a hosted API.
    for name in [name for name in os.environ if name.startswith("ANTHROPIC_")]:
        del os.environ[name]
    os.environ |= {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": key, "OPENAI_API_KEY": key}
    os.environ |= dict.fromkeys(["OPENAI_BASE_URL", "OPENAI_API_BASE"], f"{url}/v1")
    agents.set_tracing_disabled(True)
    litellm.suppress_debug_info = True  # it has no price for the model, and says so at length
    logging.disable(logging.ERROR)
    model = openai.OpenAI().models.list().data[0].id

    print(f"{model} with", ", ".join(f"{name} {version(name)}" for name in PACKAGES))
    outcomes = []
    for name, loop in LOOPS.items():
        for stream in (False, True) if part_of_name.lower() in name.lower() else ():
            passed, said = await run_loop(loop, model, stream)
            outcomes.append(passed)
            form = "streamed" if stream else "whole"
            print(f"{'ok  ' if passed else 'FAIL'} {name}, {form}: {said:.300}", flush=True)
    print(f"{outcomes.count(True)} passed, {outcomes.count(False)} failed")
    return int(not outcomes or not all(outcomes))


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    sys.exit(asyncio.run(main(*sys.argv[1:])))

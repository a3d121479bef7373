"""Tool loops in the shapes that Codex 0.177, the Agents SDK, pydantic-ai and LiteLLM send them."""

import pytest

from tests.server.responses.helpers import (
    ENCRYPTED,
    THOUGHT,
    chat_of,
    custom,
    function,
    namespace,
    prompt_of,
    response_to,
    result,
    said,
    written_call,
)

pytestmark = pytest.mark.slow

SCRIPT = f"{THOUGHT}Working.\n{written_call('f')}"
CODEX_SETTINGS = {
    "tool_choice": "auto",
    "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
    "store": False,
    "include": ENCRYPTED,
    "prompt_cache_key": "a-thread",
    "text": {"verbosity": "low"},
    "client_metadata": {"turn_id": "a-turn"},
}
CODEX_TOOLS = [
    function("shell", strict=False),
    custom("patch", "lark", 'start: "+" /.*/'),
    namespace("goals", function("get", strict=False), description="Goals."),
    {"type": "tool_search", "execution": "client", "parameters": {}},
    {"type": "web_search", "external_web_access": False},
]


def codex_message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return said(role, parts, type="message", id="msg_1")


@pytest.mark.parametrize("has_tools_in_input", [False, True])
def test_codex_finds_its_calls_and_extends_its_prompt(model, has_tools_in_input):
    items = [codex_message("developer", "A role."), codex_message("developer", "A", "B")]
    items += [codex_message("user", "The environment."), codex_message("user", "A task.")]
    request = CODEX_SETTINGS | {"input": items, "tools": CODEX_TOOLS}
    if has_tools_in_input:
        tools = request.pop("tools")
        items.insert(0, {"type": "additional_tools", "role": "developer", "tools": tools})
    calls = [written_call("goals__get"), written_call("patch", '{"input": "+a"}')]
    output = response_to(model, THOUGHT + "\n".join(calls), **request)["output"]
    _, get, patch = output
    assert (get["namespace"], get["name"], patch["input"]) == ("goals", "get", "+a")

    before = prompt_of(model, **request)
    items += [
        *output,
        result([{"type": "input_image", "image_url": "data:,", "detail": "high"}], get["call_id"]),
        result("Patched.", patch["call_id"]) | {"type": "custom_tool_call_output", "id": "ctco_1"},
    ]
    after = prompt_of(model, **request)
    assert after.startswith(before.removesuffix("low<start>assistant\n"))
    for text in ("One.\n\nTwo.", '"goals__get", "arguments"', '{"input": "+a"}', "Patched."):
        assert text in after


def test_a_codex_subagent_gets_its_task(model):
    parts = [
        {"type": "input_text", "text": "Payload:"},
        {"type": "encrypted_content", "encrypted_content": "Say hi."},
    ]
    item = {"type": "agent_message", "author": "/root", "recipient": "/root/a", "content": parts}
    assert chat_of(model, input=[item]).messages == [said("user", "Payload:\nSay hi.")]


def as_pydantic_ai(item):
    """It rebuilds each item from the parts that it keeps."""
    if item["type"] == "message":
        return said("assistant", item["content"][0]["text"])
    if item["type"] == "reasoning":
        return {key: item[key] for key in ("type", "id", "content")} | {"summary": []}
    return {key: item[key] for key in ("type", "name", "call_id", "arguments")}


def as_litellm(item):
    """Its `model_dump` writes a null for each field that a type has."""
    return dict.fromkeys(["namespace", "caller", "phase", "encrypted_content"]) | item


@pytest.mark.parametrize("resend", [as_pydantic_ai, as_litellm])
def test_a_client_that_reshapes_items_keeps_the_prompt_of_one_that_does_not(model, resend):
    output = response_to(model, SCRIPT, tools=[function("f")])["output"]

    def next_prompt(items):
        history = [said("user", "Hello"), *items, result("ok", output[-1]["call_id"])]
        return prompt_of(model, input=history, tools=[function("f")], include=[])

    assert "<think>One.\n\nTwo.</think>Working.<tool_call>" in next_prompt(output)
    assert next_prompt(map(resend, output)) == next_prompt(output)

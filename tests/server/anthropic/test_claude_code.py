"""A tool loop in the shape that Claude Code 2.1 sends it."""

import pytest

from tests.server.anthropic.helpers import MESSAGES, SCHEMA, events_of, message_of, text

pytestmark = pytest.mark.slow

CACHED = {"cache_control": {"type": "ephemeral"}}
OPENING = [
    {"role": "user", "content": [text("A reminder."), text("Read both files.")]},
    {"role": "system", "content": "The environment."},
]
SCRIPT = "<think>\nA plan.\n</think>\n\nWorking.\n" + "\n".join(
    f'<tool_call>\n{{"name": "Read", "arguments": {{"a": "{name}"}}}}\n</tool_call>'
    for name in ("first", "second")
)


def send(server, turns, **fields):
    """Posts a request, and returns its response and its prompt."""
    billing = text(f"x-anthropic-billing-header: cc_version=2.1; cch={len(turns)};")
    body = {
        "model": "scripted",
        "system": [billing, text("A role.", **CACHED), text("Some rules.", **CACHED)],
        "messages": turns,
        "tools": [
            {"name": "Read", "description": "Reads.", "input_schema": SCHEMA},
            {
                "name": "Later",
                "description": "Waits.",
                "input_schema": SCHEMA,
                "defer_loading": True,
            },
        ],
        "metadata": {"user_id": '{"device_id": "a"}'},
        "max_tokens": 32000,
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }
    response = server.http.post(f"{MESSAGES}?beta=true", json=body | fields)
    return response, server.last_request.prompt_token_ids


def test_results_in_the_order_they_finished_reach_the_model_in_the_order_of_the_calls(
    scripted, model
):
    scripted.engine.script = SCRIPT
    response, before = send(scripted, OPENING)
    reply = message_of(response).to_dict()["content"]
    first, second = (block["id"] for block in reply if block["type"] == "tool_use")
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}
    results = [
        {"type": "tool_result", "tool_use_id": second, "content": [image]},
        {
            "type": "tool_result",
            "tool_use_id": first,
            "content": "Text",
            "is_error": False,
            **CACHED,
        },
    ]
    turns = [{"role": "assistant", "content": reply}, {"role": "user", "content": results}]
    response, after = send(scripted, OPENING + turns, stream=True)
    events_of(response)
    before, after = map(model.tokenizer.decode, (before, after))
    assert after.startswith(before[: before.rindex("assistant")])
    assert after.index("A plan.") < after.index("Text") < after.index("An image was left out")

"""What a request to the Messages API becomes in the engine, and how a bad one is refused."""

import logging
import re

import pytest
from anthropic.types import MessageTokensCount

from tests.server.anthropic.helpers import (
    HELLO,
    MESSAGES,
    SCHEMA,
    TOOLS,
    error_of,
    message_of,
    post,
    text,
    validated,
)

pytestmark = pytest.mark.slow

COUNT = f"{MESSAGES}/count_tokens"
CACHED = {"cache_control": {"type": "ephemeral"}}
FUNCTIONS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": SCHEMA}}
    for name in "fg"
]
SEARCH = {"type": "web_search_20250305", "name": "web_search", "max_uses": 8}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
USE = {"type": "tool_use", "id": "toolu_1", "name": "f", "input": {"a": "é"}}
CALL = {"id": "toolu_1", "type": "function", "function": {"name": "f", "arguments": '{"a": "é"}'}}
FORMAT = {"type": "json_schema", "schema": SCHEMA}


def turn(role, *content):
    return {"role": role, "content": list(content)}


def result(content, **fields):
    return {"type": "tool_result", "tool_use_id": "toolu_1", "content": content, **fields}


def submitted(server, path=MESSAGES, **fields):
    """Returns all that the engine was given for a request, apart from ids."""
    response = post(server, path, **fields)
    assert response.status_code == 200, response.text
    command = next(c for c in reversed(server.engine.commands) if hasattr(c, "requests"))
    (request,) = command.requests
    return list(request.prompt_token_ids), request.params, command.grammar


def assert_like_chat(server, fields, chat_fields):
    sent = submitted(server, **fields)
    assert sent == submitted(server, "/v1/chat/completions", **chat_fields)
    count = validated(MessageTokensCount, post(server, COUNT, **fields).json())
    assert count.input_tokens == len(sent[0])


def test_a_conversation_gives_the_prompt_that_chat_does(scripted):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": "another server's"}
    redacted = {"type": "redacted_thinking", "data": "x"}
    messages = [
        turn("user", text("One"), text("Two", **CACHED)),
        turn("assistant", redacted, thinking, text("Wait.")),
        turn("assistant", USE, text(" Done.")),
        turn("user", text("Reminder"), result([text("a"), text("b")])),
        turn("system", text("Be brief.", **CACHED)),
    ]
    chat = [
        turn("system", text("Rule"), text("Another")),
        turn("user", text("One"), text("Two")),
        turn("assistant", text("Wait. Done.")) | {"reasoning_content": "Hm.", "tool_calls": [CALL]},
        turn("tool", text("a"), text("b")) | {"tool_call_id": "toolu_1"},
        turn("user", text("Reminder")),
        turn("system", text("Be brief.")),
    ]
    system = [text("Rule", **CACHED), text("Another")]
    assert_like_chat(
        scripted,
        {"system": system, "messages": messages, "tools": [tool | CACHED for tool in TOOLS]},
        {"messages": chat, "tools": FUNCTIONS},
    )


@pytest.mark.parametrize(
    ("block", "expected"),
    [
        (result(None), ""),
        (result("No file", is_error=True), "Error: No file"),
        (result("Error: no file", is_error=True), "Error: no file"),
        (
            result([text("a"), IMAGE]),
            "a\n[An image was left out here, because you can read only text.]",
        ),
        (result([{"type": "tool_reference", "tool_name": "g"}]), "The tool g is available."),
        (
            result(
                [{"type": "search_result", "title": "T", "source": "S", "content": [text("a")]}]
            ),
            "T\nS\na",
        ),
        (
            result([{"type": "document", "title": "T", "source": {"type": "text", "data": "a"}}]),
            "T\na",
        ),
    ],
)
def test_a_tool_result_becomes_text(scripted, block, expected):
    calling = {"role": "assistant", "tool_calls": [CALL]}
    answer = {"role": "tool", "tool_call_id": "toolu_1", "content": expected}
    assert_like_chat(
        scripted,
        {"messages": [HELLO, turn("assistant", USE), turn("user", block)]},
        {"messages": [HELLO, calling, answer]},
    )


_BILLING = "x-anthropic-billing-header: cc_version=2.1.0.a1b; cc_entrypoint=cli; cch=1f2e3;"
_RULE = {"messages": [{"role": "system", "content": "Rule"}, HELLO]}
_PREFILL = [HELLO, {"role": "assistant", "content": "One,"}]
_SEARCHED = turn(
    "assistant",
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "web_search_tool_result", "tool_use_id": "s", "content": []},
    text("One,"),
)
_SETTINGS = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "seed": 1, "min_p": 0.1}
_GAPPED = turn("system", text("One"), text(""), text("Two"))
_PASSING = turn("system", text("Now")) | {"clear_at": "next_user_message"}
_ADDITION = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "g"}}


def _effort(level):
    return {"role": "system", "output_config": {"effort": level}}


@pytest.mark.parametrize(
    ("fields", "chat_fields"),
    [
        ({"system": "Rule"}, _RULE),
        ({"system": [text(_BILLING), text("Rule")]}, _RULE),
        ({"system": f"{_BILLING}\r\n\r\nRule"}, _RULE),
        ({"system": [text(_BILLING)]}, {}),
        ({"system": ""}, {}),
        ({"resumption": {"type": "enabled"}}, {}),
        ({"system": _GAPPED["content"]}, {"messages": [_GAPPED, HELLO]}),
        ({"messages": [HELLO, turn("system", text(""))]},) * 2,
        ({"messages": [HELLO, _PASSING]}, {"messages": [HELLO, turn("system", text("Now"))]}),
        ({"messages": [HELLO, _PASSING, HELLO]}, {"messages": [HELLO, HELLO]}),
        (
            {"messages": [HELLO, turn("system", _ADDITION)]},
            {"messages": [HELLO, turn("system", text("The tool g is available."))]},
        ),
        (
            {
                "messages": [_effort("max"), _effort("low"), HELLO],
                "output_config": {"effort": "high"},
            },
            {"reasoning_effort": "low"},
        ),
        (_SETTINGS, _SETTINGS),
        ({"metadata": {"user_id": "u"}, "context_management": {"edits": []}, **CACHED}, {}),
        ({"max_tokens": None}, {"max_tokens": None}),
        (
            {"messages": _PREFILL},
            {"messages": _PREFILL, "continue_final_message": True, "add_generation_prompt": False},
        ),
        ({"messages": [HELLO, turn("assistant")]}, {}),
        ({"messages": [HELLO, _SEARCHED, HELLO]}, {"messages": [*_PREFILL, HELLO]}),
        ({"thinking": {"type": "adaptive"}}, {"chat_template_kwargs": {"enable_thinking": True}}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 20}},
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 20},
        ),
        (
            {"thinking": {"type": "adaptive"}, "output_config": {"effort": "low"}},
            {"reasoning_effort": "low"},
        ),
        (
            {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}},
            {"reasoning_effort": "none"},
        ),
        *(
            (
                fields,
                {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            )
            for fields in ({"output_config": {"format": FORMAT}}, {"output_format": FORMAT})
        ),
    ],
)
def test_each_field_does_what_its_counterpart_in_chat_does(scripted, fields, chat_fields):
    assert_like_chat(scripted, fields, chat_fields)


@pytest.mark.parametrize(
    ("fields", "chat_fields"),
    [
        ({"tool_choice": {"type": "none"}}, {"tool_choice": "none"}),
        ({"tool_choice": {"type": "any"}}, {"tool_choice": "required"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "g"}},
            {"tool_choice": {"type": "function", "function": {"name": "g"}}},
        ),
        (
            {"tools": [TOOLS[0] | {"strict": True, "type": "custom", "defer_loading": True}]},
            {"tools": [{"function": FUNCTIONS[0]["function"] | {"strict": True}}]},
        ),
        (
            {"tools": [{"name": "f", "input_examples": [{"a": "é"}]}]},
            {"tools": [{"function": {"name": "f", "description": 'Example inputs:\n{"a": "é"}'}}]},
        ),
        ({"tools": [SEARCH, *TOOLS]}, {}),
        ({"tools": [SEARCH]}, {"tools": None}),
    ],
)
def test_tools_do_what_their_counterparts_in_chat_do(scripted, fields, chat_fields):
    assert_like_chat(scripted, {"tools": TOOLS} | fields, {"tools": FUNCTIONS} | chat_fields)


def test_a_server_tool_is_named_in_the_log(scripted, caplog):
    with caplog.at_level(logging.WARNING):
        message_of(post(scripted, f"{MESSAGES}?beta=true", tools=[{"type": "web_fetch_20250910"}]))
    assert "tools.web_fetch_20250910" in caplog.text


@pytest.mark.parametrize("length", [2029, 2030, 3000, 300_000])
def test_an_overflow_is_worded_as_clients_expect(scripted, length):
    messages = [{"role": "user", "content": "x" * length}]
    overhead = post(scripted, COUNT, messages=messages).json()["input_tokens"] - length
    messages[0]["content"] = "x" * (length + 19 - overhead)  # 2,029 then fills the context exactly
    message = error_of(post(scripted, messages=messages, stream=True)).message
    found = re.fullmatch(r"prompt is too long: (\d+) tokens > (\d+) maximum", message)
    size, most = map(int, found.groups())
    assert most == (2047 if length == 2029 else 2048)
    assert size == length + 19 or most < size < length == 300_000


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": None}, "messages: Field required"),
        ({"messages": []}, "messages: List should have at least 1"),
        ({"messages": [{"role": "usr", "content": "x"}]}, "messages[0]: its role must be"),
        ({"messages": [{"role": "user"}]}, "messages[0]: it has no content"),
        ({"messages": [{"role": "user", "contents": "x"}]}, "did you mean content?"),
        ({"messages": [HELLO, turn("user", 3)]}, "messages[1]: content must be"),
        ({"messages": [turn("user", IMAGE)]}, "the type 'image' is not supported"),
        ({"messages": [turn("user", USE)]}, "the type 'tool_use' is not supported here"),
        ({"messages": [turn("user", text(3))]}, "the text of a text block"),
        ({"messages": [turn("user", {"type": "tool_result"})]}, "the tool_use_id of"),
        ({"messages": [turn("user", result("x", isError=True))]}, "did you mean is_error?"),
        ({"messages": [turn("assistant", USE | {"name": None})]}, "the name of a tool_use"),
        ({"messages": [turn("assistant") | {"tool_calls": [CALL]}]}, "a tool_use block"),
        ({"system": 3}, "system: it must be a string or a list"),
        ({"system": [IMAGE]}, "system: a block of the type 'image'"),
        ({"tools": FUNCTIONS}, "tools.0: this is OpenAI's form"),
        ({"tools": [{"name": "f", "inputSchema": SCHEMA}]}, "did you mean input_schema?"),
        ({"tools": [{"input_schema": SCHEMA}]}, "tools.0: it has no name"),
        ({"tools": [{"name": "f", "input_schema": 3}]}, "tools.0.input_schema:"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "'bash_20250124'"),
        ({"tools": TOOLS * 2}, "tools: two have the same name"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "server tool 'web_search_20250305'"),
        (
            {"tools": [*TOOLS, SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}},
            "server tool 'web_search_20250305'",
        ),
        ({"tools": TOOLS, "tool_choice": {"type": "tool", "name": "h"}}, "defines no 'h'"),
        ({"tool_choice": {"type": "tool"}}, "and a name go together"),
        ({"tool_choice": {"type": "required"}}, "tool_choice.type: Input should be 'auto', 'any'"),
        ({"thinking": {"type": "enabled", "budgetTokens": 9}}, "did you mean budget_tokens?"),
        ({"thinking": {"type": "enabled", "budget_tokens": -5}}, "thinking.budget_tokens:"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema:"),
        ({"stop_sequences": ["x"] * 33}, "stop_sequences: at most 32"),
        ({"stop_sequences": ["x"], "stop": "y"}, "either this or stop_sequences"),
        ({"stop_sequence": ["x"]}, "did you mean stop_sequences?"),
        ({"max_tokens": -1}, "max_tokens:"),
        ({"tool_choice": "auto"}, "tool_choice: it must be an object"),
        ({"messages": [_effort("huge"), HELLO]}, "output_config.effort: Input should be"),
        ({"messages": _PREFILL, "output_format": FORMAT}, "output_format: it cannot continue"),
        *(
            ({name: 2}, f"{name}: this field is not supported")
            for name in ("n", "logprobs", "response_format", "resumption", "compaction")
        ),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(scripted, fields, expected):
    error = error_of(post(scripted, **fields))
    assert error.type == "invalid_request_error"
    assert expected in error.message

"""Every field of the `openai` package's request types, and the fields that other clients add."""

import logging
from typing import get_args

import pytest
from openai.types import EmbeddingCreateParams
from openai.types.chat.completion_create_params import (
    CompletionCreateParamsStreaming as ChatRequest,
)
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from typing_extensions import get_type_hints, is_typeddict

from ferrule.core.errors import InvalidRequestError
from ferrule.server.openai.protocol import CompletionRequest
from ferrule.server.options import HttpOptions
from ferrule.server.pooling.protocol import EmbeddingRequest
from ferrule.server.unknown_fields import MAX_LOGGED_NAMES, IgnoredFieldLogger
from tests.support.chat_templates import HELLO, QWEN, prepared
from tests.support.scripted_chat import ID_OF, TOOLS, ScriptedModel, named
from tests.support.servers import error_of

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 2},
    CHAT: {"messages": [HELLO], "max_tokens": 2},
}

TEXT = [
    {"type": "text", "text": "a", "prompt_cache_breakpoint": {"mode": "explicit", "ttl": "30m"}}
]
CALL = {"name": "time", "arguments": "{}"}
FUNCTION = {"name": "f", "description": "d", "parameters": {"type": "object"}}
CUSTOM = {"type": "custom", "custom": {"name": "run"}}


def custom_tool(**form):
    return {"type": "custom", "custom": {"name": "run", "description": "d", "format": form}}


def in_grammar(syntax, definition):
    return custom_tool(type="grammar", grammar={"syntax": syntax, "definition": definition})


def allowed(mode, *tools):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(tools)}}


SHARED = {
    "model": "guarded",
    "frequency_penalty": 0.5,
    "logit_bias": {"5": 1},
    "max_tokens": 2,
    "n": 2,
    "presence_penalty": 0.5,
    "seed": 1,
    "stop": ["a"],
    "stream": True,
    "stream_options": {"include_obfuscation": False, "include_usage": True},
    "temperature": 2,
    "top_p": 0,
    "user": "u",
}
SERVED_COMPLETIONS = [SHARED | {"prompt": [[5]], "best_of": 2, "echo": True, "logprobs": 5}]
SERVED_CHATS = [
    SHARED,
    {"logprobs": True, "top_logprobs": 20, "max_completion_tokens": 2, "modalities": ["text"]},
    {"metadata": {"a": "b"}, "safety_identifier": "u", "service_tier": "flex", "store": True},
    {"prompt_cache_key": "k", "prompt_cache_retention": "24h", "verbosity": "medium"},
    {"prompt_cache_options": {"mode": "explicit", "ttl": "30m"}, "reasoning_effort": "xhigh"},
    {"prediction": {"type": "content", "content": TEXT}},
    {"response_format": {"type": "text"}},
    {"response_format": {"type": "json_object"}},
    *(
        {"response_format": {"type": "json_schema", "json_schema": {"name": "a", **more}}}
        for more in ({}, {"description": "d", "strict": True, "schema": {"type": "object"}})
    ),
    {"functions": [FUNCTION], "function_call": {"name": "f"}},
    {"tools": [{"type": "function", "function": FUNCTION | {"strict": False}}]},
    {"tools": TOOLS, "tool_choice": named("time"), "parallel_tool_calls": False},
    {"tools": [*TOOLS, CUSTOM], "tool_choice": allowed("required", named("time"), CUSTOM)},
    {"tools": [custom_tool(type="text")], "tool_choice": CUSTOM},
    {"tools": [in_grammar("lark", 'start: "a"')]},
    {
        "messages": [
            *(
                {"role": role, "content": TEXT, "name": "n"}
                for role in ("system", "developer", "user")
            ),
            {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "name": "n"},
            {"role": "assistant", "content": TEXT, "refusal": "No", "function_call": CALL},
            {"role": "function", "name": "time", "content": None},
            {
                "role": "assistant",
                "tool_calls": [
                    {"id": "1", "type": "function", "function": CALL},
                    {"id": "2", "type": "custom", "custom": {"name": "run", "input": "a"}},
                ],
            },
            {"role": "tool", "tool_call_id": "1", "content": TEXT},
        ]
    },
]
SERVED_EMBEDDING = {
    "input": "a",
    "model": "m",
    "dimensions": 2,
    "encoding_format": "base64",
    "user": "u",
}
REFUSED_FIELDS = {
    "audio": {"format": "wav", "voice": "ash"},
    "modalities": ["text", "audio"],
    "moderation": {"model": "m"},
    "web_search_options": {},
    "suffix": "end",
}
REFUSED_PARTS = ["image_url", "input_audio", "file"]


def paths_in_type(kind, path=()):
    """Returns the path to each key. An object's `type` or `role` tells a union's members apart."""
    if not is_typeddict(kind):
        return {found for member in get_args(kind) for found in paths_in_type(member, path)}
    hints = get_type_hints(kind)
    path += next((get_args(hints[key]) for key in ("role", "type") if key in hints), ())
    return {(*path, key) for key in hints}.union(
        *(paths_in_type(hint, (*path, key)) for key, hint in hints.items())
    )


def paths_in_value(value, path=()):
    if isinstance(value, list):
        return {found for item in value for found in paths_in_value(item, path)}
    if not isinstance(value, dict):
        return set()
    path += next(((value[key],) for key in ("role", "type") if key in value), ())
    return {(*path, key) for key in value}.union(
        *(paths_in_value(item, (*path, key)) for key, item in value.items())
    )


@pytest.mark.parametrize(
    ("kind", "served"),
    [
        (ChatRequest, SERVED_CHATS),
        (Completion, SERVED_COMPLETIONS),
        (EmbeddingCreateParams, SERVED_EMBEDDING),
    ],
)
def test_each_field_of_the_openai_package_is_served_or_refused(kind, served):
    """Checks that every request field of the `openai` package is listed as served or refused."""
    refused = {*REFUSED_PARTS, *REFUSED_FIELDS}
    assert not {
        path for path in paths_in_type(kind) - paths_in_value(served) if refused.isdisjoint(path)
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "fields"),
    [(CHAT, f) for f in SERVED_CHATS] + [(COMPLETIONS, f) for f in SERVED_COMPLETIONS],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_what_the_package_allows_for_text_is_served(guarded, route, fields):
    log = guarded.log
    response = guarded.http.post(route, json=VALID[route] | fields)
    assert response.status_code == 200, response.text
    assert "unknown request fields" not in guarded.log.removeprefix(log)


def test_what_the_package_allows_for_embeddings_is_known():
    body = EmbeddingRequest.model_validate(SERVED_EMBEDDING | {"dimensions": "2"})
    assert (body.dimensions, body.refuse_unsupported()) == (2, [])
    with pytest.raises(InvalidRequestError, match="did you mean dimensions"):
        EmbeddingRequest.model_validate({"input": "a", "dimension": 2}).refuse_unsupported()


@pytest.mark.slow
def test_what_is_not_text_is_refused_by_name(server):
    for name, value in REFUSED_FIELDS.items():
        route = COMPLETIONS if name == "suffix" else CHAT
        assert error_of(server.http.post(route, json=VALID[route] | {name: value}))["param"] == name
    for name, message in [
        *(
            (kind, {"role": "user", "content": [{"type": kind, kind: {}}]})
            for kind in REFUSED_PARTS
        ),
        ("audio", {"role": "assistant", "audio": {"id": "a"}}),
    ]:
        assert name in error_of(server.http.post(CHAT, json={"messages": [message]}))["message"]


def choices(server, route, **fields):
    response = server.http.post(route, json=VALID[route] | {"seed": 0} | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "lax", "plain"),
    [
        (CHAT, {"max_tokens": 3.0, "temperature": "0.5"}, {"max_tokens": 3, "temperature": 0.5}),
        (CHAT, {"n": "2", "top_k": "5.0", "min_p": ".1"}, {"n": 2, "top_k": 5, "min_p": 0.1}),
        (CHAT, {"stream": "false", "return_token_ids": 1}, {"return_token_ids": True}),
        (CHAT, {"messages": [{"role": "user", "content": ["Hello"]}]}, {}),
        (
            CHAT,
            {"logit_bias": {"70": "100"}, "stop_token_ids": [70.0]},
            {"logit_bias": {"70": 100}, "stop_token_ids": [70]},
        ),
        (CHAT, {"top_p": 0, "max_tokens": 8}, {"temperature": 0, "max_tokens": 8}),
        (CHAT, {"early_stopping": False, "spaces_between_special_tokens": False}, {}),
        (CHAT, {"n": 2, "best_of": 2}, {"n": 2}),
        (COMPLETIONS, {"prompt": [70.0, 71.0], "logprobs": False}, {"prompt": [70, 71]}),
        (COMPLETIONS, {"max_completion_tokens": 5}, {"max_tokens": 5}),
        (COMPLETIONS, {"stop": ["", "zz"]}, {"stop": "zz"}),
    ],
)
def test_a_lax_form_gives_what_the_plain_one_does(server, route, lax, plain):
    assert choices(server, route, **lax) == choices(server, route, **plain)


@pytest.mark.slow
def test_an_unknown_field_is_ignored_and_logged_once(server):
    unknown = {"promptCacheKey": "secret", "top_a": 0, "message_id": 1, "new\nline\x1b": 1}
    for _ in range(2):
        assert choices(server, CHAT, **unknown) == choices(server, CHAT)
    assert [server.log.count(ascii(name)) for name in unknown] == [1] * 4
    assert "secret" not in server.log


def test_the_log_of_unknown_fields_is_bounded(caplog):
    ignored = IgnoredFieldLogger()
    with caplog.at_level(logging.WARNING):
        for batch in range(10):
            ignored.log([f"{batch}.{number}" + "x" * 1000 for number in range(100)])
    assert (len(caplog.records), caplog.text.count("x" * 70)) == (3, MAX_LOGGED_NAMES)
    assert "x" * 80 not in caplog.text


@pytest.mark.slow
def test_a_format_with_no_schema_is_any_object(guarded):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}
    (choice,) = choices(guarded, CHAT, reasoning_effort="none", logit_bias={95: 100}, **fields)
    assert choice["message"]["content"] == "{}"


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_an_allowed_tool_is_called(guarded, mode):
    fields = {"tools": [named("a"), named("b")], "reasoning_effort": "none", "max_tokens": 60}
    bias = {ID_OF["<tool_call>"]: 100, 95: 50}
    for name in "ab":
        choice = allowed(mode, named(name))
        (reply,) = choices(guarded, CHAT, tool_choice=choice, logit_bias=bias, **fields)
        assert {call["function"]["name"] for call in reply["message"]["tool_calls"]} == {name}


@pytest.mark.slow
def test_a_custom_tools_regex_is_enforced_and_its_lark_is_not_promised(guarded):
    fields = {"tool_choice": CUSTOM, "reasoning_effort": "none", "max_tokens": 200}
    (choice,) = choices(guarded, CHAT, tools=[in_grammar("regex", 'a"b|a"b')], **fields)
    assert choice["message"]["tool_calls"][0]["custom"] == {"name": "run", "input": 'a"b'}
    body = VALID[CHAT] | fields | {"tools": [in_grammar("lark", 'start: "a"')]}
    assert "Lark grammar of 'run'" in error_of(guarded.http.post(CHAT, json=body))["message"]


@pytest.mark.parametrize(
    ("fields", "max_tokens"),
    [
        ({}, None),
        ({"logprobs": True, "top_logprobs": 5}, None),
        ({"n": 64, "max_tokens": 32768}, 32768),
        ({"n": 128, "logprobs": True, "top_logprobs": 20, "stream": True}, None),
        ({"logprobs": True, "top_logprobs": 20}, 2**20 // 21),
        ({"n": 128}, 2**22 // 128),
    ],
)
def test_an_ordinary_chat_is_within_the_limits_of_a_reply(byte_tokenizer, fields, max_tokens):
    reply = prepared(ScriptedModel(byte_tokenizer.source, QWEN, context=2**17), **fields)
    assert reply.request_state.params.max_tokens == max_tokens


def test_a_batch_to_score_is_within_the_limits_until_a_flag_lowers_them(byte_tokenizer):
    input_processor = ScriptedModel(byte_tokenizer.source, context=2**17).input_processor
    body = CompletionRequest(prompt=[[5] * 4096] * 64, echo=True, logprobs=1, max_tokens=1)
    assert body.prepare(input_processor, HttpOptions(), 4096).num_sequences == 64
    with pytest.raises(InvalidRequestError, match="more than 500000 logprobs"):
        body.prepare(input_processor, HttpOptions(max_reply_logprobs=500_000), 4096)

"""Bad requests to a real server process."""

import json

import pytest

from tests.support.servers import error_of

pytestmark = pytest.mark.slow

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
VALID = {
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 1},
    CHAT: {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
}
SURROGATE = "a\ud800"

BAD_SCHEMAS = [
    {"type": "text"},
    {"properties": 5},
    {"$ref": "#"},
    {"$ref": "#/$defs/none"},
    {"type": "integer", "minimum": 3, "maximum": 1},
    {"type": "array", "uniqueItems": True},
    {"maximum": float("inf")},
    {"const": SURROGATE},
    {"x-guidance": 5},
]
FUNCTION = {"type": "function", "function": {"name": "f"}}

BAD_ANYWHERE = [
    ("temperature", float("nan")),
    ("temperature", "hot"),
    ("top_p", -0.1),
    ("max_tokens", 1.5),
    ("max_tokens", True),
    ("temperature", "nan"),
    ("stream_options", {"includeUsage": True}),
    ("repetition_penalty", 0),
    ("max_tokens", -1),
    ("max_tokens", 2**70),
    ("min_tokens", 2),
    ("n", 0),
    ("n", 129),
    ("seed", 2**64),
    ("priority", 2**63),
    ("logit_bias", {"-1": 1}),
    ("logit_bias", {"259": 1}),
    ("logit_bias", {"word": 1}),
    ("logit_bias", {"5": 101}),
    ("stop_token_ids", [-1]),
    ("stop_token_ids", [259]),
    ("stop", [1]),
    ("stop", SURROGATE),
    ("stop", ["a"] * 33),
    ("stop", "a" * 513),
    ("prompt_logprobs", 21),
    ("stream_options", {"include_usage": "yes"}),
    ("cache_salt", ""),
    ("cache_salt", SURROGATE),
    ("truncate_prompt_tokens", -2),
    ("response_format", {"type": "json_schema"}),
    ("response_format", {"type": "json_object", "schema": {"type": "object"}}),
    ("response_format", {"type": "structural_tag"}),
    ("response_format", {"type": "json_schema", "json_schema": {"name": "a", "type": "array"}}),
    ("response_format", {"type": "json_schema", "json_schema": {"name": "a", "shema": {}}}),
    *(
        ("response_format", {"type": "json_schema", "json_schema": {"schema": schema}})
        for schema in BAD_SCHEMAS
    ),
    *(("structured_outputs", {"json": schema}) for schema in ("{", "[]", "[" * 99 + "]" * 99)),
    *(("structured_outputs", {"regex": regex}) for regex in ("(", "(?=a)", r"[^\s\S]")),
    *(("structured_outputs", {"grammar": text}) for text in ("", "start: x", "root ::= (")),
    ("structured_outputs", {}),
    ("structured_outputs", {"choice": []}),
    ("structured_outputs", {"regex": "a", "choice": ["a"]}),
    ("structured_outputs", {"regex": "a", "structural_tag": "a"}),
    ("guided_json", {}),
    ("best_of", 2),
    ("bestOf", 2),
    ("bad_words", ["a"]),
    ("allowed_token_ids", [5]),
    ("logits_processors", ["a.b"]),
    ("thinking_token_budget", -2),
    ("truncation_side", "right"),
    ("use_beam_search", True),
    *(
        (name, 1)
        for name in ("temprature", "maxToken", "topP", "top-k", "sede", "presense_penality")
    ),
]
BAD_COMPLETIONS = [
    *(("prompt", prompt) for prompt in (None, "", [], [[]], ["a", ""], [-1], [259], [2**70])),
    *(("prompt", prompt) for prompt in ([True], [1.5], ["a", 1], [[5], [259]], SURROGATE)),
    ("prompt", ["1", 2]),
    ("messages", VALID[CHAT]["messages"]),
    ("prompt", ["a"] * 4097),
    ("logprobs", 21),
    ("suffix", "end"),
]
BAD_CHATS = [
    *(("messages", messages) for messages in (None, [], ["Hi"], [{}], [{"role": "user"}])),
    ("messages", [{"role": "user", "content": SURROGATE}]),
    ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]),
    *(("messages", [{"role": role, "content": "a"}]) for role in ("usr", "User", "assistent")),
    ("messages", [{"role": "assistant", "contnet": "a"}]),
    ("tools", [{"type": "function", "function": {"name": "f", "paramaters": {"type": "object"}}}]),
    ("max_completion_tokens", -1),
    ("top_logprobs", 2),
    ("continue_final_message", True),
    ("chat_template_kwargs", {"tokenize": False}),
    ("tools", [FUNCTION, FUNCTION]),
    ("tool_choice", FUNCTION),
    ("tool_choice", "any"),
    (
        "tool_choice",
        {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [FUNCTION]}},
    ),
    ("function_call", {"name": "f"}),
    ("reasoning_effort", "hgih"),
    ("prompt", "Hi"),
    ("tool_choice", "required"),
]


def post(server, route, content, content_type="application/json"):
    return server.http.post(route, content=content, headers={"content-type": content_type})


@pytest.mark.parametrize(
    ("route", "field", "value"),
    # The two routes share the code for the common fields, so they take those cases in turn.
    [(COMPLETIONS, *case) for case in BAD_ANYWHERE[::2] + BAD_COMPLETIONS]
    + [(CHAT, *case) for case in BAD_ANYWHERE[1::2] + BAD_CHATS],
    ids=lambda value: ascii(value)[:24].strip("'"),
)
def test_a_bad_field_is_named_before_any_stream_starts(server, route, field, value):
    body = VALID[route] | {"stream": True, field: value}
    error = error_of(post(server, route, json.dumps(body)))
    assert (error["param"], error["type"]) == (field, "invalid_request_error")
    assert error["message"].startswith(field)


@pytest.mark.parametrize(
    ("route", "fields", "named"),
    [
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        (COMPLETIONS, {"echo": True, "logprobs": 21}, "logprobs"),
        (COMPLETIONS, {"echo": True, "logprobs": 1, "prompt_logprobs": -1}, "prompt_logprobs"),
    ],
)
def test_logprob_limits_name_the_field_that_the_client_sent(server, route, fields, named):
    assert error_of(server.http.post(route, json=VALID[route] | fields))["param"] == named


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        (COMPLETIONS, "prompt", [5] * 2**18),
        (COMPLETIONS, "prompt", ["a", "a" * 2**21]),  # too long to be worth tokenizing
        (CHAT, "messages", [{"role": "user", "content": "a" * 2**18}]),
        (CHAT, "messages", [{"role": "user", "content": "a" * 2**21}]),
    ],
    ids=range(4),
)
def test_overflow_is_worded_as_clients_expect(server, route, field, value):
    """Checks the context error's wording, for LiteLLM and opencode, and its code, for LangChain."""
    error = error_of(server.http.post(route, json=VALID[route] | {field: value}))
    assert error["message"].startswith("This model's maximum context length is 262144 tokens. ")
    assert (error["code"], error["param"]) == ("context_length_exceeded", field)
    assert f"your {field}" in error["message"]


LONG = [5] * 40_000


@pytest.mark.parametrize(
    ("route", "fields", "named", "flag"),
    [
        (
            CHAT,
            {"logprobs": True, "top_logprobs": 20, "max_tokens": 500},
            "top_logprobs",
            "logprobs",
        ),
        (
            CHAT,
            {"logprobs": True, "top_logprobs": 20, "max_tokens": None},
            "top_logprobs",
            "logprobs",
        ),
        (CHAT, {"max_completion_tokens": 2**16}, "max_completion_tokens", "tokens"),
        (
            COMPLETIONS,
            {"prompt": ["a"] * 32, "logprobs": 20, "max_tokens": 16},
            "logprobs",
            "logprobs",
        ),
        (
            COMPLETIONS,
            {"prompt": LONG, "echo": True, "logprobs": 0, "stream": True},
            "logprobs",
            "logprobs",
        ),
        (COMPLETIONS, {"prompt": LONG, "prompt_logprobs": 0}, "prompt_logprobs", "logprobs"),
        (COMPLETIONS, {"prompt": LONG, "echo": True, "stream": True}, "prompt", "tokens"),
        (COMPLETIONS, {"prompt": LONG, "return_token_ids": True}, "prompt", "tokens"),
        (
            CHAT,
            {
                "messages": [{"role": "assistant", "content": "a" * 40_000}],
                "echo": True,
                "truncate_prompt_tokens": 5,
            },
            "messages",
            "tokens",
        ),
    ],
    ids=range(9),
)
def test_a_reply_too_large_to_hold_is_refused_up_front(server, route, fields, named, flag):
    error = error_of(server.http.post(route, json=VALID[route] | {"n": 128} | fields, timeout=10))
    assert error["param"] == named
    assert f"(--max-reply-{flag})" in error["message"]


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"{",
        b"[]",
        b"null",
        b'{"prompt": "\xff"}',
        b"[" * 100_000,
        b'{"prompt": "a", "\\ud800": 1}',
    ],
    ids=range(7),
)
def test_a_malformed_body_is_a_400(server, content):
    assert error_of(post(server, COMPLETIONS, content))["message"]


def test_a_form_is_refused_with_advice(server):
    response = post(server, COMPLETIONS, json.dumps(VALID[COMPLETIONS]), "text/plain")
    assert "Content-Type: application/json" in error_of(response)["message"]


def test_routing_errors_have_the_same_shape(server):
    assert "GET '/v1/nothing'" in error_of(server.http.get("/v1/nothing"), 404)["message"]
    assert "it takes POST" in error_of(server.http.get(COMPLETIONS), 405)["message"]
    unknown = json.dumps(VALID[COMPLETIONS] | {"model": "<other>"})
    assert error_of(post(server, COMPLETIONS, unknown), 404)["code"] == "model_not_found"


@pytest.mark.parametrize(
    ("path", "body", "task"),
    [
        ("/v1/embeddings", {"input": "a"}, "embed"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "score"),
        ("/score", {"text_1": "a", "text_2": "b"}, "score"),
    ],
)
def test_a_model_that_generates_says_so_when_asked_to_pool(server, path, body, task):
    error = error_of(server.http.post(path, json=body))
    assert error["message"] == f"model: it cannot {task}; it can generate"

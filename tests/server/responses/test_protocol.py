"""The fields of a request: tools, settings, truncation, and what is refused."""

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming
from typing_extensions import get_type_hints

from ferrule.core.errors import ContextLengthError, InvalidRequestError
from tests.server.responses.helpers import (
    SCHEMA,
    called,
    chat_of,
    custom,
    function,
    namespace,
    parsed,
    prepared,
    prompt_of,
    response_to,
    result,
    said,
)
from tests.support import chat_templates

pytestmark = pytest.mark.slow

SEARCH = {"type": "web_search"}
TOOLS = [
    function("f"),
    custom("run", "regex", "a+"),
    custom("patch", "lark", 'start: "a"'),
    namespace("crm", function("find"), function("add")),
    namespace("web", function("find")),
    SEARCH,
]


def names_of(chat):
    return [tool.function.name for tool in chat.tools]


def named(name, **fields):
    return {"type": "function", "name": name, **fields}


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


def test_a_request_gives_the_prompt_of_chat_completions(model):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "a+"}}
    chat_tools = [
        {"type": "function", "function": {"name": "f", "description": "d", "parameters": SCHEMA}},
        {"type": "custom", "custom": {"name": "run", "format": grammar}},
    ]
    turns = [said("developer", "Rule"), said("user", "Hi"), said("system", "Late")]
    expected = chat_templates.prompt_of(
        model,
        messages=[said("system", "Be brief."), *turns],
        tools=chat_tools,
        reasoning_effort="low",
    )
    fields = {"instructions": "Be brief.", "input": turns, "reasoning": {"effort": "low"}}
    tools = [function("f", description="d"), custom("run", "regex", "a+"), SEARCH]
    assert prompt_of(model, tools=tools, **fields) == expected
    assert prompt_of(model, tools=[chat_tools[0], tools[1]], **fields) == expected


def test_a_function_is_strict_unless_it_says_otherwise(model):
    tools = [function("a"), function("b", strict=None), function("c", strict=False)]
    assert [t.function.strict for t in chat_of(model, tools=tools).tools] == [True, True, False]
    assert prepared(model, tools=tools[2:]).request_state.grammar is None


def test_names_that_collide_stay_apart(model):
    tools = [namespace("a", function("b__c"), function("x")), namespace("a__b", function("c"))]
    history = [called("c", namespace="a__b"), called("x"), called("gone", namespace="a")]
    chat = chat_of(model, tools=[*tools, function("a__b__c")], input=history)
    assert names_of(chat) == ["a__b__c_2", "a__x", "a__b__c_3", "a__b__c"]
    calls = [call["function"]["name"] for call in chat.messages[0]["tool_calls"]]
    assert calls == ["a__b__c_3", "a__x", "a__gone"]


def test_long_names_are_shortened_and_stay_apart(model):
    tools = [namespace("a" * 256, function("b"), function("c"))]
    assert len(set(names_of(chat_of(model, tools=tools)))) == 2


def test_a_namespace_is_described_once(model):
    tools = [namespace("crm", function("a"), function("b"), description="Customers.")]
    assert prompt_of(model, tools=tools).count("named crm__*: Customers.") == 1


def test_items_add_tools_and_change_settings(model):
    items = [
        {"type": "additional_tools", "role": "developer", "tools": [function("f", strict=False)]},
        {"type": "configuration_update", "reasoning": {"effort": "high"}},
        said("user", "Hi"),
        {"type": "tool_search_call", "call_id": "c1", "arguments": {"query": "a"}},
        {"type": "tool_search_output", "call_id": "c1", "tools": [namespace("a", function("b"))]},
        {"type": "configuration_update", "text": {"format": {"type": "json_object"}}},
    ]
    response = response_to(model, "{}", input=items, tools=[function("f")])
    assert response["tools"] == [
        function("f", strict=False),
        namespace("a", function("b", strict=True)),
    ]
    assert (response["reasoning"]["effort"], response["text"]["format"]["type"]) == (
        "high",
        "json_object",
    )
    assert "high<start>" in prompt_of(model, input=items)


@pytest.mark.parametrize(
    ("choice", "must_call", "names"),
    [
        ("none", False, []),
        ("auto", False, ["f", "run", "patch", "crm__find", "crm__add", "web__find"]),
        (named("f"), True, ["f"]),
        ({"type": "function", "function": {"name": "f"}}, True, ["f"]),
        ({"type": "custom", "name": "run"}, True, ["run"]),
        (named("add"), True, ["crm__add"]),
        (named("web.find"), True, ["web__find"]),
        (named("find", namespace="web"), True, ["web__find"]),
        (allowed("auto", SEARCH), False, []),
        (allowed("auto", named("f"), SEARCH), False, ["f"]),
        (
            allowed("required", {"type": "namespace", "name": "crm"}),
            True,
            ["crm__find", "crm__add"],
        ),
    ],
)
def test_tool_choice(model, choice, must_call, names):
    chat = chat_of(model, tools=TOOLS, tool_choice=choice)
    assert (chat.must_call, [f.name for f in chat.callable_functions]) == (must_call, names)
    assert len(chat.tools) == 6
    response_to(model, "Hi", tools=TOOLS, tool_choice=choice)


def test_parallel_calls_can_be_turned_off(model):
    assert chat_of(model, tools=TOOLS).may_call_several
    assert not chat_of(model, tools=TOOLS, parallel_tool_calls=False).may_call_several


def test_a_tool_that_is_left_out_is_named_in_the_log():
    assert parsed(tools=TOOLS, client_metadata={}).refuse_unsupported() == ["tools.web_search"]


def test_vllms_settings_reach_the_engine(model):
    settings = {"top_k": 3, "min_p": 0.1, "seed": 4, "repetition_penalty": 1.5, "top_p": 0.5}
    params = prepared(model, max_output_tokens="7", stop="x", **settings).request_state.params
    assert params.model_dump(include=set(settings)) == settings
    assert (params.max_tokens, params.stop) == (7, ("x",))
    assert prepared(model).request_state.params.max_tokens is None
    assert "</think>" in prompt_of(model, chat_template_kwargs={"enable_thinking": False})


def test_reasoning_of_earlier_turns_can_be_left_out(model):
    def turn(text):
        return [
            said("user", "Hi"),
            {"type": "reasoning", "content": [text]},
            called("f"),
            result(""),
        ]

    fields = {"input": turn("Old") + turn("New"), "reasoning": {"context": "current_turn"}}
    thoughts = [m.get("reasoning_content") for m in chat_of(model, **fields).messages[1::3]]
    assert thoughts == [None, "New"]


def test_truncation_drops_whole_turns_from_the_start(model):
    turns = [[said("user", f"{n:>500}"), called("f"), result("x")] for n in range(12)]
    fields = {"instructions": "Rule", "truncation": "auto"}
    items = [item for turn in turns for item in turn]
    with pytest.raises(ContextLengthError):
        prepared(model, input=items)
    # A turn takes about 580 of the 4,096 tokens, and the output 1,024, 10 or 2,048.
    for max_output_tokens, kept in ((None, 5), (10, 7), (9000, 3)):
        prompt = prompt_of(model, input=items, max_output_tokens=max_output_tokens, **fields)
        assert prompt == prompt_of(model, input=items[-3 * kept :], instructions="Rule")
    assert len(chat_of(model, input=items[:18], **fields).messages) == 19  # it fits, so it is whole
    with pytest.raises(ContextLengthError):
        prepared(model, input=[*items, said("user", "a" * 5000)], **fields)


ACCEPTED = {
    "access_programs": {"cyber": "standard"},
    "background": False,
    "background_options": {},
    "context_management": [{"type": "compaction"}],
    "conversation": None,
    "image": {"context_compression": "auto"},
    "include": ["web_search_call.results"],
    "input": "Hi",
    "instructions": "",
    "max_output_tokens": 16,
    "max_tool_calls": 1,
    "metadata": {"a": "b", "n": 1},
    "model": "scripted",
    "moderation": None,
    "parallel_tool_calls": False,
    "previous_response_id": "",
    "prompt": None,
    "prompt_cache_key": "a",
    "prompt_cache_options": {"mode": "implicit"},
    "prompt_cache_retention": "24h",
    "reasoning": {"effort": "max", "generate_summary": "concise", "mode": "pro"},
    "safety_identifier": "a",
    "service_tier": "flex",
    "storage_routing": {},
    "store": True,
    "stream_options": {"include_obfuscation": False},
    "temperature": 2,
    "text": {"verbosity": "low", "format": {"type": "json_schema", "name": "a", "strict": None}},
    "tool_choice": "auto",
    "tools": [SEARCH, {"type": "function", "name": "f", "parameters": None, "defer_loading": True}],
    "top_logprobs": 0,
    "top_p": 0,
    "truncation": "disabled",
    "user": "a",
}


def test_every_field_of_the_openai_package_is_accepted(model):
    assert get_type_hints(ResponseCreateParamsStreaming).keys() == {*ACCEPTED, "stream"}
    response_to(model, "{}", **ACCEPTED)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"previous_response_id": "resp_1"}, "send the whole history in input"),
        ({"conversation": {"id": "conv_1"}}, "send the whole history in input"),
        ({"background": True}, "wait for the reply, or stream it"),
        ({"prompt": {"id": "pmpt_1"}}, "send the text in instructions"),
        ({"prompt_cache_options": {"prewarm": True}}, "prewarm is not supported"),
        ({"response_format": {"type": "json_object"}}, "use text.format"),
        ({"messages": [said("user", "Hi")]}, "use input"),
        ({"n": 2}, "not supported"),
        ({"instruction": "Hi"}, "did you mean instructions"),
        ({"input": 5}, "a string or a list of items"),
        ({"input": []}, "at least one"),
        ({"max_output_tokens": -1}, "greater than"),
        ({"top_logprobs": 21}, "20"),
        ({"reasoning": {"efort": "low"}}, "did you mean effort"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "goes in"),
        ({"text": {"format": {"type": "json_object", "schema": SCHEMA}}}, "goes in"),
        ({"tools": [{"type": "function"}]}, r"tools\[0\].name: Field required"),
        ({"tools": [function("f", type="Function")]}, "did you mean function"),
        ({"tools": [function("f", type=["function"])]}, "an object with a type"),
        ({"tools": [named("f", paramters=SCHEMA)]}, "did you mean parameters"),
        ({"tools": [named("f", input_schema=SCHEMA)]}, "goes in parameters"),
        ({"tools": [function("f"), custom("f")]}, "two have the same name"),
        ({"tools": [custom("f", "lark")]}, "needs a syntax and a definition"),
        ({"tools": [namespace("a", namespace("b"))]}, r"tools\[0\].tools\[0\]: a namespace"),
        ({"tool_choice": "any"}, "it must be"),
        ({"tool_choice": 5}, "it must be"),
        ({"tool_choice": named("g"), "tools": TOOLS}, "defines no 'g'"),
        ({"tool_choice": named("find"), "tools": TOOLS}, "several namespaces"),
        ({"tool_choice": SEARCH, "tools": TOOLS}, "'web_search' cannot be forced"),
        ({"tool_choice": "required", "tools": [SEARCH]}, "'web_search' cannot be forced"),
        (
            {"tool_choice": allowed("required", SEARCH), "tools": TOOLS},
            "'web_search' cannot be forced",
        ),
        ({"tool_choice": allowed("auto", {"type": "namespace", "name": "a"})}, "no 'a'"),
        ({"tools": TOOLS, "tool_choice": named("patch")}, "Lark grammar of 'patch'"),
        ({"input": [{"type": "additional_tools", "tools": 5}]}, r"input\[0\].tools: it must"),
        ({"input": [{"type": "configuration_update", "tools": {"add": []}}]}, "not supported"),
        ({"input": [{"type": "configuration_update", "text": 5}]}, r"input\[0\].text"),
    ],
)
def test_a_refusal_names_its_field(model, fields, reason):
    with pytest.raises(InvalidRequestError, match=reason) as caught:
        prepared(model, **fields)
    assert caught.value.field == next(iter(fields))
    assert str(caught.value).startswith(caught.value.field)

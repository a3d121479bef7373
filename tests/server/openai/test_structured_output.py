"""Structured output, tools and reasoning, with the `openai` client against a real server."""

import json
import re
from pathlib import Path
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from tests.support.scripted_chat import ID_OF, TOOLS, WEATHER, named

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

HELLO = [{"role": "user", "content": "Hello"}]
END, QUOTE, BRACE = 2, 4, 95
REQUEST = {"model": "guarded", "messages": HELLO, "reasoning_effort": "none"}


def chat(server, *, extra=None, **fields):
    return server.client.chat.completions.create(**REQUEST | fields, extra_body=extra)


def streamed(server, **fields):
    """Streams a chat, and returns the reply as the `openai` package joins it."""
    with server.client.chat.completions.stream(**REQUEST | fields) as stream:
        return stream.get_final_completion()


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def test_the_checkpoints_defaults_apply_unless_the_request_sets_its_own(guarded):
    def distinct(**extra):
        reply = chat(guarded, n=4, seed=0, max_tokens=8, extra=extra)
        return len({choice.message.content for choice in reply.choices})

    assert (distinct(), distinct(top_k=0)) == (1, 4)
    assert chat(guarded, extra={"ignore_eos": True}).usage.completion_tokens == 300


def test_the_clients_parse_gets_its_model_back(guarded):
    class Place(pydantic.BaseModel):
        kind: Literal["city", "lake"]
        is_far: bool

    class Trip(pydantic.BaseModel):
        start: Place
        days: int = pydantic.Field(ge=1, le=9)

    reply = guarded.client.chat.completions.parse(
        **REQUEST, response_format=Trip, n=4, seed=0, max_tokens=900, extra_body={"top_k": 0}
    )
    assert all(isinstance(choice.message.parsed, Trip) for choice in reply.choices)
    assert len({choice.message.content for choice in reply.choices}) > 1


def test_a_64_bit_number_arrives_exactly(guarded):
    schema = {"const": {"id": 2**64 - 1}}
    response_format = {"type": "json_schema", "json_schema": {"name": "id", "schema": schema}}
    (choice,) = chat(guarded, response_format=response_format).choices
    assert json.loads(choice.message.content) == schema["const"]


def test_a_tool_that_cannot_be_enforced_is_refused_only_when_forced(guarded):
    class Upload(pydantic.BaseModel):
        path: Path
        content: bytes
        labels: set[str]

    fields = {"tools": [openai.pydantic_function_tool(Upload)], "max_tokens": 1}
    assert chat(guarded, **fields).usage.completion_tokens == 1
    with pytest.raises(openai.BadRequestError, match=r"tools: .*Upload.*uniqueItems.*labels"):
        chat(guarded, tool_choice="required", **fields)


def test_json_object(guarded):
    bias = {QUOTE: 50, BRACE: 100}
    (choice,) = chat(guarded, response_format={"type": "json_object"}, logit_bias=bias).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({}, "stop")


@pytest.mark.parametrize(
    ("structure", "pattern"),
    [
        ({"regex": r"\d{3}/[é😀]"}, "[0-9]{3}/[é😀]"),
        ({"choice": ['a"b', "a|b\n", "😀"]}, 'a"b|a\\|b\n|😀'),
        ({"json": '{"enum": [1, "two"]}'}, '1|"two"'),
        ({"grammar": 'start: "(" ("a" | "b") ")"'}, r"\([ab]\)"),
        ({"grammar": 'root ::= "x" digit\ndigit ::= [0-9]'}, "x[0-9]"),
    ],
)
def test_each_sample_of_each_prompt_has_the_structure(server, structure, pattern):
    reply = server.client.completions.create(
        model="tiny", prompt=["a", "b"], n=3, seed=0, extra_body={"structured_outputs": structure}
    )
    for choice in reply.choices:
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


@pytest.mark.parametrize("setting", [{"ignore_eos": True}, {"min_tokens": 5}])
def test_nothing_pushes_the_output_past_its_structure(guarded, setting):
    reply = chat(guarded, max_tokens=6, extra={"structured_outputs": {"regex": "ab"}} | setting)
    assert reply.choices[0].message.content == "ab"


def test_a_grammar_that_fails_midway_ends_only_its_own_stream(guarded):
    # After "ab", no text can match.
    structure = {"grammar": 'start: "a" "b" never\nnever: never "c"'}
    with chat(guarded, stream=True, max_tokens=2**17, extra={"ignore_eos": True}) as other:
        failing = chat(guarded, stream=True, extra={"structured_outputs": structure})
        with pytest.raises(openai.APIError, match="structured_outputs: it cannot be followed"):
            list(failing)
        with pytest.raises(openai.BadRequestError, match="cannot be followed"):
            chat(guarded, extra={"structured_outputs": structure})
        assert guarded.stats()["num_running"] == 1
        assert next(other).choices[0].finish_reason is None


@pytest.mark.parametrize("choice", ["required", named("weather"), "auto"])
def test_a_call_fits_its_schema_whole_and_streamed(guarded, choice):
    # It ends as soon as it may, which is after one call.
    fields = {"logit_bias": {ID_OF["<tool_call>"]: 50, END: 100}, "tool_choice": choice}
    fields["tools"] = TOOLS[:1]
    extra = {"min_tokens": 1}
    (whole,) = chat(guarded, extra=extra, **fields).choices
    (joined,) = streamed(guarded, extra_body=extra, **fields).choices
    ((name, arguments),) = calls_of(whole)
    jsonschema.validate(json.loads(arguments), WEATHER)
    assert (name, whole.message.content, whole.finish_reason) == ("weather", None, "tool_calls")
    assert (calls_of(joined), joined.finish_reason) == (calls_of(whole), "tool_calls")


def test_streamed_calls_of_a_tool_with_no_parameters_join_to_empty_objects(guarded):
    fields = {"tools": TOOLS[1:], "tool_choice": "required", "extra_body": {"min_tokens": 50}}
    fields["logit_bias"] = {END: 100}
    (choice,) = streamed(guarded, **fields).choices
    assert calls_of(choice) == [("time", "{}")] * 2
    assert len({call.id for call in choice.message.tool_calls}) == 2
    (choice,) = streamed(guarded, parallel_tool_calls=False, **fields).choices
    assert calls_of(choice) == [("time", "{}")]


def test_with_tool_choice_none_a_marker_is_text(guarded):
    fields = {"tools": TOOLS, "logit_bias": {ID_OF["<tool_call>"]: 100}, "max_tokens": 1}
    message = chat(guarded, tool_choice="none", **fields).choices[0].message
    assert (message.content, message.tool_calls) == ("<tool_call>", None)


def test_tools_and_a_reply_sent_back_reach_the_template(guarded):
    message = chat(guarded, tools=TOOLS, tool_choice=named("time")).choices[0].message
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "noon"}
    reply = chat(
        guarded,
        messages=[*HELLO, message, result],
        tools=TOOLS[1:],
        max_tokens=1,
        extra={"return_token_ids": True},
    )
    prompt = guarded.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).json()
    assert prompt["prompt"].startswith('tool {"type": "function", "function": {"name": "time"}}')
    assert '"arguments": {}' in prompt["prompt"]
    assert "tool\nnoon" in prompt["prompt"]


def test_reasoning_is_split_from_a_constrained_answer(guarded):
    # It says "!" until the penalty outweighs that token's lead over the end of reasoning.
    fields = {"reasoning_effort": "high", "logit_bias": {3: 100, ID_OF["</think>"]: 80}}
    extra = {"structured_outputs": {"choice": ["yes"]}, "frequency_penalty": 2}
    message = chat(guarded, extra=extra, **fields).choices[0].message
    assert (set(message.reasoning), message.content) == ({"!"}, "yes")
    deltas = [chunk.choices[0].delta for chunk in chat(guarded, stream=True, extra=extra, **fields)]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == message.reasoning
    assert "".join(delta.content or "" for delta in deltas) == "yes"
    hidden = chat(guarded, extra=extra | {"include_reasoning": False}, **fields).choices[0].message
    assert (hidden.content, hidden.model_extra) == ("yes", {})

"""Conversations as clients send them, against templates with the quirks of real families."""

import json
import re

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ferrule.core.errors import InvalidRequestError
from tests.support import chat_templates as families
from tests.support.chat_templates import HELLO, answered, prompt_of
from tests.support.scripted_chat import ScriptedModel, add_markers, named

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TOOLS = [named("f"), named("g")]
_HERMES = '<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>'.format
CALLS = {
    **dict.fromkeys(
        ["QWEN", "WALKING", "DEEPSEEK", "GEMMA"],
        lambda calls: "\n".join(_HERMES(*c) for c in calls),
    ),
    "LLAMA": lambda calls: "; ".join(f'{{"name": "{n}", "parameters": {a}}}' for n, a in calls),
    "MISTRAL": lambda calls: "[TOOL_CALLS][{}]".format(
        ", ".join(f'{{"name": "{n}", "arguments": {a}}}' for n, a in calls)
    ),
    "NEWER_MISTRAL": lambda calls: "".join(f"[TOOL_CALLS]{n}[ARGS]{a}" for n, a in calls),
}
THOUGHTS = {
    "QWEN": "<think>Hm.</think>",
    "DEEPSEEK": "Hm.</think>",
    "NEWER_MISTRAL": "[THINK]Hm.[/THINK]",
}
ARGUMENTS = [
    *("{}", '{"a": "Oslo"}', '{"a": {"b": "Oslo"', '{"a": "Os\nlo"}', "{'a': 'Oslo',}"),
    *('{"a": "\\ud800"}', '{"a": NaN}', '{"a": "\\x"}', '"Oslo"', "[1]", "5", "null"),
    '{"a": ' + "[" * 400 + "]" * 400 + "}",
]


@pytest.fixture(scope="module")
def models(tiny_llama):
    def model(family):
        source = transformers.AutoTokenizer.from_pretrained(tiny_llama)
        add_markers(source, leave_out=() if family == "NEWER_MISTRAL" else ["[ARGS]"])
        return ScriptedModel(source, getattr(families, family), context=2**14)

    return {family: model(family) for family in CALLS}


def calling(*calls):
    """Builds an assistant message with these tool calls, each an id and its arguments."""
    return {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": call_id, "type": "function", "function": {"arguments": arguments, "name": "f"}}
            for call_id, arguments in calls
        ],
    }


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


@pytest.mark.parametrize("family", CALLS)
@settings(derandomize=True, deadline=None, database=None, max_examples=20)
@given(
    thinks=st.booleans(),
    text=st.sampled_from(["", "", "Yes.", " ", "</think>"]),
    calls=st.lists(st.tuples(st.sampled_from("fg"), st.sampled_from(ARGUMENTS)), max_size=3),
    ending=st.sampled_from(["end token", "length", "stop string", "stop token"]),
    fraction=st.sampled_from([1, 1, 0.9, 0.7, 0.5, 0.2, 0]),
    stream=st.booleans(),
)
@example(
    thinks=False, text="", calls=[("f", "{}")] * 2, ending="end token", fraction=1, stream=True
)
@example(thinks=True, text="", calls=[], ending="length", fraction=0.7, stream=False)
def test_whatever_is_replied_can_be_sent_back(
    models, family, thinks, text, calls, ending, fraction, stream
):
    model = models[family]
    script = THOUGHTS.get(family, "") * thinks + text + (CALLS[family](calls) if calls else "")
    token_ids = model.ids(script)
    token_ids = token_ids[: round(fraction * len(token_ids))]
    request = {"tools": TOOLS, "tool_choice": "required" if family == "GEMMA" else "auto"}
    stop = {"stop string": {"stop": "~"}, "stop token": {"stop_token_ids": model.ids("~")}}
    if ending != "end token":
        token_ids += model.ids("~")
    reason = "length" if ending == "length" else "stop"
    choice = answered(model, token_ids, reason, stream=stream, **request, **stop.get(ending, {}))

    reply, made = choice.message.model_dump(warnings=False), choice.message.tool_calls or []
    results = [result(call.id, f"result {number}") for number, call in enumerate(made)]
    again = {"role": "user", "content": "Again"}
    for sequel in filter(None, [results, [again], results and [*results, again]]):
        prompt = prompt_of(model, messages=[HELLO, reply, *sequel], **request)
        assert all(message["content"] in prompt for message in sequel)
        assert prompt.count("Oslo") >= sum(call.function.arguments.count("Oslo") for call in made)
        assert "parsed_arguments" not in prompt


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ('{"a": 1', {"a": 1}),
        ('{"a": "b\nc"}', {"a": "b\nc"}),
        (" ", {}),
        ('{"a": "b', {"arguments": '{"a": "b'}),
        ("[1]", {"arguments": "[1]"}),
    ],
)
def test_a_malformed_call_reaches_the_template_with_nothing_lost(models, arguments, shown):
    prompt = prompt_of(
        models["QWEN"], messages=[HELLO, calling(("1", arguments)), result("1", "x")]
    )
    assert json.dumps({"name": "f", "arguments": shown}) in prompt


@pytest.mark.parametrize("ids", [("a", "b"), ("same", "same")])
def test_llama_gets_one_call_a_turn_each_with_its_result(models, ids):
    one, two = (ids[0], '{"x": 1}'), (ids[1], '{"x": 2}')
    first, second = result(ids[0], "one"), result(ids[1], "two")
    results = [first, second] if ids[0] == ids[1] else [second, first]
    assert prompt_of(models["LLAMA"], messages=[HELLO, calling(one, two), *results]) == prompt_of(
        models["LLAMA"], messages=[HELLO, calling(one), first, calling(two), second]
    )


def test_mistral_gets_short_ids_that_still_pair_calls_with_results(models):
    ids = ["call_0123456789abcdef_1", "call_0123456789abcdef_2", "toolu_01-", "0", "abcDEF123"]
    messages = [HELLO, calling(*((i, "{}") for i in ids)), *(result(i, i) for i in ids[::-1])]
    prompt = prompt_of(models["MISTRAL"], messages=messages)
    shown = re.findall(r"#(\w{9})", prompt)
    assert (shown[:5], len(set(shown)), shown[4]) == (shown[5:], 5, "abcDEF123")
    assert re.findall(r"\[RESULT\](.*?)#", prompt) == ids  # in the order of the calls
    assert prompt_of(models["MISTRAL"], messages=[*messages, HELLO]).startswith(prompt)


@pytest.mark.parametrize("family", ["QWEN", "WALKING", "NEWER_MISTRAL"])
def test_a_template_that_needs_no_help_renders_as_in_transformers(models, family):
    turn = calling(("call_long_id_1", '{"x": 1}'), ("call_long_id_2", '{"x": 2}'))
    messages = [HELLO, turn, result("call_long_id_1", "a"), result("call_long_id_2", "b")]
    prompt = prompt_of(models[family], messages=messages, tools=TOOLS)
    turn["content"] = ""
    for call in turn["tool_calls"]:
        call["function"] = {"name": "f", "arguments": json.loads(call["function"]["arguments"])}
    assert prompt == models[family].tokenizer.source.apply_chat_template(
        messages, TOOLS, chat_template=getattr(families, family), tokenize=False
    )


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


LEGACY_CALL = assistant(None, function_call={"name": "f", "arguments": "{}"})
CUSTOM_CALL = {"id": "1", "type": "custom", "custom": {"name": "f", "input": "a"}}


@pytest.mark.parametrize(
    ("sent", "plain"),
    [
        ([assistant(["a", {"type": "output_text", "text": "b"}])], [assistant("a\nb")]),
        ([assistant({"type": "text", "text": "a", "cache_control": {}})], [assistant("a")]),
        ([assistant([{"type": "refusal", "refusal": "No"}])], [assistant("No")]),
        ([assistant(None, refusal="No")], [assistant("No")]),
        (
            [assistant([{"type": "thinking", "thinking": "Hm", "signature": "x"}, "a"])],
            [assistant("a", reasoning_content="Hm")],
        ),
        (
            [assistant([{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}, "a"])],
            [assistant("a", reasoning="Hm")],
        ),
        *(
            ([assistant([part, "a"])], [assistant("a", reasoning="Hm")])
            for part in (
                {"type": "reasoning", "reasoning": "Hm"},
                {"type": "thinking", "text": "Hm"},
            )
        ),
        ([assistant([{"type": "reasoning", "id": "x", "summary": []}, "a"])], [assistant("a")]),
        ([assistant([{"type": "redacted_thinking", "data": "x"}, "a"])], [assistant("a")]),
        ([calling(("1", "{}")), result("1", None)], [calling(("1", "{}")), result("1", "")]),
        (
            [LEGACY_CALL, {"role": "function", "name": "f", "content": None}],
            [calling(("1", "{}")), result("1", "")],
        ),
        ([assistant(None, tool_calls=[CUSTOM_CALL])], [calling(("1", '{"input": "a"}'))]),
    ],
)
def test_other_forms_of_a_turn_render_as_the_plain_one(models, sent, plain):
    qwen = models["QWEN"]
    assert prompt_of(qwen, messages=[HELLO, *sent]) == prompt_of(qwen, messages=[HELLO, *plain])


def test_a_role_of_its_own_is_taken_only_by_a_template_that_shows_it(models):
    messages = [{"role": "critic", "content": "Weak"}]
    assert "critic: Weak" in prompt_of(models["WALKING"], messages=messages)
    with pytest.raises(InvalidRequestError, match=r"messages\[0\]: .* no role 'critic'"):
        prompt_of(models["QWEN"], messages=messages)


@pytest.mark.parametrize("rest", ["{{ raise_exception('one only') }}", ""])
def test_a_template_with_room_for_one_system_message_gets_them_joined(models, rest):
    template = (
        "{% for m in messages %}{% if loop.first or m.role != 'system' %}[{{ m.content }}]"
        "{% else %}" + rest + "{% endif %}{% endfor %}"
    )
    messages = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}, HELLO]
    model = ScriptedModel(models["QWEN"].tokenizer.source, template)
    assert prompt_of(model, messages=messages) == "[a\n\nb][Hello]"
    assert prompt_of(models["QWEN"], messages=messages).count("system") == 2


@pytest.mark.parametrize("tool", [named("f"), {"type": "custom", "custom": {"name": "f"}}])
def test_a_tool_needs_only_a_name(models, tool):
    """Tests a bare tool on Hermes's template, which assumes a description and properties."""
    template = (
        "{% for t in tools %}{{ '<tool_call>' + t.function.name + ': ' + t.function.description }}"
        "{{ t.function.parameters.properties | length }}{% endfor %}"
    )
    model = ScriptedModel(models["QWEN"].tokenizer.source, template)
    assert prompt_of(model, tools=[tool]).startswith("<tool_call>f: ")
    assert json.dumps(named("f")) in prompt_of(models["QWEN"], tools=[named("f")])


def test_an_allowed_tool_may_be_named_directly(models):
    allowed = {"mode": "auto", "tools": [{"type": "function", "name": "g"}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    reply = families.prepared(models["QWEN"], tools=TOOLS, tool_choice=choice)
    assert reply.request_state.structure.functions.keys() == {"g"}


@pytest.mark.parametrize("continues", [False, True])
def test_template_variables_may_say_how_the_prompt_ends(models, continues):
    model = ScriptedModel(models["QWEN"].tokenizer.source)
    ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
    messages = [HELLO, assistant("<think>I")]
    inside, beside = (
        families.prepared(model, messages=messages, **fields).request_state
        for fields in ({"chat_template_kwargs": ending}, ending)
    )
    assert (inside.prompts, inside.structure) == (beside.prompts, beside.structure)


@pytest.mark.parametrize("where", ["beside", "inside"])
def test_documents_reach_the_template(models, where):
    model = ScriptedModel(models["QWEN"].tokenizer.source, "{{ documents[0].text }}")
    fields = {"documents": [{"title": "a", "text": "The facts"}]}
    fields = fields if where == "beside" else {"chat_template_kwargs": fields}
    assert prompt_of(model, **fields) == "The facts"


@pytest.mark.parametrize("family", CALLS)
def test_every_model_takes_every_effort(models, family):
    for effort in ("none", "minimal", "low", "medium", "high", "xhigh", "max"):
        prompt = prompt_of(models[family], reasoning_effort=effort)
        if family == "NEWER_MISTRAL":
            assert f"[effort {'none' if effort == 'none' else 'high'}]" in prompt
        elif effort != "none" or family not in THOUGHTS:
            assert prompt == prompt_of(models[family])


@pytest.mark.parametrize(
    "template",
    [families.QWEN, families.DEEPSEEK, "{{ messages[0].content.split('</think>')[0] }}"],
    ids=range(3),
)
def test_no_effort_turns_thinking_off(models, template):
    model = ScriptedModel(models["QWEN"].tokenizer.source, template)
    assert re.search(r"<think>\s*</think>\n\n$", prompt_of(model, reasoning_effort="none"))
    assert answered(model, "Yes", reasoning_effort="none").message.content == "Yes"
    kept_on = {"reasoning_effort": "none", "chat_template_kwargs": {"enable_thinking": True}}
    assert prompt_of(model, **kept_on) == prompt_of(model)


@pytest.mark.parametrize("stream", [False, True])
def test_the_deprecated_functions_are_answered_in_their_own_form(models, stream):
    script = CALLS["QWEN"]([("f", '{"a": 1}'), ("f", "{}")])
    choice = answered(models["QWEN"], script, functions=[{"name": "f"}], stream=stream)
    call = choice.message.function_call
    assert (call.name, call.arguments, choice.finish_reason) == ("f", '{"a": 1}', "function_call")
    assert choice.message.tool_calls is None


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("cut", "last"), [(0, "two"), (5, '{"input": "tw')])
def test_a_custom_tool_is_called_with_plain_text(models, stream, cut, last):
    calls = [("run", '{"input": "a\\n\\"b\\""}'), ("g", "{}"), ("run", '{"input": "two"}')]
    token_ids = models["QWEN"].ids(CALLS["QWEN"](calls))
    token_ids, ending = (token_ids[: -cut - 1], "length") if cut else (token_ids, "stop")
    tools = [{"type": "custom", "custom": {"name": "run"}}, named("g")]
    choice = answered(models["QWEN"], token_ids, ending, tools=tools, stream=stream)
    first, second, third = choice.message.model_dump(warnings=False)["tool_calls"]
    assert (first["type"], first["custom"]) == ("custom", {"name": "run", "input": 'a\n"b"'})
    assert (second["function"]["name"], third["custom"]["input"]) == ("g", last)

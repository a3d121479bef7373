"""An agent's conversations, against templates that each lack something that it needs."""

from itertools import accumulate, pairwise

import pytest

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.chat.messages import turn
from ferrule.frontend.chat.prompt.call_writer import write_calls
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tool_formats import GRANITE
from tests.support import chat_templates as families
from tests.support import tool_formats as formats
from tests.support.scripted_chat import named, render

TOOLS = [named("weather")]
ASK = turn("user", "Ask")
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "City1"}}\n</tool_call>'

LISTS_TOOLS = "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
CALLS = "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}{% endfor %}"


def template(body="{{ m.content }}" + CALLS, messages="messages", head=LISTS_TOOLS):
    loop = "{% for m in " + messages + " %}[{{ m.role }}]" + body + "{% endfor %}"
    return head + loop + "{% if add_generation_prompt %}[assistant]{% endif %}"


def refusing(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


SYSTEMS = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
TEMPLATES = {
    "qwen": families.QWEN,
    "qwen3.5": families.QWEN3_5,
    "llama": families.LLAMA,
    "mistral": families.MISTRAL,
    "newer mistral": families.NEWER_MISTRAL,
    "gemma": families.GEMMA,
    "hoists": template(messages="messages if m.role != 'system'", head=LISTS_TOOLS + SYSTEMS),
    "drops": template(
        messages="messages[:1] + messages[1:] | rejectattr('role', 'in', "
        "['system', 'developer']) | list"
    ),
    "text or calls": template("{{ m.content }}{% if not m.content %}" + CALLS + "{% endif %}"),
    "parts": template("{% for part in m.content %}{{ part.text }}{% endfor %}" + CALLS),
    "no calls": template("{{ m.content }}"),
    "no tools": template("{{ m.content }}", head=""),
}


@pytest.fixture
def prompt(byte_tokenizer):
    def prompt(text, messages, **fields):
        fields = {"tools": TOOLS} | fields
        return render(Tokenizer(byte_tokenizer.source, text), messages, **fields).text

    return prompt


def step(number, content="", **fields):
    """Returns a reply with one call, and the call's result."""
    function = {"name": "weather", "arguments": f'{{"city": "City{number}"}}'}
    call = {"id": f"toolu_{number}", "type": "function", "function": function}
    result = turn("tool", f"Result{number}") | {"tool_call_id": call["id"]}
    return [turn("assistant", content) | fields | {"tool_calls": [call]}, result]


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_agents_conversation_is_rendered_whole_and_in_order(prompt, name):
    messages = [turn("system", "Rule"), turn("developer", "Law"), turn("user", "Folder"), ASK]
    messages += [*step(1), turn("system", "Note1"), *step(2, "So"), turn("user", "Also")]
    messages += [turn("assistant", "Done"), turn("developer", "Note2"), turn("user", "More")]
    messages += [turn("system", "Note3")]
    text = prompt(TEMPLATES[name], messages)
    words = "Rule Law Folder Ask City1 Result1 Note1 City2 Result2 Also Done Note2 More Note3"
    assert sorted(words.split(), key=text.index) == words.split()
    assert '{"type": "function", "function": {"name": "weather"}}' in text


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_prompt_of_a_tool_loop_starts_with_the_one_before(prompt, name):
    steps = [step(number, reasoning_content="Hm") for number in range(4)]
    steps[1].append(turn("system", "Note"))
    prompts = [prompt(TEMPLATES[name], each) for each in accumulate(steps, initial=[ASK])]
    repeated = (each.removesuffix("model") for each in prompts)  # Gemma's history says "assistant"
    assert all(later.startswith(earlier) for earlier, later in pairwise(repeated))


def test_a_system_message_is_changed_only_as_far_as_the_template_needs(prompt):
    messages, marked = [ASK, *step(1), turn("system", "Note")], "<system>\nNote\n</system>"
    assert "Result1[system]Note[" in prompt(template(), messages)
    assert f"Result1[user]{marked}[" in prompt(TEMPLATES["hoists"], messages)
    assert f"Result1\n\n{marked}<end>" in prompt(families.QWEN3_5, messages)


def test_a_system_message_before_the_last_question_is_moved_only_if_it_would_be_lost(prompt):
    rule = "{% if loop.last and m.role == 'user' %}" + SYSTEMS + "{% endif %}"
    text = template(rule + "{{ m.content }}" + CALLS, "messages if m.role != 'system'")
    chat = [turn("system", "Rule"), ASK, turn("assistant", "So"), turn("user", "More")]
    assert prompt(text, chat, tools=None) == "[user]Ask[assistant]So[user]RuleMore[assistant]"
    assert "[user]Rule\n\nAsk[" in prompt(text, [*chat, *step(1)])


def test_a_template_that_ignores_tools_gets_them_and_their_use_as_text(prompt):
    text = prompt(TEMPLATES["no tools"], [turn("system", "Rule"), ASK, *step(1)])
    system, rest = text.split("[user]", 1)
    assert system.startswith("[system]Rule\n\n# Tools")
    example = '{"name": "function_name", "arguments": {"parameter_name": "value"}}'
    assert f"<tool_call>\n{example}\n</tool_call>" in system
    result = "<tool_response>\nResult1\n</tool_response>"
    assert rest == f"Ask[assistant]{CALL}[user]{result}[assistant]"
    assert prompt(TEMPLATES["no tools"], [ASK], tools=None) == "[user]Ask[assistant]"


def test_without_a_system_role_the_tools_are_in_the_first_user_turn(prompt):
    text = prompt(families.GEMMA, [ASK])
    assert text.startswith("<start>user # Tools")
    assert text.endswith("\n\nAsk<end><start>model")
    assert text.count("<start>") == 2


def test_a_template_that_drops_calls_keeps_its_own_form_of_results(prompt):
    text = prompt(TEMPLATES["no calls"], [ASK, *step(1, "So")])
    assert text.endswith(f"[assistant]So\n{CALL}[tool]Result1[assistant]")


def test_dropped_calls_are_written_in_the_models_own_format(prompt):
    text = TEMPLATES["no calls"] + "{# <|tool_call_start|> <|tool_call_end|> #}"
    call = '<|tool_call_start|>[weather(city="City1")]<|tool_call_end|>'
    assert f"[assistant]{call}[tool]" in prompt(text, [ASK, *step(1)])


def test_a_template_that_writes_calls_but_no_tools_is_told_of_its_own_format(prompt):
    text = formats.TEMPLATES[GRANITE].replace("tools or []", "[]")
    written = prompt(text, [ASK, *step(1)])
    assert "# Tools" in written
    assert (written.count('<|tool_call|>[{"name": '), written.count("tool_response")) == (2, 0)


@pytest.mark.parametrize("tool_format", formats.TEMPLATES, ids=lambda each: each.name)
def test_calls_that_are_written_as_text_parse_back(tool_format):
    functions = [{"name": name, "arguments": values} for name, values in formats.CALLS]
    structure = formats.model_for(tool_format).chat(tools=formats.TOOLS).structure
    assert formats.parsed(structure, [write_calls(tool_format, functions)]) == ("", formats.CALLS)


def test_no_effort_ends_the_prompt_as_the_history_will_have_it(prompt):
    text = template("{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}" + CALLS)
    first, second = (prompt(text, [ASK, *end], reasoning_effort="none") for end in ([], step(1)))
    assert first.endswith("<think></think>")
    assert second.startswith(first)


def test_tools_go_to_the_variable_that_the_template_reads(prompt):
    text = template(head="{{ xml_tools[0].function.name if xml_tools }}")
    assert prompt(text, [ASK]) == "weather[user]Ask[assistant]"


@pytest.mark.parametrize("sent", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("read", ["reasoning_content", "reasoning", "thinking", "thought"])
def test_reasoning_goes_to_the_key_that_the_template_reads(prompt, sent, read):
    text = template("{{ m." + read + " }}{{ m.content }}" + CALLS)
    assert "[assistant]Hm<tool_call>" in prompt(text, [ASK, *step(1, **{sent: "Hm"})])


def test_a_template_that_demands_reasoning_gets_an_empty_one(prompt):
    text = template("{{ m.reasoning_content + '|' if m.role == 'assistant' }}{{ m.content }}")
    assert "[assistant]|Yes" in prompt(text, [ASK, turn("assistant", "Yes"), ASK])


def test_text_before_a_call_joins_the_reasoning_if_the_template_takes_only_one(prompt):
    body = refusing("m.content and m.thinking") + "{{ m.thinking }}{{ m.content }}" + CALLS
    assert "Hm\n\nSo<tool_call>" in prompt(template(body), [ASK, *step(1, "So", reasoning="Hm")])


def test_a_template_that_shows_neither_is_still_not_given_both(prompt):
    body = refusing("m.content and m.thinking") + "{{ m.content if not m.tool_calls }}" + CALLS
    assert "Result1" in prompt(template(body), [ASK, *step(1, "So", reasoning="Hm")])


def test_a_result_has_the_name_of_its_call(prompt):
    text = template("{{ m.name }}{{ m.content }}" + CALLS)
    assert "[tool]weatherResult1" in prompt(text, [ASK, *step(1)])


def test_a_template_that_shows_only_ids_gets_the_names_in_them(prompt):
    calls = "{% for call in m.tool_calls %}{{ call.id }}{{ call.function.arguments }}{% endfor %}"
    text = prompt(template("{{ m.tool_call_id }}{{ m.content }}" + calls), [ASK, *step(5) * 2])
    assert [text.count(f"functions.weather:{number}") for number in range(3)] == [2, 2, 0]


@pytest.mark.parametrize("function", ["f", {}, []])
def test_a_call_with_no_name_is_refused(prompt, function):
    with pytest.raises(InvalidRequestError, match=r"messages\[1\]: .* with a name"):
        prompt(template(), [ASK, {"role": "assistant", "tool_calls": [{"function": function}]}])

"""Rendering a chat request as a prompt."""

from unittest import mock

import pytest
import transformers
from tokenizers import processors

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.tokenizer import Tokenizer
from tests.support import chat_templates
from tests.support.scripted_chat import ScriptedModel, named, render

HELLO = [{"role": "user", "content": "Hello"}]


def with_template(tokenizer, template):
    return Tokenizer(tokenizer.source, template)


def test_a_chat_has_one_bos_though_template_and_tokenizer_both_add_it(tiny_llama):
    source = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    source.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<start> $A", special_tokens=[("<start>", 1)]
    )
    tokenizer = Tokenizer(source)
    assert tokenizer.encode("a").token_ids.count(1) == 1
    assert tokenizer.encode("a", add_special_tokens=False).token_ids.count(1) == 0
    token_ids = render(tokenizer, HELLO).token_ids
    assert token_ids == source.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert token_ids[0] == 1 != token_ids[1]


@pytest.mark.parametrize(
    ("message", "rendered"),
    [
        ({"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}, "user\na\nb"),
        ({"role": "developer", "content": "a", "name": None}, "system\na"),
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}, "assistant\n"),
    ],
)
def test_other_spellings_of_a_message_render_as_the_plain_one(byte_tokenizer, message, rendered):
    prompt = render(byte_tokenizer, [message], add_generation_prompt=False)
    assert prompt.text == f"<start>{rendered}<end>\n"


def test_a_template_that_knows_the_developer_role_gets_it(byte_tokenizer):
    tokenizer = with_template(byte_tokenizer, "{{ messages[0].role == 'developer' }}")
    assert render(tokenizer, [{"role": "developer", "content": "a"}]).text == "True"


def test_templates_get_tool_arguments_as_data_and_no_empty_calls(byte_tokenizer):
    template = (
        "{{ tools or '' }}"
        "{{ messages[0].tool_calls[0].function.arguments.x }}{{ 'tool_calls' in messages[1] }}"
    )
    call = {"function": {"name": "f", "arguments": '{"x": 5}'}}
    messages = [{"role": "assistant", "tool_calls": calls} for calls in ([call], [])]
    assert render(with_template(byte_tokenizer, template), messages).text == "5False"


def test_variables_reach_the_template_but_cannot_replace_it(byte_tokenizer):
    tokenizer = with_template(byte_tokenizer, "{{ mood }}")
    assert render(tokenizer, HELLO, chat_template_kwargs={"mood": "calm"}).text == "calm"
    with pytest.raises(InvalidRequestError, match="chat_template_kwargs: 'chat_template'"):
        render(tokenizer, HELLO, chat_template_kwargs={"chat_template": "{{ 1 }}"})


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('roles must alternate') }}", "alternate"), ("{{ [].pop() }}", "unsafe")],
)
def test_a_template_that_fails_or_leaves_the_sandbox_refuses(byte_tokenizer, template, cause):
    with pytest.raises(InvalidRequestError, match=f"messages: .*{cause}"):
        render(with_template(byte_tokenizer, template), HELLO)


@pytest.mark.parametrize(
    ("template", "fields"),
    [
        (chat_templates.QWEN, {}),
        (chat_templates.NEWER_MISTRAL, {"reasoning_effort": "low"}),  # it refuses that effort
        (chat_templates.DEEPSEEK, {"reasoning_effort": "none"}),  # it always starts to reason
        ("{{ tools[0].function.description + '<tool_call>' }}", {"tools": [named("f")]}),
    ],
    ids=["plain", "effort", "no reasoning", "bare tool"],
)
def test_a_request_renders_its_template_once(byte_tokenizer, template, fields):
    source = byte_tokenizer.source
    model = ScriptedModel(source, template)
    model.chat(**fields)  # the first request probes the template
    with mock.patch.object(source, "apply_chat_template", wraps=source.apply_chat_template) as spy:
        model.chat(**fields)
    assert spy.call_count == 1


def test_an_effort_is_refused_only_under_the_switch_that_the_request_sets(byte_tokenizer):
    template = (
        "{% if enable_thinking and reasoning_effort != 'high' %}{{ raise_exception('no') }}"
        "{% endif %}{{ reasoning_effort }}"
    )
    tokenizer, switch = with_template(byte_tokenizer, template), {"enable_thinking": True}
    assert render(tokenizer, HELLO, reasoning_effort="none").text == "none"
    prompt = render(tokenizer, HELLO, reasoning_effort="none", chat_template_kwargs=switch)
    assert prompt.text == "high"


def test_tools_and_effort_are_adapted_to_a_template_that_needs_a_system_message(byte_tokenizer):
    template = (
        "{% if messages[0].role != 'system' or reasoning_effort | default('high') != 'high' %}"
        "{{ raise_exception('no') }}{% endif %}"
        "{% for tool in tools %}{{ tool.function.description + '!' }}{% endfor %}"
        "{{ reasoning_effort }}"
    )
    tokenizer = with_template(byte_tokenizer, template)
    messages = [{"role": "system", "content": "Be brief."}, *HELLO]
    assert render(tokenizer, messages, tools=[named("f")], reasoning_effort="low").text == "!high"


@pytest.mark.parametrize("sanitizes", [False, True])
def test_a_control_token_that_a_user_types_is_encoded_as_in_transformers(tiny_llama, sanitizes):
    source = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    if sanitizes and not hasattr(source, "sanitize_control_tokens"):
        pytest.skip("this release of transformers cannot sanitize control tokens")
    source.sanitize_control_tokens, source.chat_template = sanitizes, chat_templates.DEEPSEEK
    messages = [{"role": "user", "content": "a<end>b"}]
    expected = source.apply_chat_template(messages, return_dict=False)
    assert expected.count(source.eos_token_id) == 2 - sanitizes
    assert render(Tokenizer(source), messages).token_ids == expected
    prompt = render(Tokenizer(source), messages, reasoning_effort="none")
    assert prompt.token_ids == expected + source.encode("\n</think>\n\n")
    assert source.decode(prompt.token_ids) == prompt.text

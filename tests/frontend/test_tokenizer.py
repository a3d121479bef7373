import shutil

import pytest
import transformers
from tokenizers import processors

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError, InvalidRequestError, ModelError
from ferrule.frontend.tokenizer import Tokenizer
from ferrule.frontend.tokenizer_loader import load_tokenizer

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
    token_ids = tokenizer.encode_chat(HELLO).token_ids
    assert token_ids == source.apply_chat_template(HELLO, add_generation_prompt=True)["input_ids"]
    assert token_ids[0] == 1 != token_ids[1]


def test_stored_truncation_and_padding_are_not_applied(tiny_llama):
    source = transformers.AutoTokenizer.from_pretrained(tiny_llama)
    source.backend_tokenizer.enable_truncation(4)
    source.backend_tokenizer.enable_padding(length=16)
    assert len(Tokenizer(source).encode("123456789").token_ids) == 9


@pytest.mark.parametrize(
    ("message", "rendered"),
    [
        ({"role": "user", "content": [{"type": "text", "text": t} for t in "ab"]}, "user\na\nb"),
        ({"role": "developer", "content": "a", "name": None}, "system\na"),
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}, "assistant\n"),
    ],
)
def test_other_spellings_of_a_message_render_as_the_plain_one(byte_tokenizer, message, rendered):
    prompt = byte_tokenizer.encode_chat([message], add_generation_prompt=False)
    assert prompt.text == f"<start>{rendered}<end>\n"


def test_a_template_that_knows_the_developer_role_gets_it(byte_tokenizer):
    tokenizer = with_template(byte_tokenizer, "{{ messages[0].role == 'developer' }}")
    assert tokenizer.encode_chat([{"role": "developer", "content": "a"}]).text == "True"


def test_templates_get_tool_arguments_as_data_and_no_empty_calls(byte_tokenizer):
    template = (
        "{{ messages[0].tool_calls[0].function.arguments.x }}{{ 'tool_calls' in messages[1] }}"
    )
    call = {"function": {"name": "f", "arguments": '{"x": 5}'}}
    messages = [{"role": "assistant", "tool_calls": calls} for calls in ([call], [])]
    assert with_template(byte_tokenizer, template).encode_chat(messages).text == "5False"


def test_variables_reach_the_template_but_cannot_replace_it(byte_tokenizer):
    tokenizer = with_template(byte_tokenizer, "{{ mood }}")
    assert tokenizer.encode_chat(HELLO, template_variables={"mood": "calm"}).text == "calm"
    with pytest.raises(InvalidRequestError, match="chat_template_kwargs: 'chat_template'"):
        tokenizer.encode_chat(HELLO, template_variables={"chat_template": "{{ 1 }}"})


@pytest.mark.parametrize(
    ("template", "cause"),
    [("{{ raise_exception('roles must alternate') }}", "alternate"), ("{{ [].pop() }}", "unsafe")],
)
def test_a_template_that_fails_or_leaves_the_sandbox_refuses(byte_tokenizer, template, cause):
    with pytest.raises(InvalidRequestError, match=f"messages: .*{cause}"):
        with_template(byte_tokenizer, template).encode_chat(HELLO)


def test_a_template_can_come_from_a_file(tiny_llama, tmp_path):
    options, path = EngineOptions(model=str(tiny_llama)), tmp_path / "template.jinja"
    with pytest.raises(ConfigError, match="--chat-template"):
        load_tokenizer(options, str(path))
    path.write_text("[{{ messages[0].content }}]", encoding="utf-8-sig")
    assert load_tokenizer(options, str(path)).encode_chat(HELLO).text == "[Hello]"


def test_what_a_folder_lacks_is_explained(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    options = EngineOptions(model=str(folder))
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(InvalidRequestError, match="no chat template"):
        load_tokenizer(options).encode_chat(HELLO)
    (folder / "tokenizer.json").write_text("{}")
    with pytest.raises(ModelError, match="tokenizer cannot be read"):
        load_tokenizer(options)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InvalidRequestError, match="no tokenizer"):
        load_tokenizer(options).encode("a")


def test_every_token_has_a_label_of_its_own(byte_tokenizer):
    labels = [byte_tokenizer.token_label(token_id) for token_id in range(262)]
    assert len(set(labels)) == len(labels)
    assert {"<end>", "a", " ", "bytes:\\xf0", "token_id:261"} <= set(labels)


def test_a_long_run_of_tokens_decodes_as_its_pieces_do(byte_tokenizer):
    token_ids = byte_tokenizer.encode("<start>Zürich, 😀 .<end>").token_ids
    assert byte_tokenizer.decode(token_ids * 5000) == byte_tokenizer.decode(token_ids) * 5000


def test_a_long_text_gets_the_ids_that_transformers_gives(byte_tokenizer):
    source, text = byte_tokenizer.source, "Zürich <end>" + "a" * 2**18
    assert byte_tokenizer.encode(text).token_ids == source.encode(text, verbose=False)
    messages = [{"role": "user", "content": text}]
    expected = source.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert byte_tokenizer.encode_chat(messages).token_ids == expected

import pytest
import transformers

from tests.support.chat_templates import QWEN
from tests.support.scripted_chat import ScriptedModel, add_markers
from tests.support.scripted_server import scripted_server


@pytest.fixture(scope="package")
def model(tiny_llama):
    source = add_markers(transformers.AutoTokenizer.from_pretrained(tiny_llama))
    template = QWEN.replace(
        "<start>assistant\n{% if enable_thinking is false %}",
        "{% if add_generation_prompt %}<start>assistant\n{% endif %}"
        "{% if reasoning_effort %}[{{ reasoning_effort }}]{% endif %}"
        "{% if enable_thinking is true %}<think>\n{% elif enable_thinking is false %}",
    )
    return ScriptedModel(source, template, context=2048)


@pytest.fixture(scope="package")
def shared_scripted(model):
    with scripted_server(model) as server:
        yield server


@pytest.fixture
def scripted(shared_scripted):
    shared_scripted.engine.script, shared_scripted.engine.num_cached_tokens = "Hi", 0
    return shared_scripted

import pytest
import transformers

from tests.support.chat_templates import QWEN
from tests.support.scripted_chat import ScriptedModel, add_markers
from tests.support.scripted_server import scripted_server


@pytest.fixture(scope="package")
def model(tiny_llama):
    """A model whose template shows reasoning, the effort and the ids of calls."""
    source = add_markers(transformers.AutoTokenizer.from_pretrained(tiny_llama))
    template = (
        QWEN.replace("call.function | tojson }}", "call.function | tojson }}#{{ call.id }}")
        .replace("m.content.lstrip() }}", "m.content }}{{ m.tool_call_id }}")
        .replace("<start>assistant\n", "{{ reasoning_effort }}<start>assistant\n")
    )
    return ScriptedModel(source, template)


@pytest.fixture(scope="package")
def shared_scripted(model):
    with scripted_server(model, sse_keep_alive_interval=0.05) as server:
        yield server


@pytest.fixture
def scripted(shared_scripted):
    shared_scripted.engine.script = "Hi"
    return shared_scripted

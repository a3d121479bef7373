"""SmolLM2-135M-Instruct, served with no flags."""

import json

import openai
import pytest
import transformers

from tests.support.checkpoints import SMOLLM2
from tests.support.engines import Reference
from tests.support.scripted_chat import named
from tests.support.servers import run_server

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")]

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
CITY = {
    "type": "object",
    "properties": {"capital": {"type": "string", "maxLength": 20}},
    "required": ["capital"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def real():
    with run_server(SMOLLM2) as server:
        yield server


def answer(server, messages=QUESTION, **fields):
    fields = {"model": SMOLLM2, "temperature": 0, "max_tokens": 48} | fields
    return server.client.chat.completions.create(messages=messages, **fields)


def test_it_answers(real):
    (choice,) = answer(real, stop=".").choices
    assert choice.message.content == "The capital of France is Paris"
    assert choice.finish_reason == "stop"


def test_a_special_token_is_a_stop_string(real):
    (choice,) = answer(real, stop=["<|im_start|>"], logit_bias={1: 100}).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")
    assert choice.stop_reason == "<|im_start|>"


def test_text_with_no_tokens_is_refused(real):
    with pytest.raises(openai.BadRequestError, match="no tokens"):
        real.client.completions.create(model=SMOLLM2, prompt="\x04")


def test_its_template_gets_a_developer_as_the_system(real):
    system, developer = (
        real.http.post("/tokenize", json={"messages": [{"role": role, "content": "Hi"}]}).json()
        for role in ("system", "developer")
    )
    assert system == developer


def test_it_answers_in_a_schema_and_in_a_call(real):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    (choice,) = answer(real, response_format=response_format).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == (
        {"capital": "Paris"},
        "stop",
    )
    tools = [{"type": "function", "function": {"name": "report", "parameters": CITY}}]
    (call,) = answer(real, tools=tools, tool_choice=named("report")).choices[0].message.tool_calls
    assert json.loads(call.function.arguments) == {"capital": "Paris"}


@pytest.mark.extended
def test_lm_evaluation_harness_reads_the_scores_of_transformers(real):
    """Sends the harness's `local-completions` request, and reads the reply as the harness does."""
    encode, reference = (
        transformers.AutoTokenizer.from_pretrained(SMOLLM2).encode,
        Reference(SMOLLM2),
    )
    context = encode("Question: What is the capital of France?\nAnswer: The capital of France is")
    prompts = [context + encode(ending) for ending in (" Paris", " a small town", " 東京")]
    body = {"model": SMOLLM2, "prompt": prompts, "temperature": 0, "max_tokens": 1}
    reply = real.http.post(
        "/v1/completions", json=body | {"logprobs": 1, "seed": 1234, "echo": True}
    )
    is_greedy = []
    for choice, prompt in zip(reply.json()["choices"], prompts, strict=True):
        scores = choice["logprobs"]["token_logprobs"][len(context) : -1]
        tops = choice["logprobs"]["top_logprobs"][len(context) : -1]
        rows = reference.logprobs(prompt)[len(context) - 1 : -1]
        expected = [float(row[i]) for row, i in zip(rows, prompt[len(context) :], strict=True)]
        assert scores == pytest.approx(expected, abs=0.02)  # the KV is float16
        is_greedy.append(all(s == max(top.values()) for s, top in zip(scores, tops, strict=True)))
    assert is_greedy == [True, False, False]

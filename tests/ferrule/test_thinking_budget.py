"""The thinking budget in `LLM`, on real backends."""

import json

import pytest

from ferrule import LLM, SamplingParams
from ferrule.frontend.tool_formats import GEMMA4, HARMONY
from ferrule.sampling_params import StructuredOutputsParams
from tests.models.devices import options_for
from tests.support import tool_formats as formats
from tests.support.checkpoints import save_tiny_model
from tests.support.scripted_chat import ID_OF, TOOLS, save_chat_model

HELLO = [{"role": "user", "content": "Hello"}]
START, END = ID_OF["<think>"], ID_OF["</think>"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("thinker"))


@pytest.fixture(scope="module", params=[("cpu", False), ("portable", True)], ids=str)
def llm(folder, request):
    device, overlaps = request.param
    options = {"num_kv_blocks": 6, "block_size": 16, "max_model_len": 96, "dtype": "float32"}
    with LLM(folder, device=device, async_scheduling=overlaps, **options) as llm:
        yield llm


def endless(llm, bias=(), **settings):
    """Makes settings under which the model writes ASCII, and never ends its reasoning itself."""
    tokenizer = llm.get_tokenizer()
    others = (i for i in range(len(tokenizer)) if not "a" <= tokenizer.decode(i) <= "z")
    bias = dict.fromkeys(others, -100) | dict(bias)
    return SamplingParams(**{"max_tokens": 24, "logit_bias": bias, "temperature": 0} | settings)


def thought(llm, params, **keywords):
    return llm.chat(HELLO, params, use_tqdm=False, reasoning_effort="high", **keywords)[0]


@pytest.mark.parametrize("budget", [0, 1, 7])
def test_the_model_answers_as_if_it_had_ended_its_reasoning_there(llm, budget):
    free, cut = (thought(llm, endless(llm, thinking_token_budget=n)) for n in (-1, budget))
    reasoning = [*free.outputs[0].token_ids[:budget], *llm.get_tokenizer().encode("\n</think>")]
    prompt = {"prompt_token_ids": cut.prompt_token_ids + reasoning}
    (answer,) = llm.generate(prompt, endless(llm, max_tokens=22 - budget), use_tqdm=False)
    assert list(cut.outputs[0].token_ids) == [*reasoning, *answer.outputs[0].token_ids]
    assert cut.outputs[0].text == answer.outputs[0].text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "ranks"),
    [("jax", 1), ("cpu", 2), pytest.param("cuda-emulated", 1, marks=pytest.mark.extended)],
)
def test_other_backends_and_several_ranks_force_the_ending(folder, device, ranks):
    options = options_for(device, tokens=16) | {"tensor_parallel_size": ranks}
    with LLM(folder, max_model_len=64, **options) as llm:
        params = endless(llm, thinking_token_budget=2, max_tokens=6, n=2, temperature=1, seed=1)
        for output in thought(llm, params).outputs:
            assert list(output.token_ids).index(END) == 3
            assert END not in output.token_ids[4:]  # the mask has been lifted


def test_each_sample_keeps_its_count_through_preemption(llm):
    before = llm.engine.stats().preemptions
    params = endless(llm, thinking_token_budget=30, max_tokens=50, n=3, temperature=1, seed=1)
    assert [list(each.token_ids).index(END) for each in thought(llm, params).outputs] == [31] * 3
    assert llm.engine.stats().preemptions > before


def test_the_reasoning_ends_after_a_whole_character(llm):
    lead = llm.get_tokenizer().encode("😀", add_special_tokens=False)[0]
    (output,) = thought(llm, endless(llm, {lead: 100}, thinking_token_budget=1)).outputs
    assert list(output.token_ids).index(END) == 5
    assert ord(output.reasoning) > 0xFFFF


def test_a_raw_prompt_may_have_opened_the_reasoning(llm):
    prompts = ["<think>Hm", "<think></think>", {"prompt_token_ids": [START]}]
    outputs = llm.generate(prompts, endless(llm, thinking_token_budget=3), use_tqdm=False)
    assert [output.outputs[0].token_ids[4] == END for output in outputs] == [True, False, True]


@pytest.mark.slow
def test_a_grammar_takes_over_after_the_budget(folder):
    with LLM(folder, device="portable", async_scheduling=True) as llm:
        choice = StructuredOutputsParams(choice=["yes"])
        params = endless(llm, thinking_token_budget=5, structured_outputs=choice)
        (output,) = thought(llm, params).outputs
        assert (len(output.reasoning), output.text, output.finish_reason) == (5, "yes", "stop")
        params = endless(llm, thinking_token_budget=5, max_tokens=200)
        forced = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
        (output,) = thought(llm, params, **forced).outputs
        (call,) = output.tool_calls
        assert (len(output.reasoning), call.name, json.loads(call.arguments)) == (5, "time", {})


@pytest.mark.slow
@pytest.mark.parametrize("tool_format", [HARMONY, GEMMA4], ids=lambda each: each.name)
def test_a_grammar_takes_the_ending_of_a_channel(tmp_path, tool_format):
    source = formats.model_for(tool_format).tokenizer.source
    source.chat_template = formats.TEMPLATES[tool_format] + tool_format.think_tags[0]
    source.save_pretrained(save_tiny_model(tmp_path, vocab_size=len(source)))
    forced = {"tools": TOOLS[1:], "tool_choice": "required", "parallel_tool_calls": False}
    with LLM(tmp_path, device="portable", async_scheduling=True) as llm:
        params = endless(llm, thinking_token_budget=5, max_tokens=200)
        (output,) = thought(llm, params, **forced).outputs
        assert (len(output.reasoning), [call.name for call in output.tool_calls]) == (5, ["time"])
        params.structured_outputs = StructuredOutputsParams(choice=["yes"])
        (output,) = thought(llm, params).outputs
        assert (len(output.reasoning), output.text) == (5, "yes")

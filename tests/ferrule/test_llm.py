"""Tests generation and chat through `LLM`."""

import json
import re
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from ferrule import LLM, FerruleError, SamplingParams, StructuredOutputsParams
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError, InvalidRequestError
from ferrule.core.gc_control import gc_paused
from ferrule.frontend.checkpoint.generation_config import load_sampling_defaults
from ferrule.frontend.delta import Delta
from ferrule.frontend.options import TextOptions
from tests.support.engines import Reference, greedy
from tests.support.scripted_chat import TOOLS, named

OPTIONS = {"device": "portable", "max_num_seqs": 4}
HELLO = [{"role": "user", "content": "Hello"}]


both_schedules = pytest.mark.parametrize("llm", ["serial", "overlap"], indirect=True)


@pytest.fixture(scope="module")
def llms(tiny_llama):
    with (
        LLM(tiny_llama, async_scheduling=False, **OPTIONS) as serial,
        LLM(tiny_llama, async_scheduling=True, **OPTIONS) as overlap,
    ):
        yield {"serial": serial, "overlap": overlap}


@pytest.fixture
def llm(llms, request):
    """A shared `LLM`, which the test must leave idle."""
    llm = llms[getattr(request, "param", "overlap")]
    yield llm
    assert not llm.engine.has_work
    assert llm.engine.stats().num_blocks_held == 0


def token_ids(outputs):
    return [sample.token_ids for output in outputs for sample in output.outputs]


def test_every_form_of_prompt_gives_an_output_in_order(llm):
    ids = llm.get_tokenizer().encode("Hello")
    prompts = ["Hello", {"prompt": "Hello"}, {"prompt_token_ids": np.array(ids)}]
    outputs = llm.generate(prompts, [greedy(6), greedy(2), greedy(4)])
    assert [(output.prompt, output.prompt_token_ids) for output in outputs] == [
        ("Hello", ids),
        ("Hello", ids),
        (None, ids),
    ]
    longest, *others = token_ids(outputs)
    assert others == [longest[:2], longest[:4]]
    assert token_ids(llm.generate("Hello", greedy(6))) == [longest]
    assert llm.generate([]) == llm.chat([]) == []


@both_schedules
def test_logprobs_are_those_of_transformers(llm, tiny_llama):
    (output,) = llm.generate("Hello", greedy(4, logprobs=2, prompt_logprobs=2))
    (sample,) = output.outputs
    tokens = output.prompt_token_ids + sample.token_ids
    first, *entries = output.prompt_logprobs + sample.logprobs
    assert first is None
    expected = Reference(tiny_llama).logprobs(tokens[:-1])
    for row, token_id, entry in zip(expected, tokens[1:], entries, strict=True):
        assert entry.keys() == {token_id, *row.topk(2).indices.tolist()}
        for candidate, found in entry.items():
            assert found.logprob == pytest.approx(float(row[candidate]), abs=1e-3)
            assert found.rank == (row >= row[candidate]).sum()
    assert entries[0][tokens[1]].decoded_token == "e"
    assert sample.cumulative_logprob == pytest.approx(float(expected[4:].amax(1).sum()), abs=1e-3)


def test_seeded_samples_differ_from_each_other_and_repeat(llm):
    params = SamplingParams(n=6, seed=3, max_tokens=6, ignore_eos=True)
    (output,) = llm.generate("Hello", params)
    assert [sample.index for sample in output.outputs] == list(range(6))
    assert len({tuple(sample.token_ids) for sample in output.outputs}) == 6
    assert llm.generate("Hello", params)[0].outputs == output.outputs


def test_chat_takes_one_conversation_or_many(llm):
    (one,) = llm.chat(HELLO, greedy(4))
    assert one.prompt == "<start>user\nHello<end>\n<start>assistant\n"
    assert token_ids(llm.chat([HELLO, HELLO], greedy(4))) == token_ids([one, one])
    assert token_ids(llm.generate(one.prompt, greedy(4))) == token_ids([one])


@both_schedules
def test_a_stop_string_ends_the_work_of_the_engine(llm, monkeypatch):
    steps, step = [], llm.engine.step
    monkeypatch.setattr(llm.engine, "step", lambda: steps.append(1) or step())
    (output,) = llm.generate("Hello", greedy(400, logit_bias={3: 100}, stop="!!!"))
    (sample,) = output.outputs
    assert (sample.text, sample.token_ids, sample.stop_reason) == ("", [3, 3, 3], "!!!")
    assert len(steps) <= 5


@pytest.mark.parametrize(
    "refused", ["", "a" * 512, {"prompt_token_ids": [259]}, {"prompt_token_ids": [1.5]}, b"a"]
)
def test_one_refused_prompt_runs_none(llm, refused):
    queries = llm.engine.stats().prefix_cache_queries
    with pytest.raises(InvalidRequestError, match=r"prompt.*\(in prompts\[1\]\)$"):
        llm.generate(["Hello", refused])
    assert llm.engine.stats().prefix_cache_queries == queries


@pytest.mark.parametrize("params", [[SamplingParams()], {"temperature": 0}])
def test_params_must_be_one_for_all_or_one_each(llm, params):
    with pytest.raises(InvalidRequestError, match="sampling_params: "):
        llm.generate(["a", "b"], params)


@both_schedules
@pytest.mark.parametrize("during_a_step", [False, True])
def test_the_llm_works_again_after_ctrl_c(llm, monkeypatch, during_a_step):
    expected = token_ids(llm.generate("Hello", greedy(8)))
    owner, name = (llm.engine.executor, "submit") if during_a_step else (Delta, "extend")
    original, calls = getattr(owner, name), iter(range(3, -1, -1))

    def interrupted(*arguments):
        if next(calls) == 0:
            raise KeyboardInterrupt
        return original(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, interrupted)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["Hello"] * 6, greedy(400))
    stats = llm.engine.stats()
    assert stats.num_running == stats.num_waiting == 0
    assert token_ids(llm.generate("Hello", greedy(8))) == expected


@both_schedules
def test_a_second_ctrl_c_during_the_cleanup_leaves_no_work_for_the_next_call(llm, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Delta, "extend", interrupt)
        patch.setattr(llm.engine, "abort", interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(["Hello"] * 6, greedy(400))
    steps, step = [], llm.engine.step
    monkeypatch.setattr(llm.engine, "step", lambda: steps.append(1) or step())
    assert len(token_ids(llm.generate("Hello", greedy(2)))[0]) == 2
    assert len(steps) <= 5


def test_threads_take_turns(llm):
    def repeat(token_id):
        params = greedy(20, logit_bias={token_id: 100})
        return token_ids(llm.generate("Hello", params, use_tqdm=False))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(repeat, range(4))) == [[[i] * 20] for i in range(4)]


def test_the_progress_bar_goes_to_standard_error_unless_turned_off(llm, capsys):
    llm.generate(["a", "b"], SamplingParams(n=2, max_tokens=2))
    printed = capsys.readouterr()
    assert (printed.out, "4/4" in printed.err) == ("", True)
    llm.generate("a", use_tqdm=False)
    assert capsys.readouterr() == ("", "")


def test_either_listed_end_token_stops_unless_ignored(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, 4]}))
    params = [
        SamplingParams(logit_bias={token_id: 100}, max_tokens=2, ignore_eos=ignore)
        for ignore in (False, True)
        for token_id in (3, 4)
    ]
    with LLM(folder, **OPTIONS) as llm:
        samples = [output.outputs[0] for output in llm.generate(["a"] * 4, params)]
    assert [(sample.text, sample.finish_reason, sample.stop_reason) for sample in samples] == [
        ("", "stop", None),
        ("", "stop", None),
        ("!!", "length", None),
        ('""', "length", None),
    ]


def test_token_ids_work_with_only_a_config_until_it_is_closed(tiny_llama, tmp_path):
    shutil.copy(tiny_llama / "config.json", tmp_path)
    prompt = {"prompt_token_ids": [1, 2]}
    with LLM(tmp_path, load_format="dummy", num_gpu_blocks_override=9, **OPTIONS) as llm:
        assert llm.engine.stats().num_blocks == 9
        (sample,) = llm.generate(prompt, greedy(3, logprobs=1))[0].outputs
        assert (len(sample.token_ids), len(sample.logprobs), sample.text) == (3, 3, "")
        with pytest.raises(InvalidRequestError, match="no tokenizer"):
            llm.generate("Hello")
        with pytest.raises(InvalidRequestError, match="no tokenizer"):
            llm.generate(prompt, SamplingParams(stop="."))
    with pytest.raises(FerruleError, match="closed"):
        llm.generate(prompt)


def test_the_checkpoints_defaults_apply_when_no_params_are_given(tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    stored = {"temperature": 0.6, "top_k": 1, "top_p": None, "max_new_tokens": 9, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(stored))
    with LLM(folder, override_generation_config={"max_new_tokens": 3}, **OPTIONS) as llm:
        expected = SamplingParams(temperature=0.6, top_k=1, max_tokens=3)
        assert llm.get_default_sampling_params() == expected
        assert token_ids(llm.generate("Hello")) == token_ids(llm.generate("Hello", greedy(3)))

    def defaults(model, **text):
        return load_sampling_defaults(EngineOptions(model=str(model)), TextOptions(**text))

    assert defaults(folder, generation_config="vllm") == {}
    assert defaults(tiny_llama, generation_config=str(folder))["top_k"] == 1
    for wrong, reason in [('{"top_p": 7}', "top_p"), ({"num_beams": 2}, "num_beams")]:
        with pytest.raises(ConfigError, match=reason):
            defaults(folder, override_generation_config=wrong)


def test_a_chat_makes_a_required_call(llm):
    params = SamplingParams(max_tokens=None, seed=0)
    template = "{{ tools }}{{ messages[0].content }}"  # Ferrule's own list would fill the context
    (output,) = llm.chat(
        HELLO, params, tools=TOOLS, tool_choice=named("time"), chat_template=template
    )
    (sample,) = output.outputs
    assert [(call.name, json.loads(call.arguments)) for call in sample.tool_calls] == [("time", {})]
    assert (sample.text, sample.finish_reason) == ("", "tool_calls")


@gc_paused()
def test_dropping_an_llm_frees_its_engine_and_ends_its_grammar_process(tiny_llama):
    others = set(psutil.Process().children())
    llm = LLM(tiny_llama, **OPTIONS)
    llm.generate("a", SamplingParams(structured_outputs={"regex": "b"}), use_tqdm=False)
    engine, (process,) = weakref.ref(llm.engine), set(psutil.Process().children()) - others
    del llm
    assert (engine(), process.is_running()) == (None, False)


@pytest.mark.parametrize(
    "device",
    [
        "cpu",
        "portable",
        pytest.param("cuda-emulated", marks=pytest.mark.extended),
        pytest.param("jax", marks=pytest.mark.extended),
    ],
)
def test_a_grammar_holds_on_every_backend(tiny_llama, device):
    form = StructuredOutputsParams(regex=r"\d{2}[a-c]")
    params = [SamplingParams(seed=0, structured_outputs=form), greedy(4)]
    with LLM(tiny_llama, device=device, max_num_seqs=2, max_num_batched_tokens=4) as llm:
        constrained, free = (output.outputs[0] for output in llm.generate(["a", "b"], params))
    assert re.fullmatch("[0-9]{2}[a-c]", constrained.text)
    assert (constrained.finish_reason, free.finish_reason) == ("stop", "length")
    assert not re.match("[0-9]{2}", free.text)

"""Tests that `LLM` names a bad input among many, and keeps the work of the others."""

import logging
from contextlib import nullcontext

import pytest
from safetensors.torch import load_file, save_file

from ferrule import LLM, FerruleError, SamplingParams
from ferrule.frontend.structured_output.compiler import GrammarCompiler
from tests.support.engines import greedy
from tests.support.pooling_checkpoints import module_files, save_pooling_model

OPTIONS = {"device": "portable", "max_num_seqs": 4}
NEVER = 'never: never "c"'
DEAD_END = SamplingParams(structured_outputs={"grammar": f'start: "a" "b" never\n{NEVER}'})


@pytest.fixture(scope="module")
def shared_llm(tiny_llama):
    with LLM(tiny_llama, **OPTIONS) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    yield shared_llm
    assert not shared_llm.engine.has_work
    assert shared_llm.engine.stats().num_blocks_held == 0


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """An embedding model with finite weights, on which a text with a "!" overflows."""
    folder = save_pooling_model(tmp_path_factory.mktemp("embedder"), files=module_files())
    weights = load_file(folder / "model.safetensors")
    (name,) = (name for name in weights if "word_embeddings" in name)
    weights[name][3, ::2], weights[name][3, 1::2] = 3e38, -3e38
    save_file(weights, folder / "model.safetensors")
    with LLM(folder, **OPTIONS) as llm:
        yield llm


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ferrule"), "propagate", True)
    return caplog


@pytest.fixture
def stop_after(monkeypatch):
    """Makes the progress bar raise an error once a number of sequences have finished."""

    def arm(number, error):
        finished = []

        def advance(num_finished, _):
            finished.append(num_finished)
            if sum(finished) == number:
                raise error

        monkeypatch.setattr("ferrule.llm.progress_bar", lambda *_, **__: nullcontext(advance))

    return arm


def test_each_refused_prompt_is_named_before_any_runs(llm):
    queries = llm.engine.stats().prefix_cache_queries
    prompts = ["a"] * 200
    prompts[137], prompts[150] = "a" * 600, ""
    with pytest.raises(ValueError, match=r"in prompts\[137\]; also refused: prompts\[150\]") as e:
        llm.generate(prompts)
    assert str(e.value).startswith("This model's maximum context length is 512 tokens.")
    with pytest.raises(ValueError, match=r"in messages\[1\]"):
        llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts[136:138]])
    assert llm.engine.stats().prefix_cache_queries == queries


@pytest.mark.parametrize("form", [{"regex": "("}, {"grammar": "root ::= ("}, {"json": "{"}])
def test_a_grammar_that_does_not_compile_is_named_before_any_runs(llm, form):
    queries = llm.engine.stats().prefix_cache_queries
    params = [greedy(1)] * 199 + [SamplingParams(structured_outputs=form)]
    with pytest.raises(ValueError, match=r"(?s)^structured_outputs: .*in prompts\[199\]"):
        llm.generate(["a"] * 200, params)
    assert llm.engine.stats().prefix_cache_queries == queries


def test_a_grammar_that_a_batch_shares_is_compiled_once(llm, monkeypatch):
    tries, original = [], GrammarCompiler.compile
    monkeypatch.setattr(GrammarCompiler, "compile", lambda *a: tries.append(1) or original(*a))
    with pytest.raises(ValueError, match=r"prompts\[10\] and 9 more"):
        llm.generate(["a"] * 20, SamplingParams(structured_outputs={"regex": "("}))
    outputs = llm.generate(["a"] * 6, SamplingParams(n=2, structured_outputs={"regex": "xyz"}))
    assert [sample.text for output in outputs for sample in output.outputs] == ["xyz"] * 12
    assert len(tries) == 2


def test_a_grammar_that_fails_midway_costs_only_its_own_output(llm, log):
    (expected,) = llm.generate("a", greedy(4))
    outputs = llm.generate(["a"] * 20, [greedy(4)] * 13 + [DEAD_END] + [greedy(4)] * 6)
    failed = outputs.pop(13)
    assert [(output.outputs, output.error) for output in outputs] == [(expected.outputs, None)] * 19
    assert (failed.outputs[0].finish_reason, failed.finished) == ("error", True)
    assert "cannot be followed" in str(failed.error)
    assert [record.levelname for record in log.records if "prompts[13]" in record.message] == [
        "ERROR"
    ]


def test_a_sample_that_fails_spares_its_siblings(llm):
    form = {"grammar": f'start: "a" "b" never | "d"\n{NEVER}'}
    params = SamplingParams(n=12, seed=0, temperature=100, structured_outputs=form)
    (output,) = llm.generate("a", params)
    endings = {(sample.finish_reason, sample.text[:1]) for sample in output.outputs}
    assert endings == {("stop", "d"), ("error", "a")}


def test_a_failure_is_raised_if_nothing_succeeded(llm, embedder):
    with pytest.raises(FerruleError, match="cannot be followed"):
        llm.generate("a", DEAD_END)
    with pytest.raises(FerruleError, match="finite"):
        embedder.embed("!")


def test_an_overflow_costs_only_its_own_embedding_or_score(embedder, log):
    first, failed, last = embedder.embed(["a", "b!", "a"])
    (expected,) = embedder.embed("a")
    for output in (first, last):
        assert output.outputs.embedding == pytest.approx(expected.outputs.embedding, abs=1e-4)
    with pytest.raises(FerruleError, match="finite"):
        _ = failed.outputs.embedding
    assert "prompts[1]" in log.text
    scores = embedder.score(["a", "!", "a"], ["a", "a", "!"])
    assert [output.error is None for output in scores] == [True, False, False]
    assert scores[0].outputs.score == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_batch_hands_over_what_had_finished(llm, stop_after, kind):
    (expected,) = llm.generate("a", greedy(3))
    stop_after(2, kind())
    with pytest.raises(kind) as caught:
        llm.generate(["a"] * 6, [greedy(400), greedy(3), greedy(3)] + [greedy(400)] * 3)
    outputs = caught.value.outputs
    assert [output.finished for output in outputs] == [False, True, True, False, False, False]
    assert outputs[1].outputs == outputs[2].outputs == expected.outputs
    assert "2 of 6" in caught.value.__notes__[0]


def test_an_interrupted_embedding_hands_over_what_had_finished(embedder, stop_after):
    stop_after(2, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt) as caught:
        embedder.embed(["a"] * 9)
    outputs = caught.value.outputs
    assert [output.finished for output in outputs] == [True] * 2 + [False] * 7
    assert len(outputs[1].outputs.embedding) == 64
    with pytest.raises(FerruleError, match="ended before"):
        _ = outputs[2].outputs.embedding

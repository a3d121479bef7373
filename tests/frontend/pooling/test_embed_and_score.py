"""Tests `embed` and `score` on tiny checkpoints, against sentence-transformers."""

import asyncio
import json
from itertools import product

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from ferrule import LLM, AsyncLLM, PoolingParams, SamplingParams
from ferrule.core.errors import ConfigError, ContextLengthError, InvalidRequestError, ModelError
from tests.support.checkpoints import save_tiny_model
from tests.support.cli import run_cli
from tests.support.pooling_checkpoints import module_files, save_pooling_model

TEXTS = ["Hello", "  Padded \n", "", "ΟΔΟΣ <end> İ", "A text that is far too long to be read whole"]
PROMPTED = {"prompts": {"query": "Q: "}, "default_prompt_name": "query"}
CUT = PoolingParams(truncate_prompt_tokens=-1)
RERANKER = {"head": "ForSequenceClassification"}


def vectors(outputs):
    return np.array([output.outputs.embedding for output in outputs])


def tokens_of(reference, text):
    prompt = reference.prompts.get(reference.default_prompt_name)
    return reference.preprocess([text], prompt=prompt)["input_ids"][0].tolist()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    with LLM(save_pooling_model(tmp_path_factory.mktemp("embedder"), files=module_files())) as llm:
        yield llm


EMBEDDERS = {
    "plain": {"files": module_files()},
    "cut from the left": {"files": module_files(), "truncation_side": "left"},
    "lowercase, prompt and truncate_dim": {
        "files": module_files()
        | {
            "sentence_bert_config.json": {"do_lower_case": True, "max_seq_length": 22},
            "config_sentence_transformers.json": PROMPTED | {"truncate_dim": 9},
        }
    },
    "tokenizer_args": {
        "files": module_files()
        | {
            "sentence_bert_config.json": {
                "max_seq_length": 40,
                "do_lower_case": True,
                "tokenizer_args": {
                    "model_max_length": 30,
                    "truncation_side": "left",
                    "split_special_tokens": True,
                    "add_eos_token": True,
                    "eos_token": "<end>",
                    "trust_remote_code": True,
                },
                "model_args": {"attn_implementation": "eager"},
            }
        }
    },
    "truncate_dim after Normalize": {
        "files": module_files(normalize=True)
        | {"config_sentence_transformers.json": {"truncate_dim": 9}}
    },
    "settings with no modules": {
        "files": {
            "sentence_bert_config.json": {"do_lower_case": True},
            "config_sentence_transformers.json": PROMPTED,
        }
    },
    "an early file name": {
        "files": module_files() | {"sentence_roberta_config.json": {"max_seq_length": 22}}
    },
    "a decoder with no modules": {"family": "mistral", "template": "last"},
    "decoder": {"family": "qwen3", "template": "last", "files": module_files("lasttoken")},
}


@pytest.mark.parametrize("name", EMBEDDERS)
def test_text_is_prepared_as_sentence_transformers_prepares_it(tmp_path, name):
    model = save_pooling_model(tmp_path, **EMBEDDERS[name])
    reference = SentenceTransformer(str(model), device="cpu")
    with LLM(model, device="portable") as llm:
        outputs = llm.embed(TEXTS, pooling_params=CUT, use_tqdm=False)
        assert llm.get_tokenizer().tokenize("A") == ["A"]
    assert [each.prompt_token_ids for each in outputs] == [tokens_of(reference, t) for t in TEXTS]
    assert [each.truncated for each in outputs] == [False] * 4 + [True]
    np.testing.assert_allclose(vectors(outputs), reference.encode(TEXTS), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "template", "side"), [("bert", "bert", "right"), ("xlm-roberta", "roberta", "left")]
)
def test_pairs_are_cut_and_typed_as_cross_encoder_does(tmp_path, family, template, side):
    model = save_pooling_model(tmp_path, family, template, truncation_side=side, **RERANKER)
    reference, text = CrossEncoder(str(model), device="cpu"), "abcdefghijklmnopqrstuvwxyz012345"
    lengths = product([0, 1, 10, 11, 12, 20, 21, 23, 30, 32], repeat=2)
    pairs = [(text[:first], text[:second].upper()) for first, second in lengths]
    with LLM(model, device="portable") as llm:
        outputs = llm.score(*zip(*pairs, strict=True), pooling_params=CUT, use_tqdm=False)
        with pytest.raises(InvalidRequestError, match=r"cannot embed; it can score and classify$"):
            llm.embed("a")
    assert [each.prompt_token_ids for each in outputs] == [tokens_of(reference, p) for p in pairs]
    scores = [each.outputs.score for each in outputs]
    np.testing.assert_allclose(scores, reference.predict(pairs), atol=1e-5)


def test_token_ids_are_taken_as_given_and_cut_inside_their_special_tokens(embedder):
    body = list(range(10, 50))
    prompts = [{"prompt_token_ids": ids} for ids in ([7, 8], body, [1, *body, 2])]
    outputs = embedder.embed(prompts, pooling_params=CUT, use_tqdm=False)
    assert [each.prompt_token_ids for each in outputs] == [[7, 8], body[:24], [1, *body[:22], 2]]


def test_an_embedder_scores_by_cosine(embedder, capsys):
    query, *documents = vectors(embedder.embed(np.array(TEXTS), pooling_params=CUT))
    assert "5/5" in capsys.readouterr().err
    expected = documents @ query / np.linalg.norm(documents, axis=1) / np.linalg.norm(query)
    for queries in (TEXTS[0], [TEXTS[0]] * 4):
        outputs = embedder.score(queries, TEXTS[1:], pooling_params=CUT)
        scores = [each.outputs.score for each in outputs]
        np.testing.assert_allclose(scores, expected, atol=1e-6)
    assert embedder.embed([]) == embedder.score("a", []) == []


@pytest.mark.parametrize("name", ["dot", "euclidean", "manhattan"])
def test_an_embedder_scores_by_its_stored_similarity(tmp_path, name):
    stored = {"config_sentence_transformers.json": {"similarity_fn_name": name}}
    model = save_pooling_model(tmp_path, files=module_files() | stored)
    reference = SentenceTransformer(str(model), device="cpu")
    (expected,) = reference.similarity(reference.encode(TEXTS[:1]), reference.encode(TEXTS[1:4]))
    with LLM(model, device="portable") as llm:
        scores = [each.outputs.score for each in llm.score(TEXTS[0], TEXTS[1:4])]
    np.testing.assert_allclose(scores, expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda llm: llm.embed(["a" * 22, "a" * 23]), "input[1]"),
        (lambda llm: llm.embed([{"prompt_token_ids": [5] * n} for n in (24, 25)]), "input[1]"),
        (lambda llm: llm.score("a" * 23, "b"), "queries[0]"),
        (lambda llm: llm.score("a", ["b", "b", "b" * 23]), "documents[2]"),
    ],
)
def test_an_input_past_the_limit_is_refused_by_its_index(embedder, call, name):
    with pytest.raises(ContextLengthError, match="maximum context length is 24 tokens") as caught:
        call(embedder)
    assert f"{name} is longer" in str(caught.value)
    assert "truncate_prompt_tokens" in str(caught.value)


def test_a_pair_past_the_limit_is_refused_unless_the_option_cuts_it(tmp_path):
    model = save_pooling_model(tmp_path, **RERANKER)
    with LLM(model, device="portable") as llm:
        with pytest.raises(ContextLengthError, match=r"its query, documents\[1\] is longer"):
            llm.score("q" * 10, ["d" * 11, "d" * 12])
        with pytest.raises(ContextLengthError, match=r"queries\[0\] is longer"):
            llm.score("q" * 22, "d")
    with LLM(model, device="portable", truncate_long_inputs=True) as llm:
        outputs = llm.score("q" * 10, ["d" * 11, "d" * 12])
    assert [each.truncated for each in outputs] == [False, True]


@pytest.mark.parametrize("head", ["", "ForSequenceClassification"])
def test_a_long_query_is_not_copied_for_thousands_of_documents(tmp_path, head):
    model = save_tiny_model(tmp_path, "bert", head=head, num_labels=1, max_position_embeddings=2048)
    (model / "chat_template.jinja").unlink()
    with LLM(model, device="cpu") as llm:
        with pytest.raises(InvalidRequestError, match="over the limit of 2097152"):
            llm.score("q" * 1500, ["a"] * 2048)
        assert len(llm.score("q" * 1500, ["a"])) == 1


def test_a_model_that_does_not_normalise_is_only_cut(embedder):
    (whole,) = vectors(embedder.embed("Hello"))
    (short,) = embedder.embed("Hello", pooling_params=PoolingParams(dimensions=5))
    assert (short.outputs.embedding, short.outputs.hidden_size) == (list(whole[:5]), 5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate("a"), "cannot generate; it can embed and score"),
        (lambda llm: llm.generate("a", SamplingParams(max_tokens=0)), "cannot generate"),
        (lambda llm: llm.chat([{"role": "user", "content": "a"}]), "cannot generate"),
        (lambda llm: llm.embed(["a", {"prompt_token_ids": [259]}]), r"input\[1\]: 259 is not"),
        (lambda llm: llm.embed("\ud800"), "input: the text holds a lone surrogate"),
        (lambda llm: llm.embed("a", pooling_params={}), "pooling_params: give one"),
        (lambda llm: llm.score(["a", "b"], ["c"] * 3), "queries: give one text, or one for each"),
        (lambda llm: llm.score("a", [1]), "documents: give a string or a list"),
    ],
)
def test_a_refusal_says_why(embedder, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(embedder)
    assert not embedder.engine.has_work


def test_a_model_that_generates_does_not_pool(tiny_llama):
    with LLM(tiny_llama, device="portable") as llm:
        with pytest.raises(InvalidRequestError, match="cannot embed; it can generate"):
            llm.embed("a")
        with pytest.raises(InvalidRequestError, match="cannot score; it can generate"):
            llm.score("a", "b")


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"modality_config": {"message": {}}}, "modality_config"),
        ({"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "modality_config"),
        ({"processing_kwargs": {"text": {"a": 1}}}, "processing_kwargs"),
        ({"transformer_task": "fill-mask"}, "transformer_task"),
        ({"tokenizer_name_or_path": "org/other"}, "tokenizer_name_or_path"),
        ({"tokenizer_args": {"tokenizer_file": "other.json"}}, "tokenizer_file"),
        ({"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers"),
        ({"model_kwargs": {"variant": "old"}}, "model_args.variant"),
    ],
)
def test_text_settings_that_are_not_implemented_are_refused_by_name(tmp_path, settings, name):
    files = module_files() | {"sentence_bert_config.json": settings}
    with pytest.raises(ModelError, match=name):
        LLM(save_pooling_model(tmp_path, files=files))


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "plain Normalize"),
    ],
)
def test_other_kinds_of_model_are_refused_by_name(tmp_path, name, settings, message):
    with pytest.raises(ModelError, match=message):
        LLM(save_pooling_model(tmp_path, files=module_files(normalize=True) | {name: settings}))


def test_settings_for_queries_or_documents_alone_are_named(tmp_path, caplog):
    files = module_files() | {
        "sentence_bert_config.json": {"query_length": 8},
        "config_sentence_transformers.json": {"prompts": {"query": "Q: ", "document": ""}},
    }
    LLM(save_pooling_model(tmp_path, files=files), device="portable").close()
    assert "query_length, prompts.query\n" in caplog.text


def test_a_chat_template_that_sentence_transformers_would_apply_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"no modules\.json.*chat template"):
        LLM(save_pooling_model(tmp_path, chat_template="{{ messages }}"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("chat", "cannot generate; it can score"),
        ("bench", "no workload for a reranker"),
        ("bench compare", "cannot generate"),
    ],
)
def test_commands_say_what_the_model_cannot_do(tmp_path, command, message):
    words = [*command.split(), str(save_pooling_model(tmp_path, **RERANKER))]
    with pytest.raises(ConfigError, match=message):
        run_cli(*words)


@pytest.mark.slow
def test_async_llm_shares_a_small_queue_between_large_requests(embedder):
    texts = [f"text {number}" for number in range(60)]

    async def main():
        async with AsyncLLM(embedder.engine.config.model, max_num_queued_reqs=16) as llm:
            with pytest.raises(ContextLengthError, match=r"input\[60\] is longer"):
                await llm.embed([*texts, TEXTS[-1]])
            return await asyncio.gather(llm.embed(texts), llm.score("text", texts))

    embeddings, scores = asyncio.run(main())
    assert (vectors(embeddings) == vectors(embedder.embed(texts))).all()
    assert [each.outputs for each in scores] == [e.outputs for e in embedder.score("text", texts)]


@pytest.mark.slow
def test_the_benchmark_times_both_sides_on_the_same_work(embedder, tmp_path, monkeypatch):
    model, path = embedder.engine.config.model, tmp_path / "report.json"
    monkeypatch.setattr("ferrule.bench.embedding.NUM_TEXTS", 8)
    flags = "--device=cpu", "--backend-option=threads=1", "--repeats=2", "--json", path
    printed = run_cli("bench", model, *flags).output
    report = json.loads(path.read_text())
    assert (report["version"], report["texts"], report["threads"]) == (1, 8, 1)
    ours, theirs = (report["runs"][name] for name in ("ferrule", "sentence-transformers"))
    assert len(ours) == len(theirs) == 2
    assert report["ratio"] == pytest.approx(sum(ours) / sum(theirs))
    assert report["least_cosine"] > 0.9999
    assert f"{report['ratio']:.2f}x" in printed

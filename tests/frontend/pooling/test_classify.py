"""Tests `classify` on tiny checkpoints, against transformers' text-classification pipeline."""

import asyncio
import json

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder

from ferrule import LLM, AsyncLLM, ClassificationRequestOutput, PoolingParams
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError, ContextLengthError, InvalidRequestError, ModelError
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.frontend.pooling.activations import ACTIVATIONS
from tests.support.checkpoints import save_tiny_model
from tests.support.cli import run_cli
from tests.support.gguf_files import convert, write_gguf
from tests.support.pooling_checkpoints import module_files, save_pooling_model

TEXTS = ["Hello", "  Padded \n", "ΟΔΟΣ <end>", "A text that is far too long to be read whole"]
HEAD = "ForSequenceClassification"
LABELS = {"num_labels": 3, "id2label": {0: "low", 1: "middle", 2: "high"}}
LOGITS = PoolingParams(use_activation=False)


def save_classifier(folder, family="bert", template="bert", config=LABELS, **settings):
    return save_pooling_model(folder, family, template, head=HEAD, config=config, **settings)


def assert_matches_pipeline(llm, texts):
    pipeline = transformers.pipeline("text-classification", llm.engine.config.model, device="cpu")
    names = [label for _, label in sorted(pipeline.model.config.id2label.items())]
    for params, function in ((None, None), (LOGITS, "none")):
        outputs = llm.classify(texts, pooling_params=params, truncate_prompt_tokens=-1)
        rankings = pipeline(texts, top_k=None, truncation=True, function_to_apply=function)
        for output, ranking in zip(outputs, rankings, strict=True):
            expected = {entry["label"]: entry["score"] for entry in ranking}
            probs = dict(zip(names, output.outputs.probs, strict=True))
            assert probs == pytest.approx(expected, abs=1e-4)
            assert output.outputs.label == ranking[0]["label"]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    with LLM(save_classifier(tmp_path_factory.mktemp("classifier")), task="classify") as llm:
        yield llm


CLASSIFIERS = {
    "softmax": {"family": "roberta", "template": "roberta"},
    "several labels at once": {"config": LABELS | {"problem_type": "multi_label_classification"}},
    "regression": {"config": LABELS | {"problem_type": "regression"}},
    "regression of one value": {"config": {"problem_type": "regression"}},
    "a reranker with settings of its own": {
        "config": {"sentence_transformers": {"activation_fn": "torch.nn.Identity"}},
        "files": {
            "modules.json": module_files()["modules.json"][:1],
            "config_sentence_transformers.json": {
                "prompts": {"query": "Q: "},
                "default_prompt_name": "query",
            },
        },
    },
    "a decoder with a chat template": {
        "family": "qwen3",
        "template": "last",
        "chat_template": "{{ messages }}",
    },
    "a decoder that pads with its end token": {
        "family": "llama",
        "template": "last",
        "config": {"pad_token_id": 2},
    },
}


@pytest.mark.parametrize("name", CLASSIFIERS)
def test_probabilities_and_labels_are_the_pipelines(tmp_path, name):
    with LLM(save_classifier(tmp_path, **CLASSIFIERS[name]), device="portable") as llm:
        assert_matches_pipeline(llm, TEXTS)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mistral", "qwen2"])
def test_other_decoders_classify_in_chunks(tmp_path, family):
    config = LABELS | {"attn_logit_softcapping": None}  # the pipeline's attention ignores the cap
    model = save_classifier(tmp_path, family, "last", config, model_input_names=["input_ids"])
    with LLM(model, device="cpu", max_num_batched_tokens=8, max_num_seqs=4) as llm:
        assert_matches_pipeline(llm, TEXTS)


@pytest.mark.parametrize(
    ("family", "template"), [("distilbert", "bert"), ("mpnet", "roberta"), ("modernbert", "bert")]
)
def test_an_encoder_with_one_label_scores_as_cross_encoder_does(tmp_path, family, template):
    model = save_classifier(tmp_path, family, template, {"pad_token_id": 0, "hidden_dim": 104})
    reference, pairs = CrossEncoder(str(model), device="cpu"), [("Why?", text) for text in TEXTS]
    with LLM(model, device="portable", truncate_long_inputs=True) as llm:
        for params, activation in ((None, None), (LOGITS, torch.nn.Identity())):
            outputs = llm.score("Why?", TEXTS, pooling_params=params)
            expected = reference.predict(pairs, activation_fn=activation)
            np.testing.assert_allclose([o.outputs.score for o in outputs], expected, atol=1e-4)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["softmax", "sigmoid", "tanh", "relu", "gelu", "silu"])
def test_activations_match_torch_and_never_overflow(name):
    function, settings = getattr(torch.nn.functional, name), {"dim": 0} if name == "softmax" else {}
    for logits in ([-3.0, -0.5, 0.0, 2.0], [-1e30, 5.0, 1e30], [1e30, 1e30]):
        expected = function(torch.tensor(logits, dtype=torch.float64), **settings)
        np.testing.assert_allclose(ACTIVATIONS[name](np.array(logits)), expected, atol=1e-12)


def test_every_form_of_prompt_gives_the_same_output(classifier):
    (output,) = classifier.classify("Hello")
    assert isinstance(output, ClassificationRequestOutput)
    assert (output.outputs.num_classes, len(output.prompt_token_ids)) == (3, 7)
    ids = output.prompt_token_ids
    others = classifier.classify([ids, {"prompt": "Hello"}, {"prompt_token_ids": ids}])
    assert [each.outputs for each in others] == [output.outputs] * 3
    assert classifier.classify([]) == []
    with pytest.raises(ContextLengthError, match=r"input\[3\] is longer"):
        classifier.classify(TEXTS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.embed("a"), "cannot embed; it can classify$"),
        (lambda llm: llm.score("a", "b"), "cannot score; it can classify$"),
        (lambda llm: llm.generate("a"), "cannot generate; it can classify$"),
        (lambda llm: llm.classify([[5], []]), r"input\[1\]: it has no tokens"),
        (lambda llm: llm.classify("a", pooling_params=PoolingParams(dimensions=2)), "dimensions"),
    ],
)
def test_a_refusal_says_why(classifier, call, message):
    with pytest.raises(InvalidRequestError, match=message):
        call(classifier)


def test_flags_and_commands_for_another_task_are_refused(classifier):
    model = classifier.engine.config.model
    resolve_config(EngineOptions(model=model, runner="pooling", convert="classify"))
    for task in ("generate", "embed", "score"):
        with pytest.raises(ConfigError, match=f"--task {task}: .* is a classifier"):
            resolve_config(EngineOptions(model=model, task=task))
    with pytest.raises(ConfigError, match="no workload for a reranker or a classifier"):
        run_cli("bench", model)


def test_labels_go_by_their_ids_and_not_by_their_order_in_the_file(tmp_path):
    path = save_classifier(tmp_path) / "config.json"
    labels = {"id2label": {"2": "high", "0": "low", "1": "middle"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | labels))
    with LLM(tmp_path, device="portable") as llm:
        assert_matches_pipeline(llm, TEXTS)


def test_a_gguf_file_with_several_labels_is_refused(tmp_path):
    source = save_tiny_model(tmp_path, "roberta", head=HEAD, num_labels=3)
    with pytest.raises(ModelError, match="several labels"):
        LLM(write_gguf(tmp_path / "model.gguf", *convert(source)))


@pytest.mark.slow
def test_async_llm_classifies_as_llm_does(classifier):
    async def main():
        async with AsyncLLM(classifier.engine.config.model) as llm:
            return await llm.classify(TEXTS[:3], pooling_params=LOGITS)

    expected = classifier.classify(TEXTS[:3], pooling_params=LOGITS)
    assert [each.outputs for each in asyncio.run(main())] == [each.outputs for each in expected]

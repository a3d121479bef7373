"""The classify route with a real checkpoint, compared with transformers' pipeline."""

import re

import numpy as np
import pytest
import transformers

from tests.support.pooling_checkpoints import DOCUMENTS, SST2, words
from tests.support.servers import checked_after_test, error_of, run_server

pytestmark = pytest.mark.slow

TEXTS = ["I loved every minute.", "What a waste of an evening.", "It is a film.", *DOCUMENTS]
LONG = words(600)


@pytest.fixture(scope="module")
def pipeline():
    return transformers.pipeline("text-classification", SST2, device="cpu")


@pytest.fixture(scope="module")
def shared_classifier():
    with run_server(SST2, env={"FERRULE_API_KEY": "secret"}, api_key="secret") as server:
        yield server


@pytest.fixture
def classifier(shared_classifier):
    yield from checked_after_test(shared_classifier)


def classify(server, inputs, path="/classify", **fields):
    return server.http.post(path, json={"input": inputs, **fields}).json()["data"]


def largest_error(server, pipeline, texts, use_activation=True):
    data = classify(server, texts, truncate_prompt_tokens=-1, use_activation=use_activation)
    function = None if use_activation else "none"
    rankings = pipeline(texts, top_k=None, truncation=True, function_to_apply=function)
    assert [item["label"] for item in data] == [ranking[0]["label"] for ranking in rankings]
    scores = [{entry["label"]: entry["score"] for entry in ranking} for ranking in rankings]
    expected = [[each["NEGATIVE"], each["POSITIVE"]] for each in scores]
    return np.abs(np.array([item["probs"] for item in data]) - expected).max()


def test_sst2_matches_the_pipeline(classifier, pipeline):
    assert largest_error(classifier, pipeline, [*TEXTS, LONG]) < 1e-5
    assert largest_error(classifier, pipeline, TEXTS, use_activation=False) < 1e-4


@pytest.mark.extended
def test_sst2_matches_in_float32(pipeline):
    with run_server(SST2, "--dtype", "float32", "--task", "classify") as server:
        assert largest_error(server, pipeline, [*TEXTS, LONG]) < 1e-5


def test_the_reply_has_vllms_shape_and_is_counted(classifier):
    before = classifier.metrics()["ferrule:prompt_tokens_total"]
    reply = classifier.http.post("/classify", json={"model": SST2, "input": TEXTS[:2]}).json()
    assert reply.keys() == {"id", "object", "created", "model", "data", "usage"}
    assert (reply["id"][:9], reply["object"], reply["model"]) == ("classify-", "list", SST2)
    assert [item | {"probs": round(sum(item["probs"]), 5)} for item in reply["data"]] == [
        {"index": 0, "label": "POSITIVE", "probs": 1, "num_classes": 2},
        {"index": 1, "label": "NEGATIVE", "probs": 1, "num_classes": 2},
    ]
    assert reply["usage"] == {"prompt_tokens": 16, "total_tokens": 16, "completion_tokens": 0}
    assert classifier.metrics()["ferrule:prompt_tokens_total"] == before + 16
    assert [model.tasks for model in classifier.client.models.list()] == [["classify"]]


def test_every_form_of_input_gives_the_same_numbers(classifier):
    expected = classify(classifier, TEXTS[2])
    ids = classifier.http.post("/tokenize", json={"prompt": TEXTS[2]}).json()["tokens"]
    for inputs in ([TEXTS[2]], ids, [ids]):
        assert classify(classifier, inputs, "/v1/classify") == expected
    bare = classify(classifier, TEXTS[2], add_special_tokens=False)
    assert expected != bare == classify(classifier, ids[1:-1], add_special_tokens=False)


def test_a_long_input_is_refused_unless_a_cut_is_asked_for(classifier):
    body = {"input": ["a", LONG]}
    error = error_of(classifier.http.post("/classify", json=body))
    assert error["code"] == "context_length_exceeded"
    assert "512 tokens. input[1] is longer" in error["message"]
    reply = classifier.http.post("/classify", json=body | {"truncate_prompt_tokens": 8})
    assert reply.headers["Ferrule-Truncated-Inputs"] == "1"
    assert reply.json()["usage"]["prompt_tokens"] == 3 + 8


def test_the_route_needs_the_key(classifier):
    wrong = {"Authorization": "Bearer other"}
    error_of(classifier.http.post("/classify", json={"input": "a"}, headers=wrong), 401)


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/classify", {}, "input: Field required"),
        ("/classify", {"input": []}, "input: give 1 to 2048, not 0"),
        ("/classify", {"input": ["a"] * 2049}, "input: give 1 to 2048, not 2049"),
        ("/classify", {"input": [["a", "b"]]}, "input: it must be a string"),
        ("/classify", {"input": [5, 6]}, "input[0]: its token ids lack the model's special"),
        ("/classify", {"input": "a", "use_activation": "never"}, "use_activation: "),
        ("/classify", {"input": "a", "use_activaton": False}, "use_activaton: this field is not"),
        ("/classify", {"input": "a", "softmax": False}, "softmax: this field is not supported"),
        ("/classify", {"input": "a", "messages": [{}]}, "messages: this field is not supported"),
        ("/v1/embeddings", {"input": "a"}, "model: it cannot embed; it can classify"),
        ("/score", {"text_1": "a", "text_2": "b"}, "model: it cannot score; it can classify"),
        ("/v1/completions", {"prompt": "a"}, "model: it cannot generate; it can classify"),
    ],
)
def test_a_refusal_names_the_field(classifier, path, body, message):
    error = error_of(classifier.http.post(path, json=body))
    assert error["message"].startswith(message)
    assert error["param"] == re.match(r"\w+", message)[0]

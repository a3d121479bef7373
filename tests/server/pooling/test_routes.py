"""The pooling routes with real checkpoints, compared with sentence-transformers."""

import base64
import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer

from tests.server.test_fuzzing import SMALL, TEXT, an_object, fuzz
from tests.support.pooling_checkpoints import DOCUMENTS, MINILM, MS_MARCO, QUERY, words
from tests.support.servers import checked_after_test, error_of, run_server, wait_until

pytestmark = pytest.mark.slow

CUT = "Ferrule-Truncated-Inputs"
CUTTING = {"truncate_prompt_tokens": -1}


@pytest.fixture(scope="module")
def minilm_reference():
    return SentenceTransformer(MINILM, device="cpu")


@pytest.fixture(scope="module")
def ms_marco_reference():
    return CrossEncoder(MS_MARCO, device="cpu")


@pytest.fixture(scope="module")
def shared_embedder():
    with run_server(MINILM, "--max-num-queued-reqs", 64) as server:
        yield server


@pytest.fixture(scope="module")
def shared_reranker():
    with run_server(MS_MARCO, "--truncate-long-inputs") as server:
        yield server


@pytest.fixture
def embedder(shared_embedder):
    yield from checked_after_test(shared_embedder)


@pytest.fixture
def reranker(shared_reranker):
    yield from checked_after_test(shared_reranker)


def embed(server, inputs, **fields):
    reply = server.client.embeddings.create(model=MINILM, input=inputs, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data])


def test_minilm_matches_at_5_200_and_300_tokens(embedder, minilm_reference):
    texts = [words(3), words(198), words(298), *DOCUMENTS]
    actual, expected = embed(embedder, texts, extra_body=CUTTING), minilm_reference.encode(texts)
    assert np.vecdot(actual, expected).min() >= 0.9999
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    raw = embedder.client.embeddings.with_raw_response.create(
        model=MINILM, input=texts[:3], extra_body=CUTTING
    )
    usage = raw.parse().usage
    assert (raw.headers[CUT], usage.prompt_tokens, usage.total_tokens) == ("1", 461, 461)


@pytest.mark.parametrize(
    ("path", "body", "name"),
    [
        ("/v1/embeddings", {"input": [words(254), words(255)]}, "input[1]"),
        ("/v1/embeddings", {"input": [101, *[5] * 255, 102]}, "input[0]"),
        ("/v1/embeddings", {"input": "a " * 3_000_000}, "input[0]"),
        ("/score", {"text_1": "a", "text_2": ["b", words(300)]}, "text_2[1]"),
        ("/rerank", {"query": "a", "documents": [words(300)]}, "documents[0]"),
    ],
    ids=["text", "ids", "megabytes", "score", "rerank"],
)
def test_an_input_past_the_limit_is_refused_unless_a_cut_is_asked_for(embedder, path, body, name):
    error = error_of(embedder.http.post(path, json=body))
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith(f"This model's maximum context length is 256 tokens. {name}")
    assert "truncate_prompt_tokens" in error["message"]
    assert embedder.http.post(path, json=body | CUTTING).headers[CUT] == "1"


def test_a_text_that_is_read_in_part_is_cut_as_if_read_whole(embedder, minilm_reference):
    texts = [words(5000), " " * 50_000 + words(300), "x" * 50_000 + " river", "a" + " " * 50_000]
    actual = embed(embedder, texts, extra_body=CUTTING)
    np.testing.assert_allclose(actual, minilm_reference.encode(texts), atol=1e-4)
    assert (embed(embedder, texts[2:]) == actual[2:]).all()


@pytest.mark.parametrize("ids", [[9906, 1917], [[101, 5, 102], [9906] * 999], [[100257]]], ids=len)
def test_the_token_ids_of_another_tokenizer_are_refused(embedder, ids):
    error = error_of(embedder.http.post("/v1/embeddings", json={"input": ids}))
    assert "Send text" in error["message"]
    assert "check_embedding_ctx_length=False" in error["message"]


def test_every_form_of_input_and_output_gives_the_same_numbers(embedder):
    (expected,) = embed(embedder, QUERY, encoding_format="float")
    ids = embedder.http.post("/tokenize", json={"prompt": QUERY}).json()["tokens"]
    for inputs in (QUERY, [QUERY], ids, [ids, ids]):
        assert (embed(embedder, inputs) == expected).all()
    bare = embed(embedder, QUERY, extra_body={"add_special_tokens": False})
    assert (bare == embed(embedder, ids[1:-1], extra_body={"add_special_tokens": False})).all()
    reply = embedder.http.post("/v1/embeddings", json={"input": ids, "encoding_format": "base64"})
    data = base64.b64decode(reply.json()["data"][0]["embedding"])
    assert (np.frombuffer(data, "<f4") == expected).all()
    assert CUT not in reply.headers


def test_dimensions_are_normalised_again_and_a_lower_limit_cuts(embedder):
    kept = embed(embedder, words(4))[0, :32]
    (short,) = embed(embedder, words(9), dimensions=32, extra_body={"truncate_prompt_tokens": 6})
    np.testing.assert_allclose(short, kept / np.linalg.norm(kept), atol=1e-6)


@pytest.mark.extended
def test_ms_marco_matches_cross_encoder(reranker, ms_marco_reference):
    documents = [*DOCUMENTS, words(600)]
    expected = ms_marco_reference.predict([(QUERY, document) for document in documents])
    reply = reranker.http.post("/v1/rerank", json={"query": QUERY, "documents": documents})
    results = reply.json()["results"]
    order = [result["index"] for result in results]
    assert (order, reply.headers[CUT]) == (list(np.argsort(-expected)), "1")
    np.testing.assert_allclose([r["relevance_score"] for r in results], expected[order], atol=1e-4)
    assert [result["document"] for result in results] == [{"text": documents[i]} for i in order]
    data = reranker.http.post("/score", json={"text_1": QUERY, "text_2": documents}).json()["data"]
    np.testing.assert_allclose([item["score"] for item in data], expected, atol=1e-4)


@pytest.mark.extended
def test_a_reranker_classifies_by_the_sigmoid_of_its_logit(reranker):
    def probs(**fields):
        (item,) = reranker.http.post("/classify", json={"input": QUERY, **fields}).json()["data"]
        return np.array(item["probs"])

    np.testing.assert_allclose(probs(), 1 / (1 + np.exp(-probs(use_activation=False))), rtol=1e-6)
    pair = {"query": QUERY, "documents": DOCUMENTS, "use_activation": False}
    assert reranker.http.post("/rerank", json=pair).status_code == 200


@pytest.mark.extended
def test_a_reranker_says_that_it_does_not_embed(reranker):
    with pytest.raises(openai.BadRequestError, match="cannot embed; it can score"):
        reranker.client.embeddings.create(model=MS_MARCO, input="Hi")
    assert [model.tasks for model in reranker.client.models.list()] == [["score", "classify"]]


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_takes_objects_and_top_n(embedder, path):
    documents = [DOCUMENTS[0], {"text": DOCUMENTS[1], "id": 7}]
    body = {"model": MINILM, "query": QUERY, "documents": documents, "top_n": 1}
    (best,) = embedder.http.post(path, json=body).json()["results"]
    assert (best["index"], best["document"]) == (1, documents[1])
    reply = embedder.http.post(path, json=body | {"top_n": 9, "return_documents": False}).json()
    assert [list(result) for result in reply["results"]] == [["index", "relevance_score"]] * 2


@pytest.mark.parametrize(
    ("path", "names"),
    [
        ("/score", ("text_1", "text_2")),
        ("/score", ("data_1", "data_2")),
        ("/v1/score", ("queries", "documents")),
        ("/v1/score", ("queries", "items")),
    ],
)
def test_score_takes_one_query_or_one_for_each(embedder, minilm_reference, path, names):
    for queries in (QUERY, [QUERY, "What is Berlin known for?"]):
        body = dict(zip(names, (queries, DOCUMENTS[:2]), strict=True))
        data = embedder.http.post(path, json=body).json()["data"]
        each = [queries] * 2 if queries == QUERY else queries
        expected = np.vecdot(*map(minilm_reference.encode, (each, DOCUMENTS[:2])))
        np.testing.assert_allclose([item["score"] for item in data], expected, atol=1e-4)


def test_an_embedder_scores_and_ranks_by_cosine(embedder, minilm_reference):
    expected = minilm_reference.encode(DOCUMENTS) @ minilm_reference.encode(QUERY)
    data = embedder.http.post("/score", json={"text_1": QUERY, "text_2": DOCUMENTS}).json()["data"]
    np.testing.assert_allclose([item["score"] for item in data], expected, atol=1e-4)
    ranked = embedder.http.post("/rerank", json={"query": QUERY, "documents": DOCUMENTS}).json()
    assert [result["index"] for result in ranked["results"]] == list(np.argsort(-expected))


def test_2048_inputs_pass_a_queue_of_64_and_let_others_in(embedder):
    before = embedder.metrics()["ferrule:prompt_tokens_total"]

    def tokens_run():
        return embedder.metrics()["ferrule:prompt_tokens_total"] - before

    with ThreadPoolExecutor() as threads:
        large = threads.submit(embed, embedder, ["cat", "dog", "sea", "sky"] * 512)
        wait_until(lambda: embedder.load() or large.done())
        small = embed(embedder, ["cat", "dog", "sea", "sky"])
        assert tokens_run() < 3 * 2048
        assert (large.result() == np.tile(small, (512, 1))).all()


def test_a_disconnect_aborts_the_rest(embedder):
    before, content = embedder.metrics(), json.dumps({"input": [words(250)] * 2048})
    with embedder.connect() as connection:
        connection.sendall(
            "POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            f"Content-Length: {len(content)}\r\n\r\n{content}".encode()
        )
        wait_until(embedder.load)
    aborted, run = "ferrule:requests_ended_total aborted", "ferrule:prompt_tokens_total"
    wait_until(lambda: embedder.metrics()[aborted] > before[aborted])
    embedder.wait_until_idle()
    assert embedder.metrics()[run] - before[run] < 252 * 1024


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/embeddings", {}, "input: Field required"),
        ("/v1/embeddings", {"input": []}, "input: give 1 to 2048, not 0"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "input: give 1 to 2048, not 2049"),
        ("/v1/embeddings", {"input": ["a", 1]}, "input: it must be a string"),
        ("/v1/embeddings", {"input": [[101, 102], []]}, "input[1]: it has no tokens"),
        ("/v1/embeddings", {"input": [30522]}, "input[0]: 30522 is not a token id"),
        ("/v1/embeddings", {"input": "a", "dimensions": 385}, "dimensions: the model gives at"),
        ("/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions: "),
        ("/v1/embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format: "),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens: "),
        (
            "/v1/embeddings",
            {"input": [101, 102], "truncate_prompt_tokens": 0},
            "truncate_prompt_tokens: ",
        ),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents: it must be"),
        ("/rerank", {"query": "a", "documents": ["b"] * 2049}, "documents: give 1 to 2048"),
        ("/rerank", {"query": "a", "documents": ["b"], "top_n": -1}, "top_n: "),
        ("/score", {"text_1": "a"}, "documents: give exactly one of"),
        ("/score", {"text_1": ["a", "b"], "text_2": "c"}, "text_1: give one text"),
        ("/score", {"text_1": "a", "text_2": []}, "text_2: give 1 to 2048"),
        ("/score", {"text_1": "a", "text_2": "b", "use_activation": False}, "use_activation: "),
        ("/v1/embeddings", {"input": "a", "use_activation": False}, "use_activation: "),
        ("/classify", {"input": "a"}, "model: it cannot classify; it can embed and score"),
        ("/v1/completions", {"prompt": "a", "max_tokens": 0}, "model: it cannot generate; it can"),
    ],
)
def test_a_refusal_names_the_field(embedder, path, body, message):
    error = error_of(embedder.http.post(path, json=body))
    assert error["message"].startswith(message)
    assert error["param"] == re.match(r"\w+", message)[0]


def test_the_wrong_task_gets_a_400_that_says_what_the_model_can_do(embedder):
    with pytest.raises(openai.BadRequestError, match="cannot generate; it can embed and score"):
        embedder.client.chat.completions.create(
            model=MINILM, messages=[{"role": "user", "content": "Hi"}], stream=True
        )
    assert [model.tasks for model in embedder.client.models.list()] == [["embed", "score"]]


@pytest.mark.extended
def test_no_plausible_request_gets_a_5xx(embedder, reranker, tmp_path):
    texts = {"type": "array", "items": TEXT, "minItems": 1, "maxItems": 3}
    documents = texts | {"items": {"anyOf": [TEXT, an_object(text=TEXT)]}}
    common = {"truncate_prompt_tokens": SMALL | {"minimum": 3, "maximum": 20}}
    ids = texts | {"items": SMALL}
    inputs = {"anyOf": [TEXT, texts, ids, texts | {"items": ids}]}
    formats = {"enum": ["float", "base64"]}
    for server, path, fields in (
        (embedder, "/v1/embeddings", {"input": inputs, "encoding_format": formats}),
        (reranker, "/v2/rerank", {"query": TEXT, "documents": documents, "top_n": SMALL}),
    ):
        description = server.http.get("/openapi.json").json()
        description["paths"] = {path: description["paths"][path]}
        content = description["paths"][path]["post"]["requestBody"]["content"]
        content["application/json"]["schema"] = an_object(**fields, **common)
        answered = server.log.count(f'"POST {path} HTTP/1.1" 200')
        fuzz(server, description, tmp_path, "--phases", "fuzzing", "--mode", "positive")
        assert server.log.count(f'"POST {path} HTTP/1.1" 200') >= answered + 10

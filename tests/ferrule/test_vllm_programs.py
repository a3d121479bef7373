"""Tests that `LLM` takes the calls of programs that were written for vLLM."""

import pickle
import shutil

import pytest

import ferrule
from ferrule import LLM, SamplingParams
from ferrule.core.errors import ConfigError, InvalidRequestError
from tests.support.engines import greedy
from tests.support.fake_hub import hub  # noqa: F401
from tests.support.pooling_checkpoints import module_files, save_pooling_model

OPTIONS = {"device": "portable", "max_num_seqs": 4}
HELLO = [{"role": "user", "content": "Hello"}]
BANG = {"temperature": 0, "logit_bias": {3: 100}}  # the model writes "!!!..."


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, **OPTIONS) as llm:
        yield llm


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """A decoder that pools its last token, so that it has a prefix cache."""
    folder = tmp_path_factory.mktemp("embedder")
    folder = save_pooling_model(folder, "llama", files=module_files("lasttoken"))
    with LLM(folder, block_size=4, **OPTIONS) as llm:
        yield llm


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """The checkpoint that the `hub` fixture serves."""
    return shutil.copytree(tiny_llama, tmp_path / "model")


def text_of(outputs):
    (output,) = outputs
    return output.outputs[0].text


def hits(outputs):
    return [output.num_cached_tokens > 0 for output in outputs]


def test_a_prompts_cache_salt_keeps_tenants_apart(llm):
    text = "a secret of one tenant's " * 4
    ids = llm.get_tokenizer().encode(text)
    llm.generate({"prompt": text, "cache_salt": "a"}, greedy(1))
    prompts = [
        {"prompt": text, "cache_salt": "b"},
        {"prompt_token_ids": ids, "cache_salt": "c"},
        text,
        {"prompt_token_ids": ids, "cache_salt": "a"},
    ]
    assert hits(llm.generate(prompts, greedy(1))) == [False, False, False, True]
    assert hits(llm.generate([text, prompts[0]], greedy(1), cache_salt="d")) == [False, True]


def test_a_chat_takes_a_cache_salt(llm):
    messages = [{"role": "user", "content": "another secret " * 5}]
    found = [hits(llm.chat(messages, greedy(1), cache_salt=salt))[0] for salt in "aba"]
    assert found == [False, False, True]
    with pytest.raises(InvalidRequestError, match="cache_salt: pass it to `chat`"):
        llm.chat([messages[0] | {"cache_salt": "c"}])


def test_each_embedded_prompt_has_its_own_cache_salt(embedder):
    texts = ["one tenant's secret", "quite another text"]
    embedder.embed({"prompt": texts[0], "cache_salt": "a"})
    prompts = [{"prompt": texts[i], "cache_salt": s} for i, s in [(0, "b"), (0, "a"), (1, "b")]]
    outputs = embedder.embed(prompts)
    assert hits(outputs) == [False, True, False]
    plain = embedder.embed([texts[0], *texts])
    for salted, expected in zip(outputs, plain, strict=True):
        assert salted.outputs.embedding == pytest.approx(expected.outputs.embedding, abs=1e-4)
    with pytest.raises(InvalidRequestError, match=r"input\[3\]"):
        embedder.embed([*prompts, {"prompt": "x" * 99, "cache_salt": "a"}])


def test_scores_take_a_cache_salt(embedder):
    pair = "what is scored", "is kept apart too"
    assert [hits(embedder.score(*pair, cache_salt=s))[0] for s in "aba"] == [False, False, True]
    with pytest.raises(InvalidRequestError, match="documents: give a string"):
        embedder.score("a", {"prompt": "a", "cache_salt": "c"})


@pytest.mark.parametrize(
    "key",
    [
        {"multi_modal_data": {"image": "cat.png"}},
        {"prompt_embeds": [[0.5]]},
        {"token_type_ids": [0]},
        {"cache_salt": ""},
        {"cache_sault": "a"},
        {"max_tokens": 1},
    ],
    ids=lambda key: next(iter(key)),
)
def test_a_key_that_is_not_honoured_is_refused(llm, embedder, key):
    for call in (llm.generate, embedder.embed):
        with pytest.raises(InvalidRequestError, match=rf"{next(iter(key))}.*prompts\[1\]"):
            call(["a", {"prompt": "a"} | key])


def test_token_ids_come_in_each_of_vllms_forms(llm):
    prompts = [
        [5, 6],
        ferrule.TokensPrompt(prompt_token_ids=[5, 6], prompt="their text"),
        ferrule.TextPrompt(prompt="#$") | {"multi_modal_data": None},
    ]
    outputs = llm.generate(prompts, greedy(1)) + llm.generate([5, 6], greedy(1))
    assert [output.prompt_token_ids for output in outputs] == [[5, 6]] * 4
    assert [output.prompt for output in outputs] == [None, "their text", "#$", None]


def test_params_can_be_changed(llm):
    params = llm.get_default_sampling_params()
    params.logit_bias = {3: 100}
    params.min_tokens = 20  # past the default max_tokens, for the moment
    params.max_tokens = 25
    copy = params.clone()
    assert text_of(llm.generate("Hi", params)) == "!" * 25
    params.stop.append("!")
    assert len(llm.generate("Hi", params)[0].outputs[0].token_ids) < 25
    assert (copy.stop, llm.get_default_sampling_params()) == ([], SamplingParams())
    assert pickle.loads(pickle.dumps(params)) == params == params.model_copy(update={"n": 1})


def test_changed_params_are_still_checked(llm):
    params = SamplingParams()
    for name, value in [("temperature", -1), ("max_token", 5), ("use_beam_search", True)]:
        with pytest.raises(InvalidRequestError, match=f"^{name}: "):
            setattr(params, name, value)
    with pytest.raises(InvalidRequestError, match=r"^n: "):
        params.n = None
    assert params == SamplingParams()
    params.min_tokens = 17
    with pytest.raises(InvalidRequestError, match=r"^min_tokens: "):
        llm.generate("Hi", params)


def test_pooling_params_can_be_changed(embedder):
    params = ferrule.PoolingParams(use_activation=True)
    params.dimensions = 8
    assert embedder.embed("a", pooling_params=params.clone())[0].outputs.hidden_size == 8
    for name, value in [("dimensions", 0), ("normalize", False)]:
        with pytest.raises(InvalidRequestError, match=f"^{name}: "):
            setattr(params, name, value)


def test_vllms_other_sampling_fields_are_honoured_or_refused(llm):
    idle = {"best_of": 1, "bad_words": [], "spaces_between_special_tokens": False, "seed": -1}
    assert SamplingParams(**idle) == SamplingParams()
    for name, value in [("best_of", 2), ("bad_words", ["a"]), ("allowed_token_ids", [1])]:
        with pytest.raises(InvalidRequestError, match=f"^{name}: "):
            SamplingParams(**{name: value})
    params = SamplingParams(max_tokens=2, detokenize=False, truncate_prompt_tokens=1, **BANG)
    (output,) = llm.generate("#$", params)
    (sample,) = output.outputs
    assert (output.prompt_token_ids, sample.token_ids, sample.text) == ([6], [3, 3], "")
    assert (sample.finished(), output.metrics, output.lora_request) == (True, None, None)


@pytest.mark.parametrize("top_p", [0, 1e-50])
def test_a_top_p_of_zero_is_greedy(llm, top_p):
    params = [SamplingParams(top_p=top_p, max_tokens=8, ignore_eos=True), greedy(8)]
    sampled, expected = llm.generate(["Hi", "Hi"], params)
    assert sampled.outputs == expected.outputs


def test_calls_take_vllms_arguments(llm, embedder):
    unset = {"lora_request": None, "priority": None, "tokenization_kwargs": None}
    params = SamplingParams(max_tokens=1, **BANG)
    assert text_of(llm.generate(prompts=["Hi"], sampling_params=params, **unset)) == "!"
    assert text_of(llm.chat(HELLO, params, False, chat_template=None, tools=None, **unset)) == "!"
    (output,) = llm.chat(HELLO, params, chat_template="Q: {{ messages[0].content }}")
    assert output.prompt == "Q: Hello" != llm.chat(HELLO, params)[0].prompt
    assert llm.reset_prefix_cache()
    cut = {"truncate_prompt_tokens": 5}
    outputs = embedder.embed("x" * 99, **cut) + embedder.embed("x" * 99, tokenization_kwargs=cut)
    assert [len(output.prompt_token_ids) for output in outputs] == [5, 5]
    for wrong in ("lora_request", "chat_template", "max_tokens"):
        with pytest.raises(InvalidRequestError, match=f"^{wrong}: "):
            llm.chat(HELLO, **{wrong: "file.jinja"})


def test_llm_takes_vllms_keywords(hub, tmp_path):  # noqa: F811
    keywords = {
        "trust_remote_code": True,
        "download_dir": tmp_path / "models",
        "disable_log_stats": True,
        "runner": "generate",
        "swap_space": 4,
        "enable_lora": False,
        "enable_chunked_prefill": True,
        "cpu_offload_gb": 0,
        "hf_overrides": None,
        "gpu_memory_utilization": None,
        "max_model_len": -1,
        "tokenizer_revision": "v1",
        "chat_template": "{{ greeting }}",
        "default_chat_template_kwargs": {"greeting": "Hi"},
    }
    with LLM(model="org/model", **keywords, **OPTIONS) as llm:
        assert llm.chat(HELLO, greedy(1))[0].prompt == "Hi"
        (output,) = llm.chat(HELLO, greedy(1), chat_template_kwargs={"greeting": "Ho"})
        assert output.prompt == "Ho"
    fetched = {path.name for path in (tmp_path / "models").rglob("*")}
    assert fetched >= {"model.safetensors", "tokenizer.json", "v1"}
    assert not (tmp_path / "cache").exists()


def test_all_refused_keywords_are_listed_at_once():
    wrong = {"enable_lora": True, "pooler_config": {"a": 1}, "max_num_seq": 1, "dtype": "int3"}
    with pytest.raises(ConfigError, match="did you mean max_num_seqs") as caught:
        LLM("org/model", **wrong)
    assert [line.split(":")[0].strip() for line in str(caught.value).splitlines()[1:]] == [*wrong]


def test_a_task_is_accepted_only_if_it_is_the_checkpoints(tiny_llama, embedder):
    pooling_model = embedder.engine.config.model
    with LLM(pooling_model, runner="pooling", convert="embed", task="score", **OPTIONS) as llm:
        assert llm.embed("a")[0].outputs.hidden_size == 64
    for model, name, value in [
        (tiny_llama, "runner", "pooling"),
        (tiny_llama, "convert", "embed"),
        (tiny_llama, "task", "embed"),
        (pooling_model, "runner", "generate"),
        (pooling_model, "convert", "classify"),
    ]:
        with pytest.raises(ConfigError, match=f"^--{name} {value}: .* never converted"):
            LLM(model, **{name: value}, **OPTIONS)

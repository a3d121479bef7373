"""Compares embeddings and scores with sentence-transformers, on small seeded checkpoints."""

import json
import shutil
from itertools import product

import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError, InvalidRequestError, ModelError
from ferrule.core.request import Request
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.models.devices import QUICK_DEVICES, on_slow_devices, options_for
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import greedy, open_engine, pool, random_prompts

SHORT = {"max_position_embeddings": 32}


def save_embedder(folder, family, mode, *more, **overrides):
    body = save_tiny_model(folder / "body", family, head="", **SHORT | overrides)
    parts = [modules.Transformer(str(body)), modules.Pooling(64, mode), *more]
    SentenceTransformer(modules=parts, device="cpu").save(str(folder), create_model_card=False)
    return folder


@torch.no_grad()
def embedded(folder, prompts):
    model = SentenceTransformer(str(folder), device="cpu").eval()
    inputs = (torch.tensor([prompt]) for prompt in prompts)
    outputs = (model({"input_ids": ids, "attention_mask": torch.ones_like(ids)}) for ids in inputs)
    return torch.cat([output["sentence_embedding"] for output in outputs])


def dense_then_normalize():
    torch.manual_seed(0)
    plain = modules.Dense(40, 24, bias=False, activation_function=torch.nn.Identity())
    return modules.Dense(64, 40), plain, modules.Normalize()


EMBEDDERS = {
    "bert": ("bert", "mean", dense_then_normalize),
    "roberta": ("roberta", "cls", tuple),
    "xlm-roberta": ("xlm-roberta", "mean", tuple),
    "qwen3": ("qwen3", "lasttoken", lambda: [modules.Normalize()]),
    "mistral": ("mistral", "lasttoken", tuple),
    "causal mean": ("llama", "mean", tuple),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [*product(EMBEDDERS, QUICK_DEVICES), *on_slow_devices(EMBEDDERS, in_ci=["bert", "qwen3"])],
)
def test_embeddings_match_sentence_transformers(tmp_path, name, device):
    family, mode, more = EMBEDDERS[name]
    model, prompts = save_embedder(tmp_path, family, mode, *more()), random_prompts(30, 1, 17, 4)
    prompts[2][5] = 1  # RoBERTa's padding token
    prompts.append(prompts[0][:20])
    with open_engine(model, **options_for(device)) as engine:
        actual, stats = pool(engine, prompts), engine.stats()
    torch.testing.assert_close(actual, embedded(model, prompts), rtol=0, atol=1e-4)
    assert (stats.num_blocks == 0) == ("bert" in family)
    assert mode == "lasttoken" or stats.prefix_cache_queries == 0


@pytest.mark.parametrize("device", [*QUICK_DEVICES, pytest.param("jax", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "types"), [("bert", 2), ("xlm-roberta", 1)])
def test_a_rerankers_logits_match_transformers(tmp_path, family, types, device):
    settings = {"head": "ForSequenceClassification", "num_labels": 1, "type_vocab_size": types}
    model = save_tiny_model(tmp_path, family, **settings, **SHORT)
    reference = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    prompts, seconds = random_prompts(30, 9, 2), [11, 3, None]
    with open_engine(model, **options_for(device)) as engine:
        actual = pool(engine, prompts, seconds)
    for score, prompt, second in zip(actual, prompts, seconds, strict=True):
        kinds = (torch.arange(len(prompt)) >= (second or 99)) * (types - 1)
        logits = reference(torch.tensor([prompt]), token_type_ids=kinds[None]).logits
        torch.testing.assert_close(score, logits[0], rtol=0, atol=1e-5)


@pytest.mark.slow
def test_a_late_copy_keeps_its_rows_and_an_unfinished_prompt_gets_none(tmp_path, monkeypatch):
    """Checks that pooled rows survive a download which ends after the graph's next replay."""
    model, prompts = save_embedder(tmp_path, "qwen3", "lasttoken"), random_prompts(3, 20, 4)
    with open_engine(model, **options_for("cuda-emulated", tokens=8)) as engine:
        runtime, copies, arrivals = engine.executor._device.runtime, [], []
        copy_out = runtime.copy_out
        monkeypatch.setattr(runtime, "copy_out", lambda *a: copies.append(a) or copy_out(*a))
        for request_id, prompt in enumerate(prompts):
            engine.add(Request(request_id, prompt, None))
        while engine.has_work:
            arrivals.append(engine.step())
        assert engine.stats().graph_misses == 0
    assert [[update.request_id for update in step] for step in arrivals] == [[], [0], [], [1], [2]]
    assert len(copies) == 3
    rows = b"".join(update.pooled for step in arrivals for update in step)
    actual = torch.frombuffer(bytearray(rows), dtype=torch.float32).view(3, -1)
    torch.testing.assert_close(actual, embedded(model, prompts), rtol=0, atol=1e-4)


def test_an_encoder_is_batch_invariant_and_never_chunked(tmp_path):
    model, prompts = save_embedder(tmp_path, "bert", "mean"), random_prompts(20, 20, 32, 3, 1)
    with open_engine(model, device="cpu", max_num_batched_tokens=32) as engine:
        assert "portable" not in engine.executor.describe()["ops"]
        alone = torch.cat([pool(engine, [prompt]) for prompt in prompts])
        assert torch.equal(pool(engine, prompts), alone)
        with pytest.raises(InvalidRequestError, match="cannot generate; it can embed"):
            engine.add(Request(-1, [5], greedy(1)))
    with pytest.raises(ConfigError, match="raise --max-num-batched-tokens to 32"):
        open_engine(model, device="cpu", max_num_batched_tokens=31)


def rewrite(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def spec_of(folder):
    return resolve_config(EngineOptions(model=str(folder))).spec


def test_the_old_pooling_format_and_the_length_limit(tmp_path):
    model = save_embedder(tmp_path, "roberta", "mean")
    assert spec_of(model).max_length == 30
    flags = {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    rewrite(model / "1_Pooling/config.json", lambda _: {"word_embedding_dimension": 64, **flags})
    rewrite(model / "sentence_bert_config.json", lambda _: {"max_seq_length": 12})
    assert (spec_of(model).pooling.mode, spec_of(model).max_length) == ("cls", 12)


@pytest.fixture(scope="module")
def dense_bert(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("bert"), "bert", "mean", *dense_then_normalize())


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("1_Pooling/config.json", {"pooling_mode": "max"}, "max pooling is not"),
        ("1_Pooling/config.json", {"pooling_mode": ["cls", "mean"]}, r"cls\+mean pooling is not"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.Mish"}, "torch.nn.Mish"),
        ("2_Dense/config.json", {"use_residual": True}, "only a plain Dense"),
        ("2_Dense/config.json", {"in_features": "many"}, "pooling files are damaged"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"architectures": ["BertForSequenceClassification"]}, "own classifier"),
        ("modules.json", {"type": "my.Module"}, "my.Module"),
        ("modules.json", {"path": "../other"}, "outside the checkpoint"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(dense_bert, tmp_path, file, change, message):
    model = shutil.copytree(dense_bert, tmp_path / "model")
    if file == "modules.json":
        rewrite(model / file, lambda listed: [*listed[:-1], listed[-1] | change])
    else:
        rewrite(model / file, lambda config: config | change)
    with pytest.raises(ModelError, match=message):
        spec_of(model)


def test_an_encoder_may_have_no_blocks(tmp_path):
    model = save_embedder(tmp_path, "bert", "mean", num_hidden_layers=0)
    prompts = random_prompts(5, 2)
    with open_engine(model, device="cpu", dtype="float32") as engine:
        torch.testing.assert_close(pool(engine, prompts), embedded(model, prompts))

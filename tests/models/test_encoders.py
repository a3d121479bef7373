"""Compares ModernBERT, MPNet and DistilBERT with transformers, on seeded checkpoints."""

import json
from functools import cache
from itertools import product

import pytest
import torch
import transformers

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ModelError
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.distributed.tensor_parallel.test_sharding import on_every_rank
from tests.models.devices import QUICK_DEVICES, on_slow_devices, options_for
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import open_engine, pool, random_prompts

MAX_TOKENS = 144  # MPNet's bias reaches 128 positions
PROMPTS = random_prompts(MAX_TOKENS, 1, 40, 7)
PROMPTS[2][5] = 1  # MPNet's positions skip its padding token

_MODERNBERT = {"num_hidden_layers": 4, "local_attention": 11, "pad_token_id": 0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 36}
_MODERNBERT_OPTIONS = {
    **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True),
    "classifier_activation": "silu",
    "classifier_pooling": "mean",
    "global_attn_every_n_layers": 2,
    "hidden_activation": "relu",
    "norm_eps": 0.1,
    "rope_parameters": {
        "full_attention": _YARN | {"rope_theta": 500.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    },
}
ENCODERS = {
    "distilbert": ("distilbert", {"hidden_dim": 104}),
    "mpnet": ("mpnet", {"max_position_embeddings": MAX_TOKENS + 2, "layer_norm_eps": 0.1}),
    "modernbert": ("modernbert", _MODERNBERT),
    "modernbert-options": ("modernbert", _MODERNBERT | _MODERNBERT_OPTIONS),
}
FAMILIES = ["distilbert", "mpnet", "modernbert"]


def save_encoder(folder, name, head):
    family, settings = ENCODERS[name]
    defaults = {"max_position_embeddings": MAX_TOKENS, "num_labels": 3}
    return save_tiny_model(folder, family, head=head, **defaults | settings)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Gives a function that returns an encoder's folder, and transformers' logits for `PROMPTS`."""

    @cache
    @torch.no_grad()
    def make(name):
        folder = save_encoder(tmp_path_factory.mktemp(name), name, "ForSequenceClassification")
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        return folder, torch.cat([model(torch.tensor([prompt])).logits for prompt in PROMPTS])

    return make


@pytest.mark.parametrize(
    ("name", "device"),
    [*product(ENCODERS, QUICK_DEVICES), *on_slow_devices(ENCODERS, in_ci=["mpnet", "modernbert"])],
)
def test_logits_match_transformers(classifier, name, device):
    model, expected = classifier(name)
    with open_engine(model, **options_for(device, MAX_TOKENS)) as engine:
        torch.testing.assert_close(pool(engine, PROMPTS), expected, rtol=0, atol=1e-4)
        assert (engine.settings.max_model_len, engine.stats().num_blocks) == (MAX_TOKENS, 0)


@pytest.mark.parametrize("name", ["distilbert", "mpnet", "modernbert-options"])
def test_logits_match_on_two_ranks(classifier, name):
    model, expected = classifier(name)
    sizes = {"max_model_len": MAX_TOKENS, "max_num_batched_tokens": MAX_TOKENS}
    for logits in on_every_rank(model, 2, lambda engine: pool(engine, PROMPTS), **sizes):
        torch.testing.assert_close(logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_cpu_gives_the_same_bits_in_any_batch(classifier, name):
    with open_engine(classifier(name)[0], device="cpu") as engine:
        alone = torch.cat([pool(engine, [prompt]) for prompt in PROMPTS])
        assert torch.equal(pool(engine, PROMPTS), alone)


@pytest.mark.parametrize("head", ["", "ForMaskedLM"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_checkpoint_without_labels_embeds_by_the_mean(tmp_path, name, head):
    model = save_encoder(tmp_path, name, head)
    reference = getattr(transformers, f"AutoModel{head}").from_pretrained(model).base_model
    expected = torch.cat([reference(torch.tensor([prompt]))[0].mean(1) for prompt in PROMPTS])
    with open_engine(model, **options_for("cpu", MAX_TOKENS)) as engine:
        torch.testing.assert_close(pool(engine, PROMPTS), expected, rtol=0, atol=1e-4)


_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("mpnet", {"relative_attention_num_buckets": 16}, "only 32 relative_attention_num"),
        ("distilbert", {"activation": "mish"}, "activation 'mish'"),
        ("modernbert", {"is_causal": True}, "is_causal"),
        ("modernbert", {"local_attention": -2}, "local_attention of -2"),
        ("modernbert", {"classifier_pooling": "max"}, "classifier_pooling"),
        ("modernbert", {"layer_types": ["full_attention", "chunked_attention"] * 2}, "chunked"),
        ("modernbert", {"layer_types": ["full_attention"]}, "layer_types"),
        (
            "modernbert",
            {"rope_parameters": {"full_attention": _YARN | _LONGROPE}},
            "longrope is not supported",
        ),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(classifier, tmp_path, name, change, message):
    config = json.loads((classifier(name)[0] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ModelError, match=message):
        resolve_config(EngineOptions(model=str(tmp_path)))

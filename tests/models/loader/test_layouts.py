"""Loads the same weights in the layouts that different tools and versions save."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Reference, generate, greedy, open_engine, pool, random_prompts

PROMPTS = random_prompts(30)


def run(model):
    with open_engine(model, device="cpu", dtype="float32") as engine:
        if engine.config.spec.pooling:
            return pool(engine, PROMPTS).tolist()
        return generate(engine, PROMPTS, greedy(3, logprobs=2, prompt_logprobs=0))


def rewrite_tensors(model, rename, **extra):
    tensors = load_file(model / "model.safetensors")
    renamed = {rename(name): tensor.clone() for name, tensor in tensors.items()}
    save_file(renamed | extra, model / "model.safetensors")


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_saved_as_two_tensors(tmp_path, family):
    model = save_tiny_model(tmp_path / "separate", family)
    Reference(model).model.save_pretrained(tmp_path / "fused", save_original_format=False)
    assert "model.layers.0.mlp.experts.down_proj" in load_file(tmp_path / "fused/model.safetensors")
    assert run(tmp_path / "fused") == run(model)


def test_shards(tmp_path, tiny_llama):
    Reference(tiny_llama).model.save_pretrained(tmp_path, max_shard_size="50KB")
    save_file({"stray": torch.zeros(1)}, tmp_path / "consolidated.safetensors")
    assert run(tmp_path) == run(tiny_llama)


def test_gpt2_without_its_prefix_and_with_stored_masks(tmp_path):
    expected = run(model := save_tiny_model(tmp_path, "gpt2"))
    masks = {"h.0.attn.bias": torch.ones(1, 1, 4, 4), "h.1.attn.masked_bias": torch.ones(1)}
    rewrite_tensors(model, lambda name: name.removeprefix("transformer."), **masks)
    assert run(model) == expected


def test_bert_with_a_prefix_old_norm_names_and_unused_heads(tmp_path):
    def old_name(name):
        return "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    expected = run(model := save_tiny_model(tmp_path, "bert", head=""))
    unused = {"bert.embeddings.position_ids": torch.arange(9), "cls.bias": torch.ones(1)}
    rewrite_tensors(model, old_name, **unused)
    assert run(model) == expected


def test_the_text_half_of_gemma_3(tmp_path):
    text = Reference(save_tiny_model(tmp_path / "text", "gemma3_text")).model
    vision = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=text.config, vision_config=vision | {"num_attention_heads": 1}
    )
    whole = transformers.Gemma3ForConditionalGeneration(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.save_pretrained(tmp_path / "whole")
    assert run(tmp_path / "whole") == run(tmp_path / "text")


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "sliding_window": 5}),
        ("gemma3_text", {"rope_local_base_freq": 50.0, "sliding_window_pattern": 2}),
        ("qwen3_moe", {"num_experts": 6}),
    ],
)
def test_a_config_that_transformers_4_wrote(tmp_path, family, settings):
    path = save_tiny_model(tmp_path, family) / "config.json"
    config = json.loads(path.read_text()) | settings | {"rope_theta": 700.0}
    config["torch_dtype"] = config.pop("dtype")
    newer = "rope_parameters", "layer_types", "num_local_experts"
    path.write_text(json.dumps({key: config[key] for key in config if key not in newer}))
    assert Reference(tmp_path).largest_error(*PROMPTS, *run(tmp_path)) < 2e-4


@pytest.mark.parametrize("keeps_embedding", [True, False])
def test_a_tied_config_with_a_stored_head_of_its_own(tmp_path, keeps_embedding):
    file = save_tiny_model(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    if not keeps_embedding:
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, file)
    assert Reference(tmp_path).largest_error(*PROMPTS, *run(tmp_path)) < 2e-4

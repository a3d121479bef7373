"""Runs the text half of checkpoints that take images, and other layouts of the same weights."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.models.test_families import GEMMA4_MOE
from tests.support.checkpoints import byte_tokenizer, randomize, save_tiny_model, tiny_settings
from tests.support.engines import Reference
from tests.support.quantized import PROMPTS, edit_tensors, outputs_of

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_TOWER = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_heads": 2,
    "out_hidden_size": 64,
}
_THREE_AXES = {
    "rope_type": "default",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
WRAPPERS = {
    "qwen3.5": ("qwen3_5", "qwen3_5_text", {"rope_parameters": _THREE_AXES}, _QWEN_TOWER),
    "qwen3.5-moe": (
        "qwen3_5_moe",
        "qwen3_5_moe_text",
        {"rope_parameters": _THREE_AXES},
        _QWEN_TOWER,
    ),
    "gemma4": ("gemma4", "gemma4_text", {}, _TOWER | {"num_key_value_heads": 2, "head_dim": 16}),
    "gemma4-unified": ("gemma4_unified", "gemma4_unified_text", {"global_head_dim": 32}, {}),
    "mistral-small": ("mistral3", "mistral", {}, _TOWER | {"model_type": "pixtral"}),
    "ministral3": ("mistral3", "ministral3", {}, _TOWER | {"model_type": "pixtral"}),
    "mistral4": ("mistral3", "mistral4", {}, _TOWER | {"model_type": "pixtral"}),
    "kimi-k2.5": ("kimi_k25", "deepseek_v3", {}, _TOWER),
    "lfm2-vl": ("lfm2_vl", "lfm2", {}, _TOWER | {"model_type": "siglip2_vision_model"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", WRAPPERS)
def test_the_text_half_matches_transformers(tmp_path, name):
    model_type, family, overrides, tower = WRAPPERS[name]
    text = tiny_settings(family, **overrides) | {"model_type": family}
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text, vision_config=dict(tower)
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomize(model, family)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    # transformers gives Kimi's text layers the name of its tower's, unlike the published files.
    for old, tensor in load_file(tmp_path / "model.safetensors").items():
        if old.startswith("language_model.model.blocks."):
            edit_tensors(tmp_path, {old: None, old.replace("blocks", "layers"): tensor.clone()})
    assert max(map(Reference(tmp_path).largest_error, PROMPTS, outputs_of(tmp_path))) < 2e-4


@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("qwen3_next", "mtp.layers.0.self_attn.q_proj.weight"),
        ("deepseek_v3", "model.layers.2.eh_proj.weight"),
        ("nemotron_h", "mtp.layers.0.eh_proj.weight"),
        ("gemma4_text", "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_tensors_that_generation_does_not_use_are_passed_over(tmp_path, family, extra):
    model = save_tiny_model(tmp_path, family)
    expected = outputs_of(model)
    edit_tensors(model, {extra: torch.ones(4, 4)})
    assert outputs_of(model) == expected


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "nemotron_h", "minimax_m2", "lfm2_moe"])
def test_experts_may_be_stacked_as_transformers_holds_them(tmp_path, family):
    model = save_tiny_model(tmp_path / "published", family)
    Reference(model).model.save_pretrained(tmp_path / "stacked", save_original_format=False)
    assert any(
        name.endswith("experts.down_proj")
        for name in load_file(tmp_path / "stacked/model.safetensors")
    )
    assert outputs_of(tmp_path / "stacked") == outputs_of(model)


def test_the_prefix_that_fine_tuning_tools_give_qwen3_5_is_read(tmp_path):
    expected = outputs_of(save_tiny_model(tmp_path, "qwen3_5_text"))
    for old, tensor in load_file(tmp_path / "model.safetensors").items():
        if old.startswith("model."):
            new = old.replace("model.", "model." + "language_model." * 3)
            edit_tensors(tmp_path, {old: None, new: tensor.clone()})
    assert outputs_of(tmp_path) == expected


def test_gemma_4_s_experts_may_be_stored_one_by_one_as_quantisers_do(tmp_path):
    expected, changes = outputs_of(save_tiny_model(tmp_path, "gemma4_text", **GEMMA4_MOE)), {}
    for name, stack in load_file(tmp_path / "model.safetensors").items():
        layer, found, kind = name.partition(".experts.")
        if found:
            kinds = ["down_proj"] if kind == "down_proj" else ["gate_proj", "up_proj"]
            changes[name] = None
            for index, expert in enumerate(stack):
                names = (f"{layer}.moe.experts.{index}.{each}.weight" for each in kinds)
                changes |= zip(names, expert.clone().chunk(len(kinds)), strict=True)
    edit_tensors(tmp_path, changes)
    assert changes
    assert outputs_of(tmp_path) == expected

"""Tests that a config or an option which a family cannot honour is refused by name."""

import json
import shutil

import pytest
import transformers

from ferrule.core.errors import ConfigError, ModelError
from tests.models.test_families import LONGROPE, rope
from tests.support.checkpoints import save_tiny_model, tiny_settings
from tests.support.engines import open_engine


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"num_key_value_heads": 3}, "not a multiple"),
        ({"num_hidden_layers": 0}, "num_hidden_layers must be at least 1"),
        ({"is_causal": False}, "bidirectional attention"),
        (rope("dynamic", factor=2.0), "rope_type 'dynamic'"),
        (rope("default", partial_rotary_factor=0.5), "partial_rotary_factor"),
    ],
)
def test_an_unsupported_config_is_refused_before_weights_are_needed(
    tiny_llama, tmp_path, changes, message
):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    (model / "model.safetensors").unlink()
    config = model / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ModelError, match=message):
        open_engine(model, device="cpu")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", {"n_group": 5}, "topk_group is 2, of 5 groups of 12 experts"),
        ("deepseek_v3", {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, of 8 experts"),
        ("deepseek_v3", {"attention_bias": True, "q_lora_rank": None}, "without a q_lora_rank"),
        ("qwen3_next", {"linear_num_key_heads": 3}, "4 heads and 3 groups"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 3}, "type 'sliding_attention'"),
        ("qwen3_next", {"linear_conv_kernel_dim": 1}, "a convolution over 1 tokens"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "activation 'silu'"),
        ("gemma4_text", {"num_kv_shared_layers": 3}, "leaves layer 1 no KV"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "bidirectional attention"),
    ],
)
def test_a_config_that_a_family_cannot_follow_is_refused(tmp_path, family, changes, message):
    settings = tiny_settings(family, **changes)
    config = transformers.AutoConfig.for_model(family, **settings)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    config.save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=message):
        open_engine(tmp_path, device="cpu")


def test_latent_attention_refuses_an_fp8_cache(tmp_path):
    with pytest.raises(ConfigError, match="fp8 does not fit this model: latent attention"):
        open_engine(save_tiny_model(tmp_path, "deepseek_v3"), device="cpu", kv_cache_dtype="fp8")


def test_longrope_with_qk_norm_needs_a_context_within_the_trained_length(tmp_path):
    whole_heads = LONGROPE | {"partial_rotary_factor": 1.0}
    model = save_tiny_model(tmp_path, "qwen3", head_dim=12, **rope("longrope", **whole_heads))
    with pytest.raises(ModelError, match="longrope needs --max-model-len 20"):
        open_engine(model, device="portable")
    with open_engine(model, device="portable", max_model_len=20):
        pass


def test_gemma_is_refused_in_float16(tmp_path):
    with pytest.raises(ModelError, match="overflows float16"):
        open_engine(save_tiny_model(tmp_path, "gemma2"), device="portable", dtype="half")


def test_an_embedder_with_its_own_code_is_refused(tmp_path):
    model = save_tiny_model(tmp_path, "bert", head="", auto_map={"AutoModel": "own.Model"})
    with pytest.raises(ModelError, match="auto_map"):
        open_engine(model, device="cpu")

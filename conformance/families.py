"""A small seeded model and a reference for enough families to use every op, in NumPy alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import inf
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from ferrule.conformance import seeded_decoders, seeded_weights
from ferrule.conformance.check import NotRun
from ferrule.conformance.reference.base import Observer, Reference
from ferrule.conformance.reference.decoder import ReferenceDecoder
from ferrule.conformance.reference.deepseek import ReferenceDeepseek
from ferrule.conformance.reference.encoder import ReferenceEncoder
from ferrule.conformance.reference.gemma4 import ReferenceGemma4
from ferrule.conformance.reference.gpt_oss import ReferenceGptOss
from ferrule.conformance.reference.hybrids import ReferenceGraniteHybrid, ReferenceQwen35
from ferrule.core.config import DenseSpec, ModelSpec, PoolingSpec
from ferrule.core.contract.device import HostArray, Precision

VOCAB_SIZE = 259
POISON_TOKEN = VOCAB_SIZE - 1
"""A token whose embedding in the base family is NaN, so a prompt of it fills blocks with NaN."""

BASE_FAMILY = "llama"
"""The family that every backend must run. Any other may be refused at load time."""


@dataclass(frozen=True, slots=True)
class Family:
    """How to generate one family's test checkpoint, and which reference runs it."""

    architecture: str
    config: seeded_weights.Config
    """The contents of `config.json`, with defaults filled in."""
    tensors: Callable[[seeded_weights.Config], seeded_weights.SeededWeights] = (
        seeded_weights.llama_like
    )
    reference: type[Reference] = ReferenceDecoder
    pooling: PoolingSpec | None = None
    in_small_profile: bool = False
    kin: tuple[str, ...] = ()
    """Other model types that the reference runs."""

    @property
    def is_recurrent(self) -> bool:
        return "linear_attention" in self.config.get("layer_types", ())

    @property
    def has_groups(self) -> bool:
        """Whether an executor may divide its cache into groups, for a window or a state."""
        return self.is_recurrent or bool(self.config.get("sliding_window"))


_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_SIZES: seeded_weights.Config = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 1,
}
_LLAMA = _SIZES | {
    "model_type": "llama",
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 2**16,
    "rope_parameters": _ROPE,
    "tie_word_embeddings": False,
    "attention_bias": False,
}
_ONE_WINDOW = _LLAMA | {
    "use_sliding_window": True,
    "sliding_window": 11,
    "layer_types": ["sliding_attention", "full_attention"],
    "tie_word_embeddings": True,
}
_QWEN3 = _ONE_WINDOW | {"model_type": "qwen3", "attention_bias": True}
_MOE = _LLAMA | {"num_local_experts": 5, "num_experts_per_tok": 2, "sliding_window": None}
_QWEN3_MOE = _MOE | {
    "model_type": "qwen3_moe",
    "moe_intermediate_size": _SIZES["intermediate_size"],
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [0],
}
_PHI3 = _LLAMA | {
    "model_type": "phi3",
    "head_dim": 32,
    "sliding_window": 11,
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.75},
}
_GEMMA2 = _ONE_WINDOW | {
    "model_type": "gemma2",
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 48,
    "attn_logit_softcapping": 2.0,
    "final_logit_softcapping": 8.0,
}
_GEMMA3 = _GEMMA2 | {
    "model_type": "gemma3_text",
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "rope_parameters": {
        "sliding_attention": _ROPE,
        "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    },
}
_QWEN3_5 = _LLAMA | {
    "model_type": "qwen3_5_moe_text",
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": _ROPE | {"partial_rotary_factor": 0.25},
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 96,
}
_GRANITE_HYBRID = _LLAMA | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "position_embedding_type": "nope",
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 160,
    "mamba_expand": 1,
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_head": 32,
    "mamba_d_state": 32,
    "mamba_d_conv": 4,
    "mamba_conv_bias": True,
    "mamba_proj_bias": False,
    "time_step_limit": [0.0, inf],
}
_YARN = _ROPE | {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 2**12}
_DEEPSEEK = _LLAMA | {
    "model_type": "deepseek_v3",
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 16,
    "head_dim": 16,
    "v_head_dim": 48,
    "rope_interleave": True,
    "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.5},
    "first_k_dense_replace": 1,
    "n_routed_experts": 6,
    "n_shared_experts": 1,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "moe_intermediate_size": 64,
}
_GPT_OSS = _ONE_WINDOW | {
    "model_type": "gpt_oss",
    "attention_bias": True,
    "tie_word_embeddings": False,
    "rope_parameters": _YARN | {"truncate": False},
    "intermediate_size": 64,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "swiglu_limit": 1.5,
    "swiglu_alpha": 1.702,
}
_GEMMA4 = _ONE_WINDOW | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "per_layer_config": {"1": {"head_dim": 128}, "3": {"head_dim": 128}},
    "rope_parameters": {
        "sliding_attention": _ROPE,
        "full_attention": _ROPE | {"rope_type": "proportional", "partial_rotary_factor": 0.25},
    },
    "hidden_activation": "gelu_pytorch_tanh",
    "final_logit_softcapping": 8.0,
    "attention_k_eq_v": False,
    "use_double_wide_mlp": False,
    "enable_moe_block": False,
    "hidden_size_per_layer_input": 0,
}
_GPT2 = {
    "model_type": "gpt2",
    "vocab_size": VOCAB_SIZE,
    "n_embd": 128,
    "n_inner": 160,
    "n_head": 2,
    "n_layer": 2,
    "n_positions": 2**13,
    "layer_norm_epsilon": 1e-5,
    "activation_function": "gelu_new",
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
}
_BERT = _SIZES | {
    "model_type": "bert",
    "hidden_act": "gelu",
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 2**11,
    "type_vocab_size": 2,
}
_CLASSIFIER = (
    DenseSpec(name="classifier.dense", in_features=128, out_features=128, activation="tanh"),
    DenseSpec(name="classifier.out_proj", in_features=128, out_features=1, activation="sigmoid"),
)

FAMILIES = {
    "llama": Family("LlamaForCausalLM", _LLAMA, in_small_profile=True),
    "qwen3": Family("Qwen3ForCausalLM", _QWEN3, in_small_profile=True),
    "mistral": Family(
        "MistralForCausalLM", _LLAMA | {"model_type": "mistral", "sliding_window": 11}
    ),
    "qwen2": Family("Qwen2ForCausalLM", _ONE_WINDOW | {"model_type": "qwen2"}),
    "phi3": Family("Phi3ForCausalLM", _PHI3),
    "gemma2": Family("Gemma2ForCausalLM", _GEMMA2),
    "gemma3": Family("Gemma3ForCausalLM", _GEMMA3),
    "gpt2": Family("GPT2LMHeadModel", _GPT2, seeded_weights.gpt2),
    "mixtral": Family("MixtralForCausalLM", _MOE | {"model_type": "mixtral"}),
    "qwen3-moe": Family("Qwen3MoeForCausalLM", _QWEN3_MOE),
    "gpt-oss": Family("GptOssForCausalLM", _GPT_OSS, seeded_decoders.gpt_oss, ReferenceGptOss),
    "gemma4": Family("Gemma4ForCausalLM", _GEMMA4, seeded_decoders.gemma4, ReferenceGemma4),
    "deepseek-v3": Family(
        "DeepseekV3ForCausalLM", _DEEPSEEK, seeded_decoders.deepseek, ReferenceDeepseek
    ),
    "granite-hybrid": Family(
        "GraniteMoeHybridForCausalLM",
        _GRANITE_HYBRID,
        seeded_decoders.granite_hybrid,
        ReferenceGraniteHybrid,
    ),
    "qwen3_5-moe": Family(
        "Qwen3_5MoeForCausalLM",
        _QWEN3_5,
        seeded_decoders.qwen3_5,
        ReferenceQwen35,
        in_small_profile=True,
        kin=("qwen3_5_text",),
    ),
    "bert": Family(
        "BertModel",
        _BERT,
        seeded_weights.bert_like,
        ReferenceEncoder,
        PoolingSpec(task="embed", mode="mean", causal=False, normalize=True),
        in_small_profile=True,
    ),
    "roberta": Family(
        "RobertaForSequenceClassification",
        _BERT | {"model_type": "roberta", "type_vocab_size": 1, "id2label": {"0": "relevant"}},
        seeded_weights.bert_like,
        ReferenceEncoder,
        PoolingSpec(task="score", mode="cls", causal=False, layers=_CLASSIFIER),
    ),
    "qwen3-embedding": Family(
        "Qwen3Model",
        _QWEN3,
        pooling=PoolingSpec(task="embed", mode="last", causal=True, normalize=True),
    ),
}


LONG_MODEL, DEEP_MODEL = "llama-long", "llama-deep"
LARGE_VOCABULARY_MODEL, FLAGS_MODEL = "llama-large-vocabulary", "llama-heads-of-128"
_THIN = _LLAMA | {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
}
_LLAMA_VARIANTS = {
    # Each frequency is a power of two, so that float32 holds the angles of far positions exactly.
    LONG_MODEL: _THIN
    | {"max_position_embeddings": 2**18, "rope_parameters": _ROPE | {"rope_theta": 2.0**32}},
    DEEP_MODEL: _THIN | {"num_hidden_layers": 65},
    LARGE_VOCABULARY_MODEL: _THIN | {"vocab_size": 2**18 + 3, "tie_word_embeddings": True},
    # Nearly every kernel takes the heads of Llama 3 8B.
    FLAGS_MODEL: _LLAMA | {"head_dim": 128, "num_key_value_heads": 1},
}
"""The configs of Llamas that each go to the far end of one axis."""
_EXPERT_COUNTS = "num_local_experts", "num_experts", "n_routed_experts"


def write_checkpoint(folder: Path, name: str, *, all_experts: bool = False) -> ModelSpec:
    """Writes a family's seeded weights to `folder`, and returns the model's spec.

    With `all_experts` the router picks every expert, so rounding cannot change its choice.
    """
    family = FAMILIES[BASE_FAMILY if name in _LLAMA_VARIANTS else name]
    config = _LLAMA_VARIANTS.get(name, family.config)
    if all_experts and config.get("num_experts_per_tok"):
        count = next(config[key] for key in _EXPERT_COUNTS if key in config)
        groups = {"topk_group": config["n_group"]} if "n_group" in config else {}
        config = config | {"num_experts_per_tok": count} | groups
    tensors = family.tensors(config)
    for dense in family.pooling.layers if family.pooling else ():
        tensors.matrix(dense.name, dense.out_features, dense.in_features, bias=dense.bias)
    if name == BASE_FAMILY:
        tensors["model.embed_tokens.weight"][POISON_TOKEN] = np.nan
        tensors["lm_head.weight"][POISON_TOKEN] = 0  # never the likeliest, so never fed back
    path = folder / f"{name}.safetensors"
    save_file(dict(tensors), path)
    return ModelSpec(
        architecture=family.architecture,
        config=config,
        weight_files=(str(path),),
        dtype="float32",
        vocab_size=config["vocab_size"],
        max_length=config.get("max_position_embeddings") or config["n_positions"],
        pooling=family.pooling,
        checks_weights=name != BASE_FAMILY,
    )


def reference_for(
    spec: ModelSpec,
    precision: Precision | None = None,
    observe: Observer | None = None,
    tensors: Mapping[str, HostArray] | None = None,
) -> Reference:
    model_type = str(spec.config.get("model_type")).removeprefix("xlm-")
    for family in FAMILIES.values():
        if model_type in (family.config["model_type"], *family.kin):
            return family.reference(spec, precision, observe, tensors)
    raise NotRun(f"the suite has no reference for {spec.architecture}")

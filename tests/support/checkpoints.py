"""Checkpoints for tests: the name of a real one, and small seeded ones saved by transformers."""

from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

_FAMILY_SETTINGS = {
    "gpt2": {"n_inner": 104},
    "phi3": {"pad_token_id": 0},
    "gemma2": {"query_pre_attn_scalar": 24, "sliding_window": 9, "attn_logit_softcapping": 2.0},
    "gemma3_text": {"query_pre_attn_scalar": 24, "sliding_window": 9, "sliding_window_pattern": 2},
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 40},
}
_SPECIAL_TOKENS = ["<pad>", "<start>", "<end>"]
_CHAT_TEMPLATE = (
    "{% for message in messages %}<start>{{ message.role }}\n{{ message.content }}<end>\n"
    "{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def save_tiny_model(
    folder, family="llama", *, dtype=torch.float32, head="ForCausalLM", **overrides
):
    """Saves a seeded model of a transformers `model_type`, with a byte-level tokenizer.

    Its weights are large enough that a wrong rope, window or norm moves the logprobs.
    """
    settings = {
        "vocab_size": 259,
        "hidden_size": 64,
        "intermediate_size": 104,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    settings |= _FAMILY_SETTINGS.get(family, {}) | overrides
    config = transformers.AutoConfig.for_model(family, **settings)
    model = getattr(transformers, f"AutoModel{head}").from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        is_gain = ("norm" in name.lower() or "ln_" in name) and name.endswith("weight")
        mean, std = (0 if "gemma" in family else 1, 0.3) if is_gain else (0, 0.2)
        parameter.data.normal_(mean, std, generator=generator)
    model.to(dtype).save_pretrained(folder)
    _byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def _byte_tokenizer():
    pieces = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    pad, start, end = _SPECIAL_TOKENS
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        bos_token=start,
        eos_token=end,
        chat_template=_CHAT_TEMPLATE,
    )

"""Finds the kinds of op that `--only` selects for timing."""

from ferrule.conformance.reruns import FUSED_BLOCKS, OP_TIERS
from ferrule.conformance.suite import Patterns, check_names
from ferrule.core.errors import ConfigError

OP_CHECKS = *OP_TIERS, FUSED_BLOCKS
"""Patterns for the checks that are about single ops."""

_OTHER_KINDS = {
    "logits": ("linear",),
    "quantization": ("linear", "gated_mlp", "mlp", "routed_experts", "experts"),
    **dict.fromkeys(("packed_radius", "packed_bias"), ("packed_attention",)),
    "rope": ("attention",),  # which applies it
    **dict.fromkeys(("greedy", "penalties", "noise", "filters", "sampler_batches"), ("sampler",)),
    "non_finite_logits": ("sampler", "logprobs"),
}
"""The kinds that a check is about, besides the one that it is named after."""


def kinds_checked_by(only: Patterns) -> set[str]:
    kinds: set[str] = set()
    for name in check_names(only, with_model=True):
        tier, _, word = name.replace("-", "_").partition(".")
        if tier in OP_TIERS:
            word = word.removeprefix("quantized_")
            kinds |= {word, *_OTHER_KINDS.get(word, ())} if tier == "ops" else {tier}
        elif name == FUSED_BLOCKS:
            kinds.add("decoder_block")
    if not kinds:
        raise ConfigError(
            "--only selects no op for --bench to time; name a check of the tier ops or attention, "
            "such as ops.linear"
        )
    return kinds

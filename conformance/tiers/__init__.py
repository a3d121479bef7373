"""Collects all checks in running order, each after those that it depends on."""

from ferrule.conformance.tiers import (
    aot,
    attention,
    attention_sizes,
    checkpoint,
    collectives,
    engine,
    engine_sizes,
    flags,
    graphs,
    memory,
    models,
    packaging,
    pooling,
    precision,
    sampling,
)
from ferrule.conformance.tiers.ops import (
    device,
    elementwise,
    indexing,
    linear,
    logprobs,
    mlps,
    norms,
    packed_attention,
    quantization,
    results,
    sampler,
    self_check,
    slot_rows,
)

CHECKPOINT_TIER = checkpoint.checks.tier
"""The tier that runs only with `--model`."""

_MODULES = (
    packaging,
    device,
    linear,
    elementwise,
    norms,
    mlps,
    quantization,
    indexing,
    results,
    packed_attention,
    slot_rows,
    logprobs,
    sampler,
    attention,
    attention_sizes,
    self_check,
    models,
    graphs,
    aot,
    memory,
    sampling,
    engine,
    engine_sizes,
    flags,
    pooling,
    precision,
    collectives,
    checkpoint,
)
CHECKS = {check.name: check for module in _MODULES for check in module.checks.registered}

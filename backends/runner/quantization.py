"""Checks that the chosen ops do what the quantisation flags ask, and reports what they hold."""

import logging
from typing import Any

from ferrule.backends.runner.op_table import OpTable, formats_of
from ferrule.core.contract.attention import AttentionSpec
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.device import Precision, numpy_type
from ferrule.core.contract.latent import LatentAttention
from ferrule.core.contract.model import Weights
from ferrule.core.errors import ConfigError
from ferrule.models.loader.quantized import QuantizedWeights

logger = logging.getLogger(__name__)

_NEGLIGIBLE_SHARE = 0.02
"""The share of the weights' memory up to which dequantising goes unreported, as for a router."""


def packed_formats(ops: OpTable[Any]) -> list[str]:
    """Describes the formats in which the chosen ops keep their matrices."""
    formats = (each for op in ops.built for each in formats_of(op.spec))
    return list(dict.fromkeys(each.describe() for each in formats if each))


def check_flags_are_obeyed(backend: Backend, ops: OpTable[Any]) -> None:
    """Refuses a `--quantization` that would save nothing, or an ignored `--kv-cache-dtype`."""
    quantization, kv_type = backend.config.spec.quantization, backend.settings.kv_cache_type
    if quantization and quantization.at_load and not packed_formats(ops):
        reasons = "".join(f"; {fallback}" for fallback in ops.fallbacks)
        raise ConfigError(
            f"--quantization {quantization.method}: device {backend.name!r} has no kernel for it "
            f"in this model, so it would save no memory{reasons}"
        )
    attentions = (getattr(op.spec, "attention", op.spec) for op in ops.built)
    kv_types = {spec.kv_cache_type for spec in attentions if isinstance(spec, AttentionSpec)}
    if kv_type and kv_types != {kv_type}:
        reason = "its attention does not pass it on" if kv_types else "it keeps no paged KV cache"
        if any(op.kind == LatentAttention.kind for op in ops.built):
            reason = "latent attention has no such cache"
        raise ConfigError(f"--kv-cache-dtype {kv_type} does not fit this model: {reason}")


def report_dequantized(
    backend: Backend, precision: Precision, weights: Weights, weight_bytes: int
) -> None:
    """Logs the cost of the quantised matrices that were read as floats, out of `weight_bytes`."""
    if not isinstance(weights, QuantizedWeights):
        return
    counts = weights.dequantized_values
    as_floats = counts.total() * numpy_type(precision.weights).itemsize
    if as_floats > _NEGLIGIBLE_SHARE * weight_bytes:
        logger.warning(
            "device %r has no kernel for some of the matrices (%s), so they are dequantised and "
            "take %s MiB as %s, in place of %s MiB",
            backend.name,
            "; ".join(counts),
            f"{as_floats / 2**20:,.1f}",
            precision.weights,
            f"{weights.dequantized_bytes / 2**20:,.1f}",
        )

"""Computes rope's rotations for each kind of rope scaling."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ferrule.conformance.check import NotRun
from ferrule.conformance.reference import ops
from ferrule.core.contract.device import HostArray


def rope_freqs_cis(settings: Mapping[str, Any], head_size: int, positions: HostArray) -> HostArray:
    """Returns complex `[positions, head_size / 2]` rotations from float32 angles, as trained."""
    kind, theta = settings.get("rope_type", "default"), settings["rope_theta"]
    pairs, factor = np.arange(head_size // 2), settings.get("factor", 1)
    trained_length = settings.get("original_max_position_embeddings", 1)
    inv_freq = theta ** (-2 * pairs / head_size)
    extrapolation: HostArray | float = 1.0  # the part of each frequency that is not scaled
    attention_factor = 1.0
    if kind == "linear":
        extrapolation = 0.0
    elif kind == "proportional":  # the slower pairs do not turn
        turning = int(settings.get("partial_rotary_factor", 1) * head_size // 2)
        inv_freq, extrapolation = inv_freq * (pairs < turning), 0.0
    elif kind == "divided":  # as a GGUF file gives Llama 3's scaling
        inv_freq = inv_freq / np.array(settings["factors"])
    elif kind == "llama3":
        edges = settings["low_freq_factor"], settings["high_freq_factor"]
        extrapolation = np.interp(inv_freq * trained_length / (2 * np.pi), edges, (0, 1))
    elif kind == "yarn":
        rotations = np.array([settings.get("beta_fast") or 32, settings.get("beta_slow") or 1])
        low, high = head_size / 2 * np.emath.logn(theta, trained_length / (2 * np.pi * rotations))
        if settings.get("truncate", True):
            low, high = np.floor(low), np.ceil(high)
        extrapolation = np.interp(pairs, (max(low, 0), min(high, head_size - 1)), (1, 0))
        above, below = settings.get("mscale"), settings.get("mscale_all_dim")
        above, below = (above, below) if above and below else (1, 0)
        growth = np.log(max(factor, 1)) / 10
        attention_factor = settings.get("attention_factor") or (1 + above * growth) / (
            1 + below * growth
        )
    elif kind == "longrope":
        is_long = len(positions) > trained_length
        inv_freq = inv_freq / np.array(settings["long_factor" if is_long else "short_factor"])
        stretch = np.log(max(factor, 1)) / np.log(trained_length)
        attention_factor = settings.get("attention_factor") or np.sqrt(1 + stretch)
    elif kind != "default":
        raise NotRun(f"the suite has no reference for rope of type {kind}")
    inv_freq = inv_freq * (extrapolation + (1 - extrapolation) / factor)
    angles = positions.astype(np.float32)[:, None] * inv_freq.astype(np.float32)
    freqs_cis: HostArray = attention_factor * np.exp(1j * ops.to_f64(angles))
    return freqs_cis

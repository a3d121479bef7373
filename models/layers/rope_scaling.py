"""The kinds of rope scaling that a config's `rope_type` may name."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from ferrule.core.contract.device import HostArray

RopeParameters = Mapping[str, Any]
_Scaling = Callable[[HostArray, RopeParameters], tuple[HostArray, float]]
"""A function that returns the scaled frequencies, and the factor on the cosines and sines."""


def _unscaled(frequencies: HostArray, parameters: RopeParameters) -> tuple[HostArray, float]:
    return frequencies, 1.0


def _linear(frequencies: HostArray, parameters: RopeParameters) -> tuple[HostArray, float]:
    return frequencies / parameters["factor"], 1.0


def _divided(frequencies: HostArray, parameters: RopeParameters) -> tuple[HostArray, float]:
    """Divides each frequency by its own factor, which is how GGUF stores Llama 3's scaling."""
    return frequencies / np.reshape(parameters["factors"], frequencies.shape), 1.0


def _proportional(frequencies: HostArray, parameters: RopeParameters) -> tuple[HostArray, float]:
    """Turns only the fastest pairs of a head, as Gemma 4 does."""
    turning = int(parameters.get("partial_rotary_factor", 1) * len(frequencies))
    return frequencies * (np.arange(len(frequencies)) < turning) / parameters.get("factor", 1), 1.0


def _blend(frequencies: HostArray, factor: float, ramp: HostArray) -> HostArray:
    """Divides the frequencies by `factor` where `ramp` is 1, and keeps them where it is 0."""
    ramp = ramp.clip(0, 1)
    blended: HostArray = frequencies * (1 - ramp) + frequencies / factor * ramp
    return blended


def _llama3(frequencies: HostArray, parameters: RopeParameters) -> tuple[HostArray, float]:
    rotations = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
    low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
    ramp = (high - rotations) / max(high - low, 1e-9)
    return _blend(frequencies, parameters["factor"], ramp), 1.0


def yarn_mscale(factor: float, weight: float) -> float:
    """Returns YaRN's factor on queries and on keys, which offsets a stretched rope's flatness."""
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(frequencies: HostArray, parameters: RopeParameters) -> tuple[HostArray, float]:
    factor, pairs = parameters["factor"], len(frequencies)

    def pair_with_rotations(rotations: float) -> float:
        wavelength = parameters["original_max_position_embeddings"] / rotations
        return pairs * math.log(wavelength / (2 * math.pi), parameters["rope_theta"])

    mscale = partial(yarn_mscale, factor)
    first = pair_with_rotations(parameters.get("beta_fast") or 32)
    last = pair_with_rotations(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    ramp = (np.arange(pairs) - first) / (last - first or 1e-3)

    attention_factor = parameters.get("attention_factor")
    if attention_factor is None:
        weight, all_dim = parameters.get("mscale"), parameters.get("mscale_all_dim")
        attention_factor = mscale(weight) / mscale(all_dim) if weight and all_dim else mscale(1)
    return _blend(frequencies, factor, ramp), attention_factor


def _longrope(frequencies: HostArray, parameters: RopeParameters) -> tuple[HostArray, float]:
    # `length` is the length of the table, and `resolve_longrope` has filled in `factor`.
    trained = parameters["original_max_position_embeddings"]
    factors = parameters["long_factor" if parameters["length"] > trained else "short_factor"]
    attention_factor = parameters.get("attention_factor")
    if attention_factor is None:
        attention_factor = math.sqrt(1 + math.log(max(parameters["factor"], 1), trained))
    return frequencies / np.reshape(factors, frequencies.shape), attention_factor


SCALINGS: dict[str, _Scaling] = {
    "default": _unscaled,
    "divided": _divided,
    "linear": _linear,
    "llama3": _llama3,
    "longrope": _longrope,
    "proportional": _proportional,
    "yarn": _yarn,
}

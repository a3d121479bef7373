"""Writes the base model in bfloat16 with unequally scaled channels, as large models have.

Each scale is a power of two that the next matrix undoes, so exact results do not change. Only
integers that share a scale, and float16's narrow range, lose accuracy.
"""

from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ferrule.conformance import seeded_weights
from ferrule.conformance.families import BASE_FAMILY, FAMILIES
from ferrule.core.config import ModelSpec
from ferrule.core.contract.device import HostArray

_FAMILY = FAMILIES[BASE_FAMILY]
_HEAD_SIZE = _FAMILY.config["head_dim"]
_KV_HEADS = _FAMILY.config["num_key_value_heads"]
_GROUP_SIZE = _FAMILY.config["num_attention_heads"] // _KV_HEADS

_Layer = dict[str, HostArray]
"""One layer's weights, keyed by the last part of the module name. Rescaled in place."""


def _outliers(layer: _Layer) -> None:
    """Makes a few input channels of each product 16,384 times as large as the rest."""
    channels, factor = [3, 70, 101], 2.0**14
    for source, readers in {
        "up_proj": ["down_proj"],
        "input_layernorm": ["q_proj", "k_proj", "v_proj"],
        "post_attention_layernorm": ["gate_proj", "up_proj"],
    }.items():
        layer[source][channels] *= factor
        for reader in readers:
            layer[reader][:, channels] /= factor


def _heads(layer: _Layer) -> None:
    """Scales one KV head above float16's range, and the other below it."""
    factors = np.resize([2.0**18, 2.0**-22], _KV_HEADS)
    for_kv, for_queries = (np.repeat(factors, n * _HEAD_SIZE) for n in (1, _GROUP_SIZE))
    layer["k_proj"] *= for_kv[:, None]
    layer["q_proj"] /= for_queries[:, None]
    layer["v_proj"] *= for_kv[:, None]
    layer["o_proj"] /= for_queries


RESCALINGS: dict[str, Callable[[_Layer], None]] = {"outliers": _outliers, "heads": _heads}


def write_rescaled(folder: Path, rescaling: str) -> ModelSpec:
    config = _FAMILY.config
    tensors = seeded_weights.llama_like(config)
    for index in range(config["num_hidden_layers"]):
        names = (name for name in tensors if name.startswith(f"model.layers.{index}."))
        RESCALINGS[rescaling]({name.split(".")[-2]: tensors[name] for name in names})
    path = folder / f"{rescaling}.safetensors"
    save_file({name: each.astype(ml_dtypes.bfloat16) for name, each in tensors.items()}, path)
    return ModelSpec(
        architecture=_FAMILY.architecture,
        config=config,
        weight_files=(str(path),),
        dtype="bfloat16",
        vocab_size=config["vocab_size"],
        max_length=config["max_position_embeddings"],
    )

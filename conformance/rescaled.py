"""The base model in bfloat16, with channels scaled unequally as those of large models are.

Each scaling is by a power of two and is undone by the next matrix, so no result changes. Floats
do not notice it. Integers that share a step size, and float16's narrow range, do.
"""

from collections.abc import Callable
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from ferrule.conformance import seeded
from ferrule.conformance.families import BASE_FAMILY, FAMILIES
from ferrule.core.config import ModelSpec
from ferrule.core.contract.device import HostArray

_FAMILY = FAMILIES[BASE_FAMILY]
_HEAD_SIZE = _FAMILY.config["head_dim"]
_KV_HEADS = _FAMILY.config["num_key_value_heads"]
_GROUP_SIZE = _FAMILY.config["num_attention_heads"] // _KV_HEADS

_Layer = dict[str, HostArray]
"""One layer's weights by the last word of their module's name, to be changed in place."""


def _outliers(layer: _Layer) -> None:
    """A few inputs of the products are 16,384 times the rest."""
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
    """One head's keys and values lie above float16's range, and the other's below it."""
    factors = np.resize([2.0**18, 2.0**-22], _KV_HEADS)
    for_kv, for_queries = (np.repeat(factors, n * _HEAD_SIZE) for n in (1, _GROUP_SIZE))
    layer["k_proj"] *= for_kv[:, None]
    layer["q_proj"] /= for_queries[:, None]
    layer["v_proj"] *= for_kv[:, None]
    layer["o_proj"] /= for_queries


RESCALINGS: dict[str, Callable[[_Layer], None]] = {"outliers": _outliers, "heads": _heads}


def write_rescaled(folder: Path, rescaling: str) -> ModelSpec:
    config = _FAMILY.config
    tensors = seeded.llama_like(config)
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

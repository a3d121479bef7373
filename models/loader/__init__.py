"""Reads checkpoints: their file formats, and each tensor-parallel rank's shards of them."""

from ferrule.core.config import EngineConfig
from ferrule.core.contract.model import Weights
from ferrule.models.loader.dummy import DummyWeights
from ferrule.models.loader.safetensors import SafetensorsWeights


def open_weights(config: EngineConfig) -> Weights:
    """Opens the model's tensors in the format that `--load-format` selects."""
    if config.load_format == "dummy":
        return DummyWeights(config.spec.dtype)
    return SafetensorsWeights(
        config.spec.weight_files,
        checks_values=config.spec.checks_weights,
        as_float16=config.dtype == "float16",
    )

"""A GGUF checkpoint, as the rest of the frontend sees it."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from transformers import PreTrainedTokenizerFast

from ferrule.core.weight_format import WeightFormat
from ferrule.frontend.checkpoint.files import CheckpointFiles

PoolingMode = Literal["mean", "cls", "last"]


@dataclass(kw_only=True)
class GGUFFiles(CheckpointFiles):
    """Presents a GGUF file's metadata as config files. No file that lies beside it is read."""

    model: str
    folder: Path
    paths: tuple[str, ...]
    """The file, or each part of a split set."""
    configs: Mapping[str, dict[str, Any]]
    """What each of transformers' JSON files would hold, by its name."""
    formats: dict[str, WeightFormat | None]
    """The format of each matrix, by transformers' name for it."""
    is_quantized: bool
    pooling_mode: PoolingMode | None
    """How the model pools, if it is an embedder."""
    load_tokenizer: Callable[[], PreTrainedTokenizerFast] | None
    """Builds the tokenizer, or raises `ModelError`. None if the file has no vocabulary."""

    def __post_init__(self) -> None:
        super().__init__(self.model, self.folder)

    def find(self, name: str) -> Path | None:
        return None

    def names(self) -> list[str]:
        return []

    def read_json(self, name: str) -> dict[str, Any] | None:
        return super().read_json(name) or deepcopy(self.configs.get(name))

"""Loads Mistral's Tekken tokenizer from `tekken.json`, and repairs bad conversions of it."""

from pathlib import Path
from typing import Any

import tokenizers
from transformers import PreTrainedTokenizerFast

from ferrule.frontend.checkpoint.files import CheckpointFiles
from ferrule.frontend.checkpoint.gguf.pre_tokenizers import PRE_TOKENIZERS

_TEKKEN_PATTERN = PRE_TOKENIZERS["tekken"].patterns[0]
_LLAMA_3_PATTERN = PRE_TOKENIZERS["llama3"].patterns[0]
# These tell Tekken's vocabulary from any other, whatever the model is called.
_TEKKEN_TOKENS = {1278: "Ġthe", 50_000: "Ġempower", 131_000: "Ġsynchronize"}


def load_tekken_tokenizer(files: CheckpointFiles, path: Path) -> PreTrainedTokenizerFast:
    """Converts a `tekken.json`.

    Raises `ImportError` if the file does not list its special tokens and mistral-common, which
    knows them, is not installed. That package also supplies a missing chat template.
    """
    # This imports mistral-common, which is slow.
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    files.find("chat_template.json")  # the converter looks for templates beside the file
    template = (files.read_json("tokenizer_config.json") or {}).get("chat_template")
    source: PreTrainedTokenizerFast = convert_tekken_tokenizer(
        str(path), None if files.find("chat_template.jinja") else template
    )
    # Mistral starts every text with BOS, and the converter does not.
    source.add_bos_token = True  # type: ignore[misc]
    return source


def repair_tekken_split(steps: list[dict[str, Any]], backend: tokenizers.Tokenizer) -> None:
    """Puts Tekken's pattern in a pre-tokenizer's `steps`, if its vocabulary has Llama 3's.

    Mistral Small 3.1's `tokenizer.json` was converted with that default. transformers' own repair
    goes by the model's type and version, so it misses some copies and changes other vocabularies.
    """
    if all(backend.id_to_token(i) == token for i, token in _TEKKEN_TOKENS.items()):
        for step in steps:
            if step.get("pattern") == {"Regex": _LLAMA_3_PATTERN}:
                step["pattern"] = {"Regex": _TEKKEN_PATTERN}

"""Fetches a checkpoint's tokenizer and chat templates, and loads them."""

from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.server.files import CheckpointFiles, one_line, open_checkpoint
from ferrule.server.tokenizer import Tokenizer

_SETTINGS_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_OLDER_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt")


def load_tokenizer(options: EngineOptions, chat_template: str | None = None) -> Tokenizer:
    """`chat_template` is a Jinja file or the template itself, and replaces the checkpoint's."""
    template = None if chat_template is None else _read_template(chat_template)
    files = open_checkpoint(options.model, options.revision)
    folder = _fetch(files)
    if folder is None:
        return Tokenizer(None)
    try:
        source = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # tokenizers raises plain Exception
        raise files.error(f"its tokenizer cannot be read ({one_line(error)})") from None
    if not isinstance(source, PreTrainedTokenizerFast):
        raise files.error(f"its tokenizer, {type(source).__name__}, has no tokenizer.json form")
    return Tokenizer(source, template)


def _fetch(files: CheckpointFiles) -> Path | None:
    """The tokenizer's folder. Given none of its files, transformers makes up an empty one."""
    for name in _SETTINGS_FILES:
        files.find(name)
    if path := files.find("tokenizer.json"):
        return path.parent
    found = [path for name in _OLDER_VOCABULARY_FILES if (path := files.find(name))]
    return found[0].parent if found else None


def _read_template(file_or_text: str) -> str:
    if "{{" in file_or_text or "{%" in file_or_text:
        return file_or_text
    try:
        return Path(file_or_text).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template: {one_line(error)}") from None

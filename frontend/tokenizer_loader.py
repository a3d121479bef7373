"""Fetches a checkpoint's tokenizer and chat templates, and loads them."""

import logging
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.frontend.checkpoint.files import CheckpointFiles, one_line, open_checkpoint
from ferrule.frontend.checkpoint.sentence_text import tokenizer_arguments
from ferrule.frontend.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_SETTINGS_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)
_OLDER_VOCABULARY_FILES = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt")
_TEMPLATE_FOLDER = "additional_chat_templates/"


def load_tokenizer(
    options: EngineOptions, chat_template: str | None = None, *, pools: bool = False
) -> Tokenizer:
    """`chat_template` is a Jinja file or the template itself, and replaces the checkpoint's.

    For a model that `pools`, the tokenizer gets the arguments that sentence-transformers stored.
    """
    template = None if chat_template is None else _read_template(chat_template)
    files = open_checkpoint(options.model, options.revision, options.download_dir)
    folder = _fetch(files)
    if folder is None:
        logger.warning("%s has no tokenizer.json: it takes and gives token ids only", files.model)
        return Tokenizer(None)
    arguments = tokenizer_arguments(files) if pools else {}
    try:
        source = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, **arguments)
    except Exception as error:  # tokenizers raises plain Exception
        raise files.error(f"its tokenizer cannot be read ({one_line(error)})") from None
    if not isinstance(source, PreTrainedTokenizerFast):
        raise files.error(f"its tokenizer, {type(source).__name__}, has no tokenizer.json form")
    if not (pools or template or source.chat_template):
        source.chat_template = _processor_template(files)
    files.report_unseen()
    return Tokenizer(source, template)


def _fetch(files: CheckpointFiles) -> Path | None:
    """The tokenizer's folder. Given none of its files, transformers makes up an empty one."""
    for name in _SETTINGS_FILES:
        files.find(name)
    path = files.find("tokenizer.json")
    files.require_seen("tokenizer.json", "tokenizer_config.json")
    # The template for tools is asked for by name too, since not every mirror lists its files.
    templates = {name for name in files.names() if name.startswith(_TEMPLATE_FOLDER)}
    for name in sorted(templates | {_TEMPLATE_FOLDER + "tool_use.jinja"}):
        files.find(name)
    for name in (files.read_json("tokenizer_config.json") or {}).get("fast_tokenizer_files") or ():
        files.find(name)
    if path is not None:
        return path.parent
    found = [path for name in _OLDER_VOCABULARY_FILES if (path := files.find(name))]
    return found[0].parent if found else None


def _processor_template(files: CheckpointFiles) -> str | None:
    """Where models that also read images used to keep it. `AutoTokenizer` does not look there."""
    stored = files.read_json("chat_template.json")
    if stored is None:
        return None
    if not isinstance(template := stored.get("chat_template"), str):
        raise files.error("chat_template.json is damaged (it has no chat_template)")
    return template


def _read_template(file_or_text: str) -> str:
    if "{{" in file_or_text or "{%" in file_or_text:
        return file_or_text
    try:
        return Path(file_or_text).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template: {one_line(error)}") from None

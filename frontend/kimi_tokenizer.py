"""Builds Kimi's tokenizer from its `tiktoken.model`, without the checkpoint's own code."""

import base64
from pathlib import Path
from typing import Any

from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter

from ferrule.frontend.checkpoint.files import CheckpointFiles

_VOCABULARY_FILE = "tiktoken.model"
_REMOTE_CLASS = "tokenization_kimi.TikTokenTokenizer"
_MAX_ADDED_TOKENS = 258

# A tiktoken file does not hold its split. Kimi's is in the remote class.
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_PATTERN = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Converter(TikTokenConverter):
    @staticmethod
    def load_tiktoken_bpe(tiktoken_url: str) -> dict[bytes, int]:
        """Reads the ranks. tiktoken's reader caches a file by its path, and misses a change."""
        try:
            words = Path(tiktoken_url).read_text(encoding="utf-8-sig").split()
            pairs = zip(words[::2], words[1::2], strict=True)
            ranks = {base64.b64decode(token): int(rank) for token, rank in pairs}
        except ValueError:
            raise ValueError(f"{_VOCABULARY_FILE} is not a list of tokens and ranks") from None
        if set(ranks.values()) != set(range(len(ranks))) or sum(len(t) == 1 for t in ranks) != 256:
            raise ValueError(f"{_VOCABULARY_FILE} lacks some tokens")
        return ranks


def has_kimi_tokenizer(files: CheckpointFiles) -> bool:
    """Whether a checkpoint names Kimi's tokenizer class and has its vocabulary."""
    auto_map = (files.read_json("tokenizer_config.json") or {}).get("auto_map")
    if _REMOTE_CLASS not in str(auto_map):  # it has several forms, and may name a repository too
        return False
    path = files.find(_VOCABULARY_FILE)
    files.require_verified(_VOCABULARY_FILE)
    return path is not None


def load_kimi_tokenizer(files: CheckpointFiles) -> PreTrainedTokenizerFast:
    """Converts the vocabulary. Raises `ValueError` if the checkpoint's files do not agree."""
    settings = files.read_json("tokenizer_config.json") or {}
    vocabulary = str(files.folder / _VOCABULARY_FILE)
    backend = _Converter(vocabulary, _PATTERN).converted()  # type: ignore[no-untyped-call]
    added = _added_tokens(settings.get("added_tokens_decoder") or {}, backend.get_vocab_size())
    backend.add_tokens(list(added.values()))
    if any(backend.token_to_id(token.content) != i for i, token in added.items()):
        raise ValueError("tokenizer_config.json adds a token that is there already")
    names = ("bos_token", "eos_token", "unk_token", "pad_token")
    named = {name: _content(settings[name]) for name in names if settings.get(name)}
    path = files.find("chat_template.jinja")
    template = path.read_text(encoding="utf-8-sig") if path else settings.get("chat_template")
    return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **named)


def _added_tokens(stored: dict[str, Any], first_id: int) -> dict[int, AddedToken]:
    """Returns the tokens after the vocabulary by id, with Kimi's names for the gaps."""
    by_id = {int(token_id): token for token_id, token in stored.items()}
    if min(by_id, default=None) != first_id or max(by_id) >= first_id + _MAX_ADDED_TOKENS:
        raise ValueError(
            f"the added tokens in tokenizer_config.json do not follow the {first_id} tokens of "
            f"{_VOCABULARY_FILE}"
        )
    added = {}
    for i in range(first_id, max(by_id) + 1):
        token = by_id.get(i, {"content": f"<|reserved_token_{i}|>", "special": True})
        special = token.get("special", False)
        added[i] = AddedToken(token["content"], special=special, normalized=False)
    return added


def _content(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else token["content"]

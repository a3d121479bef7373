"""Decodes a sequence's tokens one at a time, and defines the deltas that carry its output."""

import codecs
from collections.abc import Collection

from ferrule.frontend.tokenizer import Tokenizer


class IncrementalDetokenizer:
    """Keeps the bytes of an unfinished character until the token that finishes it."""

    def __init__(
        self, tokenizer: Tokenizer, *, skip_special_tokens: bool, kept_ids: Collection[int] = ()
    ) -> None:
        """`kept_ids` are spelled out even if they are special tokens."""
        self._tokenizer = tokenizer
        self._kept_ids = kept_ids
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    @property
    def is_inside_character(self) -> bool:
        return bool(self._utf8.getstate()[0])

    def skips(self, token_id: int) -> bool:
        return token_id in self._skipped and token_id not in self._kept_ids

    def add(self, token_id: int) -> str:
        if self.skips(token_id):
            return ""
        return self._utf8.decode(self._tokenizer.token_bytes(token_id))


def num_prefix_spaces(tokenizer: Tokenizer, token_id: int, text: str) -> int:
    """How many spaces the token's `text` loses when it starts a text.

    SentencePiece puts a space before the first word, and its decoder takes that off again.
    """
    if tokenizer.source is None or not text.startswith(" "):
        return 0
    alone: str = tokenizer.source.backend_tokenizer.decode([token_id], skip_special_tokens=False)
    return max(0, _num_leading_spaces(text) - _num_leading_spaces(alone))


def _num_leading_spaces(text: str) -> int:
    return len(text) - len(text.lstrip(" "))

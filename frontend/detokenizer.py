"""Decodes a sequence's tokens to text, one token at a time."""

import codecs
from collections.abc import Collection, Sequence

from tokenizers.decoders import DecodeStream

from ferrule.frontend.tokenizer import Tokenizer

_MAX_PENDING_BYTES = 3  # of an unfinished UTF-8 character


class IncrementalDetokenizer:
    """Returns the text that each token adds, using the tokenizer's `DecodeStream`.

    A `DecodeStream` holds back all text that ends in U+FFFD, and decodes it again at each step. On
    invalid UTF-8 that takes quadratic time, and at the end of a sequence the held text is lost. So
    a token that the stream holds back is decoded from its bytes, and only an unfinished character
    waits for the next token.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_token_ids: Sequence[int] = (),
        *,
        skip_special_tokens: bool,
        kept_ids: Collection[int] = (),
        starts_text: bool = False,
    ) -> None:
        """Starts after the prompt, which may end inside a character.

        `kept_ids` are decoded even if they are special tokens. With `starts_text`, the output does
        not continue the prompt, and loses the space that SentencePiece puts before a first word.
        """
        self._tokenizer = tokenizer
        self._backend = None if tokenizer.source is None else tokenizer.source.backend_tokenizer
        self._kept_ids = kept_ids
        self._skipped_ids = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._stream = DecodeStream(None if starts_text else tokenizer.context_ids)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self.is_inside_character = False
        """Whether the tokens so far end with an unfinished character."""
        for token_id in () if starts_text else prompt_token_ids[-_MAX_PENDING_BYTES:]:
            self.add(token_id)

    def skips(self, token_id: int) -> bool:
        return token_id in self._skipped_ids and token_id not in self._kept_ids

    def add(self, token_id: int) -> str:
        if self.skips(token_id) or not (token_bytes := self._tokenizer.token_bytes(token_id)):
            return ""
        if self._backend is not None and not self.is_inside_character:
            try:
                text: str | None = self._stream.step(self._backend, token_id)
            except Exception:  # "Invalid prefix": the token rewrites text that was already sent
                text = None
            if text is not None or token_bytes.isspace():  # a text's first space decodes to nothing
                return text or ""
            self._stream = DecodeStream(self._tokenizer.context_ids)
        text = self._utf8.decode(token_bytes)
        self.is_inside_character = bool(self._utf8.getstate()[0])
        return text

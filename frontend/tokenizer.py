"""Converts between text and token ids with a checkpoint's tokenizer."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ferrule.core.errors import ContextLengthError, InvalidRequestError
from ferrule.core.extra_inputs import NO_EXTRA_INPUTS, ExtraInputs
from ferrule.core.thinking_budget import ThinkingBudget

_BYTE_OF_CHAR = {char: byte for byte, char in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MAX_TOKENS_DECODED_WITH_GIL = 2**16
_MAX_CHARS_ENCODED_WITH_OFFSETS = 2**18


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    """A prompt's token ids, with the text that they came from."""

    token_ids: list[int]
    text: str | None = None
    """The prompt's text, or None if it came as token ids."""
    extra_inputs: ExtraInputs = NO_EXTRA_INPUTS
    is_truncated: bool = False
    thinking_budget: ThinkingBudget | None = None
    """The limit on the reasoning that follows, which this prompt may have opened."""


class Tokenizer:
    """Wraps a transformers tokenizer, `source`. Thread-safe.

    For a checkpoint without one, `source` is None: prompts must be token ids, and outputs have no
    text.
    """

    def __init__(
        self, source: PreTrainedTokenizerFast | None, chat_template: str | None = None
    ) -> None:
        self.source = source
        self._chat_template = chat_template
        self._added = {} if source is None else source.added_tokens_decoder
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        self._added_ids = {token.content: i for i, token in self._added.items()}
        self._control_tokens: dict[str, dict[str, int]] = {}
        self._longest_token: int | None = None
        self._token_bytes: dict[int, bytes] = {}
        self.context_ids: list[int] = []
        """Tokens to put before those being decoded, so that a first word keeps its space."""
        self._decoder_json = b""
        if source is not None:
            # The first call also switches off stored padding and truncation. Two threads doing that
            # at once would fail with "already borrowed".
            self.context_ids = source.encode("a", add_special_tokens=False)
            if (decoder := source.backend_tokenizer.decoder) is not None:
                self._decoder_json = decoder.__getstate__()

    def longest_token(self) -> int:
        """Returns the longest token's length in characters. The first call is slow."""
        if self._longest_token is None:
            names = self.source.get_vocab() if self.source is not None else ()
            self._longest_token = max(map(len, names), default=0)
        return self._longest_token

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        max_model_len: int | None = None,
        field: str = "prompt",
    ) -> TokenizedPrompt:
        """Tokenizes the text of the request's `field`, once it has passed `check_prompt`."""
        source = self.require_source(field)
        self.check_prompt(text, field, max_model_len)
        if len(text) > _MAX_CHARS_ENCODED_WITH_OFFSETS:
            # Freeing each token's text and offsets would hold the GIL, which the event loop needs.
            (encoding,) = source.backend_tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
            return TokenizedPrompt(encoding.ids, text)
        return TokenizedPrompt(
            source.encode(text, add_special_tokens=add_special_tokens, verbose=False), text
        )

    def check_prompt(self, text: str, field: str, max_model_len: int | None) -> None:
        """Refuses text that is not valid Unicode, or is too long to fit in any tokenization."""
        size = len(text)
        if max_model_len and size > max_model_len and size > max_model_len * self.longest_token():
            detail = f"However, your {field} resulted in {size} characters, which cannot fit."
            raise ContextLengthError(max_model_len, detail, field, -(-size // self.longest_token()))
        check_text(text, field)

    def decode(self, token_ids: list[int]) -> str:
        source = self.require_source("tokens")
        if len(token_ids) <= _MAX_TOKENS_DECODED_WITH_GIL:
            return str(source.decode(token_ids))
        # Only the batch call releases the GIL, which the event loop needs.
        return str(source.backend_tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    def token_names(self, token_ids: list[int]) -> list[str]:
        """Returns the tokens as the vocabulary spells them, such as "Ġthe"."""
        return list(self.require_source("tokens").convert_ids_to_tokens(token_ids))

    def chat_template(self, tools: Sequence[Mapping[str, Any]] = ()) -> str:
        """Returns the chat template's Jinja text. Some checkpoints have a second one for tools."""
        source = self.require_source("messages")
        try:
            return source.get_chat_template(self._chat_template, list(map(dict, tools)) or None)
        except ValueError:
            raise InvalidRequestError(
                "messages: the model has no chat template; give one with --chat-template",
                "messages",
            ) from None

    def template_text(self) -> str:
        """Returns all chat templates as one text, to search for what the model can do."""
        found = self._chat_template or (self.source is not None and self.source.chat_template)
        return "\n".join(found.values()) if isinstance(found, dict) else found or ""

    def added_id(self, text: str) -> int | None:
        """Returns the id of the added token, special or not, with this text."""
        return self._added_ids.get(text)

    def control_tokens_in(self, syntax: str) -> dict[str, int]:
        """Returns the ids of the control tokens in a format's text, by their own text.

        Those are the special tokens and the added tokens like `<think>`. llguidance gives them no
        text, so a grammar must name them by id.
        """
        if syntax not in self._control_tokens:
            self._control_tokens[syntax] = {
                text: i
                for text, i in self._added_ids.items()
                if text in syntax and (i in self.special_ids or text[0] + text[-1] == "<>")
            }
        return self._control_tokens[syntax]

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds to a text, which may be part of a character."""
        if token_id not in self._token_bytes:
            self._token_bytes[token_id] = self._decode_to_bytes(token_id)
        return self._token_bytes[token_id]

    def token_label(self, token_id: int) -> str:
        """Returns a token's text for logprobs, escaped if it is only part of a character."""
        token_bytes = self.token_bytes(token_id)
        try:
            return token_bytes.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)

    def require_source(self, field: str) -> PreTrainedTokenizerFast:
        """Returns `source`, or refuses the request's `field` if the model has no tokenizer."""
        if self.source is None:
            raise InvalidRequestError(
                f"{field}: the model has no tokenizer, so it takes prompts of token ids only", field
            )
        return self.source

    def _decode_to_bytes(self, token_id: int) -> bytes:
        backend = self.source.backend_tokenizer if self.source is not None else None
        token: str | None = backend.id_to_token(token_id) if backend is not None else None
        if backend is None or token is None:  # models pad their vocabulary past the tokenizer's
            return b""
        # Decoders return text, so the two that can yield part of a character are undone here.
        if b'"ByteLevel"' in self._decoder_json:
            if token_id in self._added or not _BYTE_OF_CHAR.keys() >= set(token):
                return token.encode()
            return bytes(_BYTE_OF_CHAR[char] for char in token)
        if b'"ByteFallback"' in self._decoder_json and (byte := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        text: str = backend.decode([*self.context_ids, token_id], skip_special_tokens=False)
        context: str = backend.decode(self.context_ids, skip_special_tokens=False)
        return text.removeprefix(context).encode()


def check_text(text: str, field: str) -> None:
    """Refuses the request's `field` if its text cannot be encoded as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{field}: the text holds a lone surrogate", field) from None

"""Text and conversations into token ids, and token ids into bytes. Safe to call from any thread."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers.decoders import Decoder
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from ferrule.core.errors import ContextLengthError, InvalidRequestError
from ferrule.core.extra_inputs import NO_EXTRA_INPUTS, ExtraInputs
from ferrule.frontend.chat.template import TemplateFit
from ferrule.frontend.checkpoint.files import one_line

_BYTE_OF_LETTER = {letter: byte for byte, letter in bytes_to_unicode().items()}
_MOST_DECODED_WITH_GIL = 2**16
_MOST_ENCODED_WITH_OFFSETS = 2**18
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TemplateRefusedError(InvalidRequestError):
    """The chat template raised an error."""


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    token_ids: list[int]
    text: str | None = None
    """None if the prompt came as token ids."""
    extra_inputs: ExtraInputs = NO_EXTRA_INPUTS
    is_truncated: bool = False


class Tokenizer:
    """A checkpoint's tokenizer. Without one, token ids still work and spell no text."""

    def __init__(
        self, source: PreTrainedTokenizerFast | None, chat_template: str | None = None
    ) -> None:
        self.source = source
        self._chat_template = chat_template
        self._added = {} if source is None else source.added_tokens_decoder
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        self._added_ids = {token.content: i for i, token in self._added.items()}
        self._longest_token: int | None = None
        self._bytes: dict[int, bytes] = {}
        self._fits: dict[str, TemplateFit] = {}  # by template
        if source is not None:
            # The first call switches off stored padding and truncation. Two threads doing that at
            # once would fail with "already borrowed".
            self.encode("")

    def longest_token(self) -> int:
        """In characters, as the vocabulary spells it. The first call copies the vocabulary."""
        if self._longest_token is None:
            names = self.source.get_vocab() if self.source is not None else ()
            self._longest_token = max(map(len, names), default=0)
        return self._longest_token

    def encode(
        self, text: str, *, add_special_tokens: bool = True, most_tokens: int | None = None
    ) -> TokenizedPrompt:
        """Text with too many characters for a context of `most_tokens` is refused unread."""
        source = self._require("prompt")
        self._check(text, "prompt", most_tokens)
        if len(text) > _MOST_ENCODED_WITH_OFFSETS:
            # Freeing each token's text and offsets would hold the GIL, which the event loop needs.
            (encoding,) = source.backend_tokenizer.encode_batch_fast(
                [text], add_special_tokens=add_special_tokens
            )
            return TokenizedPrompt(encoding.ids, text)
        return TokenizedPrompt(
            source.encode(text, add_special_tokens=add_special_tokens, verbose=False), text
        )

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] = (),
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        add_special_tokens: bool = False,
        template_variables: Mapping[str, Any] | None = None,
        reply_start: str = "",
        most_tokens: int | None = None,
    ) -> TokenizedPrompt:
        """Render the chat template, in Jinja's sandbox, followed by `reply_start`.

        A template writes its own BOS.
        """
        source, template = self._require("messages"), self.chat_template(tools)
        if add_generation_prompt and continue_final_message:
            raise InvalidRequestError(
                "continue_final_message: it needs add_generation_prompt to be false",
                "continue_final_message",
            )
        # The variables share one namespace with the arguments, the template itself among them.
        variables = template_variables or {}
        arguments = inspect.signature(source.apply_chat_template).parameters.keys() - {"documents"}
        if taken := variables.keys() & arguments:
            raise InvalidRequestError(
                f"chat_template_kwargs: {min(taken)!r} cannot be set", "chat_template_kwargs"
            )
        conversation = self._fit(template).conversation(messages)
        if reply_start:  # Jinja drops a template's last newline, which would no longer be last
            template = template.removesuffix("\n") + f"{{{{ {json.dumps(reply_start)} }}}}"

        def apply(**output: Any) -> Any:
            try:
                return source.apply_chat_template(
                    conversation,
                    tools=list(map(dict, tools)) or None,
                    chat_template=template,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    **output,
                    **variables,
                )
            except Exception as error:  # a template is a program, and fails as one
                raise TemplateRefusedError(
                    f"messages: the chat template refused them ({one_line(error)})", "messages"
                ) from None

        text = apply(tokenize=False)
        self._check(text, "messages", most_tokens)
        # A tokenizer may keep control tokens in users' text as text, which needs the messages.
        sanitizes = getattr(source, "sanitize_control_tokens", False)
        if add_special_tokens or (len(text) > _MOST_ENCODED_WITH_OFFSETS and not sanitizes):
            return self.encode(text, add_special_tokens=add_special_tokens)
        return TokenizedPrompt(apply(return_dict=False, tokenizer_kwargs={"verbose": False}), text)

    def decode(self, token_ids: list[int]) -> str:
        source = self._require("tokens")
        if len(token_ids) <= _MOST_DECODED_WITH_GIL:
            return str(source.decode(token_ids))
        # Only the batch call lets go of the GIL, which the event loop needs.
        return str(source.backend_tokenizer.decode_batch([token_ids], skip_special_tokens=False)[0])

    def token_names(self, token_ids: list[int]) -> list[str]:
        """As the vocabulary spells them."""
        return list(self._require("tokens").convert_ids_to_tokens(token_ids))

    def chat_template(self, tools: Sequence[Mapping[str, Any]] = ()) -> str:
        """Some checkpoints have a template of their own for conversations with tools."""
        try:
            source = self._require("messages")
            return source.get_chat_template(self._chat_template, list(map(dict, tools)) or None)
        except InvalidRequestError:
            raise
        except ValueError:
            raise InvalidRequestError(
                "messages: the model has no chat template; give one with --chat-template",
                "messages",
            ) from None

    def template_text(self) -> str:
        """All chat templates as one text, to search for what the model can do."""
        found = self._chat_template or (self.source is not None and self.source.chat_template)
        return "\n".join(found.values()) if isinstance(found, dict) else found or ""

    def added_id(self, text: str) -> int | None:
        """The id of the added token, special or not, that is spelled so."""
        return self._added_ids.get(text)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text. It may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._spell(token_id)
        return self._bytes[token_id]

    def token_label(self, token_id: int) -> str:
        """The token in a logprobs listing, where parts of characters must stay distinct."""
        spelling = self.token_bytes(token_id)
        try:
            return spelling.decode() or f"token_id:{token_id}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)

    def _fit(self, template: str) -> TemplateFit:
        def render(messages: list[Any], tools: list[Any]) -> str:
            text = self._require("messages").apply_chat_template(
                messages, tools, chat_template=template, add_generation_prompt=True, tokenize=False
            )
            return str(text)

        if template not in self._fits:
            self._fits[template] = TemplateFit(template, render)
        return self._fits[template]

    def _spell(self, token_id: int) -> bytes:
        backend = self.source.backend_tokenizer if self.source is not None else None
        token: str | None = backend.id_to_token(token_id) if backend is not None else None
        if backend is None or token is None:  # models pad their vocabulary past the tokenizer's
            return b""
        decoder: Decoder | None = backend.decoder
        if decoder is None:
            return b" " + token.encode()
        # Decoders are recognised by what they do, since a Sequence may wrap any of them.
        if decoder.decode(["a", "Ġ"]) == "a ":
            if token_id in self._added or not _BYTE_OF_LETTER.keys() >= set(token):
                return token.encode()
            return bytes(_BYTE_OF_LETTER[letter] for letter in token)
        if (byte := _BYTE_TOKEN.fullmatch(token)) and decoder.decode(["<0x41>"]) == "A":
            return bytes.fromhex(byte[1])
        # On its own, a SentencePiece word would lose its leading space.
        return decoder.decode(["a", token]).removeprefix("a").encode()

    def _check(self, text: str, field: str, most_tokens: int | None) -> None:
        size = len(text)
        if most_tokens and size > most_tokens and size > most_tokens * self.longest_token():
            detail = f"However, your {field} resulted in {size} characters, which cannot fit."
            raise ContextLengthError(most_tokens, detail, field)
        check_text(text, field)

    def _require(self, field: str) -> PreTrainedTokenizerFast:
        if self.source is None:
            raise InvalidRequestError(
                f"{field}: the model has no tokenizer, so it takes prompts of token ids only", field
            )
        return self.source


def check_text(text: str, field: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InvalidRequestError(f"{field}: the text holds a lone surrogate", field) from None

"""Texts and pairs into the tokens that sentence-transformers would give a pooling model."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import tokenizers
from tokenizers import normalizers

from ferrule.core.config import PoolingSpec
from ferrule.core.errors import ContextLengthError, InvalidRequestError
from ferrule.core.extra_inputs import ExtraInputs
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer, check_text

_MOST_REPEATED_TOKENS = 2**21
_BATCH_TEXTS = 64
# When both texts of a pair are cut, the longer keeps an odd token. They are compared up to here.
_MOST_COMPARED_TOKENS = 2**14
_CHARACTERS_PER_TOKEN = 16  # generous, so that one piece of a long text is nearly always enough
_UNSETTLED_TOKENS = 256  # at the edge of a piece, these may change with the text that follows

_Sliceable = TypeVar("_Sliceable", str, list[int])


class Limit(NamedTuple):
    """The most tokens of an input, and whether a longer one is cut or refused."""

    most: int
    cuts: bool

    def check(self, is_over: bool, what: str, field: str) -> None:
        if is_over and not self.cuts:
            raise ContextLengthError(
                self.most,
                f"{what} is longer. Split it, or ask for a cut with truncate_prompt_tokens=-1; "
                "--truncate-long-inputs cuts for every request.",
                field,
            )


class _Frame(NamedTuple):
    """The special tokens around one text, or around and between two."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_at: int | None = None
    """How many of `between` have the first token type; None if the tokenizer gives no types."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


_NO_FRAME = _Frame([], [], [])


class PoolingTokenizer:
    """Cuts and frames the tokens itself, because the library's truncation will not do here.

    That is a setting of a tokenizer which threads share, it tokenizes a query again for each
    document, and it builds every combination of a pair's overflowing pieces.
    """

    def __init__(self, tokenizer: Tokenizer, spec: PoolingSpec) -> None:
        self._prompt = spec.prompt
        self._backend: tokenizers.Tokenizer | None = None
        self._single = self._pair = _NO_FRAME
        self._keeps_end = False
        if (source := tokenizer.source) is not None:
            backend = source.backend_tokenizer
            self._backend = _lowercasing(backend) if spec.lowercase else backend
            self._single = _frame(backend.encode("a"), has_types=False)
            has_types = "token_type_ids" in source.model_input_names
            self._pair = _frame(backend.encode("a", "a"), has_types=has_types)
            self._keeps_end = source.truncation_side == "left"

    def singles(
        self,
        inputs: Sequence[str | TokenizedPrompt],
        limit: Limit,
        field: str,
        *,
        add_special_tokens: bool,
    ) -> list[TokenizedPrompt]:
        """Token ids get no prompt and no special tokens."""
        texts = [self._prompt + each for each in inputs if isinstance(each, str)]
        frame = self._single if texts and add_special_tokens else _NO_FRAME
        room = _room(limit.most, frame)
        encoded = self._encode(texts, field, room)
        prompts = []
        for index, each in enumerate(inputs):
            if isinstance(each, str):
                prompts.append(self._framed(next(encoded), frame, room))
            else:
                prompts.append(self._cut_ids(each, limit.most))
            limit.check(prompts[-1].is_truncated, f"{field}[{index}]", field)
        return prompts

    def pairs(
        self, queries: Sequence[str], documents: Sequence[str], limit: Limit
    ) -> list[TokenizedPrompt]:
        """There is one query, or one for each document."""
        frame, room = self._pair, _room(limit.most, self._pair)
        firsts = []
        prompted = [self._prompt + query for query in queries]
        enough = max(room, _MOST_COMPARED_TOKENS) if limit.cuts else room
        for index, first in enumerate(self._encode(prompted, "queries", enough)):
            limit.check(len(first) > room, f"queries[{index}]", "queries")
            firsts.append(first)
        if len(firsts) == 1:
            check_repeats(min(len(firsts[0]), room), len(documents))
        prompts = []
        enough = min(enough, max([room, *map(len, firsts)]))
        for index, second in enumerate(self._encode(documents, "documents", enough)):
            first = firsts[index % len(firsts)]
            is_truncated = len(first) + len(second) > room
            limit.check(is_truncated, f"Together with its query, documents[{index}]", "documents")
            kept_first, kept_second = _longest_first(len(first), len(second), room)
            head = [*frame.before, *self._cut(first, kept_first)]
            at = frame.second_type_at
            prompts.append(
                TokenizedPrompt(
                    [*head, *frame.between, *self._cut(second, kept_second), *frame.after],
                    extra_inputs=ExtraInputs(second_segment=None if at is None else len(head) + at),
                    is_truncated=is_truncated,
                )
            )
        return prompts

    def is_framed(self, token_ids: list[int]) -> bool:
        """Whether they begin and end with the special tokens that a text would get."""
        before, _, after, _ = self._single
        ends = token_ids[: len(before)], token_ids[len(token_ids) - len(after) :]
        return len(token_ids) >= self._single.size and ends == (before, after)

    def _encode(self, texts: Sequence[str], field: str, enough: int) -> Iterator[list[int]]:
        """Lazy, so that a refusal is quick. Past `enough` tokens, a text may be left unread."""
        wanted = enough + _UNSETTLED_TOKENS
        size = wanted * _CHARACTERS_PER_TOKEN
        for start in range(0, len(texts), _BATCH_TEXTS):
            if self._backend is None:
                raise InvalidRequestError(
                    f"{field}: the model has no tokenizer to read text", field
                )
            batch = texts[start : start + _BATCH_TEXTS]
            for text in batch:
                check_text(text, field)
            pieces = [self._cut(text, size) for text in batch]
            encodings = self._backend.encode_batch_fast(pieces, add_special_tokens=False)
            for text, encoding in zip(batch, encodings, strict=True):
                read = size
                while read < len(text) and len(encoding) <= wanted:  # mostly whitespace, say
                    read *= 4
                    piece = [self._cut(text, read)]
                    (encoding,) = self._backend.encode_batch_fast(piece, add_special_tokens=False)
                yield encoding.ids

    def _framed(self, token_ids: list[int], frame: _Frame, room: int) -> TokenizedPrompt:
        kept = self._cut(token_ids, room)
        return TokenizedPrompt(
            [*frame.before, *kept, *frame.after], is_truncated=len(token_ids) > room
        )

    def _cut_ids(self, prompt: TokenizedPrompt, most: int) -> TokenizedPrompt:
        """Special tokens that the client put at the ends stay, as they would for text."""
        token_ids, (before, _, after, _) = prompt.token_ids, self._single
        if len(token_ids) <= most:
            return prompt
        if not self.is_framed(token_ids):
            return self._framed(token_ids, _NO_FRAME, most)
        body = token_ids[len(before) : len(token_ids) - len(after)]
        return self._framed(body, self._single, _room(most, self._single))

    def _cut(self, whole: _Sliceable, length: int) -> _Sliceable:
        start = max(0, len(whole) - length) if self._keeps_end else 0
        return whole[start : start + length]


def _lowercasing(shared: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A copy. Unlike `str.lower`, a normalizer spares special tokens written in the text."""
    backend = tokenizers.Tokenizer.from_str(shared.to_str())
    backend.encode_special_tokens = shared.encode_special_tokens  # it is not saved
    own = backend.normalizer
    steps: Any = own if isinstance(own, normalizers.Sequence) else [] if own is None else [own]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return backend


def _frame(sample: tokenizers.Encoding, *, has_types: bool) -> _Frame:
    """Read from an encoded sample, so that it holds for any kind of post-processor."""
    gaps: list[list[int]] = [[]]  # the positions of special tokens before, between and after
    for owner, run in groupby(range(len(sample.ids)), sample.sequence_ids.__getitem__):
        if owner is None:
            gaps[-1] += run
        else:
            gaps.append([])
    between = gaps[1] if len(gaps) == 3 else []
    first_typed = sum(sample.type_ids[position] == 0 for position in between)
    before, middle, after = ([sample.ids[i] for i in gap] for gap in (gaps[0], between, gaps[-1]))
    return _Frame(
        before, middle, after, first_typed if has_types and any(sample.type_ids) else None
    )


def _room(most: int, frame: _Frame) -> int:
    if most <= frame.size:
        raise InvalidRequestError(
            f"truncate_prompt_tokens: {most} leaves no room beside {frame.size} special tokens",
            "truncate_prompt_tokens",
        )
    return most - frame.size


def _longest_first(first: int, second: int, room: int) -> tuple[int, int]:
    """The shorter keeps up to half of the room, and the longer gets the rest."""
    if first > second:
        second = min(second, room // 2)
        return min(first, room - second), second
    first = min(first, room // 2)
    return first, min(second, room - first)


def check_repeats(query_length: int, num_documents: int) -> None:
    """One query is copied for each document, so a small body could ask for a great deal."""
    if query_length * num_documents > _MOST_REPEATED_TOKENS:
        raise InvalidRequestError(
            f"documents: {num_documents} of them, each with the query's {query_length} tokens, "
            f"are over the limit of {_MOST_REPEATED_TOKENS}; send fewer at a time",
            "documents",
        )

"""Tokenizes texts and pairs for a pooling model, as sentence-transformers does."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import tokenizers
from tokenizers import normalizers

from ferrule.core.config import PoolingSpec
from ferrule.core.errors import ContextLengthError, InvalidRequestError
from ferrule.core.extra_inputs import ExtraInputs
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer, check_text

_MAX_QUERY_COPY_TOKENS = 2**21
_BATCH_TEXTS = 64
# When both texts of a pair are cut, the longer keeps an odd token. Lengths count up to this.
_MAX_COMPARED_TOKENS = 2**14
_CHARACTERS_PER_TOKEN = 16  # generous, so that one piece of a long text is nearly always enough
_BOUNDARY_TOKENS = 256  # at the edge of a piece, these may change with the text that follows

_Sliceable = TypeVar("_Sliceable", str, list[int])


class LengthLimit(NamedTuple):
    """The maximum length of an input, and whether a longer one is truncated or refused."""

    max_tokens: int
    truncate: bool

    def check(self, is_over: bool, what: str, field: str) -> None:
        if is_over and not self.truncate:
            raise ContextLengthError(
                self.max_tokens,
                f"{what} is longer. Split it, or ask for a cut with truncate_prompt_tokens=-1; "
                "--truncate-long-inputs cuts for every request.",
                field,
            )


class _SpecialTokens(NamedTuple):
    """The special tokens that go around one text, or around and between two."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_at: int | None = None
    """The offset in `between` at which the second token type starts, if there are types."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


_NO_SPECIAL_TOKENS = _SpecialTokens([], [], [])


class PoolingTokenizer:
    """Tokenizes and truncates inputs, and adds their special tokens. Thread-safe.

    The library's truncation will not do: it is a setting of a tokenizer that threads share, it
    tokenizes a query again for each document, and it builds every combination of a pair's
    overflowing pieces.
    """

    def __init__(self, tokenizer: Tokenizer, spec: PoolingSpec) -> None:
        self._query_prompt = spec.prompt
        self._text_prompt = spec.prompt if spec.task == "embed" else ""  # none to classify
        self._backend: tokenizers.Tokenizer | None = None
        self._single = self._pair = _NO_SPECIAL_TOKENS
        self._truncates_left = False
        if (source := tokenizer.source) is not None:
            backend = source.backend_tokenizer
            self._backend = _with_lowercase(backend) if spec.lowercase else backend
            self._single = _read_special_tokens(backend.encode("a"), has_types=False)
            has_types = "token_type_ids" in source.model_input_names
            self._pair = _read_special_tokens(backend.encode("a", "a"), has_types=has_types)
            self._truncates_left = source.truncation_side == "left"

    def encode(
        self,
        inputs: Sequence[str | TokenizedPrompt],
        limit: LengthLimit,
        field: str,
        *,
        add_special_tokens: bool,
    ) -> list[TokenizedPrompt]:
        """Tokenizes single inputs. Token ids get no prompt and no special tokens."""
        texts = [self._text_prompt + item for item in inputs if isinstance(item, str)]
        special = self._single if texts and add_special_tokens else _NO_SPECIAL_TOKENS
        budget = _text_budget(limit.max_tokens, special)
        encoded = self._tokenize(texts, field, budget)
        prompts = []
        for index, item in enumerate(inputs):
            if isinstance(item, str):
                prompts.append(self._wrap(next(encoded), special, budget))
            else:
                prompts.append(self._truncate_ids(item, limit.max_tokens))
            limit.check(prompts[-1].is_truncated, f"{field}[{index}]", field)
        return prompts

    def encode_pairs(
        self, queries: Sequence[str], documents: Sequence[str], limit: LengthLimit
    ) -> list[TokenizedPrompt]:
        """Tokenizes each document together with the one query, or with its own."""
        special, budget = self._pair, _text_budget(limit.max_tokens, self._pair)
        firsts = []
        prompted = [self._query_prompt + query for query in queries]
        enough = max(budget, _MAX_COMPARED_TOKENS) if limit.truncate else budget
        for index, first in enumerate(self._tokenize(prompted, "queries", enough)):
            limit.check(len(first) > budget, f"queries[{index}]", "queries")
            firsts.append(first)
        if len(firsts) == 1:
            check_query_copies(min(len(firsts[0]), budget), len(documents))
        prompts = []
        enough = min(enough, max([budget, *map(len, firsts)]))
        for index, second in enumerate(self._tokenize(documents, "documents", enough)):
            first = firsts[index % len(firsts)]
            is_truncated = len(first) + len(second) > budget
            limit.check(is_truncated, f"Together with its query, documents[{index}]", "documents")
            kept_first, kept_second = _longest_first(len(first), len(second), budget)
            head = [*special.before, *self._truncate(first, kept_first)]
            at = special.second_type_at
            prompts.append(
                TokenizedPrompt(
                    [*head, *special.between, *self._truncate(second, kept_second), *special.after],
                    extra_inputs=ExtraInputs(second_segment=None if at is None else len(head) + at),
                    is_truncated=is_truncated,
                )
            )
        return prompts

    def has_special_tokens(self, token_ids: list[int]) -> bool:
        """Whether token ids begin and end with the special tokens that a text would get."""
        before, _, after, _ = self._single
        ends = token_ids[: len(before)], token_ids[len(token_ids) - len(after) :]
        return len(token_ids) >= self._single.size and ends == (before, after)

    def _tokenize(self, texts: Sequence[str], field: str, enough: int) -> Iterator[list[int]]:
        """Tokenizes texts lazily, so that a refusal is quick. It may stop past `enough` tokens."""
        wanted = enough + _BOUNDARY_TOKENS
        size = wanted * _CHARACTERS_PER_TOKEN
        for start in range(0, len(texts), _BATCH_TEXTS):
            if self._backend is None:
                raise InvalidRequestError(
                    f"{field}: the model has no tokenizer to read text", field
                )
            batch = texts[start : start + _BATCH_TEXTS]
            for text in batch:
                check_text(text, field)
            pieces = [self._truncate(text, size) for text in batch]
            encodings = self._backend.encode_batch_fast(pieces, add_special_tokens=False)
            for text, encoding in zip(batch, encodings, strict=True):
                read = size
                while read < len(text) and len(encoding) <= wanted:  # mostly whitespace, say
                    read *= 4
                    piece = [self._truncate(text, read)]
                    (encoding,) = self._backend.encode_batch_fast(piece, add_special_tokens=False)
                yield encoding.ids

    def _wrap(self, token_ids: list[int], special: _SpecialTokens, budget: int) -> TokenizedPrompt:
        kept = self._truncate(token_ids, budget)
        return TokenizedPrompt(
            [*special.before, *kept, *special.after], is_truncated=len(token_ids) > budget
        )

    def _truncate_ids(self, prompt: TokenizedPrompt, max_tokens: int) -> TokenizedPrompt:
        """Truncates token ids, keeping the special tokens that the client put at their ends."""
        token_ids, (before, _, after, _) = prompt.token_ids, self._single
        if len(token_ids) <= max_tokens:
            return prompt
        if not self.has_special_tokens(token_ids):
            return self._wrap(token_ids, _NO_SPECIAL_TOKENS, max_tokens)
        body = token_ids[len(before) : len(token_ids) - len(after)]
        return self._wrap(body, self._single, _text_budget(max_tokens, self._single))

    def _truncate(self, whole: _Sliceable, length: int) -> _Sliceable:
        start = max(0, len(whole) - length) if self._truncates_left else 0
        return whole[start : start + length]


def _with_lowercase(shared: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Copies a tokenizer and makes the copy lowercase its input.

    Unlike `str.lower`, a normalizer spares special tokens that are written in the text.
    """
    backend = tokenizers.Tokenizer.from_str(shared.to_str())
    backend.encode_special_tokens = shared.encode_special_tokens  # it is not saved
    own = backend.normalizer
    steps: Any = own if isinstance(own, normalizers.Sequence) else [] if own is None else [own]
    if not any(isinstance(step, normalizers.Lowercase) for step in steps):
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *steps])
    return backend


def _read_special_tokens(sample: tokenizers.Encoding, *, has_types: bool) -> _SpecialTokens:
    """Reads the special tokens from an encoded sample, which works for any post-processor."""
    gaps: list[list[int]] = [[]]  # the positions of special tokens before, between and after
    for owner, run in groupby(range(len(sample.ids)), sample.sequence_ids.__getitem__):
        if owner is None:
            gaps[-1] += run
        else:
            gaps.append([])
    between = gaps[1] if len(gaps) == 3 else []
    first_typed = sum(sample.type_ids[position] == 0 for position in between)
    before, middle, after = ([sample.ids[i] for i in gap] for gap in (gaps[0], between, gaps[-1]))
    return _SpecialTokens(
        before, middle, after, first_typed if has_types and any(sample.type_ids) else None
    )


def _text_budget(max_tokens: int, special: _SpecialTokens) -> int:
    if max_tokens <= special.size:
        raise InvalidRequestError(
            f"truncate_prompt_tokens: {max_tokens} leaves no room beside {special.size} "
            "special tokens",
            "truncate_prompt_tokens",
        )
    return max_tokens - special.size


def _longest_first(first: int, second: int, budget: int) -> tuple[int, int]:
    """Returns a pair's truncated lengths: the shorter text keeps up to half of the budget."""
    if first > second:
        second = min(second, budget // 2)
        return min(first, budget - second), second
    first = min(first, budget // 2)
    return first, min(second, budget - first)


def check_query_copies(query_length: int, num_documents: int) -> None:
    """Refuses a query that is too long to be copied for each of so many documents."""
    if query_length * num_documents > _MAX_QUERY_COPY_TOKENS:
        raise InvalidRequestError(
            f"documents: {num_documents} of them, each with the query's {query_length} tokens, "
            f"are over the limit of {_MAX_QUERY_COPY_TOKENS}; send fewer at a time",
            "documents",
        )

"""One request for embeddings or scores, from its inputs to its numbers. It does no I/O."""

from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ferrule.core.config import EngineConfig, ModelSpec
from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import RequestLimits
from ferrule.core.sampling import SamplingParams
from ferrule.frontend.checkpoint.files import open_checkpoint
from ferrule.frontend.checkpoint.sentence_text import check_text_settings, model_settings
from ferrule.frontend.delta import Delta
from ferrule.frontend.options import TextOptions
from ferrule.frontend.params import RequestOptions, RequestParams
from ferrule.frontend.pooling.tokenizer import Limit, PoolingTokenizer, check_repeats
from ferrule.frontend.request_state import RequestState
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer

_NO_OUTPUT = SamplingParams(max_tokens=0)
_MOST_SLICE_TOKENS = 8192
_SEND_TEXT = (
    "Send text instead (in LangChain, check_embedding_ctx_length=False), or set "
    "add_special_tokens to false if the ids are this model's and meant as they are"
)

_Vector = NDArray[np.float32]
# By `similarity_fn_name`. As in sentence-transformers, a distance is negated: higher is closer.
_SIMILARITIES: dict[str, Callable[[_Vector, _Vector], object]] = {
    "cosine": lambda a, b: np.clip(_unit(a) @ _unit(b), -1, 1),
    "dot": lambda a, b: a @ b,
    "euclidean": lambda a, b: -np.linalg.norm(a - b),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


class PoolingParams(RequestParams):
    """The settings of `embed` and `score`. An invalid value raises `InvalidRequestError`."""

    dimensions: int | None = Field(default=None, ge=1)
    """Keep this many leading values, normalised again if the model normalises."""
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    """Cut each input to this many tokens, or with -1 to the model's limit. Unless this or
    `truncate_long_inputs` is set, an input past that limit is refused."""


class Pooled(NamedTuple):
    """The answer for one input or one pair."""

    values: NDArray[np.float32]
    """An embedding, or one score."""
    token_ids: list[int]
    is_truncated: bool
    num_cached_tokens: int


class Slice(NamedTuple):
    start: int
    request_state: RequestState


class Pooling:
    """Run its `slices`, give each delta to `take`, and read the `results`."""

    def __init__(
        self,
        pooler: "Pooler",
        limits: RequestLimits,
        prompts: list[TokenizedPrompt],
        request_options: RequestOptions,
    ) -> None:
        self.prompts = prompts
        self.received_at = monotonic()
        self.dimensions: int | None = None
        self.num_queries = 0
        """If set, that many prompts lead, and a result compares one with a later prompt."""
        self._pooler, self._limits, self._request_options = pooler, limits, request_options
        self._rows: dict[int, tuple[bytes, int]] = {}  # with the tokens that were cached

    def slices(self, most_prompts: int) -> Iterator[Slice]:
        """Consecutive prompts, few enough that other requests get their turn between them."""
        start = tokens = 0
        for stop, prompt in enumerate(self.prompts, 1):
            tokens += len(prompt.token_ids)
            is_full = stop - start == most_prompts or tokens >= _MOST_SLICE_TOKENS
            if is_full or stop == len(self.prompts):
                request_state = RequestState(self._pooler.tokenizer, self._limits)
                request_state.received_at = self.received_at
                request_state.set_params(_NO_OUTPUT, self._request_options)
                request_state.set_prompts(self.prompts[start:stop])
                yield Slice(start, request_state)
                start, tokens = stop, 0

    def take(self, part: Slice, delta: Delta) -> None:
        assert delta.pooled is not None
        cached = part.request_state.cached_tokens_of(delta.index)
        self._rows[part.start + delta.index] = delta.pooled, cached

    def results(self) -> list[Pooled]:
        """Once every delta has been taken."""
        assert len(self._rows) == len(self.prompts)
        return [result for result in self.finished_results() if result is not None]

    def finished_results(self) -> list[Pooled | None]:
        """With None for each that still waits for a delta."""
        rows = list(map(self._row, range(len(self.prompts))))
        if not self.num_queries:
            return rows
        documents = enumerate(rows[self.num_queries :])
        return [self._score(rows[index % self.num_queries], row) for index, row in documents]

    def _row(self, index: int) -> Pooled | None:
        if index not in self._rows:
            return None
        (data, cached), prompt = self._rows[index], self.prompts[index]
        return Pooled(self._values(data), prompt.token_ids, prompt.is_truncated, cached)

    def _values(self, data: bytes) -> _Vector:
        values, spec = np.frombuffer(data, "<f4"), self._pooler.spec
        if self.dimensions is None:
            return values[: spec.dimensions]  # sentence-transformers does not normalise again
        kept = values[: self.dimensions]
        return _unit(kept) if spec.normalize and len(kept) < len(values) else kept

    def _score(self, query: Pooled | None, document: Pooled | None) -> Pooled | None:
        if query is None or document is None:
            return None
        return Pooled(
            np.array([self._pooler.similarity(query.values, document.values)], np.float32),
            query.token_ids + document.token_ids,
            query.is_truncated or document.is_truncated,
            query.num_cached_tokens + document.num_cached_tokens,
        )


class Pooler:
    """Prepares requests for a model that pools. Safe in any thread."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: ModelSpec,
        *,
        similarity: str = "cosine",
        always_cuts: bool = False,
    ) -> None:
        assert model.pooling is not None
        self.tokenizer = tokenizer
        self.spec = spec = model.pooling
        self.similarity = _SIMILARITIES[similarity]
        self._always_cuts = always_cuts
        self._text = PoolingTokenizer(tokenizer, spec)
        hidden_size = model.config.get("hidden_size") or model.config.get("n_embd")
        self._width: int | None = spec.layers[-1].out_features if spec.layers else hidden_size

    @classmethod
    def load(cls, config: EngineConfig, text: TextOptions, tokenizer: Tokenizer) -> Self:
        files = open_checkpoint(config.model, config.revision, config.download_dir)
        files.find("config.json")  # on the Hub, the first file asked for must exist
        check_text_settings(files, config.spec.task, has_template=bool(tokenizer.template_text()))
        stored = str(model_settings(files).get("similarity_fn_name"))
        similarity = stored if stored in _SIMILARITIES else "cosine"  # as in sentence-transformers
        return cls(
            tokenizer, config.spec, similarity=similarity, always_cuts=text.truncate_long_inputs
        )

    def embedding(
        self,
        inputs: Sequence[str | TokenizedPrompt],
        params: PoolingParams,
        request_options: RequestOptions,
        limits: RequestLimits,
        *,
        add_special_tokens: bool | None = None,
    ) -> Pooling:
        """Text gets special tokens unless `add_special_tokens` is False. If it is True, token ids
        must come with theirs."""
        dimensions = self._dimensions(params)
        if add_special_tokens:
            self._refuse_foreign_ids(inputs, limits)
        prompts = self._singles(inputs, "input", params, limits, add_special_tokens is not False)
        pooling = Pooling(self, limits, prompts, request_options)
        pooling.dimensions = dimensions
        return pooling

    def scoring(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        request_options: RequestOptions,
        limits: RequestLimits,
    ) -> Pooling:
        """A reranker reads each pair together; an embedder compares their two embeddings."""
        if len(queries) not in (1, len(documents)):
            raise InvalidRequestError(
                f"queries: give one text, or one for each of the {len(documents)} to be scored",
                "queries",
            )
        dimensions = self._dimensions(params)
        if self.spec.task == "score":
            pairs = self._text.pairs(queries, documents, self._limit(params, limits))
            return Pooling(self, limits, _checked(pairs, "documents", limits), request_options)
        prompts = self._singles(queries, "queries", params, limits)
        if len(queries) == 1:
            check_repeats(len(prompts[0].token_ids), len(documents))
        prompts += self._singles(documents, "documents", params, limits)
        pooling = Pooling(self, limits, prompts, request_options)
        pooling.dimensions, pooling.num_queries = dimensions, len(queries)
        return pooling

    def _singles(
        self,
        inputs: Sequence[str | TokenizedPrompt],
        field: str,
        params: PoolingParams,
        limits: RequestLimits,
        add_special_tokens: bool = True,
    ) -> list[TokenizedPrompt]:
        limit = self._limit(params, limits)
        prompts = self._text.singles(inputs, limit, field, add_special_tokens=add_special_tokens)
        return _checked(prompts, field, limits)

    def _refuse_foreign_ids(
        self, inputs: Sequence[str | TokenizedPrompt], limits: RequestLimits
    ) -> None:
        """Clients written for OpenAI send tiktoken's ids, which mean something else here."""
        for index, each in enumerate(inputs):
            if isinstance(each, str) or not each.token_ids:
                continue
            if (highest := max(each.token_ids)) >= limits.vocab_size:
                reason = f"{highest!r:.40} is not a token id of this model"
            elif not self._text.is_framed(each.token_ids):
                reason = "its token ids lack the model's special tokens"
            else:
                continue
            raise InvalidRequestError(
                f"input[{index}]: {reason}, so they may be another tokenizer's. {_SEND_TEXT}",
                "input",
            )

    def _limit(self, params: PoolingParams, limits: RequestLimits) -> Limit:
        wanted, most = params.truncate_prompt_tokens, limits.max_model_len
        if wanted is None:
            return Limit(most, cuts=self._always_cuts)
        return Limit(most if wanted == -1 else min(wanted, most), cuts=True)

    def _dimensions(self, params: PoolingParams) -> int | None:
        if params.dimensions and self._width and params.dimensions > self._width:
            raise InvalidRequestError(
                f"dimensions: the model gives at most {self._width}", "dimensions"
            )
        return params.dimensions


def _checked(
    prompts: list[TokenizedPrompt], field: str, limits: RequestLimits
) -> list[TokenizedPrompt]:
    """All of them before the first is queued."""
    for index, prompt in enumerate(prompts):
        try:
            limits.check(prompt.token_ids, _NO_OUTPUT)
        except InvalidRequestError as error:
            reason = str(error).removeprefix("prompt: ")
            raise InvalidRequestError(f"{field}[{index}]: {reason}", field) from None
    return prompts


def _unit(values: NDArray[np.float32]) -> NDArray[np.float32]:
    return values / np.float32(max(float(np.linalg.norm(values)), 1e-12))

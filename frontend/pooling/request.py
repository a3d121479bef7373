"""The state of one request to embed, score or classify, from its prompts to its results."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from time import monotonic
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from ferrule.core.config import PoolingSpec
from ferrule.core.errors import FerruleError
from ferrule.core.request import FinishReason, Request, RequestUpdate
from ferrule.core.validated import RequestParams
from ferrule.frontend.params import TruncatePromptTokens
from ferrule.frontend.pooling.activations import ACTIVATIONS
from ferrule.frontend.tokenizer import TokenizedPrompt

_MAX_SLICE_TOKENS = 8192

_Vector = NDArray[np.float32]
# By `similarity_fn_name`. As in sentence-transformers, a distance is negated: higher is closer.
SIMILARITIES: dict[str, Callable[[_Vector, _Vector], object]] = {
    "cosine": lambda a, b: np.clip(_normalize(a) @ _normalize(b), -1, 1),
    "dot": lambda a, b: a @ b,
    "euclidean": lambda a, b: -np.linalg.norm(a - b),
    "manhattan": lambda a, b: -np.abs(a - b).sum(),
}


class PoolingParams(RequestParams):
    """The settings of `embed`, `score` and `classify`. A bad value raises `InvalidRequestError`."""

    dimensions: int | None = Field(default=None, ge=1)
    """The number of leading values to keep. They are normalised again if the model normalises."""
    truncate_prompt_tokens: TruncatePromptTokens = None
    """The number of tokens to cut each input to, or -1 for the model's limit.

    Unless this or `truncate_long_inputs` is set, an input past that limit is refused.
    """
    use_activation: bool | None = None
    """If False, a reranker or a classifier gives its logits."""


@dataclass(frozen=True, slots=True)
class PoolingOutput:
    """The engine's one output for one prompt of a `PoolingRequest`."""

    index: int
    finish_reason: FinishReason | None
    data: bytes = b""
    """The pooled row, as little-endian float32."""
    num_cached_tokens: int = 0


class PoolingResult(NamedTuple):
    """The embedding or the class probabilities of one input, or the score of one pair."""

    values: NDArray[np.float32]
    """An embedding, a value for each label, or an array of one score."""
    token_ids: list[int]
    is_truncated: bool
    num_cached_tokens: int
    label: str | None = None
    """The name of the likeliest label, when classifying."""


@dataclass(slots=True)
class PoolingRequest:
    """A request for embeddings, scores or class probabilities. It does no I/O.

    The caller runs its `slices`, puts what they give in `outputs`, and reads the `results`.
    """

    spec: PoolingSpec
    prompts: list[TokenizedPrompt]
    cache_salts: list[str | None]
    """The cache salt of each prompt."""
    priority: int = 0
    dimensions: int | None = None
    num_queries: int = 0
    """The number of leading prompts that are queries, when an embedding model scores."""
    similarity: str = "cosine"
    activation: str | None = None
    """The entry of `ACTIVATIONS` that each row of logits goes through."""
    labels: Sequence[str | None] = ()
    """The name of each label, when classifying."""
    received_at: float = field(default_factory=monotonic)
    outputs: dict[int, PoolingOutput | FerruleError] = field(default_factory=dict)
    """The output or the error of each finished prompt, by index."""

    def slices(self, max_prompts: int) -> Iterator["PoolingSlice"]:
        """Cuts the prompts into runs so short that other requests get a turn between them."""
        start = num_tokens = 0
        for stop, prompt in enumerate(self.prompts, 1):
            num_tokens += len(prompt.token_ids)
            is_full = stop - start == max_prompts or num_tokens >= _MAX_SLICE_TOKENS
            if is_full or stop == len(self.prompts):
                yield PoolingSlice(self, range(start, stop))
                start, num_tokens = stop, 0

    def results(self) -> list[PoolingResult]:
        """Returns a result for each input or pair, once every prompt has its output."""
        results = self.partial_results()
        finished = [result for result in results if isinstance(result, PoolingResult)]
        assert len(finished) == len(results)
        return finished

    def partial_results(self) -> list[PoolingResult | FerruleError | None]:
        """Returns a result or an error for each input or pair, or None if it is unfinished."""
        rows = list(map(self._result, range(len(self.prompts))))
        if not self.num_queries:
            return rows
        documents = enumerate(rows[self.num_queries :])
        return [self._score(rows[index % self.num_queries], row) for index, row in documents]

    def _result(self, index: int) -> PoolingResult | FerruleError | None:
        if not isinstance(output := self.outputs.get(index), PoolingOutput):
            return output
        row, prompt = np.frombuffer(output.data, "<f4"), self.prompts[index]
        values = row[: self.dimensions or self.spec.dimensions]
        # After the checkpoint's own `truncate_dim`, sentence-transformers does not normalise again.
        if self.dimensions and self.spec.normalize and len(values) < len(row):
            values = _normalize(values)
        if self.activation:
            values = ACTIVATIONS[self.activation](row.astype(np.float64)).astype(np.float32)
        label = self.labels[int(row.argmax())] if self.labels else None
        return PoolingResult(
            values, prompt.token_ids, prompt.is_truncated, output.num_cached_tokens, label
        )

    def _score(
        self,
        query: PoolingResult | FerruleError | None,
        document: PoolingResult | FerruleError | None,
    ) -> PoolingResult | FerruleError | None:
        if not (isinstance(query, PoolingResult) and isinstance(document, PoolingResult)):
            return next((x for x in (document, query) if isinstance(x, FerruleError)), None)
        return PoolingResult(
            np.array([SIMILARITIES[self.similarity](query.values, document.values)], np.float32),
            query.token_ids + document.token_ids,
            query.is_truncated or document.is_truncated,
            query.num_cached_tokens + document.num_cached_tokens,
        )


class PoolingSlice:
    """Consecutive prompts of a `PoolingRequest`, which enter the engine's queue together."""

    grammar = None

    def __init__(self, request: PoolingRequest, indices: range) -> None:
        self.indices = indices
        self.num_sequences = len(indices)
        self.received_at = request.received_at
        self._request = request
        self._index_of: dict[int, int] = {}  # by engine request id

    def prompt_of(self, index: int) -> TokenizedPrompt:
        return self._request.prompts[index]

    def start(self, request_ids: Iterator[int]) -> list[Request]:
        """Makes an engine request, with no sampling params, for each prompt."""
        request, ids = self._request, list(islice(request_ids, self.num_sequences))
        self._index_of = dict(zip(ids, self.indices, strict=True))
        return [
            Request(
                request_id,
                request.prompts[index].token_ids,
                params=None,
                priority=request.priority,
                cache_salt=request.cache_salts[index],
                extra_inputs=request.prompts[index].extra_inputs,
                group_id=ids[0],
            )
            for request_id, index in self._index_of.items()
        ]

    def accept(self, update: RequestUpdate) -> PoolingOutput:
        """Turns a prompt's one update into its output."""
        assert update.pooled is not None
        index = self._index_of[update.request_id]
        return PoolingOutput(index, update.finish_reason, update.pooled, update.num_cached_tokens)

    def error_output(self, request_id: int) -> PoolingOutput:
        return PoolingOutput(self._index_of[request_id], "error")


def _normalize(values: _Vector) -> _Vector:
    return values / np.float32(max(float(np.linalg.norm(values)), 1e-12))

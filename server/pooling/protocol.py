"""The request bodies and replies of the embeddings, classify, score and rerank routes."""

import time
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypeVar
from uuid import uuid4

import msgspec
from pydantic import BaseModel, ConfigDict, Field, create_model

from ferrule.core.errors import InvalidRequestError
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.params import RequestOptions
from ferrule.frontend.pooling.request import PoolingParams, PoolingRequest, PoolingResult
from ferrule.server.base_request import (
    PROMPTS_IN_WORDS,
    BaseRequest,
    ListOf,
    Prompts,
    list_prompts,
    request_fields,
)
from ferrule.server.json_encoding import Json

MAX_INPUTS = 2048

_T = TypeVar("_T")
_Texts = str | ListOf[str]
_WithOptions = create_model("_WithOptions", __base__=BaseRequest, **request_fields(RequestOptions))


class BasePoolingRequest(_WithOptions):
    """The base of the pooling routes' bodies, with a field for each request option."""

    accepted_types: ClassVar[dict[str, str]] = {
        "input": PROMPTS_IN_WORDS,
        **dict.fromkeys(
            ("queries", "items", "text_1", "text_2", "data_1", "data_2"),
            "a string or a list of strings",
        ),
        "documents": 'a list of strings; to rerank, each may also be {"text": ...}',
    }

    @abstractmethod
    def prepare(self, input_processor: InputProcessor) -> PoolingRequest:
        """Validates and tokenizes the inputs."""

    @abstractmethod
    def reply(self, results: list[PoolingResult]) -> Json:
        """Renders the reply from each input's result."""

    def _settings(self) -> tuple[PoolingParams, RequestOptions]:
        request_options = RequestOptions(**self.values_for(RequestOptions))
        return PoolingParams(**self.values_for(PoolingParams)), request_options

    def _envelope(self, kind: str, results: list[PoolingResult], /, **fields: Any) -> Json:
        tokens = sum(len(result.token_ids) for result in results)
        return {
            "id": f"{kind}-{uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": self.model,
            **fields,
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
        }


class EmbeddingRequest(BasePoolingRequest):
    """The body of `/v1/embeddings`."""

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True

    def prepare(self, input_processor: InputProcessor) -> PoolingRequest:
        inputs = _check_count(list_prompts(self.input), "input")
        return input_processor.pooling("embed").embedding(
            inputs, *self._settings(), add_special_tokens=self.add_special_tokens
        )

    def reply(self, results: list[PoolingResult]) -> Json:
        data = [
            {"object": "embedding", "index": index, "embedding": self._encode_vector(result)}
            for index, result in enumerate(results)
        ]
        return self._envelope("embd", results, data=data)

    def _encode_vector(self, result: PoolingResult) -> str | msgspec.Raw:
        if self.encoding_format == "base64":
            return b64encode(result.values.astype("<f4").tobytes()).decode()
        return _encode_values(result)


class ClassificationRequest(BasePoolingRequest):
    """The body of `/classify`."""

    input: Prompts
    use_activation: bool = True
    add_special_tokens: bool = True

    def prepare(self, input_processor: InputProcessor) -> PoolingRequest:
        inputs = _check_count(list_prompts(self.input), "input")
        return input_processor.pooling("classify").classification(
            inputs, *self._settings(), add_special_tokens=self.add_special_tokens
        )

    def reply(self, results: list[PoolingResult]) -> Json:
        data = [
            {
                "index": index,
                "label": result.label,
                "probs": _encode_values(result),
                "num_classes": len(result.values),
            }
            for index, result in enumerate(results)
        ]
        reply = self._envelope("classify", results, data=data)
        reply["usage"]["completion_tokens"] = 0
        return reply


class ScoreRequest(BasePoolingRequest):
    """The body of `/v1/score`. Queries and documents may come under any of vLLM's names."""

    queries: _Texts | None = None
    text_1: _Texts | None = None
    data_1: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_2: _Texts | None = None
    data_2: _Texts | None = None
    use_activation: bool = True

    def prepare(self, input_processor: InputProcessor) -> PoolingRequest:
        queries, documents = (
            _check_count([texts] if isinstance(texts := getattr(self, name), str) else texts, side)
            for side, name in self._client_names().items()
        )
        return input_processor.pooling("score").scoring(queries, documents, *self._settings())

    def refuse_unsupported(self) -> list[str]:
        ignored = super().refuse_unsupported()
        self._client_names()  # raises unless the queries and the documents each have one name
        return ignored

    def reply(self, results: list[PoolingResult]) -> Json:
        data = [
            {"object": "score", "index": index, "score": result.values.item()}
            for index, result in enumerate(results)
        ]
        return self._envelope("score", results, data=data)

    def _client_names(self) -> dict[str, str]:
        """Returns the names under which the client sent the queries and the documents."""
        sides: dict[str, str] = {}
        for names in (("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")):
            given = [name for name in names if name in self.model_fields_set]
            if len(given) != 1:
                field = given[-1] if given else names[0]
                raise InvalidRequestError(f"{field}: give exactly one of {', '.join(names)}", field)
            sides[names[0]] = given[0]
        return sides


class Document(BaseModel):
    """A document to rerank. Other keys, such as an id, are returned unchanged."""

    model_config = ConfigDict(strict=True, extra="allow")

    text: str


class RerankRequest(BasePoolingRequest):
    """The body of `/v1/rerank`."""

    query: str
    documents: ListOf[str | Document]
    top_n: Annotated[int, Field(ge=0)] = 0
    return_documents: bool = True
    use_activation: bool = True

    def prepare(self, input_processor: InputProcessor) -> PoolingRequest:
        documents = _check_count(self.documents, "documents")
        texts = [each if isinstance(each, str) else each.text for each in documents]
        return input_processor.pooling("score").scoring([self.query], texts, *self._settings())

    def reply(self, results: list[PoolingResult]) -> Json:
        scores = [result.values.item() for result in results]
        ranking = []
        for index in sorted(range(len(scores)), key=lambda i: -scores[i])[: self.top_n or None]:
            entry: Json = {"index": index, "relevance_score": scores[index]}
            if self.return_documents:
                sent = self.documents[index]
                entry["document"] = {"text": sent} if isinstance(sent, str) else dict(sent)
            ranking.append(entry)
        return self._envelope("rerank", results, results=ranking)

    def _client_names(self) -> dict[str, str]:
        return {"queries": "query"}


def _encode_values(result: PoolingResult) -> msgspec.Raw:
    # Row by row: one call for millions of numbers would hold the GIL, and so the event loop.
    return msgspec.Raw(msgspec.json.encode(result.values.tolist()))


def _check_count(inputs: Sequence[_T], field: str) -> Sequence[_T]:
    if not 1 <= len(inputs) <= MAX_INPUTS:
        raise InvalidRequestError(f"{field}: give 1 to {MAX_INPUTS}, not {len(inputs)}", field)
    return inputs

"""Validates and tokenizes embedding and scoring requests."""

from collections.abc import Sequence
from typing import Self

from ferrule.core.config import EngineConfig, ModelSpec
from ferrule.core.errors import InvalidRequestError
from ferrule.core.request import RequestLimits
from ferrule.frontend.checkpoint.files import open_checkpoint
from ferrule.frontend.checkpoint.sentence_transformers_config import (
    check_text_settings,
    model_settings,
)
from ferrule.frontend.options import TextOptions
from ferrule.frontend.params import RequestOptions
from ferrule.frontend.pooling.request import SIMILARITIES, PoolingParams, PoolingRequest
from ferrule.frontend.pooling.tokenizer import LengthLimit, PoolingTokenizer, check_query_copies
from ferrule.frontend.tokenizer import TokenizedPrompt, Tokenizer

_SEND_TEXT = (
    "Send text instead (in LangChain, check_embedding_ctx_length=False), or set "
    "add_special_tokens to false if the ids are this model's and meant as they are"
)


class PoolingInputProcessor:
    """Prepares the requests of a pooling model. Thread-safe."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        model: ModelSpec,
        *,
        similarity: str = "cosine",
        truncate_long_inputs: bool = False,
    ) -> None:
        assert model.pooling is not None
        self._spec = spec = model.pooling
        self._similarity = similarity
        self._truncate_long_inputs = truncate_long_inputs
        self._tokenizer = PoolingTokenizer(tokenizer, spec)
        hidden_size = model.config.get("hidden_size") or model.config.get("n_embd")
        self._output_size: int | None = spec.layers[-1].out_features if spec.layers else hidden_size

    @classmethod
    def load(cls, config: EngineConfig, text: TextOptions, tokenizer: Tokenizer) -> Self:
        """Reads the checkpoint's sentence-transformers settings."""
        files = open_checkpoint(config.model, config.revision, config.download_dir)
        check_text_settings(files, config.spec.task, has_template=bool(tokenizer.template_text()))
        stored = str(model_settings(files).get("similarity_fn_name"))
        return cls(
            tokenizer,
            config.spec,
            similarity=stored if stored in SIMILARITIES else "cosine",  # the library's fallback
            truncate_long_inputs=text.truncate_long_inputs,
        )

    def embedding(
        self,
        inputs: Sequence[str | TokenizedPrompt],
        params: PoolingParams,
        request_options: RequestOptions,
        limits: RequestLimits,
        *,
        add_special_tokens: bool | None = None,
    ) -> PoolingRequest:
        """Prepares a request for an embedding of each input.

        Text gets special tokens unless `add_special_tokens` is False. If it is True, token ids must
        come with theirs.
        """
        self._check_dimensions(params)
        if add_special_tokens:
            self._check_own_token_ids(inputs, limits)
        prompts = self._encode(inputs, "input", params, limits, add_special_tokens is not False)
        return self._request(prompts, request_options, params.dimensions)

    def scoring(
        self,
        queries: Sequence[str],
        documents: Sequence[str],
        params: PoolingParams,
        request_options: RequestOptions,
        limits: RequestLimits,
    ) -> PoolingRequest:
        """Prepares a request for a score of each document, against one query or its own.

        A cross-encoder reads each pair together. An embedding model compares two embeddings.
        """
        if len(queries) not in (1, len(documents)):
            raise InvalidRequestError(
                f"queries: give one text, or one for each of the {len(documents)} to be scored",
                "queries",
            )
        self._check_dimensions(params)
        if self._spec.task == "score":
            pairs = self._tokenizer.encode_pairs(queries, documents, self._limit(params, limits))
            _check_prompts(pairs, "documents", limits)
            return self._request(pairs, request_options)
        prompts = self._encode(queries, "queries", params, limits)
        if len(queries) == 1:
            check_query_copies(len(prompts[0].token_ids), len(documents))
        prompts += self._encode(documents, "documents", params, limits)
        return self._request(prompts, request_options, params.dimensions, len(queries))

    def _request(
        self,
        prompts: list[TokenizedPrompt],
        request_options: RequestOptions,
        dimensions: int | None = None,
        num_queries: int = 0,
    ) -> PoolingRequest:
        salts, priority = [request_options.cache_salt] * len(prompts), request_options.priority
        return PoolingRequest(
            self._spec, prompts, salts, priority, dimensions, num_queries, self._similarity
        )

    def _encode(
        self,
        inputs: Sequence[str | TokenizedPrompt],
        field: str,
        params: PoolingParams,
        limits: RequestLimits,
        add_special_tokens: bool = True,
    ) -> list[TokenizedPrompt]:
        prompts = self._tokenizer.encode(
            inputs, self._limit(params, limits), field, add_special_tokens=add_special_tokens
        )
        _check_prompts(prompts, field, limits)
        return prompts

    def _check_own_token_ids(
        self, inputs: Sequence[str | TokenizedPrompt], limits: RequestLimits
    ) -> None:
        """Refuses ids that seem to be another tokenizer's, such as an OpenAI client's tiktoken."""
        for index, prompt in enumerate(inputs):
            if isinstance(prompt, str) or not prompt.token_ids:
                continue
            if (highest := max(prompt.token_ids)) >= limits.vocab_size:
                reason = f"{highest!r:.40} is not a token id of this model"
            elif not self._tokenizer.has_special_tokens(prompt.token_ids):
                reason = "its token ids lack the model's special tokens"
            else:
                continue
            raise InvalidRequestError(
                f"input[{index}]: {reason}, so they may be another tokenizer's. {_SEND_TEXT}",
                "input",
            )

    def _limit(self, params: PoolingParams, limits: RequestLimits) -> LengthLimit:
        wanted, context = params.truncate_prompt_tokens, limits.max_model_len
        if wanted is None:
            return LengthLimit(context, truncate=self._truncate_long_inputs)
        return LengthLimit(context if wanted == -1 else min(wanted, context), truncate=True)

    def _check_dimensions(self, params: PoolingParams) -> None:
        if params.dimensions and self._output_size and params.dimensions > self._output_size:
            raise InvalidRequestError(
                f"dimensions: the model gives at most {self._output_size}", "dimensions"
            )


def _check_prompts(prompts: list[TokenizedPrompt], field: str, limits: RequestLimits) -> None:
    """Applies the engine's checks to every prompt, before the first is queued."""
    for index, prompt in enumerate(prompts):
        try:
            limits.check(prompt.token_ids, None)
        except InvalidRequestError as error:
            reason = str(error).removeprefix("prompt: ")
            raise InvalidRequestError(f"{field}[{index}]: {reason}", field) from None

"""`LLM`: batches of generations, embeddings and scores from Python."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from itertools import count
from typing import Any, Self, TypeVar

from transformers import PreTrainedTokenizerFast

from ferrule.core import sampling
from ferrule.core.config import EngineOptions
from ferrule.core.engine import Engine
from ferrule.core.errors import FerruleError, InvalidRequestError
from ferrule.core.gc_control import gc_paused
from ferrule.core.plugins import Plugins
from ferrule.failures import keeping_outputs, log_failures
from ferrule.frontend.delta import Delta
from ferrule.frontend.options import TextOptions
from ferrule.frontend.pooling.request import Pooled, PoolingParams
from ferrule.frontend.request_state import RequestState
from ferrule.inputs import (
    CallOptions,
    Conversation,
    PromptInput,
    listed_prompts,
    map_naming_refused,
    read_chat,
    read_prompt,
    read_texts,
    split_chat_keywords,
)
from ferrule.local import LocalEngine
from ferrule.outputs import (
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    embedding_output,
    request_output,
    scoring_output,
)
from ferrule.pooling_batch import PoolingBatch
from ferrule.progress import ProgressBar
from ferrule.sampling_params import SamplingParams, snapshot
from ferrule.settings import check_keywords, make_options

_T = TypeVar("_T")
_O = TypeVar("_O", EmbeddingRequestOutput, ScoringRequestOutput)
_Params = sampling.SamplingParams | Sequence[sampling.SamplingParams] | None
_Priority = int | Sequence[int] | None


class LLM:
    """A model, loaded into this process.

    `options` are the fields of `EngineOptions` and `TextOptions`, which are also flags of
    `ferrule serve`, and vLLM's keywords. `plugins` replaces the installed plugins.

    Each call returns an output for each input, in order, and takes the fields of `CallOptions`.
    If an input is refused, none is run. If one fails later, its output has `error` set and the
    others go on; the error is raised only if nothing succeeded.
    """

    @gc_paused()
    def __init__(
        self, model: str | os.PathLike[str], *, plugins: Plugins | None = None, **options: Any
    ) -> None:
        chosen = check_keywords(options | {"model": os.fspath(model)}, EngineOptions, TextOptions)
        text = make_options(TextOptions, chosen)
        self._local = LocalEngine(make_options(EngineOptions, chosen), text, plugins)
        self._input_processor = self._local.input_processor
        self._output_ids = count()

    @property
    def engine(self) -> Engine:
        """For its `config`, `settings`, `stats()` and `reset_prefix_cache()`."""
        return self._local.engine

    def get_tokenizer(self) -> PreTrainedTokenizerFast | None:
        return self._input_processor.tokenizer.source

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call with no `sampling_params` uses: the checkpoint's recommended settings."""
        return snapshot(self._input_processor.default_params())

    def generate(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        priority: _Priority = None,
        **call_options: Any,
    ) -> list[RequestOutput]:
        """Continues one prompt or each of a list."""
        call = CallOptions.of(call_options)

        def prepare(prompt: object, params: SamplingParams, priority: int) -> RequestState:
            return call.completion(self._input_processor, read_prompt(prompt), params, priority)

        batch = listed_prompts(prompts)
        return self._run(prepare, batch, "prompts", sampling_params, priority, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: _Params = None,
        use_tqdm: bool = True,
        *,
        priority: _Priority = None,
        chat_template: str | None = None,
        **chat_settings: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation of OpenAI-style messages, or each of a list.

        `chat_settings` are the fields of `ChatRequest`, such as `tools` and `chat_template_kwargs`.
        """
        settings, call = split_chat_keywords(chat_settings)
        input_processor = (
            self._local.input_processor_with_template(chat_template)
            if chat_template
            else self._input_processor
        )

        def prepare(conversation: object, params: SamplingParams, priority: int) -> RequestState:
            return call.chat(input_processor, read_chat(conversation, settings), params, priority)

        items = list(messages)
        batch: Sequence[object] = (
            items if all(isinstance(i, list | tuple) for i in items) else [items]
        )
        return self._run(prepare, batch, "messages", sampling_params, priority, use_tqdm)

    def embed(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **call_options: Any,
    ) -> list[EmbeddingRequestOutput]:
        """An embedding for each prompt."""
        call = CallOptions.of(call_options)
        inputs = map_naming_refused(read_prompt, listed_prompts(prompts), "prompts")
        batch = PoolingBatch.of_prompts(self._input_processor, inputs, pooling_params, call, 0)
        return self._pool(batch, embedding_output, "prompts", use_tqdm)

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **call_options: Any,
    ) -> list[ScoringRequestOutput]:
        """A score for each document, against the one query or against its own."""
        call = CallOptions.of(call_options)
        sides = read_texts(queries, "queries"), read_texts(documents, "documents")
        batch = PoolingBatch.of_pairs(self._input_processor, sides, pooling_params, call, 0)
        return self._pool(batch, scoring_output, "documents", use_tqdm)

    def reset_prefix_cache(self) -> bool:
        """Waits for any other thread's call. The result is vLLM's word for success."""
        self._local.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Release the weights and the KV pool."""
        self._local.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(
        self,
        batch: PoolingBatch,
        make: Callable[[str, Pooled | FerruleError | None], _O],
        field: str,
        show_progress: bool,
    ) -> list[_O]:
        total = sum(len(part.pooling.prompts) for part in batch.parts)
        slices = [(part, piece) for part in batch.parts for piece in part.pooling.slices(total)]
        with keeping_outputs(lambda: batch.outputs(self._output_ids, make)):
            with (
                ProgressBar(total, visible=show_progress, pools=True) as bar,
                closing(self._local.run([piece.request_state for _, piece in slices])) as progress,
            ):
                for position, delta, error in progress:
                    part, piece = slices[position]
                    if error is None:
                        part.pooling.take(piece, delta)
                    else:
                        part.failures[piece.start + delta.index] = error
                    bar.count(delta)
            outputs = batch.outputs(self._output_ids, make)
        if outputs and outputs[0].error and all(output.error for output in outputs):
            raise outputs[0].error
        log_failures(outputs, field)
        return outputs

    def _run(
        self,
        prepare: Callable[[object, SamplingParams, int], RequestState],
        batch: Sequence[object],
        field: str,
        sampling_params: _Params,
        priority: _Priority,
        show_progress: bool,
    ) -> list[RequestOutput]:
        if batch:
            self._input_processor.require("generate")
        params = self._params_for_each(sampling_params, len(batch))
        priorities = _one_each(0 if priority is None else priority, int, len(batch), "priority")
        request_states = map_naming_refused(
            lambda i: prepare(batch[i], params[i], priorities[i]), range(len(batch)), field
        )
        choices = [
            [Delta(i) for i in range(request_state.num_choices)] for request_state in request_states
        ]
        errors: dict[int, FerruleError] = {}

        def outputs_so_far() -> list[RequestOutput]:
            return [
                request_output(
                    str(next(self._output_ids)),
                    request_state,
                    choices[i],
                    has_text=params[i].detokenize,
                    error=errors.get(i),
                )
                for i, request_state in enumerate(request_states)
            ]

        with keeping_outputs(outputs_so_far):
            with (
                ProgressBar(sum(map(len, choices)), visible=show_progress) as bar,
                closing(self._local.run(request_states, field)) as progress,
            ):
                for position, delta, error in progress:
                    if error is not None:
                        errors.setdefault(position, error)
                    choices[position][delta.index].extend(delta)
                    bar.count(delta)
            outputs = outputs_so_far()
        if errors and all(choice.finish_reason == "error" for each in choices for choice in each):
            raise errors[0]
        log_failures(outputs, field)
        return outputs

    def _params_for_each(self, given: _Params, number: int) -> list[SamplingParams]:
        chosen = self._input_processor.default_params() if given is None else given
        if isinstance(chosen, sampling.SamplingParams):
            return [snapshot(chosen)] * number
        each = _one_each(chosen, sampling.SamplingParams, number, "sampling_params")
        return map_naming_refused(snapshot, each, "sampling_params")


def _one_each(given: _T | Sequence[_T], kind: type[_T], number: int, field: str) -> list[_T]:
    values: list[Any] = list(given) if isinstance(given, Sequence) else [given] * number
    if len(values) != number or not all(isinstance(value, kind) for value in values):
        raise InvalidRequestError(
            f"{field}: give one {kind.__name__}, or one for each of the {number} prompts", field
        )
    return values

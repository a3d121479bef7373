"""`LLM`, which generates, embeds, classifies and scores batches in the caller's process."""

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
from ferrule.core.gc_control import gc_paused_for_start_up
from ferrule.core.plugins import Plugins
from ferrule.frontend.batch_errors import (
    attach_outputs_on_error,
    log_failures,
    map_with_error_indices,
)
from ferrule.frontend.delta import Delta
from ferrule.frontend.inproc import InprocFrontend
from ferrule.frontend.options import TextOptions
from ferrule.frontend.pooling.request import PoolingParams, PoolingRequest
from ferrule.frontend.progress_bar import progress_bar
from ferrule.frontend.request_state import RequestState
from ferrule.inputs import (
    CallOptions,
    Conversation,
    PromptType,
    as_prompt_list,
    parse_chat,
    parse_prompt,
    parse_prompts,
    parse_texts,
    split_chat_keywords,
)
from ferrule.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    PoolingOutputT,
    RequestOutput,
    ScoringRequestOutput,
    make_pooling_outputs,
    make_request_output,
)
from ferrule.sampling_params import SamplingParams, snapshot
from ferrule.settings import check_keywords, make_options

_T = TypeVar("_T")
_Params = sampling.SamplingParams | Sequence[sampling.SamplingParams] | None
_Priority = int | Sequence[int] | None


class LLM:
    """Loads a model into this process, and runs batches of requests on it.

    `options` are the fields of `EngineOptions` and `TextOptions`, which are also flags of
    `ferrule serve`, and vLLM's keywords. `plugins` replaces the installed plugins.

    Each call returns an output for each input, in order, and takes the fields of `CallOptions`.
    If an input is refused, none is run. If one fails later, its output has `error` set and the
    others go on; the error is raised only if nothing succeeded.
    """

    @gc_paused_for_start_up()
    def __init__(
        self, model: str | os.PathLike[str], *, plugins: Plugins | None = None, **options: Any
    ) -> None:
        chosen = check_keywords(options | {"model": os.fspath(model)}, EngineOptions, TextOptions)
        text = make_options(TextOptions, chosen)
        self._frontend = InprocFrontend(make_options(EngineOptions, chosen), text, plugins)
        self._input_processor = self._frontend.input_processor
        self._output_ids = count()

    @property
    def engine(self) -> Engine:
        """The engine, which has `config`, `settings`, `stats()` and `reset_prefix_cache()`."""
        return self._frontend.engine

    def get_tokenizer(self) -> PreTrainedTokenizerFast | None:
        """Returns the transformers tokenizer, or None if the checkpoint has none."""
        return self._input_processor.tokenizer.source

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the checkpoint's recommended settings, which a call with no params uses."""
        return snapshot(self._input_processor.default_params())

    def generate(
        self,
        prompts: PromptType | Iterable[PromptType],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        priority: _Priority = None,
        **call_options: Any,
    ) -> list[RequestOutput]:
        """Continues one prompt or each of a list."""
        call = CallOptions.of(call_options)

        def prepare(prompt: object, params: SamplingParams, priority: int) -> RequestState:
            return call.completion(self._input_processor, parse_prompt(prompt), params, priority)

        batch = as_prompt_list(prompts)
        return self._run_generation(prepare, batch, "prompts", sampling_params, priority, use_tqdm)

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
            self._frontend.input_processor_with_template(chat_template)
            if chat_template
            else self._input_processor
        )

        def prepare(conversation: object, params: SamplingParams, priority: int) -> RequestState:
            return call.chat(input_processor, parse_chat(conversation, settings), params, priority)

        items = list(messages)
        batch: Sequence[object] = (
            items if all(isinstance(i, list | tuple) for i in items) else [items]
        )
        return self._run_generation(prepare, batch, "messages", sampling_params, priority, use_tqdm)

    def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **call_options: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds one prompt or each of a list."""
        call, parsed = CallOptions.of(call_options), parse_prompts(prompts)
        request = call.pooling("embed", self._input_processor, parsed, pooling_params)
        return self._run_pooling(request, EmbeddingRequestOutput, "prompts", use_tqdm)

    def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **call_options: Any,
    ) -> list[ClassificationRequestOutput]:
        """Gives the class probabilities of one prompt or of each of a list."""
        call, parsed = CallOptions.of(call_options), parse_prompts(prompts)
        request = call.pooling("classify", self._input_processor, parsed, pooling_params)
        return self._run_pooling(request, ClassificationRequestOutput, "prompts", use_tqdm)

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
        """Scores each document against the one query, or against its own."""
        call = CallOptions.of(call_options)
        texts = parse_texts(queries, "queries"), parse_texts(documents, "documents")
        request = call.scoring(self._input_processor, *texts, pooling_params)
        return self._run_pooling(request, ScoringRequestOutput, "documents", use_tqdm)

    def reset_prefix_cache(self) -> bool:
        """Empties the prefix cache after any other thread's call. Returns True, as vLLM does."""
        self._frontend.reset_prefix_cache()
        return True

    def close(self) -> None:
        """Releases the weights and the KV cache."""
        self._frontend.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_pooling(
        self, request: PoolingRequest, kind: type[PoolingOutputT], field: str, use_tqdm: bool
    ) -> list[PoolingOutputT]:
        def make_outputs() -> list[PoolingOutputT]:
            return make_pooling_outputs(kind, request, self._output_ids)

        total = len(request.prompts)
        with attach_outputs_on_error(make_outputs):
            with (
                progress_bar("Pooling", total, "inputs", visible=use_tqdm) as advance,
                closing(self._frontend.run(list(request.slices(total)))) as processed,
            ):
                for _, output, error in processed:
                    request.outputs[output.index] = error or output
                    advance(1, 1)
            outputs = make_outputs()
        if outputs and outputs[0].error and all(output.error for output in outputs):
            raise outputs[0].error
        log_failures(outputs, field)
        return outputs

    def _run_generation(
        self,
        prepare: Callable[[object, SamplingParams, int], RequestState],
        batch: Sequence[object],
        field: str,
        sampling_params: _Params,
        priority: _Priority,
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        if batch:
            self._input_processor.require("generate")
        params = self._broadcast_params(sampling_params, len(batch))
        priorities = _broadcast(0 if priority is None else priority, int, len(batch), "priority")
        requests = map_with_error_indices(
            lambda i: prepare(batch[i], params[i], priorities[i]), range(len(batch)), field
        )
        choices: dict[object, list[Delta]] = {
            request: [Delta(i) for i in range(request.num_sequences)] for request in requests
        }
        errors: dict[object, FerruleError] = {}

        def make_outputs() -> list[RequestOutput]:
            return [
                make_request_output(
                    str(next(self._output_ids)),
                    request,
                    choices[request],
                    detokenize=own_params.detokenize,
                    error=errors.get(request),
                )
                for request, own_params in zip(requests, params, strict=True)
            ]

        total = sum(request.num_sequences for request in requests)
        with attach_outputs_on_error(make_outputs):
            with (
                progress_bar("Generating", total, "output tokens", visible=use_tqdm) as advance,
                closing(self._frontend.run(requests, field)) as processed,
            ):
                for request, delta, error in processed:
                    if error is not None:
                        errors.setdefault(request, error)
                    choices[request][delta.index].extend(delta)
                    advance(delta.finish_reason is not None, len(delta.token_ids))
            outputs = make_outputs()
        samples = (sample for output in outputs for sample in output.outputs)
        if errors and all(sample.finish_reason == "error" for sample in samples):
            raise errors[requests[0]]
        log_failures(outputs, field)
        return outputs

    def _broadcast_params(self, given: _Params, number: int) -> list[SamplingParams]:
        chosen = self._input_processor.default_params() if given is None else given
        if isinstance(chosen, sampling.SamplingParams):
            return [snapshot(chosen)] * number
        each = _broadcast(chosen, sampling.SamplingParams, number, "sampling_params")
        return map_with_error_indices(snapshot, each, "sampling_params")


def _broadcast(given: _T | Sequence[_T], kind: type[_T], number: int, field: str) -> list[_T]:
    """Returns a value for each of `number` prompts, given one for all or one for each."""
    values: list[Any] = list(given) if isinstance(given, Sequence) else [given] * number
    if len(values) != number or not all(isinstance(value, kind) for value in values):
        raise InvalidRequestError(
            f"{field}: give one {kind.__name__}, or one for each of the {number} prompts", field
        )
    return values

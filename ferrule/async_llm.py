"""`AsyncLLM`, which streams outputs to Python callers from the server's frontend, without HTTP."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from itertools import count
from typing import Any, Self

from transformers import PreTrainedTokenizerFast

from ferrule.core import sampling
from ferrule.core.config import EngineOptions
from ferrule.core.engine import EngineStats
from ferrule.core.errors import FerruleError, InvalidRequestError
from ferrule.core.gc_control import gc_paused_for_start_up
from ferrule.distributed.engine_client import EngineError
from ferrule.frontend.batch_errors import attach_outputs_on_error
from ferrule.frontend.dispatcher import Dispatcher
from ferrule.frontend.engine_manager import EngineManager
from ferrule.frontend.frontend import start_frontend
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.frontend.pooling.request import PoolingParams, PoolingRequest
from ferrule.frontend.request_state import RequestState
from ferrule.inputs import (
    CallOptions,
    Conversation,
    PromptType,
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
    merge_outputs,
)
from ferrule.sampling_params import RequestOutputKind, SamplingParams, snapshot
from ferrule.settings import check_keywords, make_options

_Stream = AsyncGenerator[RequestOutput, None]


class AsyncLLM:
    """Loads a model in a child process, and batches all the streams of one event loop.

    The constructor blocks until the model is loaded. `options` are those of `LLM`, and the fields
    of `QueueOptions`.
    """

    @gc_paused_for_start_up()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        kinds = EngineOptions, TextOptions, QueueOptions
        given = check_keywords(options | {"model": os.fspath(model)}, *kinds)
        text, queue = make_options(TextOptions, given), make_options(QueueOptions, given)
        chosen = make_options(EngineOptions, given)
        with ExitStack() as stack:
            engines = stack.enter_context(closing(EngineManager(chosen)))
            self._frontend = start_frontend(engines, engines.load(text), text, queue)
            stack.callback(self._frontend.close)
            self._finalizer = weakref.finalize(self, stack.pop_all().close)
        self._input_processor = self._frontend.input_processor
        self._dispatcher_task: asyncio.Task[None] | None = None
        self._output_ids = count()

    def get_tokenizer(self) -> PreTrainedTokenizerFast | None:
        """Returns the transformers tokenizer, or None if the checkpoint has none."""
        return self._input_processor.tokenizer.source

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the checkpoint's recommended settings, which a call with no params uses."""
        return snapshot(self._input_processor.default_params())

    def generate(
        self,
        prompt: PromptType,
        sampling_params: sampling.SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        **call_options: Any,
    ) -> _Stream:
        """Streams the continuation of one prompt. Closing the stream aborts the request.

        Each output holds what is new in one sample, unless the params set `output_kind`. A call
        with a `request_id` is in vLLM's form, and has vLLM's default: everything so far.
        """
        params, call = self._params(sampling_params), CallOptions.of(call_options)
        if request_id is not None and params.output_kind is None:
            params.output_kind = RequestOutputKind.CUMULATIVE
        parsed = parse_prompt(prompt)
        return self._stream(
            parsed.size,
            lambda: call.completion(self._input_processor, parsed, params, priority),
            params,
            request_id,
        )

    def chat(
        self,
        messages: Conversation,
        sampling_params: sampling.SamplingParams | None = None,
        *,
        priority: int = 0,
        **chat_settings: Any,
    ) -> _Stream:
        """Streams the reply to one conversation. It takes the keywords of `LLM.chat`."""
        params, (settings, call) = self._params(sampling_params), split_chat_keywords(chat_settings)
        # It is rendered later, in a thread, and the caller may be adding to the conversation.
        chat = deepcopy(parse_chat(messages, settings))
        size = len(str(chat.messages))
        return self._stream(
            size, lambda: call.chat(self._input_processor, chat, params, priority), params
        )

    async def embed(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: PoolingParams | None = None,
        priority: int = 0,
        **call_options: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Embeds each prompt. A failure is raised, and cancelling aborts the request."""
        call, params = CallOptions.of(call_options), deepcopy(pooling_params)
        parsed = parse_prompts(prompts)
        return await self._run_pooling(
            sum(prompt.size for prompt in parsed),
            lambda: call.pooling("embed", self._input_processor, parsed, params, priority),
            EmbeddingRequestOutput,
        )

    async def classify(
        self,
        prompts: PromptType | Iterable[PromptType],
        *,
        pooling_params: PoolingParams | None = None,
        priority: int = 0,
        **call_options: Any,
    ) -> list[ClassificationRequestOutput]:
        """Classifies each prompt. A failure is raised, and cancelling aborts the request."""
        call, params = CallOptions.of(call_options), deepcopy(pooling_params)
        parsed = parse_prompts(prompts)
        return await self._run_pooling(
            sum(prompt.size for prompt in parsed),
            lambda: call.pooling("classify", self._input_processor, parsed, params, priority),
            ClassificationRequestOutput,
        )

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        priority: int = 0,
        **call_options: Any,
    ) -> list[ScoringRequestOutput]:
        """Scores each document. A failure is raised, and cancelling aborts the request."""
        call, params = CallOptions.of(call_options), deepcopy(pooling_params)
        texts = parse_texts(queries, "queries"), parse_texts(documents, "documents")
        return await self._run_pooling(
            sum(len(text) for side in texts for text in side),
            lambda: call.scoring(self._input_processor, *texts, params, priority),
            ScoringRequestOutput,
        )

    async def stats(self) -> EngineStats:
        """Returns the engine's load and counters, summed over the replicas."""
        return await self._dispatcher().call("stats")

    async def reset_prefix_cache(self) -> None:
        await self._dispatcher().call("reset_prefix_cache")

    async def close(self) -> None:
        """Fails the open streams and ends the engine process."""
        self._frontend.dispatcher.close(EngineError("the engine is closed"))
        if self._dispatcher_task is not None and self._dispatcher_task.cancel():
            await asyncio.wait([self._dispatcher_task])
        await asyncio.to_thread(self._finalizer)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _params(self, given: object) -> SamplingParams:
        if not isinstance(given, sampling.SamplingParams | None):
            raise InvalidRequestError("sampling_params: give one SamplingParams", "sampling_params")
        return snapshot(given or self._input_processor.default_params())

    def _dispatcher(self) -> Dispatcher:
        """Returns the dispatcher, which the first call starts on the running event loop."""
        dispatcher = self._frontend.dispatcher
        if self._dispatcher_task is None:
            dispatcher.check_engine()
            self._dispatcher_task = asyncio.create_task(self._run_dispatcher())
        elif self._dispatcher_task.get_loop() is not asyncio.get_running_loop():
            raise FerruleError("an AsyncLLM serves only the event loop that first used it")
        return dispatcher

    async def _run_dispatcher(self) -> None:
        """Runs the dispatcher. The task holds `self`, so the sockets stay open while it reads."""
        await self._frontend.dispatcher.run()

    async def _run_pooling(
        self, size: int, prepare: Callable[[], PoolingRequest], kind: type[PoolingOutputT]
    ) -> list[PoolingOutputT]:
        dispatcher = self._dispatcher()
        request = await self._frontend.prepare(size, prepare)

        def make_outputs() -> list[PoolingOutputT]:
            return make_pooling_outputs(kind, request, self._output_ids)

        # A cancellation gets no outputs: nobody reads them, and making them would block the loop.
        with attach_outputs_on_error(make_outputs, FerruleError):
            await dispatcher.run_pooling(request)
        return await asyncio.to_thread(make_outputs)

    async def _stream(
        self,
        size: int,
        prepare: Callable[[], RequestState],
        params: SamplingParams,
        request_id: str | None = None,
    ) -> _Stream:
        dispatcher, kind = self._dispatcher(), params.output_kind or RequestOutputKind.DELTA
        output_id = str(next(self._output_ids)) if request_id is None else request_id
        request_state = await self._frontend.prepare(size, prepare)
        num_unfinished, merged = request_state.num_sequences, None
        with dispatcher.submit(request_state) as output_queue:
            async for deltas in output_queue:
                for delta in deltas:
                    num_unfinished -= delta.finish_reason is not None
                    output = make_request_output(
                        output_id, request_state, [delta], detokenize=params.detokenize
                    )
                    output.finished = num_unfinished == 0
                    if kind is not RequestOutputKind.DELTA:
                        output = merged = (
                            output if merged is None else merge_outputs(merged, output)
                        )
                    if output.finished or kind is not RequestOutputKind.FINAL_ONLY:
                        yield output

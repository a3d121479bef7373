"""`AsyncLLM`: the server's streams for Python callers, with no HTTP between."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from copy import deepcopy
from itertools import count
from typing import Any, Self, TypeVar

from transformers import PreTrainedTokenizerFast

from ferrule.core import sampling
from ferrule.core.config import EngineOptions
from ferrule.core.engine import EngineStats
from ferrule.core.errors import FerruleError, InvalidRequestError
from ferrule.core.gc_control import gc_paused
from ferrule.distributed.engine_client import EngineError
from ferrule.failures import keeping_outputs
from ferrule.frontend.dispatcher import Dispatcher
from ferrule.frontend.engine_manager import EngineManager
from ferrule.frontend.frontend import start_frontend
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.frontend.pooling.batching import run_pooling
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
from ferrule.outputs import (
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    embedding_output,
    joined,
    request_output,
    scoring_output,
)
from ferrule.pooling_batch import PoolingBatch
from ferrule.sampling_params import RequestOutputKind, SamplingParams, snapshot
from ferrule.settings import check_keywords, make_options

Stream = AsyncGenerator[RequestOutput, None]

_O = TypeVar("_O", EmbeddingRequestOutput, ScoringRequestOutput)


class AsyncLLM:
    """A model in a child process, which batches all streams of one event loop.

    Making one blocks until the model is loaded. `options` are those of `LLM`, and the fields of
    `QueueOptions`.
    """

    @gc_paused()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        kinds = EngineOptions, TextOptions, QueueOptions
        given = check_keywords(options | {"model": os.fspath(model)}, *kinds)
        text, queue = make_options(TextOptions, given), make_options(QueueOptions, given)
        chosen = make_options(EngineOptions, given)
        with ExitStack() as stack:
            engines = stack.enter_context(closing(EngineManager(chosen)))
            self._frontend = start_frontend(engines, engines.load(text), text, queue)
            stack.callback(self._frontend.close)
            self._release = weakref.finalize(self, stack.pop_all().close)
        self._input_processor = self._frontend.input_processor
        self._dispatching: asyncio.Task[None] | None = None
        self._output_ids = count()

    def get_tokenizer(self) -> PreTrainedTokenizerFast | None:
        return self._input_processor.tokenizer.source

    def get_default_sampling_params(self) -> SamplingParams:
        return snapshot(self._input_processor.default_params())

    def generate(
        self,
        prompt: PromptInput,
        sampling_params: sampling.SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        **call_options: Any,
    ) -> Stream:
        """Each output holds only what is new, in one sample. Closing the stream aborts it.

        `output_kind` in the params changes that. A call with a `request_id` is in vLLM's form, and
        has vLLM's default: each output holds everything so far.
        """
        params, call = self._params(sampling_params), CallOptions.of(call_options)
        if request_id is not None and params.output_kind is None:
            params.output_kind = RequestOutputKind.CUMULATIVE
        read = read_prompt(prompt)
        return self._stream(
            read.size,
            lambda: call.completion(self._input_processor, read, params, priority),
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
    ) -> Stream:
        """Like `generate`, with the arguments of `LLM.chat`."""
        params, (settings, call) = self._params(sampling_params), split_chat_keywords(chat_settings)
        # It is rendered later, in a thread, and the caller may be adding to the conversation.
        chat = deepcopy(read_chat(messages, settings))
        size = len(str(chat.messages))
        return self._stream(
            size, lambda: call.chat(self._input_processor, chat, params, priority), params
        )

    async def embed(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        priority: int = 0,
        **call_options: Any,
    ) -> list[EmbeddingRequestOutput]:
        """As `LLM.embed`, but a failure is raised. Cancelling it aborts the request."""
        call, params = CallOptions.of(call_options), deepcopy(pooling_params)
        inputs = map_naming_refused(read_prompt, listed_prompts(prompts), "prompts")
        return await self._pool(
            sum(each.size for each in inputs),
            lambda: PoolingBatch.of_prompts(self._input_processor, inputs, params, call, priority),
            embedding_output,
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
        """As `LLM.score`, but a failure is raised. Cancelling it aborts the request."""
        call, params = CallOptions.of(call_options), deepcopy(pooling_params)
        sides = read_texts(queries, "queries"), read_texts(documents, "documents")
        return await self._pool(
            sum(len(text) for side in sides for text in side),
            lambda: PoolingBatch.of_pairs(self._input_processor, sides, params, call, priority),
            scoring_output,
        )

    async def stats(self) -> EngineStats:
        return await self._dispatcher().call("stats")

    async def reset_prefix_cache(self) -> None:
        await self._dispatcher().call("reset_prefix_cache")

    async def close(self) -> None:
        """Open streams get an error, and the engine process exits."""
        self._frontend.dispatcher.close(EngineError("the engine is closed"))
        if self._dispatching is not None and self._dispatching.cancel():
            await asyncio.wait([self._dispatching])
        await asyncio.to_thread(self._release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _params(self, given: object) -> SamplingParams:
        if not isinstance(given, sampling.SamplingParams | None):
            raise InvalidRequestError("sampling_params: give one SamplingParams", "sampling_params")
        return snapshot(given or self._input_processor.default_params())

    def _dispatcher(self) -> Dispatcher:
        dispatcher = self._frontend.dispatcher
        if self._dispatching is None:
            dispatcher.check_engine()
            self._dispatching = asyncio.create_task(self._dispatch())
        elif self._dispatching.get_loop() is not asyncio.get_running_loop():
            raise FerruleError("an AsyncLLM serves only the event loop that first used it")
        return dispatcher

    async def _dispatch(self) -> None:
        """Holds `self`, so that the sockets are not collected while they are being read."""
        await self._frontend.dispatcher.run()

    async def _pool(
        self,
        size: int,
        prepare: Callable[[], PoolingBatch],
        make: Callable[[str, Pooled | FerruleError | None], _O],
    ) -> list[_O]:
        dispatcher = self._dispatcher()
        batch = await self._frontend.prepare(size, prepare)
        # Not for a cancellation, which nobody reads and which must not hold up the loop.
        with keeping_outputs(lambda: batch.outputs(self._output_ids, make), FerruleError):
            for part in batch.parts:
                await run_pooling(dispatcher, part.pooling)
        return await asyncio.to_thread(batch.outputs, self._output_ids, make)

    async def _stream(
        self,
        size: int,
        prepare: Callable[[], RequestState],
        params: SamplingParams,
        request_id: str | None = None,
    ) -> Stream:
        dispatcher, kind = self._dispatcher(), params.output_kind or RequestOutputKind.DELTA
        name = str(next(self._output_ids)) if request_id is None else request_id
        request_state = await self._frontend.prepare(size, prepare)
        num_unfinished, whole = request_state.num_choices, None
        with dispatcher.submit(request_state) as output_queue:
            async for deltas in output_queue:
                for delta in deltas:
                    num_unfinished -= delta.finish_reason is not None
                    output = request_output(
                        name, request_state, [delta], has_text=params.detokenize
                    )
                    output.finished = num_unfinished == 0
                    if kind is not RequestOutputKind.DELTA:
                        output = whole = output if whole is None else joined(whole, output)
                    if output.finished or kind is not RequestOutputKind.FINAL_ONLY:
                        yield output

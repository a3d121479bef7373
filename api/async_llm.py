"""`AsyncLLM`: the server's streams for Python callers, with no HTTP between."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import ExitStack, closing
from itertools import count
from typing import Any, Self, TypeVar

from transformers import PreTrainedTokenizerFast

from ferrule.core.collector import collector_paused
from ferrule.core.engine import EngineStats
from ferrule.core.errors import FerruleError
from ferrule.core.sampling import SamplingParams
from ferrule.inputs import (
    Conversation,
    PromptInput,
    engine_options,
    read_pooling_params,
    read_prompt,
    read_prompts,
    read_texts,
    take_options,
)
from ferrule.outputs import (
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
    embedding_output,
    request_output,
    scoring_output,
)
from ferrule.server.chat.request import Chat
from ferrule.server.dispatcher import Dispatcher
from ferrule.server.engines import Engines
from ferrule.server.front import start_front
from ferrule.server.generation import Generation
from ferrule.server.options import QueueOptions, TextOptions
from ferrule.server.params import Handling
from ferrule.server.pooling import Pooled, Pooling, PoolingParams
from ferrule.server.pooling_queue import run_pooling
from ferrule.server.process import EngineError

Stream = AsyncGenerator[RequestOutput, None]

_T = TypeVar("_T")


class AsyncLLM:
    """A model in a child process, which batches all streams of one event loop.

    Making one blocks until the model is loaded. `options` are those of `LLM`, and the fields of
    `QueueOptions`.
    """

    @collector_paused()
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        text, queue = take_options(TextOptions, options), take_options(QueueOptions, options)
        chosen = engine_options(os.fspath(model), options)
        with ExitStack() as stack:
            engines = stack.enter_context(closing(Engines(chosen)))
            self._front = start_front(engines, engines.load(), text, queue, chosen.model)
            stack.callback(self._front.close)
            self._release = weakref.finalize(self, stack.pop_all().close)
        self._intake = self._front.intake
        self._dispatching: asyncio.Task[None] | None = None
        self._output_ids = count()

    def get_tokenizer(self) -> PreTrainedTokenizerFast | None:
        return self._intake.tokenizer.source

    def get_default_sampling_params(self) -> SamplingParams:
        return self._intake.default_params()

    def generate(
        self,
        prompt: PromptInput,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
    ) -> Stream:
        """Each output holds only what is new, in one sample. Closing the stream aborts it."""
        params, handling = self._settings(sampling_params, priority)
        read = read_prompt(prompt)
        size = len(read if isinstance(read, str) else read.token_ids)
        return self._stream(size, lambda: self._intake.completion([read], params, handling))

    def chat(
        self,
        messages: Conversation,
        sampling_params: SamplingParams | None = None,
        *,
        priority: int = 0,
        **chat_settings: Any,
    ) -> Stream:
        """Like `generate`, with the arguments of `LLM.chat`."""
        params, handling = self._settings(sampling_params, priority)
        chat = Chat(messages=list(messages), **chat_settings)
        return self._stream(len(str(messages)), lambda: self._intake.chat(chat, params, handling))

    async def embed(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        *,
        pooling_params: PoolingParams | None = None,
        priority: int = 0,
    ) -> list[EmbeddingRequestOutput]:
        """As `LLM.embed`. Cancelling it aborts the request."""
        inputs = read_prompts(prompts)
        settings = read_pooling_params(pooling_params), Handling(priority=priority)
        size = sum(len(each if isinstance(each, str) else each.token_ids) for each in inputs)
        return await self._pool(
            size, lambda: self._intake.embedding(inputs, *settings), embedding_output
        )

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        priority: int = 0,
    ) -> list[ScoringRequestOutput]:
        """As `LLM.score`. Cancelling it aborts the request."""
        sides = read_texts(queries, "queries"), read_texts(documents, "documents")
        settings = read_pooling_params(pooling_params), Handling(priority=priority)
        size = sum(len(text) for side in sides for text in side)
        return await self._pool(
            size, lambda: self._intake.scoring(*sides, *settings), scoring_output
        )

    async def stats(self) -> EngineStats:
        return await self._dispatcher().call("stats")

    async def reset_prefix_cache(self) -> None:
        await self._dispatcher().call("reset_prefix_cache")

    async def close(self) -> None:
        """Open streams get an error, and the engine process exits."""
        self._front.dispatcher.close(EngineError("the engine is closed"))
        if self._dispatching is not None and self._dispatching.cancel():
            await asyncio.wait([self._dispatching])
        await asyncio.to_thread(self._release)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _settings(
        self, params: SamplingParams | None, priority: int
    ) -> tuple[SamplingParams, Handling]:
        return params or self.get_default_sampling_params(), Handling(priority=priority)

    def _dispatcher(self) -> Dispatcher:
        dispatcher = self._front.dispatcher
        if self._dispatching is None:
            dispatcher.check_engine()
            self._dispatching = asyncio.create_task(self._dispatch())
        elif self._dispatching.get_loop() is not asyncio.get_running_loop():
            raise FerruleError("an AsyncLLM serves only the event loop that first used it")
        return dispatcher

    async def _dispatch(self) -> None:
        """Holds `self`, so that the sockets are not collected while they are being read."""
        await self._front.dispatcher.run()

    async def _pool(
        self, size: int, prepare: Callable[[], Pooling], output: Callable[[str, Pooled], _T]
    ) -> list[_T]:
        dispatcher = self._dispatcher()
        pooling = await self._front.prepare(size, prepare)
        await run_pooling(dispatcher, pooling)
        return await asyncio.to_thread(
            lambda: [output(str(next(self._output_ids)), result) for result in pooling.results()]
        )

    async def _stream(self, size: int, prepare: Callable[[], Generation]) -> Stream:
        dispatcher, request_id = self._dispatcher(), str(next(self._output_ids))
        generation = await self._front.prepare(size, prepare)
        num_unfinished = generation.num_choices
        with dispatcher.submit(generation) as outbox:
            async for deltas in outbox:
                for delta in deltas:
                    num_unfinished -= delta.finish_reason is not None
                    output = request_output(request_id, generation, [delta])
                    output.finished = num_unfinished == 0
                    yield output

"""Started engines with their intake and dispatcher: what HTTP and `AsyncLLM` stand on."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from ferrule.core.config import EngineConfig
from ferrule.core.gc_control import gc_paused
from ferrule.frontend.dispatcher import Dispatcher, QueueFullError
from ferrule.frontend.engine_manager import EngineManager
from ferrule.frontend.input_processor import InputProcessor, ProcessorConfig
from ferrule.frontend.options import QueueOptions, TextOptions

_T = TypeVar("_T")

LARGE_BYTES = 2**18
MOST_LARGE_WAITING = 64
LARGE_REPLY_ENTRIES = 2**15


class Frontend:
    def __init__(self, input_processor: InputProcessor, dispatcher: Dispatcher) -> None:
        self.input_processor = input_processor
        self.dispatcher = dispatcher
        # Tokenizing takes a hundred times a text's size in memory, so large ones go one at a time.
        self._large_lane = ThreadPoolExecutor(1, "intake-large")
        self._small_lane = ThreadPoolExecutor(4, "intake")
        self._reply_lane = ThreadPoolExecutor(1, "reply-large")
        self._num_preparing = 0
        self._num_large = 0

    def check_room(self) -> None:
        self.dispatcher.check_room(self._num_preparing + 1)

    async def prepare(self, size: int, work: Callable[[], _T]) -> _T:
        """Does `work`, on about `size` bytes, off the loop. A small job skips the large ones."""
        self.check_room()
        is_large = size > LARGE_BYTES
        if is_large and self._num_large >= MOST_LARGE_WAITING:
            raise QueueFullError(f"{MOST_LARGE_WAITING} large requests are waiting to be tokenized")
        self._num_preparing += 1
        self._num_large += is_large
        try:
            lane = self._large_lane if is_large else self._small_lane
            return await asyncio.get_running_loop().run_in_executor(lane, work)
        finally:
            self._num_preparing -= 1
            self._num_large -= is_large

    async def render(self, num_entries: int, work: Callable[[], _T]) -> _T:
        """Does `work`, which lists that many tokens and logprobs, off the loop.

        A large reply is millions of short-lived objects. So such replies go one at a time, and the
        garbage collector, which would walk them all with the GIL held, waits until they are gone.
        """
        if num_entries <= LARGE_REPLY_ENTRIES:
            return await asyncio.to_thread(work)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._reply_lane, gc_paused()(work))

    def close(self) -> None:
        for lane in (self._large_lane, self._small_lane, self._reply_lane):
            lane.shutdown(wait=False, cancel_futures=True)


def start_frontend(
    engines: EngineManager,
    config: EngineConfig,
    text_options: TextOptions,
    queue_options: QueueOptions,
) -> Frontend:
    """Waits for `engines.load` to finish. The caller then runs `dispatcher.run()`."""
    text = ProcessorConfig.load(config, text_options)
    text.tokenizer.longest_token()  # now, when holding the GIL stalls nobody
    vocabulary = text.vocabulary(config.spec)
    replicas, limits = engines.wait_until_started(vocabulary, text_options.grammar_timeout)
    return Frontend(InputProcessor(text, limits), Dispatcher(replicas, queue_options))

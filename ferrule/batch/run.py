"""Runs a batch from start to end: checks the files, starts the engine, and answers what is left."""

import asyncio
import logging
import os
import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING

from ferrule.batch.errors import BatchFileError
from ferrule.batch.fingerprint import model_fingerprint
from ferrule.batch.index import BatchIndex, build_index
from ferrule.batch.input_file import open_input
from ferrule.batch.options import BatchOptions
from ferrule.batch.output_file import OutputFile
from ferrule.batch.progress import Progress
from ferrule.batch.request_line import RequestLine
from ferrule.batch.result_line import encode_result
from ferrule.core.config import EngineOptions
from ferrule.core.gc_control import freeze_gc_heap, gc_paused_for_start_up
from ferrule.frontend.engine_manager import EngineManager
from ferrule.frontend.options import QueueOptions, TextOptions
from ferrule.server.options import HttpOptions

if TYPE_CHECKING:
    from ferrule.batch.runner import BatchRunner
    from ferrule.frontend.dispatcher import Dispatcher

logger = logging.getLogger(__name__)

_BYTES_IN_FLIGHT = 32 * 2**20
"""The bodies to keep open for each replica: some 8 million tokens, more than a KV cache holds."""


def run_batch(
    batch: BatchOptions,
    options: EngineOptions,
    text: TextOptions,
    queue: QueueOptions,
    http: HttpOptions,
) -> int:
    """Answers each line that has no result yet, and returns the number that failed.

    Raises `FerruleError` if the run cannot start or go on, and `CancelledError` after SIGTERM.
    """
    _check_distinct(batch)
    with ExitStack() as stack:
        source = stack.enter_context(open_input(batch.input_file, http.max_body_bytes))
        output = stack.enter_context(closing(OutputFile(batch.output_file)))
        logger.info("reading %s", source.name)  # a million lines take some seconds
        index = stack.enter_context(build_index(source, output))
        if not index.count_lines():
            raise BatchFileError(f"{source.name} holds no requests")
        engines = stack.enter_context(closing(EngineManager(options)))
        with gc_paused_for_start_up():
            config = engines.load(text)
            fingerprint = model_fingerprint(options, config, text)
            _settle_stale_results(index, fingerprint, batch)
            if not (num_pending := index.count_pending()):
                index.prune_output()
                logger.info("every line of %s has its result in %s", source.name, output.name)
                return 0

            # These imports take seconds. Placed here, they run while the child loads.
            from ferrule.batch.answer import answer
            from ferrule.batch.runner import BatchRunner
            from ferrule.frontend.frontend import start_frontend
            from ferrule.server.context import ServerContext

            frontend = stack.enter_context(closing(start_frontend(engines, config, text, queue)))
        index.prune_output()  # only now, so that a start that fails changes nothing
        context = ServerContext(frontend, http, http.served_model_name or (options.model,))
        progress = Progress(index.count_lines(), num_pending)

        async def handle(line: RequestLine) -> None:
            outcome = await answer(context, line)
            output.append(encode_result(line, fingerprint, outcome))
            progress.count(line.number, outcome.error)

        max_bytes = min(_BYTES_IN_FLIGHT * options.data_parallel_size, http.max_total_body_bytes)
        runner = BatchRunner(handle, queue.max_num_queued_reqs, max_bytes)
        freeze_gc_heap()
        try:
            asyncio.run(_run_lines(runner, index.pending_lines(), frontend.dispatcher, progress))
        finally:
            progress.log_summary()
            if progress.num_ended < num_pending and output.is_resumable:
                logger.info("the results so far are in %s; the same command resumes", output.name)
        return progress.num_failed


async def _run_lines(
    runner: "BatchRunner",
    lines: Iterator[RequestLine],
    dispatcher: "Dispatcher",
    progress: Progress,
) -> None:
    running = asyncio.create_task(runner.run(lines))
    helpers = [asyncio.create_task(each) for each in (dispatcher.run(), progress.show())]
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
    try:
        await running
    finally:
        for task in helpers:
            task.cancel()
        await asyncio.wait(helpers)


def _check_distinct(batch: BatchOptions) -> None:
    with suppress(OSError):  # opening the files reports it
        if os.path.isfile(batch.output_file) and os.path.samefile(
            batch.input_file, batch.output_file
        ):
            raise BatchFileError(f"{batch.output_file} is the input; choose another --output-file")


def _settle_stale_results(index: BatchIndex, fingerprint: str, batch: BatchOptions) -> None:
    if (stale := index.describe_stale(fingerprint)) is None:
        return
    if batch.stale_results == "refuse":
        raise BatchFileError(
            f"{stale}. The file was not changed. Choose another --output-file, or pass "
            "--stale-results drop (to run such lines again) or --stale-results keep"
        )
    logger.warning("%s (--stale-results %s)", stale, batch.stale_results)
    if batch.stale_results == "drop":
        index.forget_stale(fingerprint)

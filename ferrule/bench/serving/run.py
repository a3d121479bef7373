"""Runs the serving benchmark: finds the model, calibrates prompts, warms up, and sends the load."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from time import perf_counter, process_time
from typing import TypeVar

from ferrule.bench.serving.client import Client, Reply, RequestFailed
from ferrule.bench.serving.options import LoadOptions, TargetOptions
from ferrule.bench.serving.report import RequestResult, ServingReport, summarize
from ferrule.bench.serving.traffic import (
    PlannedRequest,
    TokenEstimator,
    calibration_prompt,
    plan_requests,
)
from ferrule.core.errors import ConfigError, FerruleError

T = TypeVar("T")

_CALIBRATION_WORDS = 4, 20
_RETRY_SECONDS = 0.25
_NOT_READY = ("connection", "http 502", "http 503")
_ADVICE = {
    "connection": "Start the server, or check --base-url",
    "http 401": "Check --api-key",
    "http 404": "Check --base-url, --endpoint and --model",
}


async def measure_server(
    target: TargetOptions, load: LoadOptions, percentiles: Sequence[float]
) -> ServingReport:
    """Benchmarks a server. A failure before the load raises `FerruleError`; others are counted."""
    async with aclosing(Client(target, load)) as client:
        deadline = perf_counter() + target.ready_check_timeout_sec
        model = target.model or await _first_model(client, target, deadline)
        estimator = await _calibrate(client, target, load, model, deadline)
        if estimator.fixed_tokens >= load.random_input_len:
            raise ConfigError(
                f"--random-input-len {load.random_input_len} leaves no room for text: this "
                f"endpoint adds {estimator.tokens(0)} tokens to each prompt"
            )
        if load.num_warmups:
            seed = load.seed + 2**64  # other prompts than this run's, or the next seed's
            changes = {"num_prompts": load.num_warmups, "request_rate": None, "seed": seed}
            warmups = plan_requests(load.model_copy(update=changes), estimator)
            await _send_all(client, model, warmups, load.max_concurrency)

        requests = plan_requests(load, estimator)
        began, cpu_began = perf_counter(), process_time()
        results = await _send_all(client, model, requests, load.max_concurrency)
        seconds, cpu_seconds = perf_counter() - began, process_time() - cpu_began
    return summarize(
        results,
        url=target.url,
        model=model,
        load=load,
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        percentiles=percentiles,
    )


async def _retry_until_ready(attempt: Callable[[], Awaitable[T]], url: str, deadline: float) -> T:
    while True:
        try:
            return await attempt()
        except RequestFailed as failure:
            if failure.kind not in _NOT_READY or perf_counter() > deadline:
                advice = f". {_ADVICE[failure.kind]}" if failure.kind in _ADVICE else ""
                cause = f"{failure.kind}: {str(failure).rstrip('.')}"
                raise FerruleError(f"{url} failed ({cause}){advice}") from None
        await asyncio.sleep(_RETRY_SECONDS)


async def _first_model(client: Client, target: TargetOptions, deadline: float) -> str:
    models = await _retry_until_ready(client.models, target.models_url, deadline)
    if not models:
        raise FerruleError(f"{target.models_url} lists no model; name one with --model")
    return models[0]


async def _calibrate(
    client: Client, target: TargetOptions, load: LoadOptions, model: str, deadline: float
) -> TokenEstimator:
    """Learns how the server counts tokens, from the usage that it reports for two short prompts."""
    counts, max_tokens = [], load.extra_body.get("min_tokens") or 1
    for words in _CALIBRATION_WORDS:
        attempt = partial(client.generate, model, calibration_prompt(words), max_tokens)
        usage = (await _retry_until_ready(attempt, target.url, deadline)).usage
        counts.append(usage.prompt_tokens if usage else 0)
    (few, many), (fewer_tokens, more_tokens) = _CALIBRATION_WORDS, counts
    per_word = (more_tokens - fewer_tokens) / (many - few)
    return (
        TokenEstimator(per_word, fewer_tokens - few * per_word)
        if per_word > 0
        else TokenEstimator()
    )


async def _send_all(
    client: Client, model: str, requests: list[PlannedRequest], concurrency: int | None
) -> list[RequestResult]:
    semaphore = asyncio.Semaphore(concurrency or len(requests))

    async def send(request: PlannedRequest) -> RequestResult:
        reply: Reply | RequestFailed
        try:
            reply = await client.generate(model, request.prompt, request.output_tokens)
        except RequestFailed as failure:
            reply = failure
        finally:
            semaphore.release()
        return RequestResult(request, began + request.due, reply)

    began, in_flight = perf_counter(), []
    async with asyncio.TaskGroup() as tasks:
        for request in requests:
            # Timed from the start, not from the last request, so that lateness does not add up.
            await asyncio.sleep(began + request.due - perf_counter())
            await semaphore.acquire()
            in_flight.append(tasks.create_task(send(request)))
    return [task.result() for task in in_flight]

"""One run: find the model, learn how the server counts tokens, warm up, then apply the load."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from functools import partial
from time import perf_counter, process_time
from typing import TypeVar

from ferrule.bench.serving.client import Client, Reply, RequestFailed
from ferrule.bench.serving.options import Load, Target
from ferrule.bench.serving.report import Outcome, ServingReport, summarise
from ferrule.bench.serving.traffic import PlannedRequest, PromptScale, plan_requests, sample_prompt
from ferrule.core.errors import ConfigError, FerruleError

T = TypeVar("T")

_SAMPLE_WORDS = 4, 20
_RETRY_SECONDS = 0.25
_NOT_READY = ("connection", "http 502", "http 503")
_ADVICE = {
    "connection": "Start the server, or check --base-url",
    "http 401": "Check --api-key",
    "http 404": "Check --base-url, --endpoint and --model",
}


async def measure_server(target: Target, load: Load, percentiles: Sequence[float]) -> ServingReport:
    """Failures under load go into the report. One before that raises `FerruleError`."""
    async with aclosing(Client(target, load)) as client:
        deadline = perf_counter() + target.ready_check_timeout_sec
        model = target.model or await _first_model(client, target, deadline)
        scale = await _find_scale(client, target, load, model, deadline)
        if scale.fixed_tokens >= load.random_input_len:
            raise ConfigError(
                f"--random-input-len {load.random_input_len} leaves no room for text: this "
                f"endpoint adds {scale.tokens(0)} tokens to each prompt"
            )
        if load.num_warmups:
            seed = load.seed + 2**64  # other prompts than this run's, or the next seed's
            changes = {"num_prompts": load.num_warmups, "request_rate": None, "seed": seed}
            warmups = plan_requests(load.model_copy(update=changes), scale)
            await _apply(client, model, warmups, load.max_concurrency)

        requests = plan_requests(load, scale)
        began, cpu_began = perf_counter(), process_time()
        outcomes = await _apply(client, model, requests, load.max_concurrency)
        seconds, cpu_seconds = perf_counter() - began, process_time() - cpu_began
    return summarise(
        outcomes,
        url=target.url,
        model=model,
        load=load,
        seconds=seconds,
        cpu_seconds=cpu_seconds,
        percentiles=percentiles,
    )


async def _once_ready(attempt: Callable[[], Awaitable[T]], url: str, deadline: float) -> T:
    while True:
        try:
            return await attempt()
        except RequestFailed as failure:
            if failure.kind not in _NOT_READY or perf_counter() > deadline:
                advice = f". {_ADVICE[failure.kind]}" if failure.kind in _ADVICE else ""
                cause = f"{failure.kind}: {str(failure).rstrip('.')}"
                raise FerruleError(f"{url} failed ({cause}){advice}") from None
        await asyncio.sleep(_RETRY_SECONDS)


async def _first_model(client: Client, target: Target, deadline: float) -> str:
    models = await _once_ready(client.models, target.models_url, deadline)
    if not models:
        raise FerruleError(f"{target.models_url} lists no model; name one with --model")
    return models[0]


async def _find_scale(
    client: Client, target: Target, load: Load, model: str, deadline: float
) -> PromptScale:
    """From the usage of two short prompts. A server that reports none gets a word for a token."""
    counts, shortest_reply = [], load.extra_body.get("min_tokens") or 1
    for words in _SAMPLE_WORDS:
        attempt = partial(client.generate, model, sample_prompt(words), shortest_reply)
        usage = (await _once_ready(attempt, target.url, deadline)).usage
        counts.append(usage.prompt_tokens if usage else 0)
    (few, many), (fewer_tokens, more_tokens) = _SAMPLE_WORDS, counts
    per_word = (more_tokens - fewer_tokens) / (many - few)
    return PromptScale(per_word, fewer_tokens - few * per_word) if per_word > 0 else PromptScale()


async def _apply(
    client: Client, model: str, requests: list[PlannedRequest], concurrency: int | None
) -> list[Outcome]:
    places = asyncio.Semaphore(concurrency or len(requests))

    async def send(request: PlannedRequest) -> Outcome:
        result: Reply | RequestFailed
        try:
            result = await client.generate(model, request.prompt, request.output_tokens)
        except RequestFailed as failure:
            result = failure
        finally:
            places.release()
        return Outcome(request, began + request.due, result)

    began, sending = perf_counter(), []
    async with asyncio.TaskGroup() as tasks:
        for request in requests:
            # Against the start, not the last request, so that lateness does not add up.
            await asyncio.sleep(began + request.due - perf_counter())
            await places.acquire()
            sending.append(tasks.create_task(send(request)))
    return [task.result() for task in sending]

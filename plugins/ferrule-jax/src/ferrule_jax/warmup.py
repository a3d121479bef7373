"""Warmup tasks that run requests with tracing forbidden, so a missed shape fails start-up."""

from collections.abc import Sequence

import jax

from ferrule.backends.sdk import WarmupContext, WarmupTask


def _run_without_tracing(context: WarmupContext, prompt_lengths: Sequence[int]) -> None:
    with jax.no_tracing(True):
        context.run_requests(prompt_lengths)


def _check_chunked_prompt(context: WarmupContext) -> None:
    _run_without_tracing(context, [context.settings.limits.max_tokens + 1])


def _check_full_batch(context: WarmupContext) -> None:
    _run_without_tracing(context, [1] * context.settings.limits.capacity)


TASKS = [
    WarmupTask("jax: a chunked prompt compiles nothing", _check_chunked_prompt),
    WarmupTask("jax: a full batch compiles nothing", _check_full_batch),
]

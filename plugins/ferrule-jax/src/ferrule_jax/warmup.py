"""A warmup task that serves requests with tracing forbidden, so a hidden compile fails start-up."""

import jax

from ferrule.backends.sdk import WarmupContext, WarmupTask


def _serve_without_tracing(context: WarmupContext) -> None:
    limits = context.settings.limits
    with jax.no_tracing(True):
        context.run_requests([limits.max_tokens + 1, *[1] * (limits.capacity - 1)])


TASKS = [WarmupTask("jax: serving compiles nothing", _serve_without_tracing)]

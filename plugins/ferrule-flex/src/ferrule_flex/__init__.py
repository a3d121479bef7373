"""A Ferrule plugin that adds `--attention-backend flex`.

Every start-up imports this module, so it imports no torch.
"""

from typing import Any

from ferrule.backends.sdk import (
    CAPTURE_ORDER,
    Attention,
    Backend,
    WarmupContext,
    WarmupTask,
    hookimpl,
)


@hookimpl
def ferrule_register_attention(backend: Backend) -> list[type[Attention[Any]]]:
    if backend.runtime != "torch":
        return []
    from ferrule_flex.attention import FlexAttention

    return [FlexAttention]


@hookimpl
def ferrule_register_warmup(backend: Backend) -> list[WarmupTask]:
    if backend.config.attention_backend != "flex":
        return []
    return [WarmupTask("flex: compile", _compile, order=CAPTURE_ORDER - 1)]


def _compile(context: WarmupContext) -> None:
    """Compiles FlexAttention. Lengths are symbolic, so one prompt compiles it for all."""
    context.run_requests([3], num_tokens=1)

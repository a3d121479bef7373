"""The portable backend: plain torch ops for any torch device, which also serve as fallbacks."""

from typing import Any

from ferrule.backends.portable.backend import PortableBackend
from ferrule.backends.sdk import Attention, Backend, Op, hookimpl


@hookimpl
def ferrule_register_backends() -> list[type[Backend]]:
    return [PortableBackend]


@hookimpl
def ferrule_register_ops(backend: Backend) -> list[type[Op[Any, Any]]]:
    if backend.runtime != "torch":
        return []
    from ferrule.backends.portable import ops, optional, sampler

    return [*ops.OPS, *optional.OPS, *sampler.OPS]


@hookimpl
def ferrule_register_attention(backend: Backend) -> list[type[Attention[Any]]]:
    if backend.runtime != "torch":
        return []
    from ferrule.backends.portable.attention import PortableAttention

    return [PortableAttention]

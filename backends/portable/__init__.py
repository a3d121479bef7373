"""The portable ops, written once over the array API standard, and the backend that has no others.

They are the fallbacks of every device that has an `ArrayRuntime`.
"""

from typing import Any

from ferrule.backends.portable.backend import PortableBackend
from ferrule.backends.sdk import Attention, Backend, Op, hookimpl


@hookimpl
def ferrule_register_backends() -> list[type[Backend]]:
    return [PortableBackend]


@hookimpl
def ferrule_register_ops(backend: Backend) -> list[type[Op[Any, Any]]]:
    from ferrule.backends.portable import (
        experts,
        latent,
        ops,
        optional,
        recurrent,
        sampler,
        slot_rows,
    )

    portable = [
        op
        for module in (ops, optional, experts, latent, recurrent, sampler, slot_rows)
        for op in module.OPS
    ]
    if backend.runtime != "torch":
        return [*portable]
    from ferrule.backends.portable import torch_ops

    return [*torch_ops.OPS, *portable]  # at equal priority, the first is chosen


@hookimpl
def ferrule_register_attention() -> list[type[Attention[Any]]]:
    from ferrule.backends.portable.attention import PortableAttention, StaticAttention

    return [PortableAttention, StaticAttention]

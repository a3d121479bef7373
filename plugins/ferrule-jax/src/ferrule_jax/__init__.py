"""A Ferrule plugin that adds `--device jax`.

Every start-up imports this module, so JAX is imported only once the backend is chosen.
"""

from typing import Any

from ferrule.backends.sdk import Backend, Op, WarmupTask, hookimpl
from ferrule_jax.backend import JaxBackend


@hookimpl
def ferrule_register_backends() -> list[type[Backend]]:
    return [JaxBackend]


@hookimpl
def ferrule_register_ops(backend: Backend) -> list[type[Op[Any, Any]]]:
    if backend.runtime != "jax":
        return []
    from ferrule_jax.experts import JaxExperts

    return [JaxExperts]


@hookimpl
def ferrule_register_warmup(backend: Backend) -> list[WarmupTask]:
    if not isinstance(backend, JaxBackend) or backend.config.enforce_eager:
        return []
    from ferrule_jax.warmup import TASKS

    return TASKS

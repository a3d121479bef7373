"""The pluggy hooks through which a plugin registers backends, ops and models at start-up.

A plugin's module must import without its device runtime. The hooks that are given a `backend` run
once that backend is chosen, so they are the place for heavy imports.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import pluggy

from ferrule.core.contract.attention import Attention
from ferrule.core.contract.backend import Backend
from ferrule.core.contract.checkpoint_format import QuantizationClass
from ferrule.core.contract.interface import GROUP as GROUP
from ferrule.core.contract.model import Model
from ferrule.core.contract.ops import Op
from ferrule.core.contract.warmup import WarmupTask
from ferrule.core.tool_format import ToolCallFormat

hookspec = pluggy.HookspecMarker(GROUP)
hookimpl = pluggy.HookimplMarker(GROUP)


@hookspec
def ferrule_register_backends() -> Iterable[type[Backend]] | None:
    """Returns backends, each of which becomes a `--device` name."""


@hookspec
def ferrule_register_ops(backend: Backend) -> Iterable[type[Op[Any, Any]]] | None:
    """Returns the op implementations that can run on `backend`."""


@hookspec
def ferrule_register_attention(backend: Backend) -> Iterable[type[Attention[Any]]] | None:
    """Returns attention implementations for `backend`, which `--attention-backend` names."""


@hookspec
def ferrule_register_warmup(backend: Backend) -> Iterable[WarmupTask] | None:
    """Returns tasks to run on `backend` before the first request."""


@hookspec
def ferrule_register_quantizations() -> Iterable[QuantizationClass] | None:
    """Returns checkpoint formats and quantisers, which serve on every device."""


@hookspec
def ferrule_register_tool_formats() -> Iterable[ToolCallFormat] | None:
    """Returns formats of tool calls, each of which becomes a `--tool-call-parser` name."""


@hookspec
def ferrule_register_models(backend: Backend) -> Mapping[str, type[Model[Any]]] | None:
    """Returns model classes for `backend`, by the name under `architectures` in `config.json`.

    A hook that takes no argument offers its classes on every device. The frontend calls the hook
    too, with no device open, and before `backend.config.spec` has its pooling and weight files.
    """

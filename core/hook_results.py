"""Checks what each hook returns, so that a mistake is reported by name before it is used."""

from abc import ABC
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from ferrule.core.contract.attention import Attention
from ferrule.core.contract.backend import CONTRACT_VERSION, Backend
from ferrule.core.contract.checkpoint_format import CheckpointFormat, QuantizationClass, Quantizer
from ferrule.core.contract.interface import full_name, why_incomplete
from ferrule.core.contract.model import Model
from ferrule.core.contract.ops import Op
from ferrule.core.contract.warmup import WarmupTask
from ferrule.core.errors import BackendError, InterfaceError
from ferrule.core.tool_format import ToolCallFormat


def backends(result: object) -> list[type[Backend]]:
    found = _listed(result)
    for backend in found:
        _check_subclass(backend, Backend)
        # The version comes first, since it explains any method that seems to be missing.
        version = getattr(backend, "contract_version", CONTRACT_VERSION)
        if version != CONTRACT_VERSION:
            raise BackendError(
                f"device {getattr(backend, 'name', backend.__name__)!r} is written for contract "
                f"version {version}, and this Ferrule has version {CONTRACT_VERSION}"
            )
        _check_complete(backend, "name", "contract_version")
    return found


def ops(result: object) -> list[type[Op[Any, Any]]]:
    found = _listed(result)
    for op in found:
        _check_subclass(op, Op)
    # A list of all the classes in a module has their unfinished bases too.
    bases = {base for op in found for base in op.__mro__[1:]}
    found = [op for op in found if not (op in bases and why_incomplete(op, "kind", "name"))]
    for op in found:
        _check_complete(op, "kind", "name")
        if issubclass(op, Attention) and not isinstance(op.block_sizes, Collection):
            raise InterfaceError(f"{_describe(op)} must set block_sizes to a tuple or a range")
    return found


def warmup_tasks(result: object) -> list[WarmupTask]:
    return _instances(result, WarmupTask)


def models(result: object) -> list[tuple[str, type[Model[Any]]]]:
    if not isinstance(result, Mapping):
        raise InterfaceError(f"the hook returns {_describe(result)}, not a dict of classes")
    for model in result.values():
        _check_subclass(model, Model)
        _check_complete(model)
    return list(result.items())


def quantizations(result: object) -> list[QuantizationClass]:
    found = _listed(result)
    for each in found:
        _check_subclass(each, CheckpointFormat, Quantizer)
        _check_complete(each, "name", *["format"] * issubclass(each, Quantizer))
    return found


def tool_formats(result: object) -> list[ToolCallFormat]:
    return _instances(result, ToolCallFormat)


def _instances(result: object, cls: type) -> list[Any]:
    found = _listed(result)
    for each in found:
        if not isinstance(each, cls):
            raise InterfaceError(f"{_describe(each)} is not a {cls.__name__}")
    return found


def _listed(result: object) -> list[Any]:
    if not isinstance(result, Iterable):
        raise InterfaceError(f"the hook returns {_describe(result)}, not a list")
    return list(result)


def _check_subclass(value: object, *bases: type) -> None:
    if isinstance(value, bases):
        raise InterfaceError(f"the hook returns {_describe(value)}; return the class itself")
    if not (isinstance(value, type) and issubclass(value, bases)):
        names = " or ".join(base.__name__ for base in bases)
        raise InterfaceError(f"{_describe(value)} is not a subclass of {names}")


def _check_complete(cls: type[ABC], *attributes: str) -> None:
    if reason := why_incomplete(cls, *attributes):
        raise InterfaceError(reason)


def _describe(value: object) -> str:
    if isinstance(value, type):
        return f"class {full_name(value)}"
    return f"an instance of {full_name(type(value))}" if isinstance(value, ABC) else repr(value)

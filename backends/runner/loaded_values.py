"""Finds what a model, its layers and its ops keep on themselves while the weights load.

They should return all of it as params. But a scale that is kept as a number is traced into a graph
as a constant, and that graph is then wrong for any other checkpoint.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from hashlib import sha256
from typing import Any

import numpy as np

from ferrule.core.contract.arrays import ArrayRuntime
from ferrule.core.contract.device import Device
from ferrule.core.contract.graphs import GraphCapturer
from ferrule.core.contract.model import Model
from ferrule.core.contract.ops import Op
from ferrule.models.layers.base import Layer

_SHARED = Device, ArrayRuntime, GraphCapturer  # these count memory and calls as weights load


class LoadedValues:
    """Compares the attributes under `roots` when it is created with those at `collect`."""

    def __init__(self, roots: Sequence[object]) -> None:
        self._roots = roots
        self.classes: list[type] = []
        """The class of each model, layer and op that was found."""
        self.values: list[tuple[str, str]] = []
        """The name and a description of each number, string or host array that changed."""
        self.unhashable: str | None = None
        """The name of something else that changed, such as a device array, if anything did."""
        self._before = self._snapshot()

    def collect(self) -> None:
        before, self._before = self._before, {}
        for (holder, name), value in self._snapshot().items():
            old = before.get((holder, name))
            if isinstance(value, str):
                if not isinstance(old, str) or old != value:
                    self.values.append((name, value))
            elif old is not value:
                self.unhashable = self.unhashable or name

    def _snapshot(self) -> dict[tuple[int, str], object]:
        found: dict[tuple[int, str], object] = {}
        holders, seen = list(self._roots), set(map(id, self._roots))
        for holder in holders:  # the list grows as more are found
            for name, value in _flatten(type(holder).__name__, vars(holder)):
                if not _is_part_of(holder, value):
                    found[id(holder), name] = _describe(value)
                elif id(value) not in seen:
                    seen.add(id(value))
                    holders.append(value)
        self.classes = list(dict.fromkeys(map(type, holders)))
        return found


def _flatten(name: str, value: object) -> Iterator[tuple[str, object]]:
    if not isinstance(value, dict | list | tuple):
        yield name, value
        return
    children: Iterable[tuple[Hashable, Any]]
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for key, child in children:
        yield from _flatten(f"{name}.{key}", child)


def _is_part_of(holder: object, value: object) -> bool:
    """Whether `value` is a layer or an op, or a helper that is defined beside `holder`'s class."""
    is_helper = type(value).__module__ == type(holder).__module__ and hasattr(value, "__dict__")
    return isinstance(value, Model | Layer | Op) or (is_helper and not isinstance(value, _SHARED))


def _describe(value: object) -> object:
    """Returns a string for what can be told by its value, and anything else as it is."""
    if isinstance(value, np.ndarray | np.generic):
        return f"{value.dtype} {value.shape} {sha256(value.tobytes()).hexdigest()}"
    return repr(value) if isinstance(value, int | float | str | bytes | None) else value

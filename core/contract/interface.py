"""The base of the classes that plugins implement, which names what a subclass leaves out."""

from abc import ABC
from importlib.metadata import entry_points
from typing import TYPE_CHECKING

from ferrule.core.errors import InterfaceError

GROUP = "ferrule"
"""The entry-point group that lists plugins."""


class Interface(ABC):  # noqa: B024
    """An abstract class for objects that a plugin creates itself, out of any hook's sight.

    It slows each instance's creation, so it is not for those that every step makes.
    """

    if not TYPE_CHECKING:  # mypy would take this for the signature of every constructor

        def __new__(cls, *args, **kwargs):
            if cls.__abstractmethods__:
                raise InterfaceError(_plugin_of(cls) + why_incomplete(cls))
            create = super().__new__
            return create(cls) if create is object.__new__ else create(cls, *args, **kwargs)


def why_incomplete(cls: type[ABC], *attributes: str) -> str:
    """Names the abstract methods and the `attributes` that a class lacks. Empty if it has all."""
    lacks = {
        "implement": sorted(cls.__abstractmethods__),
        "set": [name for name in attributes if not hasattr(cls, name)],
    }
    faults = [f"{verb} {', '.join(names)}" for verb, names in lacks.items() if names]
    return f"class {full_name(cls)} does not {', or '.join(faults)}" if faults else ""


def full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


def _plugin_of(cls: type) -> str:
    package = cls.__module__.partition(".")[0]
    for point in entry_points(group=GROUP):
        if point.dist and point.module.partition(".")[0] == package:
            return f"plugin {point.dist.name}:{point.name}: "
    return ""

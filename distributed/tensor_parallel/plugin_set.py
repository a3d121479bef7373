"""Gives a worker process the same plugins as its parent, whether installed or added."""

from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from types import ModuleType

from ferrule.core import hooks
from ferrule.core.errors import BackendError, ConfigError
from ferrule.core.plugins import Plugins


def plugin_sources(plugins: Plugins) -> dict[str, str]:
    """Maps each plugin's name to the `module:attribute` from which a worker imports it."""
    installed, sources = _installed(), {}
    for name, plugin in plugins.loaded().items():
        if name in installed:
            sources[name] = f"{installed[name].module}:{installed[name].attr or ''}"
        elif isinstance(plugin, ModuleType) and plugin.__name__ != "__main__":
            sources[name] = f"{plugin.__name__}:"
        else:
            raise ConfigError(
                f"the plugin {name} exists only in this process, and each rank is a process of "
                "its own: install the plugin, or add it as a module that can be imported"
            )
    return sources


def plugin_versions(plugins: Plugins) -> list[str]:
    versions = {name: point.dist.version for name, point in _installed().items() if point.dist}
    return [f"{name} {versions.get(name, '')}".strip() for name in plugins.loaded()]


def import_plugins(sources: dict[str, str]) -> Plugins:
    plugins = Plugins()
    for name, source in sources.items():
        try:
            plugins.add(name, resolve_name(source))
        except ImportError as error:
            raise BackendError(f"the plugin {name} cannot be imported: {error}") from error
    return plugins


def _installed() -> dict[str, EntryPoint]:
    points = entry_points(group=hooks.GROUP)
    return {f"{point.dist.name if point.dist else ''}:{point.name}": point for point in points}

"""Discovers plugins and calls their hooks. A plugin that fails is disabled, with its error."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import pluggy

from ferrule.core import hooks
from ferrule.core.contract.backend import CONTRACT_VERSION, Backend, Probe
from ferrule.core.contract.model import Model
from ferrule.core.contract.ops import Op
from ferrule.core.contract.warmup import WarmupTask
from ferrule.core.errors import BackendError, ModelError

logger = logging.getLogger(__name__)

_PLUGIN_FAILURES = (Exception, SystemExit)  # some vendors' libraries exit when a driver is missing
_Unpack = Callable[[Any], Iterable[Any]]


@dataclass(frozen=True, slots=True)
class DeviceEntry:
    """A registered backend, the plugin that it came from, and whether it can run here."""

    name: str
    plugin: str
    probe: Probe


class Plugins:
    """The plugins of one engine. `errors` maps each plugin that failed to what went wrong."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager(hooks.GROUP)
        self._manager.add_hookspecs(hooks)
        self._backends: dict[str, tuple[str, type[Backend]]] = {}
        self.errors: dict[str, str] = {}

    @classmethod
    def discover(cls) -> "Plugins":
        """Loads all installed plugins, the built-in ones first so that none loses its name."""
        plugins = cls()
        found = [(p.dist.name if p.dist else "", p) for p in entry_points(group=hooks.GROUP)]
        found.sort(key=lambda item: (item[0] != "ferrule", item[0], item[1].name))
        for distribution, point in found:
            plugins._load(f"{distribution}:{point.name}", point.load)
        return plugins

    def add(self, name: str, plugin: object) -> None:
        """Registers a module or object that implements hooks but is not installed."""
        self._load(name, lambda: plugin)

    def loaded(self) -> dict[str, object]:
        """Returns the plugins in use, by name."""
        return dict(self._manager.list_name_plugin())

    def devices(self) -> list[DeviceEntry]:
        """Probes every backend, which may import their runtimes."""
        return [
            DeviceEntry(name, plugin, self._probe(name))
            for name, (plugin, _) in self._backends.items()
        ]

    def choose_backend(self, device: str) -> type[Backend]:
        if device == "auto":
            return self._best_backend()
        if device not in self._backends:
            known = ", ".join(["auto", *self._backends])
            raise BackendError(
                f"unknown device {device!r}; choose from {known}{self._describe_failures()}"
            )
        probe = self._probe(device)
        if not probe.available:
            raise BackendError(f"device {device!r} cannot be used here: {probe.detail}")
        _, backend = self._backends[device]
        return backend

    def ops(self, backend: Backend) -> list[type[Op[Any, Any]]]:
        """Returns every op and attention implementation on offer for `backend`."""
        return [
            *self._collect_for(backend, "ferrule_register_ops"),
            *self._collect_for(backend, "ferrule_register_attention"),
        ]

    def warmup_tasks(self, backend: Backend) -> list[WarmupTask]:
        return self._collect_for(backend, "ferrule_register_warmup")

    def model(self, architecture: str) -> type[Model[Any]]:
        """Returns the model class for an architecture. A plugin's own replaces a built-in one."""
        models: dict[str, type[Model[Any]]] = dict(
            self._collect("ferrule_register_models", lambda found: found.items())
        )
        if architecture not in models:
            raise ModelError(
                f"the architecture {architecture!r} is not supported; "
                f"these are: {', '.join(sorted(models))}{self._describe_failures()}"
            )
        return models[architecture]

    def _load(self, name: str, load: Callable[[], object]) -> None:
        if self._manager.has_plugin(name) or name in self.errors:
            logger.warning("a second plugin named %s is not used", name)
            return
        try:
            self._manager.register(load(), name)
            self._manager.check_pending()
            backends = dict(self._backends)
            for backend in self._call_hook(name, "ferrule_register_backends", list):
                _check_backend(backend, taken_names={"auto", *backends})
                backends[backend.name] = (name, backend)
        except _PLUGIN_FAILURES as error:
            self._disable(name, error)
        else:
            self._backends = backends

    def _best_backend(self) -> type[Backend]:
        candidates = [backend for _, backend in self._backends.values() if backend.auto_priority]
        for backend in sorted(candidates, key=lambda backend: -backend.auto_priority):
            if self._probe(backend.name).available:
                return backend
        raise BackendError("no device can be used here; `ferrule devices` says why")

    def _probe(self, device: str) -> Probe:
        plugin, backend = self._backends[device]
        if plugin in self.errors:
            return Probe(available=False, detail=self.errors[plugin])
        try:
            return backend.probe()
        except _PLUGIN_FAILURES as error:
            return Probe(available=False, detail=_describe(error))

    def _call_hook(self, plugin: str, hook: str, unpack: _Unpack, **arguments: object) -> list[Any]:
        """Calls a hook on one plugin alone, so that its failure cannot hide the others' results."""
        others = [other for name, other in self._manager.list_name_plugin() if name != plugin]
        results = self._manager.subset_hook_caller(hook, others)(**arguments)
        return [item for result in results for item in unpack(result)]

    def _collect(self, hook: str, unpack: _Unpack, **arguments: object) -> list[Any]:
        collected = []
        for plugin, _ in self._manager.list_name_plugin():
            try:
                collected += self._call_hook(plugin, hook, unpack, **arguments)
            except _PLUGIN_FAILURES as error:
                self._disable(plugin, error)
        return collected

    def _collect_for(self, backend: Backend, hook: str) -> list[Any]:
        collected = self._collect(hook, list, backend=backend)
        plugin, _ = self._backends.get(backend.name, (None, None))
        if plugin in self.errors:
            # Carrying on would run the device on fallbacks that nobody chose.
            raise BackendError(f"plugin {plugin} failed: {self.errors[plugin]}")
        return collected

    def _disable(self, name: str, error: BaseException) -> None:
        self.errors[name] = _describe(error)
        logger.warning("plugin %s is not used: %s", name, self.errors[name])
        logger.debug("plugin %s failed here", name, exc_info=error)
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)

    def _describe_failures(self) -> str:
        """Lists the failed plugins, for an error about a name that one of them may have brought."""
        return "".join(f". Plugin {name} failed: {why}" for name, why in self.errors.items())


def _check_backend(backend: type[Backend], taken_names: set[str]) -> None:
    if not (isinstance(backend, type) and issubclass(backend, Backend)):
        raise BackendError(f"{backend!r} is not a subclass of Backend")
    if backend.contract_version != CONTRACT_VERSION:
        raise BackendError(
            f"device {backend.name!r} is written for contract version "
            f"{backend.contract_version}, and this Ferrule has version {CONTRACT_VERSION}"
        )
    if backend.__abstractmethods__:
        missing = ", ".join(sorted(backend.__abstractmethods__))
        raise BackendError(f"device {backend.name!r} does not implement {missing}")
    if backend.name in taken_names:
        raise BackendError(f"the device name {backend.name!r} is taken")


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"

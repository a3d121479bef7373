"""Discovers plugins and calls their hooks. A plugin that fails is disabled, with its error."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import entry_points
from pkgutil import resolve_name
from time import time
from typing import Any, TypeVar

import pluggy

from ferrule.core import hook_results, hooks
from ferrule.core.contract.attention import Attention
from ferrule.core.contract.backend import Backend, Probe
from ferrule.core.contract.checkpoint_format import CheckpointFormat, QuantizationClass, Quantizer
from ferrule.core.contract.interface import full_name
from ferrule.core.contract.model import Model
from ferrule.core.contract.ops import Op
from ferrule.core.contract.warmup import WarmupTask
from ferrule.core.errors import BackendError, ConfigError, InterfaceError, ModelError
from ferrule.core.tool_format import ToolCallFormat

logger = logging.getLogger(__name__)

IMPORTED_AT = time()
"""When this module was imported, which is before any plugin's ops and models are."""

_PLUGIN_FAILURES = (Exception, SystemExit)  # some vendors' libraries exit when a driver is missing
_MODELS_HOOK = "ferrule_register_models"
_TRANSFORMERS_MODEL = "ferrule.backends.transformers.model:TransformersModel"
"""The class for a spec with a `transformers_config`. It imports torch, and so is only named."""

T = TypeVar("T")
_Unpack = Callable[[Any], Iterable[T]]


class UnknownArchitectureError(ModelError):
    """No plugin, built in or installed, has a class for an architecture."""


@dataclass(frozen=True, slots=True)
class DeviceEntry:
    """A registered backend, the plugin that it came from, and whether it can run here."""

    name: str
    plugin: str
    probe: Probe


@dataclass(frozen=True, slots=True)
class ModelOffer:
    """A model class, and the plugin that registered it."""

    plugin: str
    model: type[Model[Any]]

    @property
    def is_built_in(self) -> bool:
        return self.plugin.startswith("ferrule:")


class Plugins:
    """The plugins of one engine. `errors` maps each plugin that failed to what went wrong."""

    def __init__(self) -> None:
        self._manager = pluggy.PluginManager(hooks.GROUP)
        self._manager.add_hookspecs(hooks)
        self._backends: dict[str, tuple[str, type[Backend]]] = {}
        self.errors: dict[str, str] = {}
        self.interface_errors: dict[str, str] = {}
        """The plugins among those that offered a faulty op, task or model."""
        self._reported_clashes: set[str] = set()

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
        self._collect_models(None)  # so that a plugin with a faulty model shows as broken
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
                f"unknown device {device!r}; choose from {known}{self.describe_failures()}"
            )
        probe = self._probe(device)
        if not probe.available:
            raise BackendError(f"device {device!r} cannot be used here: {probe.detail}")
        _, backend = self._backends[device]
        return backend

    def ops(self, backend: Backend) -> list[type[Op[Any, Any]]]:
        """Returns every op and attention implementation on offer for `backend`."""
        ops = self._collect_for(backend, "ferrule_register_ops", hook_results.ops)
        failed_before = set(self.errors)
        ops += self._collect_for(backend, "ferrule_register_attention", hook_results.ops)
        wanted = backend.config.attention_backend
        is_offered = any(op.kind == Attention.kind and op.name == wanted for op in ops)
        if wanted and not is_offered:  # it may be what a plugin has just failed to offer
            self._raise_if_failed(*self.errors.keys() - failed_before)
        return ops

    def warmup_tasks(self, backend: Backend) -> list[WarmupTask]:
        return self._collect_for(backend, "ferrule_register_warmup", hook_results.warmup_tasks)

    def checkpoint_formats(self) -> dict[str, type[CheckpointFormat]]:
        """Returns the formats by name. The last loaded wins, so a plugin can replace Ferrule's."""
        return {cls.name: cls for cls in self._quantizations() if issubclass(cls, CheckpointFormat)}

    def quantizers(self) -> dict[str, type[Quantizer]]:
        """Returns the quantisers by name, with the same precedence."""
        return {cls.name: cls for cls in self._quantizations() if issubclass(cls, Quantizer)}

    def tool_formats(self) -> list[ToolCallFormat]:
        """Returns the formats of tool calls that plugins add to the frontend's own."""
        hook, unpack = "ferrule_register_tool_formats", hook_results.tool_formats
        return [tool_format for _, tool_format in self._collect(hook, unpack, None, self.loaded())]

    def model(self, architecture: str, backend: Backend | None = None) -> type[Model[Any]]:
        """Returns the model class that runs an architecture on `backend`.

        With no backend, only the classes that are offered on every device are considered.
        """
        if backend and backend.config.spec.transformers_config:
            if not backend.config.enforce_eager:  # a graph of its ops would leave out the rest
                raise ConfigError("transformers' modeling code runs only with enforce_eager")
            model: type[Model[Any]] = resolve_name(_TRANSFORMERS_MODEL)
            return model
        return self.model_offers(architecture, backend)[0].model

    def model_offers(self, architecture: str, backend: Backend | None) -> list[ModelOffer]:
        """Lists each plugin's class for an architecture, the one that is used first.

        A hook that takes `backend` beats one that does not, and of those that do, the device's own
        plugin comes first. Among equals the last loaded wins, and the built-in one loads first.
        """
        scoped, owner = self._plugins_with_device_models(), self._owner(backend)
        found = self._collect_models(backend)
        self._raise_if_failed(owner)
        offers = [ModelOffer(plugin, cls) for plugin, (name, cls) in found if name == architecture]
        if not offers:
            known = ", ".join(sorted({name for _, (name, _) in found}))
            raise UnknownArchitectureError(
                f"the architecture {architecture!r} is not supported"
                f"{self._describe_other_devices(architecture, backend)}; "
                f"these are: {known}{self.describe_failures()}"
            )
        offers.sort(key=lambda offer: (offer.plugin in scoped) * (1 + (offer.plugin == owner)))
        offers.reverse()
        rivals = {offer.model for offer in offers if not offer.is_built_in}
        if len(rivals) > 1 and architecture not in self._reported_clashes:
            self._reported_clashes.add(architecture)
            names = ", ".join(offer.plugin for offer in offers if not offer.is_built_in)
            logger.warning("plugins %s each offer %s; the first is used", names, architecture)
        return offers

    def describe_model(self, architecture: str, backend: Backend) -> dict[str, str]:
        """Returns the start-up log's line on a model that is not Ferrule's own, by topic."""
        if backend.config.spec.transformers_config:
            return {"model class": "transformers' own modeling code, on Ferrule's attention"}
        used, *others = self.model_offers(architecture, backend)
        line = f"{full_name(used.model)} of plugin {used.plugin}"
        line += ", in place of the built-in one" * any(other.is_built_in for other in others)
        return {} if used.is_built_in else {"model class": line}

    def describe_failures(self) -> str:
        """Lists the failed plugins, for an error about a name that one of them may have brought."""
        return "".join(f". Plugin {name} failed: {why}" for name, why in self.errors.items())

    @property
    def has_device_models(self) -> bool:
        """Whether a model class may depend on the device."""
        return bool(self._plugins_with_device_models())

    def _quantizations(self) -> list[QuantizationClass]:
        hook, unpack = "ferrule_register_quantizations", hook_results.quantizations
        return [cls for _, cls in self._collect(hook, unpack, None, self.loaded())]

    def _collect_models(
        self, backend: Backend | None
    ) -> list[tuple[str, tuple[str, type[Model[Any]]]]]:
        scoped = self._plugins_with_device_models()
        asked = [plugin for plugin in self.loaded() if backend or plugin not in scoped]
        return self._collect(_MODELS_HOOK, hook_results.models, backend, asked)

    def _plugins_with_device_models(self) -> set[str]:
        hook = getattr(self._manager.hook, _MODELS_HOOK)
        return {each.plugin_name for each in hook.get_hookimpls() if "backend" in each.argnames}

    def _describe_other_devices(self, architecture: str, backend: Backend | None) -> str:
        """Names the devices that have an architecture, for the error that this one lacks it."""
        if backend is None:
            return " on every device" * self.has_device_models
        devices = []
        for device, (_, backend_class) in self._backends.items():
            config = backend.config.model_copy(update={"device": device, "backend_options": {}})
            for plugin in self._plugins_with_device_models():
                with suppress(*_PLUGIN_FAILURES):  # that device's driver may not be installed
                    other = backend_class(config)
                    found = self._call_hook(plugin, _MODELS_HOOK, hook_results.models, other)
                    devices += [device for name, _ in found if name == architecture]
        others = " or ".join(device for device in dict.fromkeys(devices) if device != backend.name)
        return f" on device {backend.name!r}, only with --device {others}" if others else ""

    def _load(self, name: str, load: Callable[[], object]) -> None:
        if self._manager.has_plugin(name) or name in self.errors:
            logger.warning("a second plugin named %s is not used", name)
            return
        try:
            plugin = load()
            hash(plugin)  # pluggy puts it in a set during every other plugin's calls
            self._manager.register(plugin, name)
            self._manager.check_pending()
            backends = dict(self._backends)
            for backend in self._call_hook(
                name, "ferrule_register_backends", hook_results.backends
            ):
                if backend.name in ("auto", *backends):
                    raise BackendError(f"the device name {backend.name!r} is taken")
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

    def _call_hook(
        self, plugin: str, hook: str, unpack: _Unpack[T], backend: Backend | None = None
    ) -> list[T]:
        """Calls a hook on one plugin alone, so that its failure cannot hide the others' results."""
        others = [other for name, other in self._manager.list_name_plugin() if name != plugin]
        results = self._manager.subset_hook_caller(hook, others)(backend=backend)
        try:
            return [item for result in results for item in unpack(result)]
        except InterfaceError as error:
            raise InterfaceError(f"in {hook}, {error}") from None

    def _collect(
        self, hook: str, unpack: _Unpack[T], backend: Backend | None, plugins: Iterable[str]
    ) -> list[tuple[str, T]]:
        collected = []
        for plugin in plugins:
            try:
                items = self._call_hook(plugin, hook, unpack, backend)
                collected += [(plugin, item) for item in items]
            except _PLUGIN_FAILURES as error:
                self._disable(plugin, error)
                if isinstance(error, InterfaceError):
                    self.interface_errors[plugin] = str(error)
        return collected

    def _collect_for(self, backend: Backend, hook: str, unpack: _Unpack[T]) -> list[T]:
        collected = self._collect(hook, unpack, backend, self.loaded())
        # Carrying on would run the device on fallbacks that nobody chose.
        self._raise_if_failed(self._owner(backend))
        return [item for _, item in collected]

    def _owner(self, backend: Backend | None) -> str | None:
        """Returns the plugin that registered the backend."""
        known = self._backends.get(backend.name) if backend else None
        return known[0] if known else None

    def _raise_if_failed(self, *plugins: str | None) -> None:
        for plugin in plugins:
            if plugin in self.interface_errors:
                raise InterfaceError(f"plugin {plugin} failed: {self.interface_errors[plugin]}")
            if plugin in self.errors:
                raise BackendError(f"plugin {plugin} failed: {self.errors[plugin]}")

    def _disable(self, name: str, error: BaseException) -> None:
        self.errors[name] = _describe(error)
        logger.warning("plugin %s is not used: %s", name, self.errors[name])
        logger.debug("plugin %s failed here", name, exc_info=error)
        if self._manager.has_plugin(name):
            self._manager.unregister(name=name)


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"

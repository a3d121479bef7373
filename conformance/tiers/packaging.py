"""Checks that a plugin is complete, imports only the SDK and no runtime, and patches nothing."""

import ast
import inspect
import json
import os
import subprocess
import sys
import textwrap
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import entry_points
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.model_runner import ModelRunner
from ferrule.conformance import import_inspector
from ferrule.conformance.backend_under_test import BackendUnderTest
from ferrule.conformance.check import (
    Checks,
    Mismatch,
    NotApplicable,
    NotRun,
    case,
    pluralize,
    require,
)
from ferrule.core.contract.backend import CONTRACT_VERSION
from ferrule.core.errors import InterfaceError
from ferrule.core.hooks import GROUP

checks = Checks("packaging")

_SDK = ("ferrule.backends.sdk", "ferrule.backends.sdk_models", "ferrule.backends.sdk_torch")
_RUNTIMES = {"jax", "tensorflow", "torch", "transformers", "triton"}


@dataclass(frozen=True, slots=True)
class _Source:
    """The code that defines a class: its installed package, or else its module alone."""

    root: str
    entry_modules: tuple[str, ...]
    """The modules that plugin discovery imports. Empty if the plugin is not installed."""

    @classmethod
    def of(cls, defined: type) -> "_Source":
        parts = defined.__module__.split(".")
        root = ".".join(parts[: 3 if parts[0] == "ferrule" else 1])
        found = tuple(p.module for p in entry_points(group=GROUP) if _within(p.module, root))
        if not getattr(sys.modules[defined.__module__], "__file__", None):
            raise NotRun(f"{defined.__name__} is not defined in a file")
        return cls(root if found else defined.__module__, found)

    def files(self) -> Iterator[tuple[Path, str]]:
        """Yields each source file, with the package that its relative imports start from."""
        module = sys.modules[self.root]
        if not self.entry_modules or not hasattr(module, "__path__"):
            yield Path(inspect.getfile(module)), module.__package__ or ""
            return
        for folder in map(Path, module.__path__):
            for path in sorted(folder.rglob("*.py")):
                inner = path.relative_to(folder).parts[:-1]
                if "tests" not in inner:
                    yield path, ".".join([self.root, *inner])


def _within(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")


def _sources(target: BackendUnderTest) -> list[_Source]:
    classes = filter(None, [target.backend_class, target.attention_class])
    return list(dict.fromkeys(map(_Source.of, classes)))


def _import_in_subprocess(target: BackendUnderTest) -> dict[str, Any]:
    """Imports the plugin in a new interpreter, and returns what `import_inspector` reports."""
    device, *others = _sources(target)
    modules = [*(device.entry_modules or [device.root])]
    modules += [module for source in others for module in source.entry_modules]
    if "__main__" in modules:
        raise NotApplicable("the backend is defined in a script")
    finished = subprocess.run(
        [sys.executable, "-P", import_inspector.__file__, *modules],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    last_error = finished.stderr.strip().rpartition("\n")[2]
    cause = "the module relies on something that was imported before it"
    require(finished.returncode == 0, f"{', '.join(modules)} to import", last_error, cause)
    return {"imported": ", ".join(modules), **json.loads(finished.stdout.splitlines()[-1])}


@checks.add(
    "complete-classes",
    rule="each hook returns classes, and each class has its `name` and its abstract methods",
    cause="a method is missing or misspelt, or the class is a base that is not meant to be used",
)
def complete_classes(target: BackendUnderTest) -> str:
    target.stop_engine()
    plugins, backend, expected = target.plugins, target.backend_class(target.config()), "no fault"
    try:
        with closing(backend.create_executor(plugins, rank=0)) as executor:
            offered = [*plugins.ops(backend), *plugins.warmup_tasks(backend)]
            if isinstance(backend, RunnerBackend) and isinstance(executor, ModelRunner):
                backend.create_capturer(executor.device)
    except InterfaceError as error:
        raise Mismatch(expected, str(error)) from None
    # Such a plugin is disabled, so the other checks would pass on the ops that stand in for it.
    faults = [f"plugin {name}: {fault}" for name, fault in plugins.interface_errors.items()]
    require(not faults, expected, "; ".join(faults))
    return f"{len(offered)} ops and tasks"


@checks.add(
    "contract-version",
    rule="`contract_version` is the literal number that the backend was written against",
    cause="it is set from `CONTRACT_VERSION`, and so would claim to fit every later contract too",
)
def contract_version(target: BackendUnderTest) -> str:
    owner = next(c for c in target.backend_class.__mro__ if "contract_version" in vars(c))
    try:
        source = textwrap.dedent(inspect.getsource(owner))
    except (OSError, TypeError):
        raise NotRun(f"the source of {owner.__name__} cannot be read") from None
    written = "no assignment in the class body"
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Assign([ast.Name("contract_version")], value) | ast.AnnAssign(
                ast.Name("contract_version"), _, ast.expr() as value
            ):
                written = ast.unparse(value)
    with case(f"class {owner.__name__}"):
        require(written == str(CONTRACT_VERSION), f"the literal {CONTRACT_VERSION}", written)
    return f"version {CONTRACT_VERSION}"


@checks.add(
    "light-discovery",
    rule="importing the plugin and listing its backends loads no device runtime",
    cause="an import at the top of a module belongs in `create_device`, or in a hook that is "
    "given the backend",
)
def light_discovery(target: BackendUnderTest) -> str:
    seen = target.cached(_import_in_subprocess)
    runtimes = {*_RUNTIMES, target.backend_class.runtime} - {"numpy"}  # the SDK itself imports it
    loaded = sorted(runtimes & set(seen["modules"]))
    with case(f"import {seen['imported']}"):
        require(not loaded, "no runtime to be imported", ", ".join(loaded))
    return str(seen["imported"])


@checks.add(
    "sdk-only",
    rule="the plugin imports nothing from Ferrule but `sdk`, `sdk_models` and `sdk_torch`",
    cause="an internal name is used, which may change in any release",
)
def sdk_only(target: BackendUnderTest) -> str:
    files = [(source, *file) for source in _sources(target) for file in source.files()]
    for source, path, package in files:
        for line, name in _imports(path, package):
            allowed = not _within(name, "ferrule") or any(
                _within(name, module) for module in (*_SDK, source.root)
            )
            with case(f"{path}:{line}"):
                require(allowed, "an import from the SDK", name)
    return pluralize(len(files), "file")


def _imports(path: Path, package: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{module}.{alias.name}") for alias in node.names)


@checks.add(
    "no-patches",
    rule="the plugin replaces nothing in Ferrule, when imported or when it makes its executor",
    cause="a patch stands in for a hook or an override; it changes every other device too",
)
def no_patches(target: BackendUnderTest) -> str:
    with case("on import, in a new interpreter"):
        changed = target.cached(_import_in_subprocess)["changed"]
        require(not changed, "every name to keep its value", ", ".join(changed))

    target.stop_engine()
    backend = target.backend_class(target.config())
    with closing(backend.create_executor(target.plugins, rank=0)):
        target.plugins.ops(backend)
        target.plugins.warmup_tasks(backend)
    # This process may have run the hooks long ago, so a patch is known by where its code lies.
    sources = _sources(target)
    own_files = {str(path) for source in sources for path, _ in source.files()}
    bindings = import_inspector.bindings()
    patched = [
        name
        for name, value in bindings.items()
        if _file_of(value) in own_files and not any(_within(name, s.root) for s in sources)
    ]
    with case("after its hooks and `create_executor`"):
        require(not patched, "none of the plugin's code inside Ferrule", ", ".join(patched))
    return f"{len(bindings)} names"


def _file_of(value: object) -> str | None:
    if isinstance(value, type):
        return getattr(sys.modules.get(value.__module__), "__file__", None)
    if isinstance(value, classmethod | staticmethod):
        value = value.__func__
    elif isinstance(value, property):
        value = value.fget
    return value.__code__.co_filename if inspect.isfunction(value) else None

"""`ferrule new-backend`: writes the package of a working backend, on torch or on NumPy."""

import re
import shlex
from importlib.resources import files
from importlib.resources.abc import Traversable
from importlib.util import find_spec
from pathlib import Path
from string import Template

from ferrule.core.contract.backend import CONTRACT_VERSION
from ferrule.core.errors import ConfigError
from ferrule.core.plugins import Plugins

_NAME = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_LONGEST_NAME = 24
_REQUIREMENTS = {"torch": "torch", "numpy": "numpy>=2.1"}  # 2.0 lacks `cumulative_sum`
"""The runtimes that have a folder in `template/`, each with its requirement for pip."""


def write_backend(name: str, folder: Path | None, plugins: Plugins, runtime: str = "torch") -> Path:
    """Writes the package into a new folder, and returns the folder. An existing one is refused."""
    if runtime.lower() not in _REQUIREMENTS:
        raise ConfigError(
            f"--runtime {runtime!r} has no template: choose torch for a device that torch drives, "
            "or numpy as the start for any other array library"
        )
    runtime = runtime.lower()
    package = f"ferrule_{name.replace('-', '_')}"
    _check_name(name, package, plugins)
    folder = folder or Path(f"ferrule-{name}")
    values = {
        "name": name,
        "package": package,
        "Name": name.title().replace("-", ""),
        "contract_version": CONTRACT_VERSION,
        "requirement": _REQUIREMENTS[runtime],
    }
    if folder.exists() or folder.is_symlink():
        raise ConfigError(f"{str(folder)!r} already exists; give a DIR that does not")
    try:
        folder.mkdir(parents=True)
        for file, template in _templates(runtime, package).items():
            path = folder / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(template.read_text("utf-8")).substitute(values), "utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {str(folder)!r}: {error.strerror}") from None
    return folder


def next_steps(name: str, folder: Path) -> str:
    """Returns the commands to print after the package is written."""
    return (
        f"Wrote {folder}. Next:\n"
        f"  pip install --editable {shlex.quote(str(folder.absolute()))}\n"
        f"  ferrule conformance --device {name}"
    )


def _templates(runtime: str, package: str) -> dict[str, Traversable]:
    """Returns the template of each file to generate, by the file's path in the project."""
    root = files(__name__) / "template"
    return {
        "pyproject.toml": root / "pyproject.toml.tmpl",
        "README.md": root / runtime / "README.md.tmpl",
        "tests/test_conformance.py": root / "test_conformance.py.tmpl",
    } | {
        f"src/{package}/{template.name.removesuffix('.tmpl')}": template
        for template in (root / runtime).iterdir()
        if template.name.endswith(".py.tmpl")
    }


def _check_name(name: str, package: str, plugins: Plugins) -> None:
    if not _NAME.fullmatch(name) or len(name) > _LONGEST_NAME:
        raise ConfigError(
            f"{name!r} cannot name a device: start with a letter, and use up to {_LONGEST_NAME} "
            "lowercase letters, digits and inner hyphens, as in 'acme-npu2'"
        )
    owners = {"auto": "Ferrule"} | {entry.name: entry.plugin for entry in plugins.devices()}
    if name in owners:
        raise ConfigError(f"the device name {name!r} is taken by {owners[name]}")
    if find_spec(package):
        raise ConfigError(f"the name {name!r} is taken: a package {package} is installed")

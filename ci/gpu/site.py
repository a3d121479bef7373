"""Makes Ferrule and its dependencies importable on a machine with no network, with no install."""

import re
import subprocess
import sys
import tomllib
from importlib.metadata import distributions
from pathlib import Path

ROOT = Path(__file__).parents[2]
PYPROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())

_WITH_TORCH = {
    *("huggingface-hub", "jinja2", "ml-dtypes", "numpy"),
    *("safetensors", "tokenizers", "torch", "transformers"),
}
"""Dependencies that the GPU machine must have. They, or what they need, are too large to carry."""
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 32)] + ["manylinux2014_x86_64"]
_PIP = sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"


def _name(text: str) -> str:
    """Of the distribution that a requirement or a wheel's file name begins with."""
    return re.split(r"[^\w.-]|-\d", text)[0].lower().replace("_", "-").replace(".", "-")


def fetch_wheels(folder: Path, python_version: str) -> None:
    needed = [*PYPROJECT["project"]["dependencies"], "hypothesis", "pytest", "pytest-xdist"]
    for stale in folder.glob("*.whl"):  # two versions of one package would stop the install
        stale.unlink()
    command = [*_PIP, "download", "--only-binary=:all:", "--dest", str(folder)]
    command += ["--implementation=cp", f"--python-version={python_version}"]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    subprocess.run([*command, *(n for n in needed if _name(n) not in _WITH_TORCH)], check=True)


def install_missing(wheels: Path, site: Path) -> None:
    """The machine's own packages are left to win, since its torch was built against them."""
    present = {_name(each.name) for each in distributions()}
    if missing := [str(path) for path in wheels.glob("*.whl") if _name(path.name) not in present]:
        install = "install", "--no-index", "--no-deps", "--no-compile", "--target", str(site)
        subprocess.run([*_PIP, *install, *missing], check=True)
    present |= {_name(Path(path).name) for path in missing}
    if lacking := set(map(_name, PYPROJECT["project"]["dependencies"])) - present:
        raise SystemExit(
            f"this Python lacks {', '.join(sorted(lacking))}, and so does {wheels}: run "
            "`ci/gpu.sh --prepare` where there is a network, and bring that folder along"
        )


def expose_checkout(site: Path) -> None:
    """What an install would leave in `site`: the package, as links, and its entry points."""
    folders, project = dict(PYPROJECT["tool"]["setuptools"]["package-dir"]), PYPROJECT["project"]
    (site / "ferrule").mkdir()
    front = ROOT / folders.pop("ferrule")
    for source in [*front.iterdir(), *(ROOT / folder for folder in folders.values())]:
        (site / "ferrule" / source.name).symlink_to(source)
    metadata = site / f"ferrule-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: ferrule\nVersion: {project['version']}\n")
    points = [f"{name} = {module}" for name, module in project["entry-points"]["ferrule"].items()]
    (metadata / "entry_points.txt").write_text("\n".join(["[ferrule]", *points]))

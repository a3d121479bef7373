"""`ferrule new-backend` writes a package that works unedited, and overwrites nothing."""

import shutil
import tomllib
import zipfile
from pathlib import Path

import pytest

from ferrule.core.errors import ConfigError
from tests.plugins.installing import pip_install, run_python
from tests.support.cli import run_cli
from tests.support.servers import run_server

CHECKOUT = Path(__file__).parents[2]


def new_backend(*arguments):
    return run_cli("new-backend", "--", *arguments).output


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("generated") / "a folder"
    new_backend("acme-npu2", folder)
    return folder


@pytest.fixture(scope="module")
def installed(project):
    return pip_install(project.parent / "site", project)


def test_the_default_folder_is_named_after_the_distribution(tmp_path):
    output = new_backend("acme")
    assert f"pip install --editable {tmp_path}/ferrule-acme\n" in output
    assert (tmp_path / "ferrule-acme/src/ferrule_acme/backend.py").is_file()


@pytest.mark.parametrize(
    "name", ["", "Acme", "2x", "a_b", "a--b", "a-", "../up", "a b", "acme\n", "é", "a" * 25]
)
def test_a_malformed_name_is_refused(name, tmp_path):
    with pytest.raises(ConfigError, match="cannot name a device: start with a letter"):
        new_backend(name)
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "owner"), [("auto", "Ferrule"), ("cpu", "ferrule:cpu"), ("flex", "ferrule_flex")]
)
def test_a_taken_name_is_refused(name, owner):
    with pytest.raises(ConfigError, match=f"'{name}' is taken.*{owner}"):
        new_backend(name)


def test_nothing_is_overwritten(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    for folder in (".", "README.md"):
        with pytest.raises(ConfigError, match=f"'{folder}' already exists"):
            new_backend("acme", folder)
    with pytest.raises(ConfigError, match=r"cannot write 'README\.md/acme': Not a directory"):
        new_backend("acme", "README.md/acme")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("command", [["check"], ["format", "--check"]])
def test_the_code_is_as_clean_as_ferrules_own(project, command):
    settings = ["--no-cache", "--config", CHECKOUT / "pyproject.toml"]
    done = run_python(project, "-m", "ruff", *command, *settings, project / "src")
    assert done.returncode == 0, done.stdout


@pytest.mark.slow
def test_the_templates_ship_in_the_wheel(tmp_path):
    """Builds a wheel without `setup.py`, so that no kernel is compiled."""
    source = tmp_path / "source"
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    for folder in project["tool"]["setuptools"]["package-dir"].values():
        (source / folder).mkdir(parents=True)
    shutil.copytree(CHECKOUT / "ferrule/new_backend", source / "ferrule/new_backend")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    done = run_python(source, "-m", "build", "--wheel", "--no-isolation", source)
    assert done.returncode == 0, done.stdout + done.stderr
    shipped = zipfile.ZipFile(next(source.glob("dist/*.whl"))).namelist()
    templates = [path.name for path in (CHECKOUT / "ferrule/new_backend/template").iterdir()]
    assert {f"ferrule/new_backend/template/{name}" for name in templates} <= set(shipped)


@pytest.mark.slow
@pytest.mark.parametrize(
    "selection",
    # The rest checks the portable ops, and test_porting.py runs it on an edited copy.
    ["packaging or attention or llama", pytest.param("", id="all", marks=pytest.mark.extended)],
)
def test_its_own_tests_pass(project, installed, selection):
    done = run_python(installed, "-m", "pytest", "-q", "-k", selection, cwd=project)
    assert done.returncode == 0, done.stdout
    assert " passed" in done.stdout


@pytest.mark.slow
@pytest.mark.extended
def test_it_serves(installed, tiny_llama, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(installed))
    with run_server(tiny_llama, "--device", "acme-npu2") as server:
        reply = server.client.completions.create(
            model=str(tiny_llama), prompt="Hello", max_tokens=5, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == 5
        assert "acme-npu2 (attention)" in server.log

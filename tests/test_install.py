"""Tests Ferrule as users get it: built, installed in a new environment, and run elsewhere."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import openai
import pytest

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    """A repository of the working tree's files, with nothing that was built.

    Each link is a file that holds its target, as git writes it where there are no links.
    """
    folder = tmp_path / "source"
    listing = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=CHECKOUT)
    for name in listing.splitlines():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (CHECKOUT / name).is_symlink():
            (folder / name).write_text(os.readlink(CHECKOUT / name))
        elif (CHECKOUT / name).exists():
            shutil.copy(CHECKOUT / name, folder / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Source"]):
        run("git", *command, cwd=folder)
    return folder


def install(folder, requirement, **environment):
    """Installs Ferrule into a new environment that borrows this one's dependencies."""
    venv.create(folder)
    packages = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python", "install", "--no-deps"]
    run(*pip, requirement, env=os.environ | environment)
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))


def start_up_log_after_serving(folder, model):
    command = [folder / "bin/ferrule", "serve", model, "--port", "0", "--device", "cpu"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=folder, **output) as server:
        try:
            log = ""
            while not (address := re.search(r"http://127\.0\.0\.1:\d+", log)):
                line = server.stdout.readline()
                assert line, log
                log += line
            with openai.OpenAI(base_url=f"{address[0]}/v1", api_key="none") as client:
                reply = client.chat.completions.create(
                    model=str(model),
                    messages=[{"role": "user", "content": "Hello"}],
                    max_tokens=5,
                    extra_body={"ignore_eos": True},
                )
            assert reply.usage.completion_tokens == 5
        finally:
            server.terminate()
        return log + server.stdout.read()


@pytest.mark.extended  # it compiles every kernel again
def test_a_wheel_built_from_the_source_archive_serves_natively(source, tmp_path, tiny_llama):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    shutil.rmtree(source)
    install(tmp_path / "venv", next((tmp_path / "dist").glob("*.whl")))
    assert "ops: native" in start_up_log_after_serving(tmp_path / "venv", tiny_llama)


def test_a_git_url_installs_and_serves_with_no_compiler(source, tmp_path, tiny_llama):
    install(tmp_path / "venv", f"git+{source.as_uri()}", CC="no-compiler", CXX="no-compiler")
    log = start_up_log_after_serving(tmp_path / "venv", tiny_llama)
    assert "ops: portable" in log
    assert log.count("slower torch ops") == 1

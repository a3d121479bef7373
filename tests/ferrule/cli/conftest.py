"""Fixtures that parse a `ferrule serve` command line without starting a server."""

import shlex
import signal
from types import SimpleNamespace

import pytest

from ferrule.server import serve
from tests.support.cli import run_cli


@pytest.fixture
def parse(monkeypatch):
    """A function from a command line to all the options that the server would start with."""
    calls = []
    monkeypatch.setattr(serve, "serve", lambda *groups: calls.append(groups))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(command_line, **env):
        for name in ("FERRULE_API_KEY", "VLLM_API_KEY"):
            monkeypatch.setenv(name, env.get(name, ""))
        result = run_cli("serve", *shlex.split(command_line))
        assert result.exit_code == 0, result.output
        return SimpleNamespace(**{name: value for group in calls.pop() for name, value in group})

    return run


@pytest.fixture
def config(tmp_path):
    """A function that writes a config file and returns the flag that names it."""

    def write(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path / 'config.yaml'}"

    return write

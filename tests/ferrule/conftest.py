import shlex
import signal
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from ferrule.cli import app
from ferrule.server import serve


@pytest.fixture
def parse(monkeypatch):
    """All the options that `ferrule serve` would start with."""
    calls = []
    monkeypatch.setattr(serve, "serve", lambda *groups: calls.append(groups))
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def run(command_line, **env):
        env = {"FERRULE_API_KEY": None, "VLLM_API_KEY": None} | env
        arguments = ["serve", *shlex.split(command_line)]
        result = CliRunner().invoke(app, arguments, env=env, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return SimpleNamespace(**{name: value for group in calls.pop() for name, value in group})

    return run


@pytest.fixture
def config(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "config.yaml").write_bytes(text.encode(encoding))
        return f"--config {tmp_path / 'config.yaml'}"

    return write

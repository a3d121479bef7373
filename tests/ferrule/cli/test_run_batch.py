"""Tests of the flags of `ferrule run-batch`, and of what it refuses before it starts an engine."""

import shlex
import signal

import pytest

from ferrule.batch import run
from ferrule.core.errors import ConfigError, FerruleError
from tests.ferrule.batch.files import encode, request
from tests.support.cli import run_cli


@pytest.fixture(autouse=True)
def keep_signal_handlers(monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def test_vllms_flags_and_a_servers_config_are_taken(monkeypatch, config):
    calls = []
    monkeypatch.setattr(run, "run_batch", lambda *groups: calls.append(groups))
    in_file = config("api-key: [secret]\nroot-path: /llm\nmax-model-len: 1K\nmax-n: 2")
    flags = f"-i a --output_file=b --model m --output-tmp-dir t --url 0.0.0.0 --port 1 {in_file}"
    assert run_cli("run-batch", *shlex.split(flags)).exit_code == 0
    ((batch, engine, _, _, http),) = calls
    assert (batch.input_file, batch.output_file) == ("a", "b")
    assert (engine.model, engine.max_model_len) == ("m", 1024)
    assert (http.max_n, http.api_key, http.root_path) == (2, (), "")


def test_refused_flags_are_listed_at_once():
    with pytest.raises(ConfigError, match=r"(?s)--enable-metrics: .*--input-file: .*local file"):
        run_cli("run-batch", "m", "-i", "s3://bucket/in", "-o", "b", "--enable-metrics")


def test_both_files_are_required():
    result = run_cli("run-batch", "m", "-i", "a")
    assert result.exit_code == 2
    assert "-o/--output-file are required" in result.output


@pytest.mark.parametrize(
    ("source", "output", "reason"),
    [
        ("in", "link", "link is the input"),
        ("missing", "out", "missing: No such file"),
        (".", "out", "Is a directory"),
        ("in", ".", "Is a directory"),
        ("in", "missing/out", "missing/out: No such file"),
        ("blank", "out", "blank holds no requests"),
    ],
)
def test_a_wrong_path_is_refused_before_the_model(tmp_path, monkeypatch, source, output, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").write_bytes(content := encode(request("a")))
    (tmp_path / "blank").write_text("\n")
    (tmp_path / "link").hardlink_to("in")
    with pytest.raises(FerruleError, match=reason):
        run_cli("run-batch", "./no-model", "-i", source, "-o", output)
    assert (tmp_path / "in").read_bytes() == content

import io
import subprocess
import sys
from types import SimpleNamespace

import pytest
import typer
from typer.testing import CliRunner

import ferrule
from ferrule.cli import app
from ferrule.cli.device_table import show_devices
from ferrule.cli.flags import with_engine_flags
from ferrule.cli.terminal_chat import run_chat
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.core.hooks import hookimpl
from ferrule.core.plugins import Plugins
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.tokenizer_loader import load_tokenizer
from tests.support.engines import greedy


def invoke(*arguments, application=app, **keywords):
    return CliRunner().invoke(
        application, list(map(str, arguments)), catch_exceptions=False, **keywords
    )


def parse(command_line):
    parsed, application = [], typer.Typer(context_settings=app.info.context_settings)

    @application.command()
    @with_engine_flags
    def record(options):
        parsed.append(options)

    assert invoke(*command_line.split(), application=application).exit_code == 0
    return parsed[0]


def test_flags_have_no_defaults_of_their_own():
    assert parse("m") == EngineOptions(model="m")


def test_flags_become_options():
    assert parse(
        "a_b --dtype half --num-gpu-blocks-override 7 --max_num_seqs=3 --seed 0 --enforce-eager "
        "--no-enable-prefix-caching --no-async-scheduling --gpu-memory-utilization 0.5 "
        "--backend-option torch-device=cpu --backend-option x=a=b"
    ) == EngineOptions(
        model="a_b",
        dtype="float16",
        num_kv_blocks=7,
        max_num_seqs=3,
        seed=0,
        enforce_eager=True,
        enable_prefix_caching=False,
        async_scheduling=False,
        gpu_memory_utilization=0.5,
        backend_options={"torch_device": "cpu", "x": "a=b"},
    )


@pytest.mark.parametrize(
    ("text", "length"), [("32k", 32_000), ("32K", 32_768), ("1.5m", 1_500_000), ("auto", None)]
)
def test_a_length_is_written_as_in_vllm(text, length):
    assert parse(f"m --max-model-len {text}").max_model_len == length


@pytest.mark.parametrize(
    "wrong", ["--max-model-len 3x", "--max-num-seqs 0", "--dtype int3", "--backend-option threads"]
)
def test_a_wrong_value_names_its_flag(wrong):
    with pytest.raises(ConfigError, match=f"^{wrong.split()[0]}: "):
        parse(f"m {wrong}")


@pytest.mark.parametrize("command", ["serve", "chat", "bench"])
def test_help_spells_out_every_engine_flag(command):
    printed = invoke(command, "--help").output
    for name in EngineOptions.model_fields.keys() - {"model", "backend_options"}:
        assert f"--{name.replace('_', '-')}" in printed


def test_version():
    assert invoke("--version").output == f"ferrule {ferrule.__version__}\n"


@pytest.mark.slow
def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "serve", "--help"]
    timings = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in timings.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "fastapi"}


@pytest.mark.slow
def test_an_error_is_one_line_and_a_failure_status():
    command = [sys.executable, "-m", "ferrule", "chat", "./none"]
    done = subprocess.run([*command, "--device", "portable"], capture_output=True, text=True)
    assert done.stderr == "ferrule: error: cannot load './none': there is no such folder\n"
    assert (done.returncode, done.stdout) == (1, "")


def test_devices_lists_backends_and_broken_plugins(capsys, monkeypatch):
    class Broken:
        @hookimpl
        def ferrule_register_backends(self):
            raise ImportError("install abacus[driver]")

    monkeypatch.setenv("COLUMNS", "200")
    assert ["portable", "ready"] in [
        row.split()[:2] for row in invoke("devices").output.split("\n")
    ]
    plugins = Plugins()
    plugins.add("abacus", Broken())
    show_devices(plugins)
    row = capsys.readouterr().out.splitlines()[-1]
    assert " ".join(row.split()) == "- broken abacus ImportError: install abacus[driver]"


def test_bench_hands_a_resolved_config_over(tiny_llama, tmp_path, monkeypatch):
    calls = []
    bench = SimpleNamespace(run_benchmarks=lambda config, **rest: calls.append((config, rest)))
    monkeypatch.setitem(sys.modules, "ferrule.bench", bench)
    invoke("bench", tiny_llama, "--device", "portable", "--repeats", 2, "--json", tmp_path / "out")
    ((config, rest),) = calls
    assert (config.device, config.spec.vocab_size) == ("portable", 259)
    assert rest == {"repeats": 2, "json_path": tmp_path / "out"}


def test_chat_keeps_the_conversation_until_it_is_cleared(tiny_llama, monkeypatch):
    asked, render = [], InputProcessor.render

    def recording(processor, chat):
        asked.append([message["content"] for message in chat.messages])
        return render(processor, chat)

    monkeypatch.setattr(InputProcessor, "render", recording)
    too_long = "x" * 600
    flags = ["--device", "portable", "--system-prompt", "S", "--max-tokens", 3, "--temperature", 0]
    result = invoke("chat", tiny_llama, *flags, input=f"one\n\n{too_long}\ntwo\n/clear\nthree\n")
    answer = asked[1][2]
    assert answer
    assert asked == [
        ["S", "one"],
        ["S", "one", answer, too_long],
        ["S", "one", answer, "two"],
        ["S", "three"],
    ]
    assert "maximum context length" in result.stderr


@pytest.mark.parametrize(("character", "printed"), [("!", "!!\n"), ("\x1b", "\n")])
def test_chat_prints_text_but_no_control_characters(
    tiny_llama, monkeypatch, capsys, character, printed
):
    options = EngineOptions(model=str(tiny_llama), device="portable")
    (token_id,) = load_tokenizer(options).encode(character).token_ids
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    run_chat(options, greedy(2, logit_bias={token_id: 100}), None, None)
    assert capsys.readouterr().out == printed

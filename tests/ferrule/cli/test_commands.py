"""Tests of the engine's flags, help, exit statuses, and the smaller commands."""

import io
import subprocess
import sys
from unittest.mock import Mock

import pytest

import ferrule
from ferrule import cli
from ferrule.cli.device_table import show_devices
from ferrule.cli.flags import engine_options, engine_parser
from ferrule.cli.terminal_chat import run_chat
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError, ModelError
from ferrule.core.hooks import hookimpl
from ferrule.core.plugins import Plugins
from ferrule.frontend.input_processor import InputProcessor
from ferrule.frontend.tokenizer_loader import load_tokenizer
from tests.support.cli import run_cli
from tests.support.engines import greedy


def parse(command_line):
    return engine_options(engine_parser("chat", None).parse(command_line.split()))


def test_flags_have_no_defaults_of_their_own():
    assert parse("m") == EngineOptions(model="m")


def test_flags_become_options():
    assert parse(
        "-qint8 -tp 2 --backend-option x=1 a_b --dtype half "
        "--num-gpu-blocks-override 7 --max_num_seqs=3 --seed 0 --enforce-eager "
        "--no-enable-prefix-caching --no-async-scheduling --gpu-memory-utilization 0.5 "
        "--backend-option torch-device=cpu --backend-option x=a=b"
    ) == EngineOptions(
        model="a_b",
        quantization="int8",
        tensor_parallel_size=2,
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
    printed = run_cli(command, "--help").output
    for name in EngineOptions.model_fields.keys() - {"model", "backend_options"}:
        assert f"--{name.replace('_', '-')}" in printed


def test_version():
    assert run_cli("--version").output == f"ferrule {ferrule.__version__}\n"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "commands:"),
        ("srve m", "invalid choice: 'srve'"),
        ("serve", "required: MODEL"),
        ("chat m --max-model 8", "did you mean --max-model-len?"),
        ("chat m -t 2", "'-t' is not a flag"),
        ("chat m other", "unexpected arguments: other"),
        ("conformance", "required: --device"),
        ("bench m --repeats 0", "--repeats: '0' is not a positive integer"),
        ("bench compare m --gguf none", "--gguf: 'none' is not a file"),
        ("bench serve --num-prompts x --port 0", "--num-prompts: invalid int"),
    ],
)
def test_a_usage_error_is_explained_and_has_status_2(line, message):
    result = run_cli(*line.split())
    assert result.exit_code == 2
    assert message in result.output


@pytest.mark.parametrize(
    ("error", "status"), [(ConfigError("why"), "ferrule: error: why"), (KeyboardInterrupt(), 130)]
)
def test_an_error_or_an_interrupt_exits_without_a_traceback(monkeypatch, error, status):
    monkeypatch.setattr(cli, "configure_logging", Mock())
    monkeypatch.setattr(cli, "run", Mock(side_effect=error))
    with pytest.raises(SystemExit) as stop:
        cli.main()
    assert stop.value.code == status


@pytest.mark.slow
def test_parsing_imports_nothing_heavy_and_an_error_is_one_line():
    command = [sys.executable, "-X", "importtime", "-m", "ferrule", "serve", "m", "-pp", "2"]
    done = subprocess.run(command, capture_output=True, text=True)
    *timings, last = done.stderr.splitlines()
    imported = {line.split("|")[2].strip() for line in timings}
    assert "argparse" in imported
    assert not imported & {"torch", "transformers", "fastapi", "aiohttp"}
    assert last == "ferrule: error: -pp: a model's layers are not split across devices"
    assert (done.returncode, done.stdout) == (1, "")


def test_a_missing_folder_is_named():
    with pytest.raises(ModelError, match=r"^cannot load './none': there is no such folder$"):
        run_cli("chat", "./none", "--device", "portable")


def test_devices_lists_backends_and_broken_plugins(capsys, monkeypatch):
    class Broken:
        @hookimpl
        def ferrule_register_backends(self):
            raise ImportError("install abacus[driver]")

    monkeypatch.setenv("COLUMNS", "200")
    assert ["portable", "ready"] in [
        row.split()[:2] for row in run_cli("devices").output.split("\n")
    ]
    plugins = Plugins()
    plugins.add("abacus", Broken())
    show_devices(plugins)
    row = capsys.readouterr().out.splitlines()[-1]
    assert " ".join(row.split()) == "- broken abacus ImportError: install abacus[driver]"


def test_chat_keeps_the_conversation_until_it_is_cleared(tiny_llama, monkeypatch):
    asked, render = [], InputProcessor.render

    def recording(processor, chat):
        asked.append([message["content"] for message in chat.messages])
        return render(processor, chat)

    monkeypatch.setattr(InputProcessor, "render", recording)
    too_long = "x" * 600
    flags = ["--device", "portable", "--system-prompt", "S", "--max-tokens", 3, "--temperature", 0]
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"one\n\n{too_long}\ntwo\n/clear\nthree\n"))
    result = run_cli("chat", tiny_llama, *flags)
    answer = asked[1][2]
    assert answer
    assert asked == [
        ["S", "one"],
        ["S", "one", answer, too_long],
        ["S", "one", answer, "two"],
        ["S", "three"],
    ]
    assert "maximum context length" in result.output


@pytest.mark.parametrize(("character", "printed"), [("!", "!!\n"), ("\x1b", "\n")])
def test_chat_prints_text_but_no_control_characters(
    tiny_llama, monkeypatch, capsys, character, printed
):
    options = EngineOptions(model=str(tiny_llama), device="portable")
    (token_id,) = load_tokenizer(options).encode(character).token_ids
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\n"))
    run_chat(options, greedy(2, logit_bias={token_id: 100}), None, None)
    assert capsys.readouterr().out == printed

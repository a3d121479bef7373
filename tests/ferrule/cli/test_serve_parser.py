"""Tests of the flags of `ferrule serve` and of its `--config` file."""

import logging
import re
import shlex
from pathlib import Path

import pytest

from ferrule.cli.serve_parser import ServeParser
from ferrule.core.errors import ConfigError
from ferrule.server.options import HttpOptions
from tests.support.cli import run_cli

DOCS = Path(__file__).parents[3] / "docs"


def test_the_default_is_loopback_with_no_origins_or_keys(parse):
    options = parse("m")
    assert (options.host, options.allowed_origins, options.api_key) == ("127.0.0.1", (), ())


def test_a_vllm_command_line_is_accepted(parse, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ferrule"), "propagate", True)
    with caplog.at_level(logging.INFO, "ferrule"):
        options = parse(
            "--model org/m -tp 1 -dp=1 --served-model-name a b --api-key k1 k2 --max_model_len 32k "
            "--dtype float --trust-remote-code --enable-auto-tool-choice --tool-call-parser "
            "llama3_json --reasoning-parser deepseek_r1 --enable-prefix-caching --async-scheduling "
            "--enable-chunked-prefill --generation-config vllm --disable-log-stats --tokenizer t "
            """--allowed-origins '["https://a.example", "*"]' --root-path /llm/ --host 0.0.0.0 """
            "--ssl-certfile cert --ssl-keyfile key"
        )
    assert (options.model, options.tokenizer, options.max_model_len) == ("org/m", "t", 32_000)
    assert (options.served_model_name, options.api_key) == (("a", "b"), ("k1", "k2"))
    assert (options.allowed_origins, options.root_path) == (("https://a.example", "*"), "/llm")
    assert (options.dtype, options.tool_call_parser) == ("float32", "llama3_json")
    for flag in ("trust-remote-code", "enable-auto-tool-choice", "enable-chunked-prefill"):
        assert f"--{flag} changes nothing" in caplog.text


def test_quantization_has_vllms_spellings(parse):
    names = [parse(f"m -q {name}").quantization for name in ("int8", "None", "AWQ_Marlin")]
    assert names == ["int8", None, "awq_marlin"]
    assert parse("m --kv-cache-dtype FP8_E4M3").kv_cache_dtype == "fp8"


@pytest.mark.parametrize(
    "line",
    [
        "--port 1 --served-model-name a b m",
        "--served-model-name a b --trust-remote-code m --port 1",
        "--served-model-name a b -- m",
        "--served-model-name=a m --served-model-name b",
    ],
)
def test_the_model_may_stand_anywhere(parse, line):
    options = parse(line)
    assert (options.model, options.served_model_name) == ("m", ("a", "b"))


def test_a_value_may_start_with_a_dash(parse):
    options = parse("m --api-key -nsecret second --max-model-len -1")
    assert (options.api_key, options.max_model_len) == (("-nsecret", "second"), None)


@pytest.mark.parametrize(
    ("line", "exit_code"),
    [
        ("serve --api-key a secret", 2),
        ("serve m --api-key=a secret", 2),
        ("serve m --api-kye secret", 1),
        ("serve m --api=secret", 1),
        ("serve --model m --enforce-eager=secret", 1),
        ("chat m --api-key secret", 2),
        ("--api-key=secret serve m", 2),
        ("serve '--api-key secret'", 1),
        ("serve m --served-model-name a '--api-key secret'", 1),
        ("serve m --api-key:secret", 1),
    ],
)
@pytest.mark.usefixtures("parse")  # a line that is accepted by mistake starts no server
def test_a_malformed_line_fails_without_showing_the_key(line, exit_code):
    result = run_cli(*shlex.split(line), catch=ConfigError)
    assert result.exit_code == exit_code
    assert "secret" not in f"{result.output}{result.exception}"


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-pp 2", "not split"),
        ("--kv-cache-dtype fp8_e5m2", "--kv-cache-dtype: .*fp8"),
        ("--rope-theta 1", "give it in --hf-overrides"),
        ("--no-enable-chunked-prefill", "raise --max-num-batched-tokens"),
        ("--tool-call-parser pythonic", "--tool-call-parser: .*hermes"),
        ("--max-model-length 5", r"did you mean --max-model-len\?"),
        ("--model other", "already named"),
        ("--api-key ''", "--api-key: "),
        ("--api-key --port 1", "--api-key: expected at least one"),
        ("--enforce-eager=false", "takes no value"),
        ("--port.a 1 --port 1", "one whole value"),
        ("--allowed-origins [a", "not a JSON list"),
        ("--api-key k '--port 1'", "--port: .*separate arguments"),
        ("-t 2", "'-t' is not a flag"),
        ("--ssl-keyfile key", "--ssl-certfile too"),
        ("--override-generation-config {", "--override-generation-config: "),
        ("--config none.yaml", "No such file"),
    ],
)
def test_what_cannot_work_is_refused_with_advice(parse, flags, advice):
    with pytest.raises(ConfigError, match=advice):
        parse(f"m {flags}")


def test_the_key_comes_from_the_flag_then_either_variable(parse):
    both = {"FERRULE_API_KEY": "ours", "VLLM_API_KEY": "theirs"}
    assert parse("m --api-key flag", **both).api_key == ("flag",)
    assert parse("m", **both).api_key == ("ours",)
    assert parse("m", FERRULE_API_KEY="", VLLM_API_KEY="theirs").api_key == ("theirs",)
    assert "secret" not in repr(HttpOptions(api_key=["secret"]))


YAML = """\
model: m
revision: 0123
max-model-len: 8K
enable-prefix-caching: false
no-async-scheduling: true
enforce-eager: yes
trust-remote-code: false
seed: null
served-model-name: [a, b]
api-key: 007
backend-option: {threads: 2}
override-generation-config: {top_k: 5}
chat-template: |
  é
  {{ x }}
"""


@pytest.mark.parametrize(
    ("encoding", "newline", "dash"),
    [("utf-8", "\n", "-"), ("utf-8-sig", "\r\n", "_"), ("utf-16", "\r\n", "-")],
)
def test_a_file_reads_as_its_flags_however_it_was_saved(parse, config, encoding, newline, dash):
    assert parse(config(YAML.replace("-", dash).replace("\n", newline), encoding)) == parse(
        "m --revision 0123 --max-model-len 8192 --no-enable-prefix-caching --no-async-scheduling "
        "--enforce-eager --served-model-name a b --api-key 007 --backend-option threads=2 "
        """--override-generation-config '{"top_k": 5}' --chat-template 'é\n{{ x }}\n'"""
    )


def test_flags_win_over_the_file_wherever_they_stand(parse, config):
    options = parse(f"other --enable-prefix-caching {config(YAML)} --api-key new")
    assert (options.model, options.api_key) == ("other", ("new",))
    assert (options.enable_prefix_caching, options.max_model_len) == (True, 8192)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("- port", "flag: value"),
        ("prot: 1", "did you mean --port"),
        ("max-n: 1\nmax_n: 2", "twice"),
        ("config: other.yaml", "cannot be set"),
        ("port: [1, 2]", "one value"),
        ("enforce-eager: maybe", "true or false"),
        ("enable-chunked-prefill: false", "always run in chunks"),
        ("api-key:", "empty"),
        ("api-key: []", "empty"),
        ("port: 1\napi-key: 'secret", "not valid YAML at line 2"),
    ],
)
def test_a_bad_file_is_explained_without_quoting_it(parse, config, text, reason):
    with pytest.raises(ConfigError, match=f"^--config .*{reason}") as caught:
        parse(f"m {config(text)}")
    assert "secret" not in str(caught.value).partition(".yaml")[2]


def test_every_flag_is_documented():
    pages = "".join(path.read_text() for path in DOCS.glob("*.md")).replace("[no-]", "")
    flags = {action.option_strings[0] for action in ServeParser("").flags.values()} - {"-h"}
    assert flags - set(re.findall(r"--[a-z\d-]+", pages)) == set()

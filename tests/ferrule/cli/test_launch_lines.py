"""Tests of the `vllm serve` lines that model cards and deployment recipes give."""

import logging

import pytest

from ferrule.core.errors import ConfigError


@pytest.mark.parametrize(
    "flags",
    [
        "--enable-reasoning --reasoning-parser deepseek_r1 --uvicorn-log-level warning",
        "--max-seq-len-to-capture 8192 --num-scheduler-steps 8 --use-v2-block-manager",
        "--runner pooling --convert embed",
        "--task score",
        "--enable-chunked-prefill False --enable-chunked-prefill=true --no-enable-lora",
        "-O3 -cc.cudagraph_mode=PIECEWISE --cudagraph-capture-sizes 1 2 4 --cpu-offload-gb 0.0",
        """--limit-mm-per-prompt '{"image": 0}' --language-model-only --enable-expert-parallel""",
        "--structured-outputs-config.backend xgrammar --guided-decoding-backend outlines",
        "--load-format fastsafetensors --model-impl transformers --api-server-count 2",
        """--allowed-headers '["*"]' --chat-template-content-format string --hf-overrides {}""",
        "--download-dir /models --tokenizer-revision v1 --kv-cache-memory 1G",
    ],
)
def test_a_line_whose_flags_are_harmless_starts(parse, flags):
    options = parse(f"org/m {flags} --port 1")
    assert (options.model, options.port) == ("org/m", 1)


def test_a_unique_prefix_stands_for_its_flag_and_is_logged(parse, config, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ferrule"), "propagate", True)
    caplog.set_level(logging.INFO, "ferrule")
    options = parse(
        "m --tensor-parallel 2 --gpu_memory_util=0.5 --served-model a b --no-enable-prefix "
        f"--trust-remote --uvicorn-log error {config('max-model: 1K')}"
    )
    assert (options.tensor_parallel_size, options.gpu_memory_utilization) == (2, 0.5)
    assert (options.served_model_name, options.enable_prefix_caching) == (("a", "b"), False)
    assert (options.uvicorn_log_level, options.max_model_len) == ("error", 1024)
    assert "--tensor-parallel is read as --tensor-parallel-size" in caplog.text
    with pytest.raises(ConfigError, match=r"any of --max-num-batched-tokens, .*--max-num-seqs"):
        parse("m --max-num 4")


def test_dotted_keys_make_one_json_object(parse):
    options = parse(
        "m --override-generation-config.top_k 5 --override_generation_config.temperature=0.5 "
        "--default-chat-template-kwargs.enable_thinking false"
    )
    assert options.override_generation_config == {"top_k": 5, "temperature": 0.5}
    assert options.default_chat_template_kwargs == {"enable_thinking": False}


def test_a_list_of_hosts_is_told_from_an_address(parse):
    options = parse("""m --allowed-hosts '["a.example", "b.example"]' [::1]""")
    assert options.allowed_hosts == ("a.example", "b.example", "[::1]")


@pytest.mark.parametrize(
    "flag",
    [
        "--rope-scaling.factor 4",
        """--pooler-config '{"pooling_type": "MEAN"}'""",
        "--logprobs-mode processed_logprobs",
        "--structured-outputs-config.disable_any_whitespace true",
        "--enable-chunked-prefill false",
        "--disable-sliding-window",
        "--task reward",
    ],
)
def test_a_flag_that_would_change_the_replies_is_refused(parse, flag):
    with pytest.raises(ConfigError, match=f"^{flag.split()[0].partition('.')[0]}: "):
        parse(f"m {flag}")


def test_all_refused_flags_are_listed_at_once(parse, config):
    in_file = config("prot: 1\nenable-lora: true\nmax-num-seqs: 0\nkv-cache-dtype: int3")
    with pytest.raises(ConfigError, match=r"^12 settings are refused") as caught:
        parse(
            "--no-such-flag a b m --tokenizer_mode mistral --config_format mistral --load_format "
            f"mistral --port eighty --hf-token hf_secret {in_file} "
            "--tool-call-parser pythonic --lora-modules a=b c=d"
        )
    lines = str(caught.value).splitlines()[1:]
    for flag in [
        "--no-such-flag",
        "--tokenizer-mode",
        "--config-format",
        "--load-format",
        "--kv-cache-dtype",
        "--port:",
        "--hf-token",
        "--tool-call-parser",
        "--lora-modules",
        "--prot",
        "--enable-lora",
        "--max-num-seqs",
    ]:
        assert sum(flag in line for line in lines) == 1, flag
    assert "hf_secret" not in str(caught.value)


def test_all_bad_values_of_known_flags_are_listed_at_once(parse):
    with pytest.raises(ConfigError, match=r"(?s)--port: .*--dtype: .*--seed: "):
        parse("m --dtype int3 --seed x --port -1")

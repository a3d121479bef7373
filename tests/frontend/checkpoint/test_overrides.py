"""`--hf-overrides`, and the configs that are read through another's class or an outer config."""

import json
import logging
import shlex

import pytest

from ferrule import LLM, SamplingParams
from ferrule.cli.serve_parser import ServeParser
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError
from ferrule.frontend.checkpoint.files import CheckpointFiles
from ferrule.frontend.checkpoint.hf_config import parse_config, text_config
from ferrule.settings import make_options
from tests.frontend.checkpoint.helpers import edit, refusal, spec_of

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
GEMMA3 = {
    "architectures": ["Gemma3ForConditionalGeneration"],
    "model_type": "gemma3",
    "text_config": {"model_type": "gemma3_text", "sliding_window": 9, "num_hidden_layers": 6},
}


@pytest.fixture
def resolve(tmp_path):
    def resolve(stored, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(stored))
        return spec_of(tmp_path, load_format="dummy", hf_overrides=overrides)

    return resolve


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ferrule"), "propagate", True)
    return caplog


def test_an_override_gives_the_replies_of_an_edited_file(folder):
    def logprob(**options):
        with LLM(str(folder), enforce_eager=True, num_kv_blocks=128, **options) as llm:
            params = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
            return llm.generate("Some words", params)[0].outputs[0].cumulative_logprob

    plain, overridden = logprob(), logprob(hf_overrides={"rope_scaling": YARN})
    edit(folder / "config.json", rope_parameters=YARN)
    assert plain != overridden == logprob()


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored",
    [
        {"rope_theta": 77.0, "rope_scaling": None},
        {"rope_theta": 77.0, "rope_scaling": LLAMA3},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 77.0}},
    ],
)
def test_rope_settings_merge_in_any_spelling(resolve, stored, key):
    older = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    spec = resolve(LLAMA | stored | {"max_position_embeddings": 1024}, **{key: older})
    assert spec.config["rope_parameters"] == YARN | {"rope_theta": 77.0}
    assert spec.max_length == 2048
    assert resolve(LLAMA | stored, rope_theta=5.0).config["rope_parameters"]["rope_theta"] == 5.0
    unscaled = resolve(LLAMA | stored, **{key: None}).config["rope_parameters"]
    assert unscaled == {"rope_type": "default", "rope_theta": 77.0}


def test_one_rope_setting_leaves_the_others(resolve):
    spec = resolve(LLAMA | {"rope_scaling": YARN}, rope_scaling={"factor": 2.0})
    assert spec.max_length == 1024


def test_rope_settings_by_layer_type_must_name_the_type(resolve):
    rope = {"full_attention": {"rope_type": "linear", "factor": 2.0}}
    found = resolve(GEMMA3, text_config={"rope_parameters": rope}).config["rope_parameters"]
    assert found["full_attention"] == rope["full_attention"] | {"rope_theta": 1e6}
    assert found["sliding_attention"]["rope_type"] == "default"
    with pytest.raises(ConfigError, match=r"rope_scaling: .* each type of layer.*full_attention"):
        resolve(GEMMA3, rope_scaling=YARN)


def test_the_text_config_is_merged_and_takes_the_keys_that_only_it_has(resolve, log):
    config = resolve(GEMMA3, text_config={"head_dim": 32}, max_position_embeddings=99).config
    assert (config["sliding_window"], config["head_dim"]) == (9, 32)
    assert config["max_position_embeddings"] == 99
    assert "--hf-overrides" not in log.text


def test_all_that_reads_the_config_sees_the_overrides(folder):
    edit(folder / "config.json", architectures=["Unheard"], model_type="unheard")
    overrides = LLAMA | {"eos_token_id": 77, "torch_dtype": "float16"}
    spec = spec_of(folder, hf_overrides=overrides)
    assert (spec.architecture, spec.dtype) == ("LlamaForCausalLM", "float16")
    assert 77 in spec.eos_token_ids
    quantized = overrides | {"quantization_config": {"quant_method": "odd"}}
    assert "'odd' is not supported" in refusal(folder, hf_overrides=quantized)
    assert "not valid" in refusal(folder, hf_overrides=overrides | {"hidden_size": "wide"})


def test_an_unknown_key_is_kept_with_a_warning(resolve, log):
    assert resolve(LLAMA, rms_norm_ep=1, rope_theta=5.0, mlp_bias=True).config["rms_norm_ep"] == 1
    resolve(GEMMA3, text_config={"odd": 1})
    first, second = (each for each in log.messages if "--hf-overrides" in each)
    assert "no key 'rms_norm_ep'" in first
    assert "did you mean 'rms_norm_eps'" in first
    assert "no key 'text_config.odd'" in second


def test_the_flag_takes_json_dotted_keys_or_yaml(tmp_path):
    def parse(line):
        values = ServeParser(None).parse_options(["m", *shlex.split(line)])
        return make_options(EngineOptions, values).hf_overrides

    (tmp_path / "flags.yaml").write_text("hf-overrides:\n  a:\n    b: 4")
    for line in (
        """--hf-overrides '{"a": {"b": 4}}'""",
        "--hf-overrides.a.b 4",
        f"--config {tmp_path / 'flags.yaml'}",
    ):
        assert parse(line) == {"a": {"b": 4}}
    with pytest.raises(ConfigError, match=r"^--hf-overrides: it is not valid JSON"):
        parse("--hf-overrides {a:1}")
    with pytest.raises(ConfigError, match=r"^--hf-overrides: it must be a JSON object"):
        parse("--hf-overrides [1]")
    with pytest.raises(ConfigError, match=r"^hf_overrides: it is not valid JSON .*function"):
        LLM("org/model", hf_overrides=lambda config: config)


@pytest.mark.parametrize("is_multimodal", [False, True])
def test_kimi_k2_is_read_as_deepseek_v3(tmp_path, is_multimodal):
    stored = {"model_type": "kimi_k2", "rope_theta": 5.0}
    stored = {"model_type": "kimi_k25", "text_config": stored} if is_multimodal else stored
    config = text_config(parse_config(CheckpointFiles("m", tmp_path), stored), "Any")
    assert (config["kv_lora_rank"], config["rope_parameters"]["rope_theta"]) == (512, 5.0)


def test_a_multimodal_checkpoint_ties_as_its_outer_config_says_and_has_either_dtype(resolve):
    text = GEMMA3["text_config"] | {"tie_word_embeddings": True, "dtype": "bfloat16"}
    spec = resolve(GEMMA3 | {"text_config": text, "tie_word_embeddings": False})
    assert (spec.config["tie_word_embeddings"], spec.dtype) == (False, "bfloat16")
    assert resolve(GEMMA3 | {"text_config": text, "dtype": "float16"}).dtype == "float16"

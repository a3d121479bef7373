"""Resolving a checkpoint: its config, EOS tokens, weight files and tokenizer."""

# ruff: noqa: F811
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from ferrule.core.config import EngineOptions
from ferrule.frontend.checkpoint.resolve import resolve_config
from ferrule.frontend.tokenizer_loader import load_tokenizer
from tests.frontend.checkpoint.helpers import edit, refusal, spec_of
from tests.support.checkpoints import save_tiny_model
from tests.support.fake_hub import hub  # noqa: F401

INDEX = "model.safetensors.index.json"


def test_the_options_are_kept_and_the_spec_is_plain_data(folder):
    config = resolve_config(EngineOptions(model=str(folder), max_num_seqs=3))
    assert config.max_num_seqs == 3
    spec = config.spec
    assert (spec.architecture, spec.vocab_size, spec.max_length) == ("LlamaForCausalLM", 259, 512)
    assert spec.weight_files == (str(folder / "model.safetensors"),)
    assert json.loads(json.dumps(spec.config)) == spec.config


def test_dummy_weights_need_only_a_config_whose_defaults_are_filled_in(tmp_path):
    stored = {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "rope_theta": 5.0}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    spec = spec_of(tmp_path, load_format="dummy")
    assert (spec.weight_files, spec.dtype, spec.eos_token_ids) == ((), "float32", ())
    assert spec.config["rope_parameters"]["rope_theta"] == 5.0
    assert set(spec.config["layer_types"]) == {"full_attention"}


def test_a_config_that_names_no_type_takes_that_of_the_weights(tmp_path):
    edit(save_tiny_model(tmp_path, dtype=torch.bfloat16) / "config.json", "dtype")
    assert spec_of(tmp_path).dtype == "bfloat16"


def test_the_older_spelling_of_dtype_is_read(folder):
    edit(folder / "config.json", "dtype", torch_dtype="bfloat16")
    assert spec_of(folder).dtype == "bfloat16"


def test_only_indexed_shards_are_listed(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "stray.safetensors")
    model.save_pretrained(folder, max_shard_size="200KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 1
    assert spec_of(folder).weight_files == tuple(map(str, shards))
    shards[1].unlink()
    assert shards[1].name in refusal(folder)


@pytest.mark.parametrize(
    ("rope", "length"),
    [
        ({"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}, 1024),
        ({"type": "linear", "factor": 2.0}, 1024),
        (
            {
                "rope_type": "llama3",
                "factor": 8.0,
                "original_max_position_embeddings": 64,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
            512,
        ),
    ],
)
def test_rope_scaling_sets_the_length(folder, rope, length):
    edit(folder / "config.json", "rope_parameters", rope_scaling=rope)
    assert spec_of(folder).max_length == length


def test_end_tokens_come_from_both_configs_and_the_tokenizer(folder):
    edit(folder / "config.json", eos_token_id=9)
    edit(folder / "generation_config.json", eos_token_id=[0, 7, 259, -1])
    assert spec_of(folder).eos_token_ids == (0, 7, 9, 2)
    (folder / "generation_config.json").unlink()
    assert spec_of(folder).eos_token_ids == (9, 2)


def test_gemma_3_has_end_tokens_in_its_outer_config(tmp_path):
    stored = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "eos_token_id": [1, 106],
        "text_config": {"model_type": "gemma3_text", "eos_token_id": 5},
    }
    (tmp_path / "config.json").write_text(json.dumps(stored))
    assert set(spec_of(tmp_path, load_format="dummy").eos_token_ids) == {1, 5, 106}


def test_an_older_tokenizers_end_token_counts_and_the_familys_default_does_not(folder):
    edit(folder / "config.json", "eos_token_id")
    (folder / "generation_config.json").unlink()
    (folder / "special_tokens_map.json").write_text(json.dumps({"eos_token": {"content": "a"}}))
    expected = transformers.AutoTokenizer.from_pretrained(folder).eos_token_id
    assert spec_of(folder).eos_token_ids == (expected,) != (2,)
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps({"a": 40}))
    assert spec_of(folder).eos_token_ids == (40,)


def test_the_weights_are_those_that_transformers_picks(folder, hub):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "newer.safetensors")
    model.save_pretrained(folder, max_shard_size="200KB")
    shutil.copy(folder / "newer.safetensors", folder / "model.safetensors")
    assert (folder / INDEX).exists()
    for name in (folder, "org/model"):
        assert [Path(path).name for path in spec_of(name).weight_files] == ["model.safetensors"]
    edit(folder / "config.json", transformers_weights="newer.safetensors")
    assert spec_of(folder).weight_files == (str(folder / "newer.safetensors"),)
    edit(folder / "config.json", transformers_weights="../model/newer.safetensors")
    assert "outside the checkpoint" in refusal(folder)


def test_an_adapter_is_named(folder, caplog):
    (folder / "adapter_config.json").write_text("{}")
    spec_of(folder)
    assert "adapter_config.json" in caplog.text
    (folder / "config.json").unlink()
    assert "PEFT adapter" in refusal(folder)


def test_a_template_may_be_only_in_the_processors_file(hub, folder):
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}!"}))
    for name in (folder, "org/model"):
        assert load_tokenizer(EngineOptions(model=str(name))).chat_template() == "{{ messages }}!"


def test_a_byte_level_tokenizer_that_is_labelled_as_llamas_keeps_its_spaces(folder):
    """Guards the lower bound on transformers in pyproject.toml: older releases lose the spaces."""
    expected = load_tokenizer(EngineOptions(model=str(folder))).encode("a b").token_ids
    edit(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    tokenizer = load_tokenizer(EngineOptions(model=str(folder)))
    assert tokenizer.encode("a b", add_special_tokens=False).token_ids == expected
    assert b"".join(map(tokenizer.token_bytes, expected)) == b"a b"


@pytest.mark.parametrize(
    ("changed", "cause"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "'MambaForCausalLM' is not supported"),
        ({"architectures": None}, "names no architecture"),
        ({"quantization_config": {"quant_method": "awq"}}, "its config names awq, but none"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"dtype": "float64"}, "float64"),
        ({"max_position_embeddings": 0}, "max_position_embeddings"),
    ],
)
def test_a_config_that_cannot_run_is_refused(folder, changed, cause):
    edit(folder / "config.json", **changed)
    assert cause in refusal(folder)


@pytest.mark.parametrize(
    "name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_file_cut_short_is_named(folder, name):
    os.truncate(folder / name, (folder / name).stat().st_size // 2)
    assert f"{name} is damaged" in refusal(folder)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("pytorch_model.bin", "pickles"), ("model-q8_0.gguf", "GGUF"), ("notes.txt", "no weights")],
)
def test_other_weight_formats_are_refused(folder, name, cause):
    (folder / "model.safetensors").rename(folder / name)
    assert cause in refusal(folder)


def test_an_index_cannot_point_outside_its_checkpoint(folder):
    (folder / "model.safetensors").unlink()
    (folder / INDEX).write_text(json.dumps({"weight_map": {"w": "../model/model.safetensors"}}))
    assert "outside the checkpoint" in refusal(folder)


def test_a_checkpoints_own_code_is_never_run(folder):
    (folder / "custom.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    edit(folder / "config.json", auto_map={"AutoConfig": "custom.Config"})
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "custom.Tokenizer"]})
    assert spec_of(folder).vocab_size == 259
    assert load_tokenizer(EngineOptions(model=str(folder))).encode("a").token_ids
    assert not (folder / "ran").exists()

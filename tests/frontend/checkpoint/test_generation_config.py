"""Stored generation settings take effect as in transformers, or are logged as unsupported."""

import json

import pytest
import torch
import transformers

from ferrule import LLM, SamplingParams
from ferrule.core.config import EngineOptions
from ferrule.frontend.checkpoint import generation_config as defaults
from ferrule.frontend.options import TextOptions
from tests.frontend.checkpoint.helpers import edit

PROMPT = "Hello"


def reference(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = torch.tensor([tokenizer.encode(PROMPT)])
    return model.generate(prompt, tokenizer=tokenizer)[0, prompt.shape[1] :].tolist()


def generated(folder, params=None, **options):
    with LLM(folder, device="portable", num_kv_blocks=8, **options) as llm:
        return llm.generate(PROMPT, params, use_tqdm=False)[0].outputs[0]


def stored_defaults(folder, **text):
    return defaults.load_sampling_defaults(EngineOptions(model=str(folder)), TextOptions(**text))


@pytest.fixture(scope="module")
def greedy_ids(tiny_llama):
    return list(generated(tiny_llama, SamplingParams(temperature=0, max_tokens=24)).token_ids)


@pytest.mark.parametrize("name", ["do_sample", "stop_strings", "min_new_tokens", "suppress_tokens"])
def test_a_stored_setting_gives_the_tokens_of_transformers(folder, greedy_ids, name):
    pieces = transformers.AutoTokenizer.from_pretrained(folder).batch_decode(
        [[token_id] for token_id in greedy_ids]
    )
    stored = {
        "do_sample": {"temperature": 5.0},
        "stop_strings": {"stop_strings": [next(each for each in pieces[2:] if each.isalnum())]},
        "min_new_tokens": {"min_new_tokens": 20, "eos_token_id": [2, greedy_ids[3]]},
        "suppress_tokens": {"suppress_tokens": [greedy_ids[1], 5000]},
    }[name]
    edit(folder / "generation_config.json", do_sample=False, max_new_tokens=24, **stored)
    expected = reference(folder)
    assert (expected == greedy_ids) == (name == "do_sample")
    assert list(generated(folder).token_ids) == expected


def test_config_json_holds_the_settings_of_a_checkpoint_with_no_other_file(folder):
    edit(folder / "config.json", do_sample=False, repetition_penalty=1.5)
    assert stored_defaults(folder) == {}
    (folder / "generation_config.json").unlink()
    assert stored_defaults(folder) == {"temperature": 0, "repetition_penalty": 1.5}


def test_an_overriding_temperature_samples(folder):
    edit(folder / "generation_config.json", do_sample=False)
    override = {"temperature": 0.5}
    assert stored_defaults(folder, override_generation_config=override) == override


def test_defaults_yield_to_a_request_and_never_get_it_refused(folder):
    edit(folder / "generation_config.json", min_new_tokens=40, suppress_tokens=[7, 8])
    stored = stored_defaults(folder)
    for given, least in [({}, 16), ({"max_tokens": 3}, 3), ({"max_tokens": None}, 40)]:
        assert SamplingParams(**defaults.with_defaults(stored, given)).min_tokens == least
    merged = defaults.with_defaults(stored, {"logit_bias": {8: 1, 9: 2}})
    assert merged["logit_bias"] == {7: -100, 8: 1, 9: 2}


def test_a_setting_that_is_not_supported_is_logged(folder, caplog):
    edit(folder / "generation_config.json", num_beams=1, typical_p=1.0, bad_words_ids=None)
    stored_defaults(folder)
    assert not caplog.text
    edit(folder / "generation_config.json", num_beams=4, no_repeat_ngram_size=3)
    stored_defaults(folder)
    assert "no_repeat_ngram_size=3, num_beams=4" in caplog.text


def test_every_key_of_transformers_is_supported_logged_or_without_effect():
    without_effect = """
        bos_token_id pad_token_id decoder_start_token_id transformers_version _from_model_config
        early_stopping length_penalty diversity_penalty num_beam_groups renormalize_logits
        use_cache cache_implementation cache_config max_cache_len low_memory prefill_chunk_size
        compile_config disable_compile continuous_batching_config remove_invalid_values
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule speculation_type
        assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size
        assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight
    """
    known = {*without_effect.split(), *defaults._SUPPORTED, *defaults._UNSUPPORTED}
    assert transformers.GenerationConfig().to_dict().keys() - known == set()


@pytest.mark.parametrize("source", ["generation_config", "override_generation_config", "tokenizer"])
def test_an_end_token_that_a_flag_brings_ends_the_reply(tiny_llama, folder, greedy_ids, source):
    end = greedy_ids[4]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    edit(folder / "tokenizer_config.json", eos_token=tokenizer.convert_ids_to_tokens(end))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [end]}))
    value = {"eos_token_id": end} if source.startswith("override") else str(folder)
    output = generated(tiny_llama, SamplingParams(temperature=0), **{source: value})
    expected = greedy_ids[: greedy_ids.index(end) + 1]
    assert (list(output.token_ids), output.finish_reason) == (expected, "stop")

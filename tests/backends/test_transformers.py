"""Decoders that run through transformers' own modeling code, and those that are refused."""

import json
import logging
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.olmo2 import modeling_olmo2

from ferrule.backends.transformers import probe
from ferrule.core.config import EngineOptions
from ferrule.core.errors import ConfigError, ModelError
from ferrule.core.startup import start_engine
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.frontend.checkpoint.helpers import edit, refusal, spec_of
from tests.models.devices import options_for
from tests.support.any_architecture import (
    TOLERANCE,
    EagerReference,
    largest_error,
    save_default_config,
    save_seeded,
)
from tests.support.checkpoints import SMOLLM2
from tests.support.engines import Reference, generate, greedy, open_engine, random_prompts
from tests.support.servers import run_server

slow, extended = pytest.mark.slow, pytest.mark.extended
IMPL = {"model_impl": "transformers"}


@pytest.fixture(scope="module")
def seeded(tmp_path_factory):
    saved = {}

    def seeded(model_type):
        if model_type not in saved:
            saved[model_type] = save_seeded(tmp_path_factory.mktemp(model_type), model_type)
        return saved[model_type]

    return seeded


@pytest.fixture
def olmo2(tmp_path):
    """A checkpoint that a test may change, of a family that Ferrule has no class for."""
    return save_seeded(tmp_path, "olmo2", num_hidden_layers=2)


@pytest.mark.parametrize(
    ("model_type", "device"),
    [
        ("cohere2", "cpu"),  # windows, a tied head and scaled logits
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("vaultgemma", "portable"),  # soft caps on scores and logits
                ("granitemoe_swa", "cpu"),  # sinks, and stacked experts
                ("minicpm3", "cpu"),  # keys and values of different sizes
                ("gemma4_text", "portable"),  # head sizes by layer, and shared KV
                ("opt", "portable"),  # learned positions, and a body two levels down
                ("got_ocr2", "cpu"),  # a vision tower
                ("cohere2", "cuda-emulated"),
            ]
        ),
        pytest.param("granitemoe_swa", "cuda-emulated", marks=[slow, extended]),
    ],
)
def test_logprobs_match_transformers(seeded, model_type, device):
    folder, options = seeded(model_type), options_for(device) | {"num_kv_blocks": 32}
    with open_engine(folder, **IMPL, **options, max_model_len=128) as engine:
        assert largest_error(engine, folder) < TOLERANCE
        assert engine.stats().graph_replays == 0


def test_auto_falls_back_says_so_and_survives_preemption(olmo2, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ferrule"), "propagate", True)
    caplog.set_level(logging.INFO, "ferrule")
    prompts = random_prompts(14, 15, 13)
    with open_engine(olmo2, **options_for("cpu"), num_kv_blocks=3) as engine:
        outputs = generate(engine, prompts, greedy(12, logprobs=2))
        assert engine.stats().preemptions
    assert max(map(EagerReference(olmo2).largest_error, prompts, outputs)) < TOLERANCE
    assert "model class: transformers' own modeling code" in caplog.text


def test_the_flag_chooses_whose_code_runs(olmo2, tiny_llama):
    assert spec_of(tiny_llama).transformers_config is None
    assert spec_of(tiny_llama, **IMPL).transformers_config["model_type"] == "llama"
    for name in "ferrule", "vllm":
        assert "'Olmo2ForCausalLM' is not supported" in refusal(olmo2, model_impl=name)
    edit(olmo2 / "config.json", architectures=["CustomForCausalLM"])
    assert "is not supported; these are" in refusal(olmo2)
    assert "transformers has no CustomForCausalLM" in refusal(olmo2, **IMPL)


def test_no_graph_is_ever_captured(olmo2):
    config = resolve_config(EngineOptions(model=str(olmo2), device="cpu"))
    with pytest.raises(ConfigError, match="only with enforce_eager"):
        start_engine(config.model_copy(update={"enforce_eager": False}))


@slow
@pytest.mark.parametrize("device", ["cpu", "portable"])
def test_a_bfloat16_checkpoint_runs_and_so_do_dummy_weights(seeded, tmp_path, device):
    model = EagerReference(seeded("granitemoe_swa")).model
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    (prompt,), options = random_prompts(20), {"device": device, "num_kv_blocks": 64}
    with open_engine(tmp_path, **options, load_format="dummy") as engine:
        assert len(generate(engine, [prompt], greedy(2))[0].token_ids) == 2
    model = EagerReference(seeded("cohere2")).model
    model.to(torch.bfloat16).save_pretrained(tmp_path)
    with open_engine(tmp_path, **options) as engine:
        (output,) = generate(engine, [prompt], greedy(4, logprobs=2))
    assert EagerReference(tmp_path).largest_error(prompt, output) < 0.02


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "has no tensor model.norm.weight"),
        (lambda tensors: tensors.update(odd=torch.ones(1)), "that the model does not: odd"),
        (lambda tensors: tensors["model.norm.weight"].resize_(3), r"has shape \[3\], but"),
        (lambda tensors: tensors["lm_head.weight"].fill_(torch.nan), "holds NaN"),
    ],
)
def test_a_damaged_checkpoint_is_refused(olmo2, change, message):
    tensors = {name: each.clone() for name, each in load_file(olmo2 / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, olmo2 / "model.safetensors")
    with pytest.raises(ModelError, match=message):
        open_engine(olmo2, device="portable")


def test_what_the_fallback_cannot_do_is_refused_by_name(olmo2):
    (olmo2 / "model.safetensors").unlink()  # each refusal comes before the weights
    assert "--tensor-parallel-size" in refusal(olmo2, tensor_parallel_size=2)
    assert "quantised weights" in refusal(olmo2, quantization="int4")
    fp8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    assert "quantised weights" in refusal(olmo2, hf_overrides=fp8)
    modules = [("", "Transformer"), ("1_Pooling", "Pooling")]
    listed = [
        {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules
    ]
    (olmo2 / "modules.json").write_text(json.dumps(listed))
    (olmo2 / "1_Pooling").mkdir()
    (olmo2 / "1_Pooling/config.json").write_text('{"pooling_mode": "lasttoken"}')
    assert "it pools" in refusal(olmo2)


@slow
def test_a_device_without_torch_is_refused(olmo2):
    assert "device 'jax' does not run torch code" in refusal(olmo2, device="jax")


@slow
@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("jamba", {}, "linear_attention layers keep a state"),
        ("bloom", {}, "do not use transformers' attention interface"),
        ("bart", {}, "encoder-decoder"),
        ("bart", {"is_encoder_decoder": False}, "reads their positions .* at model.decoder"),
        ("falcon", {"alibi": True}, "ALiBi"),
        ("olmo2", {"is_causal": False}, "not causal"),
        ("dory", {"recurrent_kv_cache_mode": "last_loop"}, "layers keep a state"),
    ],
)
def test_a_full_size_config_is_refused_without_weights(tmp_path, model_type, overrides, message):
    with pytest.raises(ModelError, match=f"ForCausalLM cannot be served .*{message}"):
        spec_of(save_default_config(tmp_path, model_type), hf_overrides=overrides, **IMPL)


LONGROPE = {"rope_type": "longrope", "original_max_position_embeddings": 64, "factor": 8.0}
LONGROPE |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}


@slow
@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("olmo2", {"rope_parameters": LONGROPE}, "depends on the sequence's length"),
        ("llama4_text", {"attention_chunk_size": 64}, "chunked or sparse"),
        ("llama4_text", {"attention_chunk_size": 512, "floor_scale": 65}, "length of its KV cache"),
    ],
)
def test_what_begins_at_some_length_is_served_only_below_it(
    tmp_path, model_type, settings, message
):
    save_seeded(tmp_path, model_type, **settings)
    assert message in refusal(tmp_path, max_model_len=65)
    with open_engine(tmp_path, **options_for("cpu"), max_model_len=64) as engine:
        assert largest_error(engine, tmp_path) < TOLERANCE


def _mixes_tokens(original):
    return lambda self, x: original(self, x + 0.01 * x.cumsum(1))


def _caps_scores_unasked(original):
    return lambda module, q, *args, **kwargs: original(module, q.clamp(-2, 2), *args, **kwargs)


def _passes_a_new_option(original):
    return lambda self, *args, **kwargs: original(self, *args, **kwargs, decay=0.9)


@pytest.mark.parametrize(
    ("owner", "name", "change", "message"),
    [
        (modeling_olmo2.Olmo2MLP, "forward", _mixes_tokens, "mixes tokens .*layers.0.mlp"),
        (modeling_olmo2, "eager_attention_forward", _caps_scores_unasked, "differs .*o_proj"),
        (modeling_olmo2.Olmo2Attention, "forward", _passes_a_new_option, "takes decay"),
    ],
)
def test_the_probe_finds_what_no_architecture_has_yet(
    olmo2, monkeypatch, owner, name, change, message
):
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    probe._probe.cache_clear()
    with pytest.raises(ModelError, match=message):
        spec_of(olmo2)


@slow
def test_no_code_of_the_checkpoint_or_the_hub_runs(olmo2, tmp_path_factory):
    (olmo2 / "custom.py").write_text("raise SystemExit('it ran')")
    code = {f"Auto{kind}": "custom.Custom" for kind in ("Config", "Model", "ModelForCausalLM")}
    kernel = "kernels-community/flash-attn2"
    edit(olmo2 / "config.json", auto_map=code, attn_implementation=kernel)
    # Merely importing GPT-Neo's modeling file fetches kernels.
    gpt_neo = save_default_config(tmp_path_factory.mktemp("gpt_neo"), "gpt_neo")
    program = f"""
import sys, kernels
def fetch(*args, **kwargs): raise SystemExit("a kernel was fetched")
kernels.get_kernel = kernels.kernelize = fetch
import pytest
from ferrule import LLM
LLM({str(olmo2)!r}, num_kv_blocks=64).close()
with pytest.raises(Exception, match="attention interface"):
    LLM({str(gpt_neo)!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@slow
@extended
def test_a_real_checkpoint_is_served_to_the_openai_client():
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    with run_server(SMOLLM2, "--model-impl", "transformers", "--device", "cpu") as server:
        reply = server.client.chat.completions.create(
            model=SMOLLM2, messages=messages, temperature=0, max_tokens=20, logprobs=True
        ).choices[0]
        assert "transformers' own modeling code" in server.log
    assert "Paris" in reply.message.content
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = Reference(SMOLLM2).logprobs(prompt + tokenizer.encode(reply.message.content))
    found = [entry.logprob for entry in reply.logprobs.content]
    assert found == pytest.approx(
        expected[len(prompt) - 1 :].amax(1)[: len(found)].tolist(), abs=0.05
    )

"""Compares each decoder family and config feature with transformers, on seeded checkpoints."""

import json
from itertools import product

import pytest
import torch
import transformers
from packaging.version import Version

from ferrule.core.request import Request
from tests.models.devices import QUICK_DEVICES, on_slow_devices, options_for
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Output, Reference, generate, greedy, open_engine, random_prompts


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


STRETCHED = {"factor": 8.0, "original_max_position_embeddings": 64}
LONGROPE = {
    "original_max_position_embeddings": 20,
    "short_factor": [1 + index / 8 for index in range(6)],
    "long_factor": [2.0 + index for index in range(6)],
    "partial_rotary_factor": 0.75,
}
GEMMA4_MOE = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "num_kv_shared_layers": 0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "phi3": ("phi3", {"sliding_window": 9}),
    "gemma2": ("gemma2", {"final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gpt2": ("gpt2", {}),
    "mixtral": ("mixtral", {}),
    "qwen3-moe": ("qwen3_moe", {"mlp_only_layers": [0]}),
    "qwen3.5": ("qwen3_5_text", {}),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}),
    "qwen3-next": ("qwen3_next", {"mlp_only_layers": [1]}),
    "gemma4": ("gemma4_text", {}),
    "gemma4-moe": ("gemma4_text", GEMMA4_MOE),
    "gpt-oss": ("gpt_oss", {}),
    "deepseek-v3": ("deepseek_v3", {}),
    "glm4-moe-lite": ("glm4_moe_lite", {}),
    "mistral4": ("mistral4", {}),
    "glm4-moe": ("glm4_moe", {}),
    "minimax-m2": ("minimax_m2", {}),
    "nemotron-h": ("nemotron_h", {}),
    "granite-hybrid": ("granitemoehybrid", {}),
    "lfm2": ("lfm2", {}),
    "lfm2-moe": ("lfm2_moe", {}),
    "ministral3": ("ministral3", {}),
    "smollm3": ("smollm3", {}),
}
COVERING_FAMILIES = ["gemma4", "gpt2", "qwen3.5-moe", "gpt-oss", "deepseek-v3", "nemotron-h"]
"""Families that between them use every op and attention feature that a decoder has."""
CASES = FAMILIES | {
    "part of each head rotated": ("phi3", rope("default", partial_rotary_factor=0.5)),
    "gpt2, scaled by depth": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2, unscaled": ("gpt2", {"scale_attn_weights": False, "activation_function": "relu"}),
    "renormalised": ("qwen3_moe", {"norm_topk_prob": True, "decoder_sparse_step": 2}),
    "windowed experts": ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 9}),
    "all layers full": ("gemma2", {"layer_types": ["full_attention"] * 2}),
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "one KV head": ("llama", {"num_key_value_heads": 1, "head_dim": 32}),
    "odd sizes": ("llama", {"hidden_size": 44, "head_dim": 10, "intermediate_size": 37}),
    "linear rope": ("llama", rope("linear", factor=4.0)),
    "llama3 rope": (
        "llama",
        rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **STRETCHED),
    ),
    "yarn": ("qwen3", rope("yarn", **STRETCHED)),
    "yarn, tuned": ("qwen3", rope("yarn", truncate=False, beta_fast=4, **STRETCHED)),
    "yarn, scaled": ("qwen3", rope("yarn", mscale=2.0, mscale_all_dim=0.5, **STRETCHED)),
    "window": ("qwen3", {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "window off": ("qwen3", {"sliding_window": 9, "max_window_layers": 0}),
    "no query latent": ("deepseek_v3", {"q_lora_rank": None, "rope_interleave": False}),
    "latent with biases": ("deepseek_v3", {"attention_bias": True, "norm_topk_prob": False}),
    "two shared experts": ("glm4_moe", {"n_shared_experts": 2, "use_qk_norm": False}),
    "latent experts": ("nemotron_h", {"moe_latent_size": 32, "mlp_bias": True, "use_bias": True}),
    "limits on dt": ("nemotron_h", {"time_step_limit": (0.2, 1.0), "use_conv_bias": False}),
    "dense granite": (
        "granitemoehybrid",
        {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_n_groups": 2},
    ),
    "no attention": ("qwen3_5_text", {"layer_types": ["linear_attention"] * 3}),
    "longer convolution": ("lfm2", {"conv_L_cache": 5, "conv_bias": True}),
    "no choice bias": ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
    "stored as bfloat16": ("qwen3", {"dtype": torch.bfloat16}),
    "stored as float16": ("llama", {"dtype": torch.float16}),
}


def skip_if_transformers_is_wrong(family, overrides):
    """The oldest supported transformers clamps Nemotron's dt, and ignores Granite's norm groups."""
    is_affected = family == "nemotron_h" or "mamba_n_groups" in overrides
    if is_affected and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this version of transformers computes Mamba2 wrongly")


@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_transformers(tmp_path, case):
    family, overrides = CASES[case]
    skip_if_transformers_is_wrong(family, overrides)
    model = save_tiny_model(tmp_path, family, **overrides)
    prompts, reference = random_prompts(150, 1, 17), Reference(model)
    for device in QUICK_DEVICES:
        with open_engine(model, **options_for(device, tokens=64)) as engine:
            generations = generate(engine, prompts, greedy(8, logprobs=3, prompt_logprobs=3))
        for prompt, generation in zip(prompts, generations, strict=True):
            assert reference.largest_error(prompt, generation) < 2e-4, device


PRESSED = [greedy(7, logprobs=1), *[greedy(3, logprobs=1)] * 2]
"""The settings of the requests of `run_under_pressure`."""


def run_under_pressure(engine, prompts):
    """Runs a prompt in chunks and preempts it as it decodes, and then runs the others together."""
    outputs = {each: Output() for each in (-1, -2, -3)}
    engine.add(Request(-1, prompts[0], PRESSED[0]))
    while engine.has_work:
        for update in engine.step():
            outputs[update.request_id].token_ids += update.token_ids
            outputs[update.request_id].logprobs += update.logprobs
            if update.request_id == -1 and len(outputs[-1].token_ids) == 2:
                for request_id, prompt in (
                    (-2, prompts[1]),
                    (-3, prompts[2]),
                ):  # they take both slots
                    engine.add(Request(request_id, prompt, PRESSED[1], priority=-1))
    return list(outputs.values())


def prompts_that_share_a_prefix():
    """Returns a prompt, its next turn, and a short one."""
    first, more, short = random_prompts(47, 6, 2)
    return [first, first + more, short]


@pytest.mark.parametrize(
    ("name", "device"),
    [*product(FAMILIES, QUICK_DEVICES), *on_slow_devices(FAMILIES, in_ci=COVERING_FAMILIES)],
)
def test_each_family_chunked_preempted_and_from_the_prefix_cache(tmp_path, name, device):
    family, overrides = FAMILIES[name]
    skip_if_transformers_is_wrong(family, overrides)
    model, prompts = save_tiny_model(tmp_path, family, **overrides), prompts_that_share_a_prefix()
    options = options_for(device, tokens=16) | {"max_num_seqs": 2, "max_model_len": 64}
    with open_engine(model, **options, block_size=16) as engine:
        outputs, stats = run_under_pressure(engine, prompts), engine.stats()
    assert (stats.preemptions, stats.prefix_cache_hits) == (
        1,
        32 + 48,
    )  # the next turn, and the resumed
    assert stats.graph_misses == 0 or device in QUICK_DEVICES
    assert max(map(Reference(model).largest_error, prompts, outputs)) < 2e-4


@pytest.mark.parametrize("device", [*QUICK_DEVICES, pytest.param("jax", marks=pytest.mark.slow)])
def test_longrope_changes_its_angles_when_a_sequence_outgrows_the_short_ones(tmp_path, device):
    trained = {"original_max_position_embeddings": 20}
    model = save_tiny_model(tmp_path, "phi3", **trained, **rope("longrope", **LONGROPE))
    (text,), reference = random_prompts(40), Reference(model)
    prompts = [text[:length] for length in (17, 20, 21, 40, 5)]  # their prefixes must not mix
    with open_engine(model, **options_for(device), block_size=16, async_scheduling=True) as engine:
        generations = generate(engine, prompts, greedy(6, logprobs=0))
        assert engine.stats().prefix_cache_hits > 0
        (alone,) = generate(engine, prompts[:1], greedy(6))
    assert alone.token_ids == generations[0].token_ids
    for prompt, generation in zip(prompts, generations, strict=True):
        for count, entry in enumerate(generation.logprobs):
            expected = reference.logprobs(prompt + generation.token_ids[:count])[-1, entry.token_id]
            assert entry.logprob == pytest.approx(float(expected), abs=2e-4)


@pytest.mark.parametrize("name", [*COVERING_FAMILIES, "gemma4-moe", "lfm2", "mistral4"])
def test_the_native_path_gives_the_same_bits_however_a_request_is_run(tmp_path, name):
    family, overrides = FAMILIES[name]
    model = save_tiny_model(tmp_path, family, dtype=torch.bfloat16, **overrides)
    prompts, params = prompts_that_share_a_prefix(), [*PRESSED, PRESSED[0]]
    prompts.append(random_prompts(150)[0])
    with open_engine(model, device="cpu", enable_prefix_caching=False) as engine:
        assert "portable" not in engine.executor.describe()["ops"]
        alone = [
            generate(engine, [prompt], each)[0]
            for prompt, each in zip(prompts, params, strict=True)
        ]
        assert generate(engine, prompts[::-1], params[::-1]) == alone[::-1]
    with open_engine(model, device="cpu", max_num_seqs=2, max_num_batched_tokens=19) as engine:
        assert run_under_pressure(engine, prompts) == alone[:3]
        assert engine.stats().prefix_cache_hits


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_portable_in_16_bits_is_as_close_as_transformers(tiny_llama, dtype):
    (prompt,), exact = random_prompts(100), Reference(tiny_llama)
    theirs = Reference(tiny_llama, getattr(torch, dtype)).logprobs(prompt) - exact.logprobs(prompt)
    with open_engine(tiny_llama, device="portable", dtype=dtype) as engine:
        (generation,) = generate(engine, [prompt], greedy(8, logprobs=3, prompt_logprobs=3))
    assert exact.largest_error(prompt, generation) < 2 * theirs.abs().max()


@pytest.mark.parametrize(("family", "num_tables"), [("llama", 1), ("gemma3_text", 2)])
def test_layers_with_the_same_rope_share_one_table(tmp_path, family, num_tables):
    with open_engine(
        save_tiny_model(tmp_path, family, num_hidden_layers=4), device="cpu"
    ) as engine:
        assert len(engine.executor._launcher._params.tables) == num_tables


def test_layer_types_set_the_depth_if_transformers_does_not_know_the_model_type(tmp_path):
    path, prompts = save_tiny_model(tmp_path, "qwen3") / "config.json", random_prompts(5)
    with open_engine(tmp_path, device="cpu") as engine:
        expected = generate(engine, prompts, greedy(3, logprobs=1))
    changes = {"model_type": "unknown", "num_hidden_layers": 3}
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with open_engine(tmp_path, device="cpu") as engine:
        assert generate(engine, prompts, greedy(3, logprobs=1)) == expected

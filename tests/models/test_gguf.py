"""Compares GGUF files of each family with transformers, on the weights that `gguf` reads."""

import logging

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Type

from ferrule.core.errors import ConfigError, ModelError
from ferrule.models.loader.gguf import weights as weights_module
from ferrule.models.loader.gguf.blocks import BLOCK_TYPES
from ferrule.models.loader.gguf.weights import GGUFWeights
from tests.frontend.checkpoint.helpers import spec_of
from tests.models.devices import QUICK_DEVICES, on_slow_devices, options_for
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import Reference, generate, greedy, open_engine, pool, random_prompts
from tests.support.gguf_files import (
    DECODERS,
    WIDE,
    assert_matches,
    convert,
    encode,
    save_dequantized,
    save_source,
    write_gguf,
)

MIXED = {
    "token_embd": Type.Q6_K,
    "attn_q": Type.Q4_K,
    "attn_k": Type.Q5_0,
    "attn_v": Type.Q8_0,
    "attn_output": Type.Q5_K,
    "ffn_gate": Type.Q4_0,
    "ffn_up": Type.Q4_1,
    "ffn_down": Type.Q3_K,
    "output": Type.IQ4_NL,
}
QUANTIZED_CASES = ["llama3", "mixtral", "qwen3-moe", "phi3", "gemma2", "gpt2"]


def mixed(name):
    return next((kind for module, kind in MIXED.items() if module in name), Type.F16)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Returns a function that gives a case's file of mixed types, and its judge."""
    made = {}

    def make(case):
        if case not in made:
            folder = tmp_path_factory.mktemp(case)
            source = save_source(folder / "source", case, **WIDE)
            path = write_gguf(folder / "model.gguf", *convert(source), mixed)
            made[case] = path, Reference(save_dequantized(source, path, folder / "judge"))
        return made[case]

    return make


@pytest.fixture(scope="module")
def llama(tiny_llama):
    return convert(tiny_llama)


@pytest.mark.parametrize("case", DECODERS)
def test_a_file_of_floats_matches_its_source(tmp_path, case):
    source = save_source(tmp_path, case)
    path = write_gguf(tmp_path / "model.gguf", *convert(source))
    assert_matches(path, Reference(source), **options_for("cpu"))
    assert spec_of(path).max_length == spec_of(source).max_length


@pytest.mark.parametrize(
    ("case", "device"),
    [
        *(
            pytest.param(case, device, marks=pytest.mark.slow)
            for case in QUANTIZED_CASES
            for device in QUICK_DEVICES
        ),
        *on_slow_devices(QUANTIZED_CASES, in_ci=[]),
    ],
)
def test_a_quantized_file_matches_its_dequantized_weights(quantized, case, device):
    assert_matches(*quantized(case), **options_for(device))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["llama3", *(pytest.param(c, marks=pytest.mark.extended) for c in QUANTIZED_CASES[1:])]
)
def test_two_ranks_match_too(quantized, case):
    assert_matches(*quantized(case), tensor_parallel_size=2, **options_for("cpu"))


@pytest.mark.parametrize(("case", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_gemma_27b_is_known_by_its_depth(llama, tmp_path, case, layers):
    metadata = {key.replace("llama.", f"{case}."): value for key, value in llama[0].items()}
    metadata |= {"general.architecture": case, f"{case}.block_count": layers}
    metadata |= {f"{case}.attention.{kind}_length": 32 for kind in ("key", "value")}
    metadata |= {f"{case}.attention.head_count": 2, f"{case}.embedding_length": 48}
    del metadata[f"{case}.rope.dimension_count"]
    tensors = {f"blk.{i}.attn_output.weight": np.ones((48, 64), "f4") for i in range(layers)}
    tensors["token_embd.weight"] = np.ones((259, 48), "f4")
    config = spec_of(write_gguf(tmp_path / "model.gguf", metadata, tensors)).config
    assert (config["query_pre_attn_scalar"], config["head_dim"]) == (24, 32)


@pytest.mark.parametrize("kind", [*BLOCK_TYPES, Type.IQ4_XS, Type.TQ2_0], ids=lambda t: t.name)
def test_every_part_of_a_matrix_is_what_gguf_dequantizes(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(weights_module, "_CHUNK_VALUES", 5000)
    matrix = np.random.default_rng(0).normal(size=(70, 768)).astype(np.float32)
    metadata = {"general.architecture": "qwen2"}
    path = write_gguf(tmp_path / "model.gguf", metadata, {"output.weight": matrix}, kind)
    weights, expected = GGUFWeights([str(path)]), gguf.dequantize(encode(matrix, kind), kind)
    assert weights.is_quantized("lm_head.weight") == (kind in BLOCK_TYPES)
    for part in (), (slice(33, 69), slice(384, 768)), (slice(0, 1), slice(40, 300)):
        assert np.array_equal(weights.read("lm_head.weight", 70, 768, part=part), expected[part])
        if kind in BLOCK_TYPES:
            packed = weights.read_quantized("lm_head.weight", 70, 768, part=part)
            assert np.array_equal(packed.dequantize(), expected[part])
    assert weights.dequantized_values.total() == 70 * 768 + 36 * 384 + 260


def test_the_cost_of_a_type_with_no_kernel_is_logged(tmp_path, caplog):
    source = save_source(tmp_path, "qwen2", intermediate_size=96)
    path = write_gguf(tmp_path / "model.gguf", *convert(source), Type.IQ4_NL)
    with caplog.at_level(logging.WARNING), open_engine(path, device="cpu"):
        assert "(IQ4_NL), so they are dequantised" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "head", "pooling_type", "device"),
    [
        ("bert", "", 1, "cpu"),
        ("xlm-roberta", "", 2, "portable"),
        ("qwen3", "", 3, "cpu"),
        ("roberta", "ForSequenceClassification", None, "cpu"),
    ],
)
def test_embedders_and_rerankers_match_their_source(tmp_path, family, head, pooling_type, device):
    source = save_tiny_model(tmp_path, family, head=head, num_labels=1, max_position_embeddings=32)
    metadata, tensors = convert(source)
    metadata[f"{metadata['general.architecture']}.pooling_type"] = pooling_type
    path = write_gguf(tmp_path / "model.gguf", metadata, tensors)
    prompt = [token + 2 for token in random_prompts(19, vocab_size=250)[0]]  # with no padding token
    with open_engine(path, **options_for(device)) as engine:
        (actual,) = pool(engine, [prompt])
    model = getattr(transformers, f"AutoModel{head}").from_pretrained(source)
    output = model(torch.tensor([prompt]))[0][0].detach()
    if head:
        expected = output
    else:
        pooled = {1: output.mean(0), 2: output[0], 3: output[-1]}[pooling_type]
        expected = pooled / pooled.norm()
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5)
    assert spec_of(path).max_length == spec_of(source).max_length


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8"])
def test_a_file_of_floats_is_quantized_at_load_as_its_source_is(tmp_path, scheme):
    source = save_source(tmp_path, "llama", intermediate_size=96)
    outputs = []
    for model in source, write_gguf(tmp_path / "model.gguf", *convert(source)):
        with open_engine(model, device="cpu", quantization=scheme) as engine:
            outputs.append(generate(engine, random_prompts(9), greedy(3, logprobs=1)))
    assert outputs[0] == outputs[1]


@pytest.mark.slow
def test_dummy_weights_keep_each_format(quantized):
    path, _ = quantized("llama3")
    spec, ops = spec_of(path, load_format="dummy"), []
    assert spec.quantization == spec_of(path, quantization="gguf").quantization
    assert (spec.dtype, spec.weight_files) == ("bfloat16", ())
    for load_format in "dummy", "gguf":
        with open_engine(path, device="cpu", load_format=load_format) as engine:
            ops.append(engine.executor.describe()["ops"])
    assert ops[0] == ops[1]
    with pytest.raises(ConfigError, match="already quantised, as gguf"):
        spec_of(path, quantization="int4")


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("blk.1.ffn_up.weight", None, "no tensor for model.layers.1.mlp.up_proj.weight"),
        ("blk.1.attn_v.weight", lambda a: a[:16], r"attn_v.weight has shape \[16, 64\], but"),
        ("blk.1.attn_q_norm.weight", lambda _: np.ones(16, "f4"), "does not: blk.1.attn_q_norm"),
        (
            "blk.0.attn_norm.weight",
            lambda a: a * np.nan,
            "attn_norm.weight in model.gguf holds NaN",
        ),
        ("blk.1.ffn_norm.weight", np.zeros_like, "ffn_norm.weight in model.gguf is all zeros"),
        ("blk.0.attn_q.weight", lambda a: a * 1e9, "scales of model.layers.0.self_attn.q_proj"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_a_tensor_that_does_not_fit_is_refused(llama, tmp_path, name, change, cause):
    metadata, tensors = llama[0], dict(llama[1])
    removed = tensors.pop(name, None)
    tensors |= {name: change(removed)} if change else {}
    path = tmp_path / "model.gguf"
    write_gguf(path, metadata, tensors, lambda name: Type.Q8_0 if "attn_q" in name else Type.F32)
    with pytest.raises(ModelError, match=cause), open_engine(path, device="cpu"):
        pass

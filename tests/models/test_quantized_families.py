"""Runs families in the formats that they are published in, whole and on two ranks."""

import pytest
import torch

from tests.distributed.tensor_parallel.test_sharding import on_every_rank
from tests.support import quantized_writers as writers
from tests.support.checkpoints import save_tiny_model
from tests.support.engines import open_engine
from tests.support.quantized import Written, largest_error, run_prompts, save_quantized

pytestmark = pytest.mark.slow

PROJECTIONS = r"layers\.\d+\..*(_proj|_mqa|_qkvz?|proj_z|\.w\d)\.weight"
WIDE = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64}


def gpt_oss_mxfp4(stacks):
    """Writes gpt-oss's stacks of `[experts, in, out]` floats as OpenAI publishes them."""
    tensors, judged = {}, {}
    for name, stack in stacks.items():
        written = writers.mxfp4(
            {f"{i}.weight": each.T.contiguous() for i, each in enumerate(stack)}
        )
        for suffix in "_blocks", "_scales":
            parts = [written.tensors[f"{i}.weight{suffix}"] for i in range(len(stack))]
            tensors[name + suffix] = torch.stack(parts)
        judged[name] = torch.stack([matrix.T for matrix in written.judged.values()])
    return Written(tensors, {"quant_method": "mxfp4"}, judged)


CASES = {
    "gpt-oss": ("gpt_oss", {}, gpt_oss_mxfp4, r"experts\.(gate_up|down)_proj$"),
    "deepseek-v3": ("deepseek_v3", {}, writers.fp8((32, 32)), PROJECTIONS),
    "qwen3.5-moe": ("qwen3_5_moe_text", {}, writers.fp8((32, 32)), PROJECTIONS),
    "qwen3-next": (
        "qwen3_next",
        {"shared_expert_intermediate_size": 64},
        writers.awq(32),
        PROJECTIONS,
    ),
    "minimax-m2": ("minimax_m2", {}, writers.fp8((32, 32), fmt="float8_e4m3fn"), PROJECTIONS),
    "nemotron-h": ("nemotron_h", {}, writers.modelopt_nvfp4, PROJECTIONS),
}


@pytest.mark.parametrize("name", CASES)
def test_a_published_format_stays_packed_and_matches_its_judge(tmp_path, name):
    family, overrides, writer, pattern = CASES[name]
    source = save_tiny_model(tmp_path / "source", family, dtype=torch.bfloat16, **WIDE | overrides)
    model = save_quantized(tmp_path, source, writer, pattern)
    with open_engine(model.folder, device="cpu", dtype="float32") as engine:
        assert (
            "routed_experts"
            in engine.executor.describe()["ops"].split("native-quantized")[1].split(";")[0]
        )
        assert largest_error(run_prompts(engine), model.floats) < 2e-4
    on_ranks, _ = on_every_rank(model.folder, 2, run_prompts)
    assert largest_error(on_ranks, model.floats) < 2e-4


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4_text", "granitemoehybrid", "qwen3_next"])
def test_quantising_at_load_stays_near_the_floats(tmp_path, family):
    every_expert = {"num_local_experts": 3, "num_experts": 3, "num_experts_per_tok": 3}
    model = save_tiny_model(tmp_path, family, **every_expert)  # so rounding changes no choice
    with open_engine(model, device="cpu", dtype="float32", quantization="fp8") as engine:
        assert 1e-3 < largest_error(run_prompts(engine), model) < 2

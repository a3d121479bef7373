"""Tests that the self-check's trials reach each feature of the kernels, by planting faults."""

from dataclasses import replace

import pytest

from ferrule.backends import sdk
from ferrule.backends.cuda.runs import Runs
from ferrule.backends.cuda.triton_op import TritonOp
from ferrule.backends.runner.op_table import OpTable
from ferrule.backends.runner.self_check.check import SelfCheck
from ferrule.core.config import EngineOptions
from ferrule.frontend.checkpoint.resolve import resolve_config
from tests.backends.cuda.conftest import DEVICE
from tests.backends.cuda.meta_runtime import SHAPES

pytestmark = pytest.mark.slow

RULE = {"scoring": "sigmoid", "renormalize": True, "choice_bias": True, "scaled": True}
ROUTER = sdk.Router, sdk.RouterSpec(num_experts=24, top_k=3, num_groups=4, top_groups=2, **RULE)
SIZES = {"hidden_size": 32, "intermediate_size": 16, "num_experts": 2, "top_k": 1}
CLAMPED = (
    sdk.RoutedExperts,
    sdk.RoutedExpertsSpec(activation="silu", bias=True, clamp=sdk.ClampedSwiglu(7, 1.702), **SIZES),
)
HEADS = {"num_heads": 2, "scale": 0.25}
SINKS = (
    sdk.Attention,
    sdk.AttentionSpec(num_kv_heads=1, head_size=16, block_size=16, sinks=True, **HEADS),
)
PACKED = (
    sdk.PackedAttention,
    sdk.PackedAttentionSpec(head_size=16, radius=20, bias_radius=4, **HEADS),
)
LATENT = (
    sdk.LatentAttention,
    sdk.LatentAttentionSpec(latent_size=32, rope_size=8, block_size=16, **HEADS),
)
CONV = sdk.ShortConv, sdk.ShortConvSpec(channels=24, kernel_size=4, activation="silu")
STATE = {"num_key_heads": 1, "num_value_heads": 2, "key_size": 16, "value_size": 16}
DELTA = sdk.LinearAttention, sdk.LinearAttentionSpec(rule="gated_delta", **STATE)
MAMBA = sdk.LinearAttention, sdk.LinearAttentionSpec(rule="mamba2", dt_limits=(0, 1), **STATE)


def without(column):
    """Returns a change to a table of runs that drops one of its blocks."""

    def change(runs):
        runs = runs.clone()
        runs[:, Runs._fields.index(column)] = -1
        return runs

    return change


FAULTS = [
    # The op, and the kernel that gets one of its arguments wrong.
    (ROUTER, "route", "choice_bias", lambda _: None),
    (ROUTER, "route", "scales", lambda _: None),
    (ROUTER, "route", "TOP_GROUPS", lambda groups: groups + 1),
    (CLAMPED, "multiply_groups", "CLAMP", lambda clamp: clamp and replace(clamp, limit=99)),
    (CLAMPED, "activate_choices", "bias", lambda _: None),
    (CLAMPED, "sum_choices", "down_bias", lambda _: None),
    (SINKS, "attend_tokens", "sinks", lambda _: None),
    (SINKS, "attend_prompts", "sinks", lambda _: None),
    (PACKED, "attend_prompts", "WINDOW", lambda window: window + 1),
    (PACKED, "attend_prompts", "bias", lambda bias: bias.flip(1)),
    (LATENT, "attend_latents", "q_rope", lambda q: q * 0),
    (LATENT, "cache_latents", "kv_slots", lambda slots: slots // 2 * 2),
    (CONV, "convolve", "runs", without("source")),
    (CONV, "convolve", "runs", without("snapshot")),
    (DELTA, "advance_tokens", "runs", without("target")),
    (DELTA, "advance_tokens", "runs", without("snapshot")),
    (DELTA, "prepare_chunks", "LEVELS", lambda _: 2),
    (DELTA, "scan_chunks", "runs", without("source")),
    (MAMBA, "scan_chunks", "runs", without("snapshot")),
    (MAMBA, "scan_chunks", "inputs", lambda inputs: inputs._replace(skip=None)),
    (MAMBA, "prepare_chunks", "SPEC", lambda spec: replace(spec, dt_limits=(0, 99))),
]
IN_CI = "choice_bias", "CLAMP", "q_rope", "LEVELS"


@pytest.fixture
def choose(tiny_llama, device, tmp_path):
    """Returns a function that names the op which passes for a spec, and why others did not."""
    sizes = {"max_num_seqs": 2, "max_num_batched_tokens": 40, "max_model_len": 40}
    options = EngineOptions(model=str(tiny_llama), device=DEVICE, dtype="bfloat16", **sizes)
    plugins = sdk.Plugins.discover()
    backend = plugins.choose_backend(DEVICE)(resolve_config(options))
    check = SelfCheck(backend, plugins, device, tmp_path)
    ops = OpTable(device, backend.precision(), plugins.ops(backend), check_op=check.check_op)
    return lambda kind, spec: (ops.get(kind, spec).name, "".join(ops.fallbacks))


def plant(monkeypatch, kernel_name, name, change, *, in_cautious):
    launch = TritonOp.launch

    def broken(op, kernel, grid, *arguments, **constants):
        named = dict(zip(kernel.arg_names, arguments, strict=False))
        if kernel.__name__ == kernel_name and (in_cautious or not op.is_cautious):
            holder = named if name in named else constants
            holder[name] = change(holder[name])
        launch(op, kernel, grid, *named.values(), **constants)

    monkeypatch.setattr(TritonOp, "launch", broken)


@pytest.mark.extended
@pytest.mark.parametrize(
    "op", [ROUTER, CLAMPED, SINKS, PACKED, LATENT, CONV, DELTA, MAMBA], ids=lambda op: op[0].kind
)
def test_sound_kernels_pass(choose, op):
    assert choose(*op) == ("triton", "")


@pytest.mark.parametrize(
    ("op", "kernel", "name", "change"),
    [
        pytest.param(*each, marks=[] if each[2] in IN_CI else pytest.mark.extended)
        for each in FAULTS
    ],
    ids=[f"{n}-{each[1]}" for n, each in enumerate(FAULTS)],
)
def test_the_cautious_variant_takes_over(choose, monkeypatch, op, kernel, name, change):
    plant(monkeypatch, kernel, name, change, in_cautious=False)
    chosen, reason = choose(*op)
    assert chosen == "triton-cautious"
    assert "values of a result" in reason  # and not an error that planting the fault raised


@pytest.mark.extended
def test_the_portable_op_takes_over_if_both_fail(choose, monkeypatch):
    plant(monkeypatch, "scan_chunks", "runs", without("target"), in_cautious=True)
    assert choose(*DELTA)[0] == "portable"


@pytest.mark.extended
def test_rounding_alone_does_not_fail_qwen3s_attention(device, tmp_path):
    """One outlier among four million values would cost every Qwen3 its kernels and its graphs."""
    sizes = {"max_num_seqs": 256, "max_num_batched_tokens": 8192, "load_format": "dummy"}
    options = EngineOptions(model=str(SHAPES / "qwen3-0.6b"), device=DEVICE, **sizes)
    plugins = sdk.Plugins.discover()
    backend = plugins.choose_backend(DEVICE)(resolve_config(options))
    check = SelfCheck(backend, plugins, device, tmp_path)
    ops = OpTable(device, backend.precision(), plugins.ops(backend), check_op=check.check_op)
    heads = {"num_heads": 16, "num_kv_heads": 8, "head_size": 128, "scale": 128**-0.5}
    spec = sdk.AttentionSpec(block_size=16, qk_norm_eps=1e-6, **heads)
    assert ops.get(sdk.Attention, spec).name == "triton", ops.fallbacks

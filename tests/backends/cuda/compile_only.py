"""Compiles the CUDA kernels for a chip with no GPU, and prints facts about each as JSON.

Run it as `python -m tests.backends.cuda.compile_only CHIP CASE...`, with Triton's interpreter off.
Launches go through Triton's own binder, so each variant is compiled from the arguments that the
backend really passes.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

from ferrule.backends import sdk
from ferrule.backends.cuda.device import CudaDevice
from ferrule.backends.cuda.fp8_matmul import multiply_in_fp8
from ferrule.backends.cuda.ops import ATTENTIONS, list_ops
from ferrule.backends.cuda.triton_op import cautious_variant
from ferrule.backends.runner.op_table import OpTable
from ferrule.core.request import Request
from tests.backends.cuda.formats import FORMATS
from tests.backends.cuda.meta_runtime import MetaRuntime, open_real_shape, open_shape
from tests.backends.cuda.real_shapes import REAL_SHAPES

PORTABLE_KINDS = {"add", "activate", "layer_norm", "take_rows", "take_columns", "mean_rows"}
"""The ops that may be the portable ones in a real model."""
MOE_SIZES = {"hidden_size": 2048, "intermediate_size": 768, "num_experts": 128, "top_k": 8}
GPT_OSS_EXPERTS = {"hidden_size": 2880, "intermediate_size": 2880, "num_experts": 128, "top_k": 4}
GPT_OSS_EXPERTS |= {"bias": True, "clamp": sdk.ClampedSwiglu(7.0, 1.702)}
DEEPSEEK_ROUTER = {"num_experts": 256, "top_k": 8, "num_groups": 8, "top_groups": 4}
DEEPSEEK_ROUTER |= {"scoring": "sigmoid", "renormalize": True, "choice_bias": True, "scaled": True}


class CompilingRuntime(MetaRuntime):
    """Compiles each kernel that is launched, for `chip`, and runs nothing."""

    def __init__(self, chip):
        self.is_amd = chip.startswith("gfx")
        super().__init__(0 if self.is_amd else int(chip))
        target = GPUTarget("hip", chip, 64) if self.is_amd else GPUTarget("cuda", int(chip), 32)
        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: target,
                get_current_device=lambda: chip,
                get_current_stream=lambda device: 0,
            )
        )

    def launch(self, kernel, grid, *arguments, **constants):
        super().launch(kernel, grid, *arguments, **constants)
        compiled = kernel.run(*arguments, grid=grid, warmup=True, **constants)
        self.variants[compiled.hash] = compiled, constants


def serve(runtime, opened, portable=PORTABLE_KINDS):
    """Serves many sizes of request on an engine, and checks that warmup compiled it all."""
    with opened as engine:
        warm = set(runtime.variants)
        spec = engine.config.spec
        longest = engine.settings.max_model_len
        for index, length in enumerate([1, 16, 17, 8000, 2000, *range(1, 300)]):
            scored = {"prompt_logprobs": 1, "logprobs": 1} if index % 50 == 1 else {}
            params = sdk.SamplingParams(max_tokens=1 + index % 20, **scored)
            prompt = [index] * min(length, longest - 20)
            engine.add(Request(index, prompt, None if spec.pooling else params))
        while engine.has_work:
            engine.step()
        assert engine.stats().graph_misses > 0 or spec.pooling
        assert (engine.stats().graph_replays > 0) != engine.config.enforce_eager
        assert set(runtime.variants) == warm, "a kernel was compiled after warmup"
        fallbacks = re.search(r"portable \((.*?)\)", engine.executor.describe()["ops"])[1]
        assert set(fallbacks.split(", ")) <= portable, fallbacks


def op_table(runtime, dtype="bfloat16"):
    """Returns the backend's op table. For AMD it has the cautious variants."""
    offered = [*list_ops(), *ATTENTIONS]
    if runtime.is_amd:
        offered = [cautious_variant(op) for op in offered if op.name == "triton"]
    precision = sdk.Precision(dtype, dtype, dtype, float32_logits=True)
    return OpTable(CudaDevice(runtime), precision, offered)


def empty_batch(decode_only=False):
    layout = sdk.PagedMeta(*(np.zeros(shape, np.int32) for shape in (0, 0, 1, 0, (0, 0))))
    return sdk.AttentionBatch(sdk.StepShape(2, 2, 1, decode_only), layout)


def attend(runtime, dtype, head_size, heads=8, kv_heads=2, **extras):
    ops, sizes = op_table(runtime, dtype), {"num_heads": heads, "num_kv_heads": kv_heads}
    spec = sdk.AttentionSpec(head_size=head_size, block_size=16, scale=1, **sizes, **extras)
    op, zeros = ops.get(sdk.Attention, spec), ops.device.zeros
    q, k = (zeros((2, count * head_size), dtype) for count in (heads, kv_heads))
    norm = zeros((head_size,), "float32") if spec.qk_norm_eps else None
    sinks = zeros((heads,), "float32") if spec.sinks else None
    params = sdk.AttentionParams(zeros((2, head_size), "float32"), norm, norm, sinks)
    op(params, q, k, k, op.allocate(1), ops.device.upload(op.prepare(empty_batch())))


def attend_packed(runtime, dtype, head_size, heads=12, **reach):
    ops = op_table(runtime, dtype)
    spec = sdk.PackedAttentionSpec(num_heads=heads, head_size=head_size, scale=1, **reach)
    op, q = ops.get(sdk.PackedAttention, spec), ops.device.zeros((2, heads * head_size), dtype)
    bias = spec.bias_radius and ops.device.zeros((heads, 2 * spec.bias_radius + 1), "float32")
    op(q, q, q, ops.device.upload(op.prepare(np.zeros(1, np.int32), empty_batch().shape)), bias)


def attend_latents(runtime, heads, latent_size=512, dtype="bfloat16"):
    ops, sizes = op_table(runtime, dtype), {"latent_size": latent_size, "rope_size": 64}
    spec = sdk.LatentAttentionSpec(num_heads=heads, scale=1, block_size=16, **sizes)
    op = ops.get(sdk.LatentAttention, spec)
    inputs = [ops.device.zeros((2, n * size), dtype) for n in (heads, 1) for size in sizes.values()]
    for decode_only in (True, False):
        op(*inputs, op.allocate(1), ops.device.upload(op.prepare(empty_batch(decode_only))))


def run_recurrent(op, *inputs):
    layout = sdk.StateMeta(*(np.zeros(size, np.int32) for size in (1, 0, 0, 0, 0)))
    for decode_only in (True, False):
        meta = op.prepare(sdk.StateBatch(empty_batch(decode_only).shape, layout))
        op(*inputs, op.allocate(1), op.device.upload(meta))


def convolve(runtime, channels, taps=4, activation="silu", dtype="bfloat16"):
    spec = sdk.ShortConvSpec(channels=channels, kernel_size=taps, activation=activation)
    op = op_table(runtime, dtype).get(sdk.ShortConv, spec)
    weight = op.device.zeros((taps, channels), "float32")
    run_recurrent(op, sdk.ShortConvParams(weight, weight[0]), op.device.zeros((2, channels), dtype))


def scan(runtime, rule, key_heads, value_heads, value_size, dtype="bfloat16", key_size=128):
    """Compiles a `LinearAttention`, and the convolution before it."""
    heads = {"num_key_heads": key_heads, "num_value_heads": value_heads}
    spec = sdk.LinearAttentionSpec(rule=rule, key_size=key_size, value_size=value_size, **heads)
    op, is_delta = op_table(runtime, dtype).get(sdk.LinearAttention, spec), rule == "gated_delta"
    vectors = [op.device.zeros((value_heads,), "float32")] * (3 - is_delta)
    qkv, a = (op.device.zeros((2, width), dtype) for width in (sum(spec.widths), value_heads))
    run_recurrent(op, sdk.LinearAttentionParams(*vectors), qkv, a, a if is_delta else None)
    convolve(runtime, sum(spec.widths), dtype=dtype)


def hybrid(runtime):
    """Compiles Qwen3.5-35B-A3B's linear attention, and DeepSeek-V3's latent attention."""
    scan(runtime, "gated_delta", 16, 32, 128)
    attend_latents(runtime, 128)


def other_types(runtime):
    """Compiles the widest keys, and the largest other shapes in the types besides bfloat16."""
    scan(runtime, "mamba2", 1, 128, 64, key_size=256)
    for dtype in ("float16", "float32"):
        scan(runtime, "gated_delta", 16, 32, 128, dtype)
        scan(runtime, "mamba2", 8, 128, 80, dtype)
        attend_latents(runtime, 128, dtype=dtype)
        attend(runtime, dtype, 512, 16, 2)


def extremes(runtime):
    """Compiles each layer's optional features, and the ends of its range of sizes."""
    for heads in (16, 20, 64):
        attend_latents(runtime, heads)
    attend_latents(runtime, 32, 256)
    for heads, kv_heads in (8, 1), (16, 1), (32, 4), (32, 1):
        attend(runtime, "bfloat16", 512, heads, kv_heads, qk_norm_eps=1e-6)
    attend(runtime, "bfloat16", 512, 16, 2, kv_cache_type="fp8")
    attend(runtime, "bfloat16", 64, 64, 8, sinks=True, window=128)
    scan(runtime, "gated_delta", 16, 64, 128)
    scan(runtime, "mamba2", 8, 128, 80)
    scan(runtime, "mamba2", 1, 48, 64)
    convolve(runtime, 2048, 3, "identity")
    attend_packed(runtime, "bfloat16", 64, radius=64, bias_radius=128)
    route(
        runtime,
        **DEEPSEEK_ROUTER | {"num_experts": 512, "top_k": 22, "num_groups": 1, "top_groups": 1},
    )
    sizes = {"hidden_size": 1024, "intermediate_size": 2688, "num_experts": 512, "top_k": 22}
    for format in (None, "nvfp4"):
        run_experts(runtime, [1, 8192], format, "relu", gated=False, **sizes)
    run_experts(runtime, [8192], "mxfp4", **GPT_OSS_EXPERTS)


def attention(runtime):
    """Compiles attention at the usual head size."""
    attend(runtime, "bfloat16", 128)


def wide_heads(runtime):
    """Compiles attention at the head sizes and types that none of the model shapes has."""
    attend(runtime, "float32", 256)
    attend(runtime, "bfloat16", 256, softcap=50.0, window=4096)
    attend(runtime, "float16", 80)
    attend_packed(runtime, "float16", 80, 8)


def route(runtime, dtype="float32", **rule):
    ops, spec = op_table(runtime), sdk.RouterSpec(**rule)
    vector = ops.device.zeros((spec.num_experts,), "float32")
    params = sdk.RouterParams(*(vector if has else None for has in (spec.choice_bias, spec.scaled)))
    ops.get(sdk.Router, spec)(params, ops.device.zeros((1, spec.num_experts), dtype))


def run_experts(runtime, row_counts, format=None, activation="silu", **fields):
    formats = (FORMATS[format],) * (2 + fields.get("gated", True)) if format else ()
    ops = op_table(runtime)
    spec = sdk.RoutedExpertsSpec(activation=activation, formats=formats, **fields)
    op, zeros = ops.get(sdk.RoutedExperts, spec), ops.device.zeros
    for rows in row_counts:
        routing = sdk.Routing(*(zeros((rows, spec.top_k), each) for each in ("int32", "float32")))
        op(op.allocate(), zeros((rows, spec.hidden_size), "bfloat16"), routing)


def moe(runtime):
    """Compiles DeepSeek-V3's router, and gpt-oss's experts at each size with its own kernels."""
    route(runtime, **DEEPSEEK_ROUTER)
    run_experts(runtime, [1, 8192], **GPT_OSS_EXPERTS)


def multiply(runtime, name, inputs, row_counts, dtype="bfloat16"):
    # The cautious variant has no GEMV and no FP8 inputs, so AMD compiles the usual one.
    ops = OpTable(CudaDevice(runtime), sdk.Precision(dtype, dtype, dtype), list_ops())
    op = ops.get(sdk.Linear, sdk.LinearSpec(inputs, (4096,), formats=(FORMATS[name],)))
    params = op.matmul.allocate()
    for rows in row_counts:
        op(params, ops.device.zeros((rows, inputs), dtype))
    return op, params.matrix


def quantized(runtime):
    """Compiles each kernel of quantised weights and of FP8 KV, in one format."""
    multiply(runtime, "int4", 4096, [1, 16, 8192])
    op, matrix = multiply(runtime, "fp8", 4096, [1])
    if runtime.is_amd or not runtime.has_fp8:
        runtime.scaled_matmul = lambda a, *_: a  # which leaves the kernel that rounds the inputs
    x, scales = op.device.zeros((64, 4096), "bfloat16"), op.device.zeros((4096, 1), "float32")
    multiply_in_fp8(op, x, matrix, scales)
    run_experts(runtime, [1], "mxfp4", **GPT_OSS_EXPERTS)
    attend(runtime, "bfloat16", 128, kv_cache_type="fp8")


def every_format(runtime):
    """Compiles the real schemes on each path, at Llama-3.1-8B's and Qwen3-30B-A3B's sizes."""
    for name in FORMATS:
        if not name.startswith("groups of"):
            multiply(runtime, name, 14336, [1, 16, 64, 8192])
    for name in ("int4", "act-order", "q6_k", "fp8 blocks"):
        run_experts(runtime, [1, 8192], name, **MOE_SIZES)
    op, matrix = multiply(runtime, "fp8 blocks", 4096, [])
    runtime.scaled_matmul = lambda a, *_: a
    x, scales = op.device.zeros((64, 4096), "bfloat16"), op.device.zeros((32, 32), "float32")
    multiply_in_fp8(op, x, matrix, scales)
    multiply(runtime, "q4_k", 1000, [1, 16], "float32")
    attend(runtime, "float16", 64, kv_cache_type="fp8")
    attend(runtime, "bfloat16", 256, kv_cache_type="fp8", softcap=50.0, window=4096)


def remaining_kernels(runtime):
    """Compiles each kernel that the other cases leave out, at Llama-3.1-8B's sizes."""
    ops, vocab = op_table(runtime), 128256
    zeros = ops.device.zeros
    x, ids = zeros((1, 4096), "bfloat16"), zeros((1,), "int32")
    logits = zeros((1, vocab), "float32")
    ops.get(sdk.AddRMSNorm, sdk.NormSpec(4096, 1e-5))(zeros((4096,), "float32"), x, x)
    ops.get(sdk.GatedActivation, "gelu_tanh")(x, x)
    ops.get(sdk.Rope, 64)(zeros((1, 64), "float32"), ids, x)
    ops.get(sdk.FillTokens)(ids, ids)
    ops.get(sdk.Logprobs, sdk.LogprobsSpec(vocab, 20))(logits, ids, ids)
    setting = zeros((1,), "float32")
    rows = sdk.SamplingRows(
        ids, ids, ids, setting, setting, setting, setting, ids, setting, setting
    )
    ops.get(sdk.Sampler, vocab)(logits, rows, sdk.SlotState(ids, ids, logits))
    masks = sdk.SparseRows(zeros((1,), "int32"), zeros((1, 4008), "int32"), None)
    ops.get(sdk.PutSparseRows, vocab)(logits, masks)
    # The cautious variant is cuBLAS, so AMD compiles the usual one.
    usual = OpTable(ops.device, ops.precision, list_ops())
    mlp = usual.get(sdk.GatedMLP, sdk.GatedMLPSpec(4096, 1024, "silu"))
    mlp(mlp.pack([np.zeros((1024, 4096), np.float16)] * 2 + [np.zeros((4096, 1024), "f2")]), x)


def describe(compiled, constants):
    """Returns a compiled kernel's use of shared memory, registers, tensor cores and pipelining."""
    found = {"name": compiled.name, "constants": constants, "shared": compiled.metadata.shared}
    if "amdgcn" in compiled.asm:
        return found | {"tensor_cores": "v_mfma" in compiled.asm["amdgcn"]}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        usage = subprocess.check_output(command, text=True)
    ptx, ir = compiled.asm["ptx"], compiled.asm["ttgir"]
    events = re.findall(r"griddepcontrol\.wait|\w+\.global|cp\.async|\bbra\b|\bret\b", ptx)
    return found | {
        "tensor_memory": getattr(compiled.metadata, "tmem_size", 0) or 0,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "tensor_cores": sorted(set(re.findall(r"wgmma\.mma_async|mma\.sync|tcgen05\.mma", ptx))),
        # The GEMV of quantised weights and the decoding of FP8 compute with subnormals.
        "flushes_subnormals": bool(re.search(r"(mul|fma)[.\w]*\.ftz", ptx)),
        "integer_conversions": len(re.findall(r"cvt\.rn\.b?f\d+\.[su]\d+", ptx)),
        "waits": [index for index, event in enumerate(events) if event.endswith("wait")],
        # At each wait in a pipelined loop, the groups of copies that may still be under way.
        "copies_ahead": max(map(int, re.findall(r"async_wait.*num = (\d+)", ir)), default=0),
    }


if __name__ == "__main__":
    runtime = CompilingRuntime(sys.argv[1])
    cases = {
        case.__name__: case
        for case in (
            attention,
            wide_heads,
            moe,
            quantized,
            every_format,
            remaining_kernels,
            hybrid,
            other_types,
            extremes,
        )
    }
    for name in sys.argv[2:]:
        if name in cases:
            cases[name](runtime)
        elif name.startswith("eager-"):
            options = {"enforce_eager": True, "num_kv_blocks": 9000, "kv_cache_dtype": "fp8"}
            options["quantization"] = name.removeprefix("eager-")
            # The backend's own embedding exists to share a head of floats, which int8 lacks.
            portable = PORTABLE_KINDS | ({"embedding"} if name == "eager-int8" else set())
            serve(runtime, open_shape(runtime, "smollm2-135m", **options), portable)
        else:
            serve(runtime, (open_real_shape if name in REAL_SHAPES else open_shape)(runtime, name))
    for variant in runtime.variants.values():
        print(json.dumps(describe(*variant), default=repr))

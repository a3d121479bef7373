"""Tests counts that predict speed, such as launches and uploads, on a mock H100."""

import heapq
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.torch_version import TorchVersion
from torch.utils._python_dispatch import TorchDispatchMode

from ferrule.backends import sdk
from ferrule.backends.cuda.device import CudaDevice
from ferrule.backends.cuda.ops import ATTENTIONS, list_ops
from ferrule.backends.cuda.split_kv import Splits
from ferrule.backends.runner.warmup import FixedMask
from ferrule.core.contract.quantized import random_matrix
from ferrule.core.request import Request
from tests.backends.cuda.formats import FORMATS
from tests.backends.cuda.meta_runtime import MetaRuntime, open_shape
from tests.support.engines import generate, greedy
from tests.support.ops import all_in, get_op, quick

VOCAB = 49152
RESIDENT_PROGRAMS = 2 * 132


class TorchKernels(TorchDispatchMode):
    """Records the names of the torch calls that would launch a kernel."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name:
            self.names.append(name)
        return func(*args, **kwargs or {})


def op_on(runtime, kind, spec, dtype="bfloat16"):
    return get_op(CudaDevice(runtime), kind, spec, [*list_ops(), *ATTENTIONS], all_in(dtype))


def splits_of(sequences, kv_heads=8, window=None):
    """Returns the decode splits and the prefill splits for sequences of (cached, new) tokens."""
    heads = {"num_heads": 4 * kv_heads, "num_kv_heads": kv_heads, "head_size": 128}
    spec = sdk.AttentionSpec(**heads, scale=1, block_size=16, window=window)
    cached, new = np.array(sequences, np.int32).T
    positions = np.concatenate([np.arange(start, start + count) for start, count in sequences])
    tables = np.zeros((len(new), -(-max(cached + new) // 16)), np.int32)
    layout = sdk.PagedMeta(positions, positions, np.cumsum([0, *new]), cached + new, tables)
    shape = sdk.StepShape(len(positions), len(new), tables.shape[1], max(new) == 1)
    meta = op_on(MetaRuntime(), sdk.Attention, spec).prepare(sdk.AttentionBatch(shape, layout))
    work_lists = [work for work in (meta.decode, meta.prefill) if work]
    for work in work_lists:
        splits = Splits(*work.splits.T)
        assert (kv_heads * (splits.scratch_offset + splits.num_splits) <= len(work.counters))[
            splits.num_splits > 1
        ].all()
    return [Splits(*work.splits[work.splits[:, 1] > 0].T) for work in work_lists]


def finish_over_ideal(splits, kv_heads=8):
    """Returns when the last program finishes, relative to a perfectly even division of the keys.

    Programs start in order, each as soon as there is room, and take as long as they have keys.
    """
    lengths, finish_times = (splits.end - splits.start).repeat(kv_heads), [0] * RESIDENT_PROGRAMS
    for length in lengths.tolist():
        heapq.heapreplace(finish_times, finish_times[0] + length)
    return max(finish_times) / (lengths.sum() / RESIDENT_PROGRAMS)


@pytest.mark.parametrize(
    "lengths",
    [[32767, *range(100, 1030, 30)], [32767, *[16] * 255], [131071], [2048] * 64, [4000] * 17],
    ids=lambda lengths: f"{lengths[0]} among {len(lengths)}",
)
def test_decode_splits_are_balanced_across_programs(lengths):
    (splits,) = splits_of([(length, 1) for length in lengths])
    assert finish_over_ideal(splits) <= 1.15


def test_a_short_chunk_after_a_long_context_is_spread_out():
    decode, prefill = splits_of([(32000, 20), (32000, 1)])
    assert max(prefill.end - prefill.start) <= 2048
    assert max(decode.end - decode.start) <= 256


@quick
@given(
    sequences=st.lists(
        st.tuples(
            st.sampled_from([0, 1, 255, 257, 1025, 9000, 70000]),
            st.sampled_from([1, 1, 2, 33, 700]),
        ),
        min_size=1,
        max_size=40,
    ),
    kv_heads=st.sampled_from([1, 8, 64]),
    window=st.sampled_from([None, 1, 3000]),
)
def test_splits_cover_each_query_and_key_once(sequences, kv_heads, window):
    tiles = {}
    for splits in splits_of(sequences, kv_heads, window):
        for row in map(Splits._make, zip(*splits, strict=True)):
            tiles.setdefault((row.first_token, row.num_tokens, row.position), []).append(row)
    tokens = sorted(first + each for first, count, _ in tiles for each in range(count))
    assert tokens == list(range(sum(new for _, new in sequences)))
    for (_, count, position), rows in tiles.items():
        rows.sort(key=lambda row: row.split_index)
        assert [(row.split_index, row.num_splits) for row in rows] == [
            (i, len(rows)) for i in range(len(rows))
        ]
        assert [row.start for row in rows[1:]] == [row.end for row in rows[:-1]]
        assert rows[0].start == max(0, position + 1 - (window or position + 1))
        assert rows[-1].end in (position + count, position if count == 1 else None)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "options"),
    [(89, {}), (90, {}), (90, {"quantization": "int4", "kv_cache_dtype": "fp8"})],
    ids=str,
)
def test_one_stream_takes_seven_launches_a_layer(architecture, options):
    def decode_step(layers):
        runtime = MetaRuntime(architecture)
        flags = options | {"backend_options": {"self_check": False, "dependent_launch": True}}
        with open_shape(runtime, "qwen3-0.6b", layers, enforce_eager=True, **flags) as engine:
            engine.add(Request(0, [1] * 5000, greedy(9)))
            engine.step()
            runtime.launches.clear()
            with TorchKernels() as kernels:
                engine.step()
        assert {each.constants.get("launch_pdl", False) for each in runtime.launches} == {
            architecture == 90
        }
        return Counter([*kernels.names, *(each.name for each in runtime.launches)])

    assert decode_step(2) - decode_step(1) == {
        "rms_norm": 2,
        "multiply_packed_vector" if options else "multiply_vector": 4,
        "attend_tokens": 1,
    }


@pytest.fixture(scope="module")
def served():
    runtime = MetaRuntime()
    with open_shape(runtime, "smollm2-135m", max_position_embeddings=131072) as engine:
        yield engine, runtime


@pytest.mark.slow
def test_mixed_steps_replay_graphs_at_any_size_and_context(served):
    (engine, runtime), misses = served, served[0].stats().graph_misses
    runtime.launches.clear()
    lengths = [100_000, 1025, 5000, 7, 8192, 3333]
    generate(engine, [[index] * length for index, length in enumerate(lengths)], greedy(3))
    assert (engine.stats().graph_misses, runtime.launches) == (misses, [])
    sizes = [bucket.tokens for bucket in engine.executor._buckets if bucket.tokens >= 1024]
    assert (sizes[-1], max(np.diff(sizes) / sizes[:-1])) == (8192, 1 / 8)


@pytest.mark.slow
def test_only_a_large_step_that_scores_its_prompt_runs_eagerly(served):
    engine = served[0]
    for length, misses in (1024, 0), (1025, 1), (8192, 1):
        before = engine.stats().graph_misses
        (generation,) = generate(engine, [[length] * length], greedy(1, prompt_logprobs=0))
        assert len(generation.prompt_logprobs) == length - 1
        assert engine.stats().graph_misses - before == misses


@pytest.mark.slow
def test_bytes_and_launches_of_a_full_batch(served):
    (engine, runtime), steps = served, []
    engine.add(Request(-1, [9] * 32768, greedy(30)))
    while not engine.step():
        pass
    for index in range(255):
        params = greedy(6, frequency_penalty=1, logit_bias={index: 1})
        engine.add(Request(-2 - index, [index] * 20, params), FixedMask(VOCAB))
    while engine.has_work:
        runtime.uploads.clear()
        runtime.launches.clear()
        engine.step()
        steps.append((len(runtime.uploads), sum(runtime.uploads), len(runtime.launches)))
    masks, blocks = 255 * VOCAB // 8, 4 * (2050 + 2 * 255)
    admitting, decoding = steps[0], steps[3]
    assert admitting[0] <= 5
    assert admitting[1] < masks + 2**18
    assert decoding[::2] == (2, 1)  # the body's inputs, then the masks with the head's inputs
    assert masks + blocks < decoding[1] < masks + blocks + 2**16


def test_a_lone_prompt_in_a_bucket_starts_few_idle_programs():
    spec = sdk.AttentionSpec(num_heads=16, num_kv_heads=8, head_size=128, scale=1, block_size=16)
    op = op_on(runtime := MetaRuntime(), sdk.Attention, spec)
    layout = sdk.PagedMeta(*(np.zeros(shape, np.int32) for shape in (0, 0, 1, 0, (0, 0))))
    batch = sdk.AttentionBatch(sdk.StepShape(512, 256, 2560, decode_only=False), layout)
    q, k = (op.device.zeros((512, width), "bfloat16") for width in (2048, 1024))
    op(sdk.AttentionParams(q), q, k, k, op.allocate(1), op.device.upload(op.prepare(batch)))
    (prefill,) = (each for each in runtime.launches if each.name == "attend_prompts")
    assert prefill.grid[0] <= 3 * 132


def kernels_of(runtime, call):
    runtime.launches.clear()
    with TorchKernels() as kernels:
        call()
    return Counter([*kernels.names, *(each.name for each in runtime.launches)])


@pytest.mark.parametrize(
    ("architecture", "dtype", "rows", "product"),
    [
        (90, "bfloat16", 8192, "_grouped_mm"),
        (100, "bfloat16", 8192, "_grouped_mm"),
        (90, "bfloat16", 256, "multiply_groups"),
        (90, "float16", 8192, "multiply_groups"),
        (89, "bfloat16", 8192, "multiply_groups"),
    ],
)
def test_moe_uses_grouped_mm_where_it_needs_no_host_sync(architecture, dtype, rows, product):
    sizes = {"hidden_size": 2048, "intermediate_size": 768, "num_experts": 128, "top_k": 8}
    spec = sdk.RoutedExpertsSpec(activation="silu", **sizes)
    op = op_on(runtime := MetaRuntime(architecture), sdk.RoutedExperts, spec, dtype)
    params, x = op.allocate(), op.device.zeros((rows, 2048), dtype)
    routing = sdk.Routing(*(op.device.zeros((rows, 8), each) for each in ("int32", "float32")))
    assert kernels_of(runtime, lambda: op(params, x, routing))[product] == 2


FUSED, DEQUANTIZED = {"multiply_packed": 1}, {"dequantize_rows": 1, "mm": 1}
SCALED = {"quantize_inputs": 1, "_scaled_mm": 1}


def quantized_product(runtime, name, rows, *, dtype="bfloat16", in_blocks=True, **role):
    matrix = random_matrix(FORMATS[name], 256, 512, 1, np.random.default_rng(0))
    if in_blocks:
        matrix = replace(matrix, scales=matrix.scales[::128].repeat(128, 0))
    is_cautious = role.pop("is_cautious", False)
    spec = sdk.LinearSpec(512, (256,), formats=(matrix.format,), **role)
    offered = [op for op in list_ops() if (op.name == "triton-cautious") == is_cautious]
    op = get_op(CudaDevice(runtime), sdk.Linear, spec, offered, all_in(dtype))
    params, x = op.pack([matrix]), op.device.zeros((rows, 512), dtype)
    return kernels_of(runtime, lambda: op(params, x))


@pytest.mark.parametrize(
    ("architecture", "name", "rows", "options", "kernels"),
    [
        (90, "int4", 1, {}, {"multiply_packed_vector": 1}),
        (90, "int4", 64, {}, FUSED),
        (90, "int4", 65, {}, DEQUANTIZED),
        (90, "int4", 257, {"logits": True}, FUSED),
        (90, "fp8", 1, {}, {"multiply_packed_vector": 1}),
        (90, "fp8", 2, {}, SCALED),
        (80, "fp8", 257, {}, DEQUANTIZED),
        (90, "fp8", 257, {"dtype": "float16"}, DEQUANTIZED),
        (90, "fp8", 257, {"is_cautious": True}, DEQUANTIZED),
        (90, "fp8", 257, {"logits": True}, FUSED),
        (90, "fp8 blocks", 17, {}, SCALED),
        (90, "fp8 blocks", 257, {"in_blocks": False}, DEQUANTIZED),
        (100, "fp8 blocks", 257, {}, DEQUANTIZED),
    ],
    ids=str,
)
def test_the_path_of_a_quantised_product(architecture, name, rows, options, kernels):
    assert quantized_product(MetaRuntime(architecture), name, rows, **options) == kernels


@pytest.mark.parametrize(
    ("architecture", "version", "kernels"),
    [(89, "2.11.0+cu128", DEQUANTIZED), (89, "2.12.0+cu130", SCALED), (90, "2.11.0", SCALED)],
)
def test_fp8_avoids_the_kernel_that_ignores_its_stream(architecture, version, kernels):
    runtime = MetaRuntime(architecture)
    runtime.torch_version = TorchVersion(version)
    assert quantized_product(runtime, "fp8", 257) == kernels


def test_fp8_blocks_need_a_recent_cublas():
    runtime = MetaRuntime()
    runtime.cuda_version = 12, 8
    assert quantized_product(runtime, "fp8 blocks", 257) == DEQUANTIZED


@pytest.mark.parametrize("rows", [1, 16])
def test_a_decode_step_gives_each_sm_a_part_of_a_quantised_matrix(rows):
    spec = sdk.LinearSpec(14336, (4096,), formats=(FORMATS["int4"],))
    op = op_on(runtime := MetaRuntime(), sdk.Linear, spec)
    op(op.matmul.allocate(), op.device.zeros((rows, 14336), "bfloat16"))
    assert runtime.launches[0].grid == ((512,) if rows == 1 else (64, 8))


def test_a_row_of_logits_is_spread_over_programs():
    device = CudaDevice(runtime := MetaRuntime())
    logits, ids = torch.empty((1, 151936), device="meta"), device.zeros((1,), "int32")
    offered, rows = list_ops(), sdk.SamplingRows(*[ids] * 10)
    sampler = get_op(device, sdk.Sampler, 151936, offered, all_in("bfloat16"))
    sampler(logits, rows, sdk.SlotState(ids, ids, logits))
    get_op(device, sdk.Logprobs, sdk.LogprobsSpec(151936, 1), offered)(logits, ids, ids)
    assert [each.grid for each in runtime.launches] == [(1, 38), (1,), (1, 38), (1,)]

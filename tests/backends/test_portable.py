"""Tests that the portable ops keep to the array API standard, and work round torch's quirks."""

import array_api_strict
import ml_dtypes
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ferrule.backends import portable, sdk, sdk_models, sdk_torch
from ferrule.backends.portable import attention, experts, fp8, ops, optional, sampler, torch_ops
from ferrule.backends.runner import op_table
from ferrule.backends.sdk_torch import TorchDevice
from ferrule.conformance import Status, run_conformance
from tests.conformance import faults
from tests.support.ops import all_in, get_op, normal


class StrictRuntime(sdk.ArrayRuntime):
    """The standard's own namespace, which refuses all that the standard does not promise."""

    xp = array_api_strict

    def scatter(self, table, indices, values):
        assert values.dtype == table.dtype
        assert {index.dtype for index in indices} == {self.xp.int32}
        np.from_dlpack(table)[tuple(map(np.from_dlpack, indices))] = np.from_dlpack(values)
        return table

    def compile(self, function, state=None):
        return np.errstate(all="ignore")(function)


class StrictDevice(sdk.ArrayDevice):
    def to_host(self, array):
        return np.from_dlpack(array)


class StrictBackend(faults.SoundBackend):
    runtime = "strict"
    is_traced = False

    def capabilities(self):
        return sdk.Capabilities(dtypes=("float32",))

    def create_device(self, rank):
        runtime = StrictRuntime()
        runtime.is_traced = self.is_traced
        return StrictDevice(runtime, "array-api-strict")

    def create_capturer(self, device):
        return None


class TracedStrictBackend(StrictBackend):
    is_traced = True


class OwnTorchDevice(TorchDevice):
    """Stands for a device of torch tensors that is no `TorchDevice`, and so names no runtime."""

    array_runtime = sdk.Device.array_runtime

    def __init__(self):
        super().__init__("cpu")


@pytest.mark.parametrize("part", [StrictBackend, TracedStrictBackend, OwnTorchDevice])
def test_a_device_with_no_ops_of_its_own_passes(part):
    only = ["ops", "attention", "engine.llama", "pooling.bert"]
    plugins = faults.plugins_with(part)
    report = run_conformance(faults.NAME, plugins=plugins, profile="small", only=only)
    assert report.passed, report.summary()
    for name in "ops.experts", "ops.filters", "attention.softcap", "pooling.bert.rows":
        assert report[name].status is Status.PASSED
    assert report["attention.fp8-scales"].status is Status.PASSED


def strict_arrays():
    return StrictRuntime(), array_api_strict.asarray, lambda function: function


def torch_arrays():
    return sdk_torch.TorchRuntime(torch.device("cpu")), torch.asarray, lambda function: function


def jax_arrays():
    runtime = pytest.importorskip("ferrule_jax.runtime").JaxRuntime()
    return runtime, runtime.xp.asarray, runtime.compile


def mlx_arrays():
    runtime = pytest.importorskip("ferrule_mlx.device").MlxRuntime()
    return runtime, runtime.xp.array, lambda function: function


@pytest.mark.parametrize(
    "library",
    [
        strict_arrays,
        torch_arrays,
        *(pytest.param(each, marks=pytest.mark.slow) for each in (jax_arrays, mlx_arrays)),
    ],
)
def test_fp8_rounds_as_ml_dtypes_does_at_and_beside_every_tie(library):
    runtime, to_device, compiled = library()
    levels = np.arange(127, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = np.hstack(
        [levels, ties, *(np.nextafter(x, to) for x in (levels, ties) for to in (0, 448))]
    )
    vector = np.hstack([sizes, -sizes])
    gains = np.float32([[1, 1], [2**-20, 2**30], [0, 1], [1, 1], [1, 1]])[..., None]
    entries = vector * gains
    expected = vector.astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * gains
    entries[3, 0, 7], entries[4, 1, 7] = np.nan, -np.inf
    expected[3, 0] = expected[4, 1] = np.nan

    round_trip = compiled(lambda x: fp8.dequantize(runtime, *fp8.quantize(runtime, x)))
    with np.errstate(under="ignore"):
        actual = np.from_dlpack(round_trip(to_device(entries.reshape(5, -1))))
    np.testing.assert_array_equal(actual, expected.reshape(5, -1))


@pytest.mark.parametrize("is_traced", [False, True])
def test_only_a_traced_runtime_gets_the_static_attention(is_traced):
    runtime = StrictRuntime()
    runtime.is_traced = is_traced
    spec = sdk.AttentionSpec(num_heads=1, num_kv_heads=1, head_size=2, scale=1, block_size=1)
    offered = [*ops.OPS, attention.PortableAttention, attention.StaticAttention]
    assert get_op(StrictDevice(runtime, ""), sdk.Attention, spec, offered).reads_device != is_traced


def test_a_device_of_other_arrays_with_no_runtime_is_told_so():
    class Unknown(StrictDevice):
        array_runtime = sdk.Device.array_runtime

    with pytest.raises(sdk.BackendError, match=r"no add op .* has no array_runtime"):
        get_op(Unknown(StrictRuntime(), ""), sdk.Add, None, ops.OPS)


class AmxMatmul(TorchFunctionMode):
    """Imitates torch's bfloat16 matmul on AMX, which reads past the end of a sliced row."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if function is torch.nn.functional.linear and not (x := arguments[0]).is_contiguous():
            beyond = x.as_strided((len(x), 1), x.stride(), x.storage_offset() + x.shape[1])
            return result + 0 * beyond
        return result


@pytest.mark.parametrize("kind", [sdk.Linear, sdk.Experts])
def test_matmuls_do_not_read_past_a_sliced_input(kind):
    weight, offered = normal(100, 100).numpy() / 10, [*ops.OPS, *optional.OPS, *experts.OPS]
    spec, matrices, others = sdk.LinearSpec(100, (100,)), [weight], []
    if kind is sdk.Experts:
        spec = sdk.ExpertsSpec(
            hidden_size=100,
            intermediate_size=100,
            activation="silu",
            num_experts=2,
            top_k=1,
            renormalize=True,
        )
        matrices, others = [[weight] * 3] * 2, [normal(17, 2).bfloat16()]
    op = get_op(TorchDevice("cpu"), kind, spec, offered, all_in("bfloat16"))
    params = op.pack(matrices)
    x = torch.full((17, 120), torch.nan, dtype=torch.bfloat16)[:, 8:108].copy_(normal(17, 100))
    with AmxMatmul():
        actual = op(params, x, *others)
    torch.testing.assert_close(actual, op(params, x.contiguous(), *others), rtol=0, atol=0)


@pytest.mark.parametrize("offered", [optional.OPS, torch_ops.OPS], ids=["portable", "torch"])
@pytest.mark.parametrize("side", [0, 1, 2], ids=["queries", "keys", "values"])
def test_nan_in_packed_attention_affects_only_its_own_sequence(side, offered):
    spec, device = (
        sdk.PackedAttentionSpec(num_heads=2, head_size=16, scale=0.25),
        TorchDevice("cpu"),
    )
    op = get_op(device, sdk.PackedAttention, spec, offered)
    qkv = [normal(10, 32, seed=seed) for seed in range(3)]
    qkv[side][[0, 1, 2, 9], 0] = torch.nan
    meta = op.prepare(np.array([0, 3, 8], np.int32), sdk.StepShape(10, 3, 0, decode_only=False))
    out = op(*qkv, device.upload(meta))
    assert out.isnan().any(1).tolist() == [True] * 3 + [False] * 7


def test_every_kind_of_op_has_a_body_on_any_array_library():
    exports = [*vars(sdk).values(), *vars(sdk_models).values()]
    kinds = {op.kind for op in exports if isinstance(op, type) and hasattr(op, "kind")}
    offered = [
        *portable.ferrule_register_ops(StrictBackend),
        *portable.ferrule_register_attention(),
        *op_table._DEFAULT_OPS,
    ]
    assert kinds - {op.kind for op in offered} == {"decoder_block"}  # an optional fusion


class TracedTorchDevice(TorchDevice):
    def array_runtime(self):
        return sdk_torch.TorchRuntime(self.torch_device, is_traced=True)


def one_step(device, kv_cache_type=None):
    """Returns a function that attends, samples and scores, and its arguments on `device`."""
    offered = [*ops.OPS, *sampler.OPS, attention.StaticAttention]
    spec = sdk.AttentionSpec(
        num_heads=2, num_kv_heads=2, head_size=4, scale=1, block_size=4, kv_cache_type=kv_cache_type
    )
    attend, sample, score = (
        get_op(device, *each, offered)
        for each in [
            (sdk.Attention, spec),
            (sdk.Sampler, 8),
            (sdk.Logprobs, sdk.LogprobsSpec(8, 2)),
        ]
    )

    def step(x, kv, meta, rows, state):
        logits, _ = attend(sdk.AttentionParams(x[:, :4]), x, x, x, kv, meta)
        token_ids, _ = sample(logits, rows, state)
        return score(logits, token_ids, token_ids)

    layout = sdk.PagedMeta(*map(np.int32, ([0, 1], [0, 1], [0, 2], [2], [[0]])))
    meta = attend.prepare(sdk.AttentionBatch(sdk.StepShape(2, 1, 1, decode_only=False), layout))
    ids, half = np.int32([0, 1]), np.float32([0.5, 0.5])
    rows = sdk.SamplingRows(ids, np.int32([ids, ids]), ids, *[half] * 4, ids + 3, half, half / 9)
    state = sdk.SlotState(ids.copy(), np.zeros((2, 8), np.int32), normal(2, 8, seed=1).numpy())
    x, meta, rows, state = device.upload((normal(2, 8).numpy(), meta, rows, state))
    return step, (x, attend.allocate(1), meta, rows, state)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
def test_torch_compile_takes_a_step_as_one_graph():
    step, arguments = one_step(TracedTorchDevice("cpu"))
    actual = torch.compile(step, fullgraph=True, backend="eager")(*arguments)
    step, arguments = one_step(TracedTorchDevice("cpu"))
    torch.testing.assert_close(actual, step(*arguments))


@pytest.mark.parametrize("kv_cache_type", [None, "fp8"])
def test_a_step_on_an_accelerator_uses_no_host_tensor(kv_cache_type):
    """A CUDA graph can hold no copy to or from the host. The meta device refuses every read."""

    class OnlyMeta(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            assert all(getattr(x, "is_meta", True) for x in (*arguments, result)), function
            return result

    step, arguments = one_step(TorchDevice("meta"), kv_cache_type)
    with OnlyMeta():
        assert step(*arguments).logprobs.shape == (2,)


def test_torch_gets_no_more_threads_than_the_quota(monkeypatch):
    monkeypatch.setattr(sdk_torch, "usable_cores", lambda: 1, raising=False)
    torch.set_num_threads(2)
    try:
        TorchDevice("cpu")
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(1)

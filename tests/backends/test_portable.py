"""Tests that the portable ops keep to the array API standard, and work round torch's quirks."""

import array_api_strict
import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

from ferrule.backends import sdk, sdk_torch
from ferrule.backends.portable import attention, ops, optional, torch_ops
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
    weight, offered = normal(100, 100).numpy() / 10, [*ops.OPS, *optional.OPS]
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


def test_torch_gets_no_more_threads_than_the_quota(monkeypatch):
    monkeypatch.setattr(sdk_torch, "usable_cores", lambda: 1, raising=False)
    torch.set_num_threads(2)
    try:
        TorchDevice("cpu")
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(1)

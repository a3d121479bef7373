"""Tests the portable ops' workarounds for torch's quirks, and its thread count."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from ferrule.backends import sdk, sdk_torch
from ferrule.backends.portable import ops, optional
from ferrule.backends.sdk_torch import TorchDevice
from tests.support.ops import all_in, get_op, normal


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


@pytest.mark.parametrize("side", [0, 1], ids=["queries", "keys"])
def test_nan_in_packed_attention_affects_only_its_own_sequence(side):
    spec = sdk.PackedAttentionSpec(num_heads=2, head_size=16, scale=0.25)
    op = get_op(TorchDevice("cpu"), sdk.PackedAttention, spec, optional.OPS, all_in("float32"))
    qkv = [normal(8, 32, seed=seed) for seed in range(3)]
    qkv[side][:3, 0] = torch.nan
    out = op(*qkv, torch.tensor([0, 3, 8]))
    assert out.isnan().any(1).tolist() == [True] * 3 + [False] * 5


def test_torch_gets_no_more_threads_than_the_quota(monkeypatch):
    monkeypatch.setattr(sdk_torch, "usable_cores", lambda: 1, raising=False)
    torch.set_num_threads(2)
    try:
        TorchDevice("cpu")
        assert torch.get_num_threads() == 1
    finally:
        torch.set_num_threads(1)

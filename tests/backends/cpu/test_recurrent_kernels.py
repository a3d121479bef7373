"""Tests the native recurrent ops against float64, and that no chunking changes a bit."""

from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.functional import conv1d, pad, silu, softplus

from ferrule.backends import sdk
from ferrule.backends.cpu.graphs import CpuCapturer
from ferrule.backends.cpu.recurrent import OPS
from tests.support.ops import get_op, normal, quick


class Conv:
    """A convolution with seeded parameters, whose input is one array."""

    kind = sdk.ShortConv

    def __init__(self, channels, kernel_size, activation):
        self.spec = sdk.ShortConvSpec(
            channels=channels, kernel_size=kernel_size, activation=activation
        )
        self.params = sdk.ShortConvParams(normal(kernel_size, channels), normal(channels))
        self.width = channels

    def arguments(self, x):
        return (x,)

    def reference(self, x):
        weight, bias = (each.double() for each in self.params)
        padded = pad(x.T.double(), (len(weight) - 1, 0))
        out = conv1d(padded, weight.T[:, None], bias, groups=self.width).T
        return silu(out) if self.spec.activation == "silu" else out


class Scan:
    """Linear attention with seeded parameters, whose input has `qkv`, `a` and `b` side by side."""

    kind = sdk.LinearAttention

    def __init__(self, rule, key_heads, group, key_size, value_size, dt_limits=(0, np.inf)):
        self.heads = heads = key_heads * group
        self.spec = sdk.LinearAttentionSpec(
            rule=rule,
            num_key_heads=key_heads,
            num_value_heads=heads,
            key_size=key_size,
            value_size=value_size,
            dt_limits=dt_limits,
        )
        skip = normal(heads, seed=2) if rule == "mamba2" else None
        self.params = sdk.LinearAttentionParams(
            normal(heads).exp() / 9, normal(heads, seed=1), skip
        )
        self.width = sum(self.spec.widths) + 2 * heads

    def arguments(self, x):
        qkv, a, b = x.split([sum(self.spec.widths), self.heads, self.heads], -1)
        return qkv, a, None if self.spec.rule == "mamba2" else b

    def reference(self, x):
        spec, params, outputs = self.spec, self.params, []
        state = torch.zeros(self.heads, spec.key_size, spec.value_size, dtype=torch.float64)
        for qkv, a, b in map(self.arguments, x.double()):
            q, k, v = qkv.split(spec.widths)
            q, k = (
                y.view(-1, 1, spec.key_size).repeat_interleave(spec.group_size, 0) for y in (q, k)
            )
            v = v.view(self.heads, 1, -1)
            dt = softplus(a + params.dt_bias).clamp(*spec.dt_limits)
            state = state * (-params.decay_rate * dt).exp()[:, None, None]
            if spec.rule == "mamba2":
                state = state + k.mT * dt[:, None, None] * v
                outputs.append(q @ state + params.skip[:, None, None] * v)
            else:
                q, k = (y / (y.square().sum(2, keepdim=True) + 1e-6).sqrt() for y in (q, k))
                state = state + k.mT * b.sigmoid()[:, None, None] * (v - k @ state)
                outputs.append(q @ state / spec.key_size**0.5)
        return torch.stack(outputs).flatten(1)


layers = st.builds(
    Conv, st.sampled_from([1, 37, 300]), st.integers(2, 5), st.sampled_from(["identity", "silu"])
) | st.builds(
    Scan,
    st.sampled_from(["gated_delta", "mamba2"]),
    st.integers(1, 3),
    st.integers(1, 2),
    st.sampled_from([16, 48]),
    st.sampled_from([16, 48, 64]),
    st.sampled_from([(0, np.inf), (0.4, 0.9)]),
)


def step_inputs(op, layer, runs):
    """Pads a step of runs, each of them (inputs, source, target, snapshot, snapshot length)."""
    inputs, *columns = zip(*runs, strict=True)
    starts = np.cumsum([0, *map(len, inputs)])
    layout = sdk.StateMeta(*(np.array(column, np.int32) for column in (starts, *columns)))
    shape = sdk.StepShape(int(starts[-1]) + 2, len(runs) + 1, 1, False)
    x = torch.cat([*inputs, torch.full((2, layer.width), torch.nan)])
    return x, op.device.upload(op.prepare(sdk.StateBatch(shape, layout)))


def step(op, layer, states, *runs):
    """Returns each run's outputs."""
    x, meta = step_inputs(op, layer, runs)
    out, _ = op(layer.params, *layer.arguments(x), states, meta)
    assert out[-2:].isfinite().all()
    return out[:-2].clone().split([len(run[0]) for run in runs])


def open_op(device, layer):
    op = get_op(device, layer.kind, layer.spec, OPS)
    states = op.allocate(6).fill_(torch.nan)
    assert states.nbytes == 6 * op.bytes_per_block()
    return op, states


@quick
@given(layer=layers, cuts=st.sets(st.integers(1, 19), min_size=1, max_size=5).map(sorted))
@example(layer=Conv(1700, 4, "silu"), cuts=[1, 2, 19])
@example(layer=Scan("gated_delta", 2, 1, 128, 128), cuts=[1, 2, 19])
@example(layer=Scan("mamba2", 2, 3, 128, 64), cuts=[7, 8])
def test_a_sequence_is_right_and_has_the_same_bits_in_any_steps(device, serial_device, layer, cuts):
    x, other = normal(2, 20, layer.width)
    serial, whole_states = open_op(serial_device, layer)
    [whole] = step(serial, layer, whole_states, (x, -1, 0, -1, 0))
    expected = layer.reference(x)
    torch.testing.assert_close(whole.double(), expected, rtol=0, atol=2e-6 * expected.abs().max())

    op, states = open_op(device, layer)
    for start, end in pairwise([0, *cuts, 20]):  # in place, and beside a sequence that restarts
        chunk = x[start:end], 3 if start else -1, 3, -1, 0
        _, out = step(op, layer, states, (other[:end], -1, 1, -1, 0), chunk)
        assert torch.equal(out, whole[start:end])
    assert torch.equal(states[3], whole_states[0])
    assert states[[0, 2, 4, 5]].isnan().all()

    first, last = cuts[0], cuts[-1]
    step(op, layer, states, (x[:last], -1, 0, 2, first))
    snapshot = states[2].clone()
    [out] = step(op, layer, states, (x[first:], 2, 4, 5, 20 - first))
    assert torch.equal(out, whole[first:])
    assert torch.equal(states[2], snapshot)
    assert torch.equal(states[4:], whole_states[[0, 0]])


@pytest.mark.parametrize("layer", [Conv(20, 3, "silu"), Scan("gated_delta", 1, 2, 16, 16)])
def test_capturing_a_graph_advances_no_state(device, layer):
    x, (op, states) = normal(9, layer.width), open_op(device, layer)
    whole, _ = step(op, layer, states, (x, -1, 0, -1, 0), (x[:4], -1, 1, -1, 0))

    def function(params, states, inputs):
        return op(params, *layer.arguments(inputs[0]), states, inputs[1])

    inputs = step_inputs(op, layer, [(x[4:], 1, 1, -1, 0)])
    graph = CpuCapturer(device).capture(None, function, layer.params, states, inputs)
    out, _ = graph.run(layer.params, states, inputs, live_rows=5)
    assert torch.equal(out[:5], whole[4:])


def test_sizes_that_the_kernels_lack_are_refused(device):
    with pytest.raises(sdk.BackendError, match="kernel size 17 is above 16"):
        open_op(device, Conv(8, 17, "silu"))
    with pytest.raises(sdk.BackendError, match="value size 24 is not a multiple of 16"):
        open_op(device, Scan("mamba2", 1, 1, 16, 24))

"""The mathematical definitions of the recurrent ops, on one sequence and a token at a time.

Each takes the state before the tokens, or None for zeros, and returns the output and the state.
"""

import numpy as np

from ferrule.conformance.reference.ops import activate, to_f64
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.recurrent import L2_NORM_EPS, LinearAttentionParams, LinearAttentionSpec


def short_conv(
    weight: HostArray,
    bias: HostArray,
    function: Activation,
    x: HostArray,
    state: HostArray | None = None,
) -> tuple[HostArray, HostArray]:
    earlier = np.zeros_like(weight[1:]) if state is None else state
    inputs = to_f64(np.vstack([earlier, x]))
    sums = [(inputs[token : token + len(weight)] * weight).sum(0) for token in range(len(x))]
    return activate(function, np.stack(sums) + bias), inputs[len(x) :]


def linear_attention(
    spec: LinearAttentionSpec,
    params: LinearAttentionParams[HostArray],
    qkv: HostArray,
    a: HostArray,
    b: HostArray | None = None,
    state: HostArray | None = None,
) -> tuple[HostArray, HostArray]:
    heads, is_delta = spec.num_value_heads, spec.rule == "gated_delta"
    q, k, v = np.split(to_f64(qkv), np.cumsum(spec.widths)[:2], axis=1)
    q, k = (x.reshape(len(x), -1, spec.key_size).repeat(spec.group_size, 1) for x in (q, k))
    v = v.reshape(len(v), heads, -1)
    if is_delta:
        q, k = (x / np.sqrt((x**2).sum(2, keepdims=True) + L2_NORM_EPS) for x in (q, k))
        q = q / np.sqrt(spec.key_size)
    dt = np.clip(np.logaddexp(0, to_f64(a) + params.dt_bias), *spec.dt_limits)
    rate = dt if b is None else activate("sigmoid", b)
    state = np.zeros((heads, spec.key_size, spec.value_size)) if state is None else state.copy()
    out = np.zeros_like(v) if params.skip is None else params.skip[:, None] * v
    for t in range(len(v)):
        state *= np.exp(-params.decay_rate * dt[t])[:, None, None]
        value = v[t] - (k[t, :, None] @ state)[:, 0] if is_delta else v[t]
        state += k[t, :, :, None] * (rate[t, :, None] * value)[:, None]
        out[t] += (q[t, :, None] @ state)[:, 0]
    return out.reshape(len(out), -1), state

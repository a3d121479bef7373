"""The mathematical definition of each op. Activations are `[rows, features]`."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray


def to_f64(array: HostArray) -> HostArray:
    return np.asarray(array, np.float64)


def linear(x: HostArray, weight: HostArray, bias: HostArray | None = None) -> HostArray:
    product: HostArray = to_f64(x) @ to_f64(weight).T
    return product if bias is None else product + to_f64(bias)


def rms_norm(x: HostArray, weight: HostArray, eps: float) -> HostArray:
    runs = to_f64(x).reshape(len(x), -1, len(weight))
    scaled: HostArray = runs / np.sqrt(np.mean(runs**2, -1, keepdims=True) + eps) * to_f64(weight)
    return scaled.reshape(x.shape)


def rope(x: HostArray, freqs_cis: HostArray) -> HostArray:
    """Rotates each head's two halves by `freqs_cis`, which is complex `[rows, head_size / 2]`."""
    halves = to_f64(x).reshape(len(x), -1, 2, freqs_cis.shape[1])
    rotated = (halves[:, :, 0] + 1j * halves[:, :, 1]) * freqs_cis[:, None]
    return np.stack([rotated.real, rotated.imag], 2).reshape(x.shape)


def layer_norm(x: HostArray, weight: HostArray, bias: HostArray, eps: float) -> HostArray:
    centred = to_f64(x) - to_f64(x).mean(1, keepdims=True)
    shifted: HostArray = rms_norm(centred, weight, eps) + to_f64(bias)
    return shifted


def _erfc(x: HostArray) -> HostArray:
    return np.fromiter(map(math.erfc, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


_FUNCTIONS: dict[Activation, Callable[[HostArray], HostArray]] = {
    "silu": lambda x: x * activate("sigmoid", x),
    "gelu": lambda x: x * _erfc(-x / math.sqrt(2)) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    "relu": lambda x: np.maximum(x, 0),
    "tanh": np.tanh,
    "sigmoid": lambda x: np.exp(-np.logaddexp(0, -x)),
    "identity": lambda x: x,
}


def activate(function: Activation, x: HostArray) -> HostArray:
    return _FUNCTIONS[function](to_f64(x))


def gated(function: Activation, gate: HostArray, up: HostArray) -> HostArray:
    product: HostArray = activate(function, gate) * to_f64(up)
    return product


def experts(
    x: HostArray,
    router_logits: HostArray,
    matrices: Iterable[Sequence[HostArray]],
    function: Activation,
    top_k: int,
    renormalize: bool,
) -> HostArray:
    """Computes an MoE layer. `matrices` holds each expert's gate, up and down weights."""
    order = np.argsort(np.argsort(-to_f64(router_logits), kind="stable"))
    weights = np.exp(log_softmax(router_logits)) * (order < top_k)
    if renormalize:
        weights /= weights.sum(1, keepdims=True)
    total = np.zeros(x.shape)
    for weight, (gate, up, down) in zip(weights.T, matrices, strict=True):
        routed = x[rows := np.flatnonzero(weight)]
        inner = gated(function, linear(routed, gate), linear(routed, up))
        total[rows] += weight[rows, None] * linear(inner, down)
    return total


def log_softmax(scores: HostArray) -> HostArray:
    shifted = to_f64(scores) - to_f64(scores).max(-1, keepdims=True)
    logprobs: HostArray = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return logprobs


def attention(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    head_size: int,
    scale: float,
    window: int | None,
    softcap: float | None = None,
    *,
    causal: bool = True,
) -> HostArray:
    """Computes one sequence's attention, after rope. Queries are its last `len(q)` positions."""
    num_kv_heads = k.shape[1] // head_size
    queries, keys, values = (  # each [KV heads, heads of a group, positions, features]
        to_f64(x).reshape(len(x), num_kv_heads, -1, head_size).transpose(1, 2, 0, 3)
        for x in (q, k, v)
    )
    distance = np.arange(len(k) - len(q), len(k))[:, None] - np.arange(len(k))
    visible = ((distance >= 0) | (not causal)) & (distance < (window or len(k)))
    scores = scale * queries @ keys.swapaxes(2, 3)
    if softcap:
        scores = softcap * np.tanh(scores / softcap)
    output: HostArray = np.exp(log_softmax(np.where(visible, scores, -np.inf))) @ values
    return output.transpose(2, 0, 1, 3).reshape(q.shape)

"""The mathematical definition of each op. Activations are `[rows, features]`."""

import math
from collections.abc import Callable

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


def partial_rope(x: HostArray, freqs_cis: HostArray, head_size: int) -> HostArray:
    """Applies rope to as many of each head's leading features as `freqs_cis` covers."""
    heads, count = x.reshape(len(x), -1, head_size).copy(), 2 * freqs_cis.shape[1]
    heads[..., :count] = rope(heads[..., :count], freqs_cis)
    return heads.reshape(x.shape)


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
    sinks: HostArray | None = None,
    bias: HostArray | None = None,
) -> HostArray:
    """Computes one sequence's attention, after rope. Queries are its last `len(q)` positions.

    `bias`, `[heads, queries, keys]`, is added to the scores.
    """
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
    if bias is not None:
        scores = scores + bias.reshape(scores.shape)
    scores = np.where(visible, scores, -np.inf)
    if sinks is not None:
        column = sinks.reshape(num_kv_heads, -1, 1, 1).repeat(len(q), 2)
        scores = np.concatenate([scores, column], 3)
    output: HostArray = np.exp(log_softmax(scores))[..., : len(k)] @ values
    return output.transpose(2, 0, 1, 3).reshape(q.shape)


def latent_attention(
    q_latent: HostArray, q_rope: HostArray, latent: HostArray, k_rope: HostArray, scale: float
) -> HostArray:
    """Computes one sequence's latent attention. Queries are its last `len(q_latent)` positions."""
    count, length = len(q_latent), len(latent)
    scores = sum(  # [queries, heads, keys]
        to_f64(q).reshape(count, -1, k.shape[1]) @ to_f64(k).T
        for q, k in ((q_latent, latent), (q_rope, k_rope))
    )
    visible = np.arange(length) <= np.arange(length - count, length)[:, None, None]
    output: HostArray = np.exp(log_softmax(np.where(visible, scale * scores, -np.inf))) @ latent
    return output.reshape(count, -1)

"""The mathematical definitions of an MoE layer's router and experts."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from ferrule.conformance.reference.ops import activate, gated, linear, log_softmax, to_f64
from ferrule.core.config import Activation
from ferrule.core.contract.device import HostArray
from ferrule.core.contract.experts import ClampedSwiglu, RouterSpec


class Choice(NamedTuple):
    """Each row's experts in ascending order, and their weights: `[rows, top_k]`."""

    ids: HostArray
    weights: HostArray
    is_close: HostArray
    """For each row, whether float32's rounding could change the choice."""


def route(
    spec: RouterSpec,
    logits: HostArray,
    choice_bias: HostArray | None = None,
    scales: HostArray | None = None,
) -> Choice:
    is_softmax = spec.scoring == "softmax"
    scores = np.exp(log_softmax(logits)) if is_softmax else activate("sigmoid", logits)
    merits, is_close = to_f64(logits), np.zeros(len(logits), bool)
    if spec.choice_bias or spec.num_groups > 1:
        merits = scores if choice_bias is None else scores + choice_bias
        groups = merits.reshape(len(merits), spec.num_groups, -1)
        totals = np.sort(groups)[..., -2:].sum(2)
        is_open = _ranks(totals) < spec.top_groups
        merits = np.where(is_open[..., None], groups, -np.inf).reshape(merits.shape)
        is_close = _is_close(totals, spec.top_groups) | _is_close(merits, spec.top_k)
    ids = np.nonzero(_ranks(merits) < spec.top_k)[1].reshape(-1, spec.top_k)
    weights = np.take_along_axis(scores, ids, 1)
    if spec.renormalize:
        weights = weights / (weights.sum(1, keepdims=True) + spec.eps)
    return Choice(ids, weights if scales is None else weights * scales[ids], is_close)


def _ranks(merits: HostArray) -> HostArray:
    return np.argsort(np.argsort(-merits, kind="stable"))


def _is_close(merits: HostArray, count: int) -> HostArray:
    """Whether another merit nearly ties with the last that is chosen, or the first that is not."""
    edges = -np.sort(-merits)[:, count - 1 : count + 1, None]
    with np.errstate(invalid="ignore"):  # a closed group's merits are -inf
        gaps = abs(merits[:, None] - edges)
        is_close: HostArray = ((gaps > 0) & (gaps < 2e-6 * abs(edges))).any((1, 2))
    return is_close


def routed_experts(
    x: HostArray,
    ids: HostArray,
    weights: HostArray,
    experts: Iterable[tuple[Sequence[HostArray], Sequence[HostArray]]],
    function: Activation,
    clamp: ClampedSwiglu | None = None,
) -> HostArray:
    """Sums each row's experts. Each is its gate (if any), up and down, and their biases or none."""
    total = np.zeros(x.shape)
    for index, (matrices, biases) in enumerate(experts):
        rows, places = np.nonzero(ids == index)
        *firsts, down = zip_longest(matrices, biases)
        gate, up = linear(x[rows], *firsts[0]), linear(x[rows], *firsts[-1])
        if clamp is None:
            inner = gated(function, gate, up)
        else:
            gate, up = np.minimum(gate, clamp.limit), np.clip(up, -clamp.limit, clamp.limit)
            inner = gate * activate("sigmoid", clamp.alpha * gate) * (up + 1)
        total[rows] += weights[rows, places, None] * linear(inner, *down)
    return total

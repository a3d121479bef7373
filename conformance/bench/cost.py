"""Counts the least memory traffic and arithmetic that one call of an op needs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ferrule.conformance.bench.trace import TracedCall
from ferrule.conformance.bench.workloads import Workload
from ferrule.core.contract.attention import AttentionSpec
from ferrule.core.contract.device import HostArray, numpy_type
from ferrule.core.contract.fused import GatedMLPSpec
from ferrule.core.contract.ops import LinearSpec


class Cost(NamedTuple):
    """The bytes that a call reads and writes, and the FLOPs of its matrix products."""

    num_bytes: int
    flops: int = 0


def cost_of(traced: TracedCall, workload: Workload) -> Cost | None:
    """Returns a call's cost, without its padding. None for a kind of op that has no cost model."""
    count = _COSTS.get(traced.op.kind)
    return count(traced, workload) if count else None


def _bytes(traced: TracedCall, arrays: list[HostArray]) -> int:
    return sum(array[: traced.call.live_rows].nbytes for array in arrays)


def _rows(traced: TracedCall) -> int:
    return min(len(traced.outputs[0]), traced.call.live_rows)


def _weight_bytes(traced: TracedCall) -> int:
    return sum(each.num_bytes for each in traced.call.copies)


def _linear_entries(spec: LinearSpec) -> int:
    return spec.in_features * sum(spec.out_features)


def _gated_entries(spec: GatedMLPSpec) -> int:
    return 3 * spec.hidden_size * spec.intermediate_size


def _rowwise(traced: TracedCall, workload: Workload) -> Cost:
    return Cost(_bytes(traced, traced.inputs + traced.outputs))


def _gather(traced: TracedCall, workload: Workload) -> Cost:
    return Cost(2 * _bytes(traced, traced.outputs))


def _take_rows(traced: TracedCall, workload: Workload) -> Cost:
    # From the hidden states it takes a row for each sequence, and from a table one for each token.
    rows = workload.sequences if traced.inputs else _rows(traced)
    return Cost(2 * traced.outputs[0][:rows].nbytes)


def _mean_rows(traced: TracedCall, workload: Workload) -> Cost:
    starts, ends = traced.op.device.download(traced.call.arguments[1:]).wait()
    rows = int((ends - starts)[: workload.sequences].sum()) + workload.sequences
    return Cost(rows * traced.outputs[0][0].nbytes)


def _matrices(entries: Callable[[Any], int]) -> Callable[[TracedCall, Workload], Cost]:
    def count(traced: TracedCall, workload: Workload) -> Cost:
        flops = 2 * _rows(traced) * entries(traced.op.spec)
        return Cost(_weight_bytes(traced) + _rowwise(traced, workload).num_bytes, flops)

    return count


def _experts(traced: TracedCall, workload: Workload) -> Cost:
    logits = traced.inputs[-1].astype(np.float32)
    ids = np.argsort(-logits, axis=1, kind="stable")[:, : traced.op.spec.top_k]
    return _chosen_experts(traced, workload, ids, matrices=3)


def _routed_experts(traced: TracedCall, workload: Workload) -> Cost:
    return _chosen_experts(traced, workload, traced.inputs[-2], matrices=2 + traced.op.spec.gated)


def _chosen_experts(traced: TracedCall, workload: Workload, ids: HostArray, matrices: int) -> Cost:
    spec, ids = traced.op.spec, ids[: _rows(traced)]
    weights = _weight_bytes(traced) * len(np.unique(ids)) // spec.num_experts
    flops = 2 * ids.size * matrices * spec.hidden_size * spec.intermediate_size
    return Cost(weights + _rowwise(traced, workload).num_bytes, flops)


def _recurrent(traced: TracedCall, workload: Workload) -> Cost:
    """A state is written once, and read unless its sequence is new."""
    op: Any = traced.op
    states: int = workload.sequences * (1 + bool(workload.cached)) * op.bytes_per_block()
    return Cost(states + _rowwise(traced, workload).num_bytes)


def _linear_attention(traced: TracedCall, workload: Workload) -> Cost:
    spec = traced.op.spec
    products = 3 if spec.rule == "gated_delta" else 2  # with the state, for each token
    flops = 2 * _rows(traced) * products * spec.num_value_heads * spec.key_size * spec.value_size
    return Cost(_recurrent(traced, workload).num_bytes, flops)


def _latent_attention(traced: TracedCall, workload: Workload) -> Cost:
    spec = traced.op.spec
    key = spec.latent_size + spec.rope_size
    return _paged(traced, workload, None, key, 2 * spec.num_heads * (key + spec.latent_size))


def _attention(traced: TracedCall, workload: Workload) -> Cost:
    return _attending(traced, workload, traced.op.spec)


def _decoder_block(traced: TracedCall, workload: Workload) -> Cost:
    spec = traced.op.spec
    entries = _linear_entries(spec.qkv) + _linear_entries(spec.out) + _gated_entries(spec.mlp)
    num_bytes, flops = _attending(traced, workload, spec.attention)
    return Cost(num_bytes + _weight_bytes(traced), flops + 2 * _rows(traced) * entries)


def _attending(traced: TracedCall, workload: Workload, spec: AttentionSpec) -> Cost:
    values, flops = 2 * spec.num_kv_heads * spec.head_size, 4 * spec.num_heads * spec.head_size
    return _paged(traced, workload, spec.window, values, flops)


def _paged(
    traced: TracedCall, workload: Workload, window: int | None, values: int, flops: int
) -> Cost:
    """Counts an attention, given a position's cached `values` and a query-key pair's `flops`."""
    window = window or workload.length
    pairs = sum(min(end, window) for end in range(workload.cached + 1, workload.length + 1))
    positions = min(workload.cached, window - 1) + workload.tokens  # read, and then written
    position_bytes = values * numpy_type(traced.op.precision.kv).itemsize
    return Cost(
        workload.sequences * positions * position_bytes + _rowwise(traced, workload).num_bytes,
        workload.sequences * pairs * flops,
    )


def _packed_attention(traced: TracedCall, workload: Workload) -> Cost:
    spec, length = traced.op.spec, workload.tokens
    unseen = 0 if spec.radius is None else max(0, length - 1 - spec.radius)
    pairs = workload.sequences * (length**2 - unseen * (unseen + 1))
    return Cost(_rowwise(traced, workload).num_bytes, pairs * 4 * spec.num_heads * spec.head_size)


_ROWWISE = (
    *("rms_norm", "add_rms_norm", "layer_norm", "add_layer_norm", "add", "rope"),
    *("activate", "gated_activation", "multiply", "router", "sampler", "logprobs"),
)
_COSTS: dict[str, Callable[[TracedCall, Workload], Cost]] = {
    **dict.fromkeys(_ROWWISE, _rowwise),
    **dict.fromkeys(("embedding", "fill_tokens"), _gather),
    "mean_rows": _mean_rows,
    "take_rows": _take_rows,
    "linear": _matrices(_linear_entries),
    "mlp": _matrices(lambda spec: 2 * spec.hidden_size * spec.intermediate_size),
    "gated_mlp": _matrices(_gated_entries),
    "head_linear": _matrices(lambda spec: spec.num_heads * spec.in_features * spec.out_features),
    "experts": _experts,
    "routed_experts": _routed_experts,
    "short_conv": _recurrent,
    "linear_attention": _linear_attention,
    "latent_attention": _latent_attention,
    "attention": _attention,
    "decoder_block": _decoder_block,
    "packed_attention": _packed_attention,
}
"""`take_columns` has none, since a view moves nothing."""

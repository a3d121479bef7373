"""Traces a model's steps over one choice of ops, and times the calls that they make."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.op_table import COMPOSED_OPS, OpClass, OpTable
from ferrule.backends.runner.quantization import check_flags_are_obeyed, packed_formats
from ferrule.conformance.bench.steps import StepTracer
from ferrule.conformance.bench.timer import WORKING_SET_BYTES, Copies, OpCall, Timer
from ferrule.conformance.bench.trace import Trace, TracedCall, TracingOps
from ferrule.conformance.bench.workloads import Workload
from ferrule.conformance.check import case
from ferrule.core.contract.attention import Attention
from ferrule.core.contract.block import DecoderBlock
from ferrule.core.contract.device import Device, Precision
from ferrule.core.contract.experts import Experts, RoutedExperts, Routing
from ferrule.core.contract.fused import PORTABLE_NAME, PORTABLE_PRIORITY
from ferrule.core.plugins import Plugins

logger = logging.getLogger(__name__)


class TracedModel:
    """The model over the backend's ops, or with `portable` over the portable ones."""

    def __init__(
        self,
        backend: RunnerBackend,
        plugins: Plugins,
        device: Device[Any],
        precision: Precision,
        *,
        is_full: bool,
        portable: bool = False,
    ) -> None:
        offered, attention = plugins.ops(backend), backend.config.attention_backend
        if portable:
            offered, attention = _portable_ops(offered), None
        capturer = backend.create_capturer(device)
        table = OpTable(device, precision, offered, attention_name=attention, capturer=capturer)
        self._timer = Timer(table, capturer, is_thorough=is_full)
        replays_host_reads = bool(capturer and capturer.replays_host_reads)
        ops = TracingOps(
            table, OpTable(device, precision, offered), self._timer, replays_host_reads
        )
        model = plugins.model(backend.config.spec.architecture, backend)
        logger.info("packing one layer of %s", backend.config.model)
        self._tracer = StepTracer(backend, model, ops, self._timer)
        self.fallbacks, self.formats = table.fallbacks, packed_formats(table)
        if not portable:
            check_flags_are_obeyed(backend, table)
        # When serving, one op that reads the device rules out all graphs. The portable ops are
        # each timed in a graph if they can be, or launch overhead would flatter the backend's.
        self._has_graphs = capturer is not None and (
            portable or all(map(ops.can_capture, table.built))
        )
        # A model that fits in a cache finds its weights there when it serves too.
        self.working_set_bytes = min(ops.weight_bytes, WORKING_SET_BYTES) if is_full else 0

    def trace(self, workloads: Sequence[Workload], fills_kv: bool) -> list[Trace]:
        return self._tracer.trace(workloads, self._has_graphs, self.working_set_bytes, fills_kv)

    def time(self, calls: Iterable[TracedCall]) -> dict[TracedCall, float]:
        """Times each call. An op's calls go together, so only its weights have copies at a time."""
        by_op: dict[int, list[TracedCall]] = {}
        for traced in dict.fromkeys(calls):
            by_op.setdefault(id(traced.op), []).append(traced)
        seconds: dict[TracedCall, float] = {}
        for number, group in enumerate(by_op.values(), 1):
            op = group[0].op
            logger.info("timing op %d of %d: %s %s", number, len(by_op), op.name, op.kind)
            seconds |= {traced: self._seconds(traced) for traced in group}
            for copies in group[0].call.copies:
                copies.keep_first()
        return seconds

    def _seconds(self, traced: TracedCall) -> float:
        is_routed = traced.op.kind in (Experts.kind, RoutedExperts.kind)
        call = _with_other_routes(traced) if is_routed else traced.call
        result_bytes = sum(array.nbytes for array in traced.outputs)
        with case(f"{traced.op.name} {traced.op.kind}"):
            return self._timer.seconds(call, traced.launch, result_bytes, self.working_set_bytes)


def _portable_ops(offered: list[OpClass]) -> list[OpClass]:
    """Keeps the portable ops, and those of a plugin's own kinds so that its model still runs."""
    portable = [
        op for op in offered if (op.name, op.priority) == (PORTABLE_NAME, PORTABLE_PRIORITY)
    ]
    known = {Attention.kind, DecoderBlock.kind, *(op.kind for op in (*portable, *COMPOSED_OPS))}
    return portable + [op for op in offered if op.kind not in known]


def _with_other_routes(traced: TracedCall) -> OpCall:
    """Makes each call of an MoE layer choose other experts, as the layers of a real step do."""
    op, store = traced.op, traced.op.device.store

    def route(copy: int) -> Any:
        shift = copy * op.spec.top_k
        if op.kind == Experts.kind:
            logits = traced.inputs[-1].astype(np.float32)
            return store(np.roll(logits, shift, axis=1), op.precision.activations)
        ids, weights = traced.inputs[-2:]
        return Routing(
            store((ids + shift) % op.spec.num_experts, "int32"), store(weights, "float32")
        )

    routes = Copies(route, limit=op.spec.num_experts // op.spec.top_k, is_input=True)
    return traced.call._replace(arguments=(*traced.call.arguments[:-1], routes))

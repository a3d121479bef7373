"""Compares an op's results on random inputs with those of the portable op in float32."""

from collections.abc import Hashable
from dataclasses import replace
from functools import cached_property
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from ferrule.backends.runner.op_graphs import op_graphs
from ferrule.backends.runner.op_table import OpTable, formats_of, without_formats
from ferrule.backends.runner.self_check import attention, experts, layers, recurrent, tokens
from ferrule.backends.runner.self_check.harness import Harness, describe_mismatch
from ferrule.core.contract.attention import AttentionSpec
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import Device, HostArray, Precision
from ferrule.core.contract.experts import Router
from ferrule.core.contract.fused import PORTABLE_NAME
from ferrule.core.contract.ops import EmbeddingSpec, LinearSpec, Op, Ops
from ferrule.core.plugins import Plugins

if TYPE_CHECKING:
    from ferrule.backends.runner.backend import RunnerBackend

TRIALS = layers.TRIALS | experts.TRIALS | attention.TRIALS | recurrent.TRIALS | tokens.TRIALS
"""The trial of each kind of op."""

_FP8_ERROR = 6 * 0.0265
"""Six deviations of the error in a sum whose terms were rounded to E4M3, relative to its size."""


def tolerance(precision: Precision) -> float:
    """Returns the relative error allowed, which is twice that of the conformance suite.

    A miscompiled kernel is far off rather than slightly off.
    """
    if precision.quantization:
        return 0.1
    return (
        0.064 if "bfloat16" in (precision.weights, precision.activations, precision.kv) else 0.008
    )


def _op_tolerance(precision: Precision, spec: Hashable) -> float:
    """Returns `tolerance`, with room for whatever the spec lets an op round."""
    formats, allowed = [each for each in formats_of(spec) if each], tolerance(precision)
    if isinstance(spec, AttentionSpec) and spec.kv_cache_type:
        return allowed + _FP8_ERROR * 2**0.5  # the keys and the values
    if isinstance(spec, EmbeddingSpec):
        return allowed
    if any(each.fp8_inputs for each in formats):
        # An MLP rounds the inputs of three products, and its activation magnifies one's error.
        return allowed + _FP8_ERROR * (1 if isinstance(spec, LinearSpec) else 2.5)
    return max(allowed, 0.1) if formats and precision.rounds_packed_inputs else allowed


def _unquantized(spec: Any) -> Any:
    """Returns the reference's spec, which has matrices and a KV cache of floats."""
    if isinstance(spec, AttentionSpec):
        return replace(spec, kv_cache_type=None)
    return without_formats(spec)


def describe_error(error: Exception) -> str:
    """Summarises an exception on one line. A compiler's message can hold pages of source."""
    return f"{type(error).__name__}: {shorten(str(error), 200)}"


class OpChecker:
    """Runs an op and its portable reference on the same inputs, and compares the results."""

    def __init__(
        self,
        backend: "RunnerBackend",
        plugins: Plugins,
        device: Device[Any],
        collectives: Collectives[Any] | None = None,
    ) -> None:
        self._backend, self._plugins, self._device = backend, plugins, device
        self._matrices: dict[Hashable, Any] = {}
        # Only the model knows at which widths it calls the ops that have none in their spec.
        ops = OpTable(device, backend.precision(), plugins.ops(backend), collectives=collectives)
        spec = backend.config.spec
        hidden = plugins.model(spec.architecture, backend)(spec, ops, backend.settings).hidden_size
        inner = {getattr(op.spec, "intermediate_size", hidden) for op in ops.built}
        self.widths = [hidden, *sorted(inner - {hidden})]

    def expected(self, op: type[Op[Any, Any]], spec: Any) -> list[HostArray]:
        ops, formats = self._reference, formats_of(spec)
        harness = Harness(
            ops, self._backend, self.widths, self._matrices, formats, dequantizes=True
        )
        return TRIALS[op.kind](harness, ops.get(op, _unquantized(spec)))

    def check(self, op: Op[Any, Any], ops: Ops[Any], expected: list[HostArray]) -> str | None:
        """Returns what is wrong with the op's results, or None. The op's exceptions propagate."""
        harness = Harness(ops, self._backend, self.widths, self._matrices, formats_of(op.spec))
        self._matrices = {}
        if not self._backend.capabilities().eager_fallback:
            op = op_graphs(self._backend, self._device).adapt(op)
        with self._device.poisoning():
            actual = TRIALS[op.kind](harness, op)
        # The token ops and the router compute in float32, from inputs that both sides hold exactly.
        is_float32 = op.kind in (*tokens.TRIALS, Router.kind)
        allowed = 1e-4 if is_float32 else _op_tolerance(ops.precision, op.spec)
        # That bound is wide for FP8 inputs, so their errors must also be a third of it on average.
        rounds_to_fp8 = any(each and each.fp8_inputs for each in formats_of(op.spec))
        return describe_mismatch(actual, expected, allowed, allowed / 3 if rounds_to_fp8 else None)

    @cached_property
    def _reference(self) -> OpTable[Any]:
        """The portable float32 ops, on the device if they run there and else on the slower host."""
        backend, device = self._backend, self._device
        if device.array_runtime() is None or not backend.capabilities().eager_fallback:
            config = backend.config.model_copy(update={"backend_options": {}})
            backend = self._plugins.choose_backend(PORTABLE_NAME)(config)  # type: ignore[assignment]
            device = backend.create_device(0)
        offered = [op for op in self._plugins.ops(backend) if op.name == PORTABLE_NAME]
        return OpTable(device, Precision("float32", "float32", "float32"), offered)

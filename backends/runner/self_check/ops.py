"""Compares an op's results on random inputs with those of the portable op in float32."""

from collections.abc import Hashable
from functools import cached_property
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from ferrule.backends.runner.op_graphs import op_graphs
from ferrule.backends.runner.op_table import OpTable
from ferrule.backends.runner.self_check import attention, layers, tokens
from ferrule.backends.runner.self_check.harness import Harness, describe_mismatch
from ferrule.core.contract.collectives import Collectives
from ferrule.core.contract.device import Device, HostArray, Precision
from ferrule.core.contract.fused import PORTABLE_NAME
from ferrule.core.contract.ops import Op, Ops
from ferrule.core.plugins import Plugins

if TYPE_CHECKING:
    from ferrule.backends.runner.backend import RunnerBackend

TRIALS = layers.TRIALS | attention.TRIALS | tokens.TRIALS
"""The name of the reference's ops, and of the backend that runs them on the host."""


def tolerance(precision: Precision) -> float:
    """Returns the relative error allowed, which is twice that of the conformance suite.

    A miscompiled kernel is far off rather than slightly off.
    """
    if precision.quantization:
        return 0.1
    return (
        0.064 if "bfloat16" in (precision.weights, precision.activations, precision.kv) else 0.008
    )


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
        self._matrices: dict[Hashable, HostArray] = {}
        # Only the model knows at which widths it calls the ops that have none in their spec.
        ops = OpTable(device, backend.precision(), plugins.ops(backend), collectives=collectives)
        spec = backend.config.spec
        hidden = plugins.model(spec.architecture, backend)(spec, ops, backend.settings).hidden_size
        inner = {getattr(op.spec, "intermediate_size", hidden) for op in ops.built}
        self.widths = [hidden, *sorted(inner - {hidden})]

    def expected(self, op: type[Op[Any, Any]], spec: Any) -> list[HostArray]:
        harness = Harness(self._reference, self._backend, self.widths, self._matrices)
        return TRIALS[op.kind](harness, self._reference.get(op, spec))

    def check(self, op: Op[Any, Any], ops: Ops[Any], expected: list[HostArray]) -> str | None:
        """Returns what is wrong with the op's results, or None. The op's exceptions propagate."""
        matrices, self._matrices = self._matrices, {}
        if not self._backend.capabilities().eager_fallback:
            op = op_graphs(self._backend, self._device).adapt(op)
        with self._device.poisoning():
            actual = TRIALS[op.kind](Harness(ops, self._backend, self.widths, matrices), op)
        # The token ops compute in float32, from inputs that both sides hold exactly.
        allowed = 1e-4 if op.kind in tokens.TRIALS else tolerance(ops.precision)
        return describe_mismatch(actual, expected, allowed)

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

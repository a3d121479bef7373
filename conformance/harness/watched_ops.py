"""An op harness that tells `OpUsage` which ops a check is about."""

from collections.abc import Hashable
from typing import Any

from ferrule.backends.runner.backend import RunnerBackend
from ferrule.backends.runner.op_table import why_undeclared
from ferrule.conformance.check import Refused
from ferrule.conformance.harness.ops import OpHarness
from ferrule.conformance.op_usage import OpUsage, own_key
from ferrule.core.contract.ops import OpT
from ferrule.core.plugins import Plugins


class WatchedOpHarness(OpHarness):
    """Notes the ops that a check asks for, and leaves out those that only make its inputs."""

    def __init__(self, backend: RunnerBackend, plugins: Plugins, usage: OpUsage) -> None:
        self._usage = usage
        super().__init__(backend, plugins)

    def op(self, kind: type[OpT], spec: Hashable = None) -> OpT:
        usage = self._usage
        for own in usage.ops.values():  # the table passes these over without asking them
            if own.kind == kind.kind and (reason := why_undeclared(own.source, spec)):
                usage.refuse(own, spec, reason)
        op, forced = super().op(kind, spec), usage.forced
        is_wanted = forced is not None and forced.kind == op.kind and not usage.is_helper
        if forced and is_wanted and forced.key not in map(own_key, [op, *usage.seen.requested]):
            raise Refused(f"{forced} does not take it")
        usage.seen.requested.append(op)
        return op

    def put_between_guards(self, *arguments: Any, **options: Any) -> Any:
        with self._usage.helping():
            return super().put_between_guards(*arguments, **options)

"""The interface through which `ferrule tune` lets a backend tune its kernels."""

from collections.abc import Sequence
from typing import Any, Protocol

from ferrule.core.contract.ops import Op, Ops


class TuningContext(Protocol):
    """What `RunnerBackend.tune` is given: the model's ops, and a way to check a candidate."""

    @property
    def ops(self) -> Ops[Any]:
        """The table that chose the model's ops, which is needed to build candidates like them."""

    @property
    def chosen(self) -> Sequence[Op[Any, Any]]:
        """The ops that the model uses, once for each spec. No weights are loaded."""

    def check(self, op: Op[Any, Any]) -> str | None:
        """Compares `op` with the portable op, as the self-check does. Returns the failure or None.

        After a failure, call the device's `fault()` before running anything more.
        """

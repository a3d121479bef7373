"""What `ferrule tune` gives a backend to work with."""

from collections.abc import Sequence
from typing import Any, Protocol

from ferrule.core.contract.ops import Op, Ops


class TuningContext(Protocol):
    @property
    def ops(self) -> Ops[Any]:
        """The table that chose the model's ops, with which others like them can be built."""

    @property
    def chosen(self) -> Sequence[Op[Any, Any]]:
        """Each op of the model, once for each spec. No weights are loaded."""

    def check(self, op: Op[Any, Any]) -> str | None:
        """Runs the op beside the portable one, as the self-check does. None if they agree.

        After a failure, ask the device for its `fault()` before running anything more.
        """

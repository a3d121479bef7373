"""Ops that wrap the backend's `Collectives`, so that graph capture sees them like other ops.

They also mark the wait, so that a rank that hangs can be told from the peers that wait for it.
"""

from typing import Any

from ferrule.core.collective_tracker import collective_tracker
from ferrule.core.contract.device import A
from ferrule.core.contract.ops import Op, Ops, SpecT


class _CollectiveOp(Op[SpecT, A]):
    """The base of the ops that call `Ops.collectives`."""

    name = "collectives"
    priority = -10

    def __init__(self, spec: SpecT, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        assert ops.collectives is not None
        self._collectives = ops.collectives

    @classmethod
    def why_unsupported(cls, spec: SpecT, ops: Ops[Any]) -> str | None:
        return None if ops.collectives else "there is no tensor parallelism"


class AllReduce(_CollectiveOp[None, A]):
    """Sums `x` over all tensor-parallel ranks, and may overwrite it."""

    kind = "all_reduce"

    def __call__(self, x: A) -> A:
        with collective_tracker:
            return self._collectives.all_reduce_in_place(x)


class AllGather(_CollectiveOp[tuple[int, ...], A]):
    """Concatenates the columns of `x` from all ranks. The spec is each rank's number of columns."""

    kind = "all_gather"

    def __call__(self, x: A) -> A:
        with collective_tracker:
            return self._collectives.all_gather(x, self.spec)

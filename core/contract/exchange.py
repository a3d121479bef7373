"""The backend's `Collectives` as ops, so that a capturer sees their calls as it sees any other."""

from typing import Any

from ferrule.core.contract.device import A
from ferrule.core.contract.ops import Op, Ops, SpecT


class _Exchange(Op[SpecT, A]):
    name = "collectives"
    priority = -10

    def __init__(self, spec: SpecT, ops: Ops[A]) -> None:
        super().__init__(spec, ops)
        assert ops.collectives is not None
        self._collectives = ops.collectives

    @classmethod
    def why_unsupported(cls, spec: SpecT, ops: Ops[Any]) -> str | None:
        return None if ops.collectives else "the model is not split"


class AllReduce(_Exchange[None, A]):
    """It may overwrite `x`."""

    kind = "all_reduce"

    def __call__(self, x: A) -> A:
        return self._collectives.all_reduce_in_place(x)


class AllGather(_Exchange[tuple[int, ...], A]):
    """The spec is each rank's width."""

    kind = "all_gather"

    def __call__(self, x: A) -> A:
        return self._collectives.all_gather(x, self.spec)

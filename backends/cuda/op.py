"""The base of every op that has Triton kernels: how it gets its tiles, and how it launches."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, ClassVar, TypeVar

from torch import Tensor

from ferrule.backends.cuda.device import CudaDevice
from ferrule.backends.cuda.tiles import Tiles
from ferrule.backends.sdk import Op, Ops

SpecT = TypeVar("SpecT", bound=Hashable)

_UNTILED = Tiles()


class TritonOp(Op[SpecT, Tensor]):
    name = "triton"
    is_cautious: ClassVar[bool] = False
    """It asks little of the compiler and the chip: small tiles, and nothing runs ahead."""
    device: CudaDevice

    def __init__(self, spec: SpecT, ops: Ops[Tensor]) -> None:
        super().__init__(spec, ops)
        self.runtime = self.device.runtime
        self.candidates: dict[str, Sequence[Tiles]] = {}
        """What `ferrule tune` tries, by the tile table's key."""

    def choose_tiles(
        self, kernel: str, shape: str, candidates: Sequence[Tiles], cautious: Tiles | None = None
    ) -> Tiles:
        """Those tuned for this kernel and shape, or else the first candidate."""
        if self.is_cautious:
            return cautious or replace(candidates[0], stages=1)
        key = f"{kernel}: {self.precision.activations}, {shape}"
        self.candidates[key] = list(dict.fromkeys(candidates))
        return self.device.tiles.get(key, candidates[0])

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        *arguments: Any,
        tiles: Tiles = _UNTILED,
        **constants: Any,
    ) -> None:
        is_dependent = self.device.dependent_launch and not self.is_cautious
        constants.update(DEPENDENT=is_dependent, num_warps=tiles.warps, num_stages=tiles.stages)
        if is_dependent:
            constants["launch_pdl"] = True
        self.runtime.launch(kernel, grid, *arguments, **constants)


@cache
def cautious_twin(op: type) -> Any:
    """The op that is next in line if the `TritonOp` class `op` fails the self-check."""
    members = {"name": "triton-cautious", "priority": -5, "is_cautious": True}
    return type(f"Cautious{op.__name__}", (op,), members | {"__module__": op.__module__})
